"""The options of the trials' two programs, and the faults that are planted in them. It runs on the nodes."""

import argparse
import os
import time

parser = argparse.ArgumentParser()
parser.add_argument("--seconds", type=float, default=12, help="how long rank 0 reports steps")
parser.add_argument("--device_ms", type=float, default=250, help="a step's time on an accelerator, which needs no core")
parser.add_argument("--fault", choices=["slow_loader", "slow_rank", "sleeping_rank", "mismatched_collective"])
parser.add_argument("--culprit", type=int, nargs="*", default=[])
parser.add_argument("--ms", type=float, default=0, help="what a slow loader or rank adds to each step")
options = parser.parse_args()
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BATCH = 32
HANGS_AT_STEP = 10


def has(fault):
    return options.fault == fault and RANK in options.culprit


def load_sample():
    if has("slow_loader"):
        time.sleep(options.ms / 1000)


def wait_for_device(step):
    time.sleep(options.device_ms / 1000)
    if has("slow_rank"):
        time.sleep(options.ms / 1000)
    if has("sleeping_rank") and step == HANGS_AT_STEP:
        nap()


def nap():
    time.sleep(3600)


def is_mismatched(step):
    return has("mismatched_collective") and step == HANGS_AT_STEP


class Steps:
    """Prints the cluster's rate at every other step, and tells when the time is up."""

    def __init__(self):
        self._began = self._last = None

    def report(self, step):
        now = time.monotonic()
        if step % 2 == 0:
            if self._last and RANK == 0:
                print(f"step {step}: {2 * BATCH * WORLD_SIZE / (now - self._last):.2f} samples/sec", flush=True)
            self._began, self._last = self._began or now, now

    @property
    def is_over(self):
        return bool(self._began) and time.monotonic() - self._began > options.seconds
