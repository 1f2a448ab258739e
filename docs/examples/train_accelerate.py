"""Accelerate on every device of every worker. Rank N has the data for weight N, which is N + 1."""

import accelerate
import torch

accelerator = accelerate.Accelerator(cpu=not torch.cuda.is_available())
rank, ranks = accelerator.process_index, accelerator.num_processes
line = torch.nn.Linear(ranks, 1, bias=False)
model, optimizer = accelerator.prepare(line, torch.optim.SGD(line.parameters(), lr=0.5))

inputs = torch.eye(ranks, device=accelerator.device)[rank]
for _ in range(50):
    optimizer.zero_grad()
    accelerator.backward((model(inputs) - (rank + 1)).square().sum())
    optimizer.step()
print(f"weights {line.weight[0].tolist()}")
accelerator.end_training()
