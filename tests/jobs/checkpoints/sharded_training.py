"""Trains with torch.distributed.checkpoint. Each rank draws its own data, so the result needs every rank's state."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

STEPS, SAVE_EVERY = 60, 20
waits_at = int(sys.argv[1]) if sys.argv[1:] else None
folder = Path(os.environ["LAUNCHER_CHECKPOINT_DIR"])
device = "cuda" if torch.cuda.is_available() else "cpu"

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(device))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
data = torch.Generator().manual_seed(rank)


def current_state():
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, f"data{rank}": data.get_state()}


start = max((int(path.parent.name) for path in folder.glob("*/.metadata")), default=0)
if start:
    state = current_state()
    dcp.load(state, checkpoint_id=folder / str(start))
    set_state_dict(model, optimizer, model_state_dict=state["weights"], optim_state_dict=state["moments"])
    data.set_state(state[f"data{rank}"])
print(f"starts at step {start} on {device}")

for step in range(start + 1, STEPS + 1):
    inputs = torch.randn(16, 8, generator=data).to(device)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.flip(1)).backward()
    optimizer.step()
    if step % SAVE_EVERY == 0 and step < STEPS:
        dcp.save(current_state(), checkpoint_id=folder / str(step))
    if step == waits_at and not start:
        print("waiting", os.getpid(), flush=True)
        time.sleep(600)
print("weights", model.module.weight[0].tolist())
torch.distributed.destroy_process_group()
