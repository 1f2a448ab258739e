"""Sample the ranks' Python stacks with py-spy, for sampler.py. Needs only Python 3.6.

Only one letter is kept of each stack. It says what the main thread was doing:

i   getting input
p   in PyTorch's collectives or its backward pass, where it waits for its peers
f   in a call to TensorFlow or JAX, which may compute, communicate or read input
o   anything else, which is the rank's own work
"""

import json
import re
import resource
import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress

from ranks import find_ranks, py_spy  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, List, Sequence

SAMPLES_PER_SECOND = 20
RECORDING_SECONDS = 5
SHARE_OF_TASKS, SHARE_OF_IDLE = 0.008, 0.05
"""Recordings pause while the whole sampler has used more than these shares of the tasks' cores and the idle ones."""
MOST_CREDIT_SECONDS = 0.1
INPUT = re.compile(
    r"torch/utils/data/|torchdata/|tensorflow/python/data/|keras/src/trainers/data_adapters/|nvidia/dali/"
    r"|-packages/(datasets|webdataset|streaming|grain|ffcv)/"
    r"|[:.]_?(load|next|get|read|fetch)_(batch|batches|sample|samples)$"
)
PEERS = re.compile(r"torch/(distributed/|autograd/(graph|__init__)\.py|nn/parallel/distributed\.py)|horovod/")
FRAMEWORK = re.compile(r"tensorflow/python/|-packages/jax(lib)?/")
MAIN_THREAD = ("<module>", "_run_module_as_main")


def phase(frames: "Sequence[str]") -> str:
    """Return the letter for a stack, whose frames are FILE:FUNCTION from the outermost on."""
    if PEERS.search(frames[-1]):
        return "p"
    if any(map(INPUT.search, frames)):
        return "i"
    return "f" if FRAMEWORK.search(frames[-1]) else "o"


def phases(speedscope: "Dict[str, Any]") -> str:
    """Return the letters of the main thread's samples, in order."""
    frames = [f"{frame['file']}:{frame['name']}" for frame in speedscope["shared"]["frames"]]
    stacks = [[frames[index] for index in stack] for thread in speedscope["profiles"] for stack in thread["samples"]]
    return "".join(phase(stack) for stack in stacks if stack and stack[0].endswith(MAIN_THREAD))


def cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


class Stacks(threading.Thread):
    def __init__(self, folder: str) -> None:
        super().__init__(daemon=True)
        self._folder = folder
        self._allowance = 0.0
        self._is_over = threading.Event()
        self._processes: "List[subprocess.Popen[bytes]]" = []
        self._recordings: "List[Dict[str, Any]]" = []

    def take(self) -> "Dict[str, Any]":
        recordings, self._recordings = self._recordings, []
        return {"stacks": recordings} if recordings else {}

    def finish(self) -> None:
        """End the recordings under way, so that `take` returns them."""
        self._is_over.set()
        for process in self._processes:
            process.send_signal(signal.SIGINT)
        self.join(1)

    def allow(self, busy_cores: float, idle_cores: float) -> None:
        self._allowance = SHARE_OF_TASKS * busy_cores + SHARE_OF_IDLE * idle_cores

    def run(self) -> None:
        began = checked = time.monotonic()
        credit, spent, pause = MOST_CREDIT_SECONDS, cpu_seconds(), 1.0
        while not self._is_over.wait(pause):
            credit += (time.monotonic() - checked) * self._allowance - (cpu_seconds() - spent)
            credit = min(credit, MOST_CREDIT_SECONDS)
            checked, spent, pause = time.monotonic(), cpu_seconds(), 1.0
            command = py_spy(self._folder) if credit > 0 and self._allowance else None
            ranks = [rank for rank in find_ranks(self._folder) if not rank.task.startswith("ps/")] if command else []
            if command and ranks:
                with suppress(OSError):
                    self._record(command, ranks)
                # Ever rarer in a long job, and at most once a second if py-spy fails.
                pause = max((checked - began) / 30 - RECORDING_SECONDS, 1 - (time.monotonic() - checked), 0)
            elif command:  # The job may never run any Python.
                pause = max((checked - began) / 10, 1)

    def _record(self, command: "List[str]", ranks: "Sequence[Any]") -> None:
        options = ["record", "--nonblocking", "--idle", "--full-filenames", "--nolineno", "--format=speedscope"]
        options += [f"--rate={SAMPLES_PER_SECOND}", f"--duration={RECORDING_SECONDS}"]
        with tempfile.TemporaryDirectory() as folder:
            since = round(time.time(), 3)
            self._processes = [
                subprocess.Popen(
                    [*command, *options, f"--pid={rank.pid}", f"--output={folder}/{rank.pid}"],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                )
                for rank in ranks
            ]
            for index, (rank, process) in enumerate(zip(ranks, self._processes)):
                process.wait()
                with suppress(OSError, ValueError, KeyError), open(f"{folder}/{rank.pid}", "rb") as file:
                    recording = {"task": rank.task, "index": index, "since": since, "until": round(time.time(), 3)}
                    self._recordings.append({**recording, "phases": phases(json.load(file))})
