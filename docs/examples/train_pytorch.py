"""DistributedDataParallel on gloo, with or without torchrun. Rank N has the data for weight N, which is N + 1."""

import time

import torch

BATCH, STEPS = 256, 200

torch.distributed.init_process_group("gloo")
rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(ranks, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

began = time.perf_counter()
for _ in range(STEPS):
    inputs = torch.randn(BATCH, 1) * torch.eye(ranks)[rank]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs)[:, 0], inputs @ torch.arange(1.0, ranks + 1)).backward()
    optimizer.step()
print(f"weights {model.module.weight[0].tolist()}")
print(f"{STEPS * BATCH * ranks / (time.perf_counter() - began):.1f} samples/sec")
torch.distributed.destroy_process_group()
