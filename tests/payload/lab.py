"""Two TensorFlow processes that serve many tests, because starting one costs more than most tests do."""

import gc
import importlib
import multiprocessing
import re
import socket
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from launcher.payload.cnn.__main__ import tune_for_cpu

NETS = Path(__file__).with_name("nets.py")
TIMEOUT_SECONDS = 120
MOST_SERVERS = 40
"""TensorFlow cannot stop a server, and each keeps its threads and memory. So the processes end after this many."""


class Trained(NamedTuple):
    weights: np.ndarray
    outputs: list[str]


class Lab:
    def __init__(self, folder):
        self._weights_file = folder / "weights.npy"
        self._processes = {}
        self._servers = 0

    def call(self, function, *arguments, **keywords):
        """A function of inside.py."""
        return self._finish([self._begin(0, function, *arguments, **keywords)])[0]

    def train(self, *words, net="plain", workers=1, ps=0, steps=6, batch=8, rate=0.05, only_chief=()):
        """`batch` is for each device."""
        if self._servers >= MOST_SERVERS:
            self.close()
        if workers + ps > 1:
            self._servers += workers + ps
        self._weights_file.unlink(missing_ok=True)
        common = [f"--model={NETS}:{net}", f"--num_batches={steps}", f"--batch_size={batch}", "--num_warmup_batches=0"]
        if rate:
            common.append(f"--init_learning_rate={rate}")
        common += [*cluster_flags(workers, ps), *words]
        for index in range(ps):
            self.call("serve", [*common, "--job_name=ps", f"--task_index={index}"])
        chief = [*common, f"--weights_file={self._weights_file}", *only_chief]
        tasks = [chief, *([*common, f"--task_index={index}"] for index in range(1, workers))]
        outputs = self._finish([self._begin(index, "work", task) for index, task in enumerate(tasks)])
        return Trained(np.load(self._weights_file), outputs)

    def close(self):
        """End the processes. The next call starts new ones."""
        self._servers = 0
        while self._processes:
            self._processes.popitem()[1].terminate()

    def _begin(self, index, function, *arguments, **keywords):
        if index not in self._processes:
            self._processes[index] = multiprocessing.get_context("spawn").Pool(1, _set_up)
        return self._processes[index].apply_async(_call, (function, arguments, keywords))

    def _finish(self, calls):
        try:
            return [call.get(TIMEOUT_SECONDS) for call in calls]
        finally:
            if not all(call.ready() for call in calls):  # A stuck process must not fail the next test too.
                self.close()


def cluster_flags(workers, ps=0):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("", 0))).getsockname()[1] for _ in range(workers + ps)]
    hosts = [f"127.0.0.1:{port}" for port in ports]
    flags = [f"--worker_hosts={','.join(hosts[:workers])}"] if len(hosts) > 1 else []
    if ps:
        flags.append(f"--ps_hosts={','.join(hosts[workers:])}")
    return flags


def step_lines(output):
    """Each line's loss, by its step."""
    return {int(step): float(loss) for step, loss in re.findall(r"(?m)^(\d+)\timages/sec: .*\t(\S+)$", output)}


def _set_up():
    gc.set_threshold(200_000)
    tune_for_cpu()


def _call(function, arguments, keywords):
    return getattr(importlib.import_module("tests.payload.inside"), function)(*arguments, **keywords)
