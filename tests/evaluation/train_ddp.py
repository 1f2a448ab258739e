"""A DDP program whose layers sleep in place of a GPU, so that many ranks can share two cores. It runs on the nodes."""

import argparse
import itertools
import os
import time

import torch
import torch.distributed as dist

LAYERS, BATCH = 4, 32
parser = argparse.ArgumentParser()
parser.add_argument("--megabytes", type=float, help="the size of the gradients")
parser.add_argument("--device_ms", type=float, help="a step's compute, of which the backward pass takes two thirds")
options = parser.parse_args()


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(int(options.megabytes * 2**20 / 4 / LAYERS)))

    def forward(self, value):
        time.sleep(options.device_ms / 1000 / 3 / LAYERS)
        value = value + self.weight.sum()
        value.register_hook(lambda _: time.sleep(options.device_ms / 1000 * 2 / 3 / LAYERS))
        return value


torch.set_num_threads(1)
dist.init_process_group("gloo")
layers = torch.nn.Sequential(*(Layer() for _ in range(LAYERS)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=25)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for step in itertools.count(1):
    began = time.monotonic()
    optimizer.zero_grad()
    model(torch.zeros(())).backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"step {step}: {BATCH * dist.get_world_size() / (time.monotonic() - began):.2f} samples/sec", flush=True)
    if step == int(os.environ.get("STEPS", 0)):
        os._exit(0)  # With gloo, PyTorch now and then aborts while Python shuts down.
