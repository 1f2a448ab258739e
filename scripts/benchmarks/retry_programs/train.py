"""A DDP training whose checkpoint has 1 GB: 84 million weights and Adam's two moments. Start it with torchrun.

With a checkpoint in FOLDER it loads that, makes one step and ends. Without one, rank 0 saves after the first step, and
the training goes on. The last rank is killed KILL_AFTER seconds later, if that is given.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import distributed, nn


def say(event: str) -> None:
    print(f"{event} at {time.time()}", flush=True)


def die() -> None:
    say("killed")
    os.kill(os.getpid(), signal.SIGTERM)  # A rank that gets SIGKILL is taken to have run out of memory.


def main(folder: str, kill_after: str = "") -> None:
    path = Path(folder, "checkpoint.pt")
    distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(5))))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(2, 4096)).square().mean().backward()
        optimizer.step()

    if path.exists():
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step()
        say("resumed")
        distributed.destroy_process_group()
        return
    step()
    if distributed.get_rank() == 0:
        path.parent.mkdir(exist_ok=True)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path.with_suffix(".draft"))
        path.with_suffix(".draft").rename(path)
    distributed.barrier()
    say("saved")
    if kill_after and distributed.get_rank() == distributed.get_world_size() - 1:
        threading.Timer(float(kill_after), die).start()
    while True:  # As on a GPU, the steps leave the cores mostly idle.
        distributed.all_reduce(torch.ones(1))
        time.sleep(0.1)


if __name__ == "__main__":
    main(*sys.argv[1:])
