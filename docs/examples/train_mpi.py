"""PyTorch under mpirun, which names its variables otherwise. Rank N has the data for weight N, which is N + 1."""

import os

import torch

rank, ranks = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["OMPI_COMM_WORLD_SIZE"])
torch.distributed.init_process_group("gloo", rank=rank, world_size=ranks)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(ranks, 1, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for _ in range(50):
    optimizer.zero_grad()
    (model(torch.eye(ranks)[rank]) - (rank + 1)).square().sum().backward()
    optimizer.step()
print(f"weights {model.module.weight[0].tolist()}")
torch.distributed.destroy_process_group()
