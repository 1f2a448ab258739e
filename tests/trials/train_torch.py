"""An ordinary DDP program with a DataLoader, for `torchrun`."""

import itertools
import os

import faults
import torch
import torch.distributed as dist


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            faults.load_sample()
            yield torch.ones(faults.BATCH, 512)


torch.set_num_threads(1)
dist.init_process_group("gloo")
layer = torch.nn.Linear(512, 512)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*[layer, torch.nn.Tanh()] * 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
steps = faults.Steps()
for step, batch in zip(itertools.count(1), torch.utils.data.DataLoader(Batches(), batch_size=None)):
    optimizer.zero_grad()
    loss = model(batch).square().mean()
    faults.wait_for_device(step)
    loss.backward()
    optimizer.step()
    is_over = torch.tensor([float(steps.is_over)])
    if faults.is_mismatched(step):
        dist.broadcast(is_over, src=(faults.RANK + 1) % faults.WORLD_SIZE)
    dist.all_reduce(is_over)
    steps.report(step)
    if is_over:
        break
dist.destroy_process_group()
os._exit(0)  # With gloo, PyTorch now and then aborts while Python shuts down.
