"""The matrix product and the all-reduce. They run in processes of their own, because a framework may hang or crash."""

from __future__ import annotations

import itertools
import os
import re
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .peers import listen
from .records import describe_error, emit

GPU_MATRIX, CPU_MATRIX = 8192, 512
GPU_SECONDS, CPU_SECONDS = 1.5, 0.15
SMALLEST_BYTES, CPU_BYTES, GPU_BYTES = 2**16, 2**24, 2**30
LONG_ENOUGH_SECONDS = 0.25
"""The all-reduce grows no further once it takes this long."""
REPEATS = 3


def find_framework(gpus: int) -> str | None:
    """Return the framework to use, without importing it. A PyTorch for CPUs comes last on a node with GPUs."""
    found = {name: find_spec(name) for name in ("torch", "tensorflow")}
    origins = {name: Path(spec.origin) for name, spec in found.items() if spec and spec.origin}
    if gpus and len(origins) > 1:
        with suppress(OSError):
            if not re.search(r"(?m)^(cuda|hip)\b.*= ['\"]", origins["torch"].with_name("version.py").read_text()):
                return "tensorflow"
    return next(iter(origins), None)


class Torch:
    """One process for each GPU, as in training."""

    def __init__(self, flags: Namespace) -> None:
        self._flags = flags
        self.rank = flags.index * max(flags.gpus, 1) + flags.device
        self.backend = "nccl" if flags.gpus else "gloo"
        self.devices = [flags.device]
        # By itself, PyTorch's store would listen on every interface.
        self._listener = listen(flags.meet_at[0]) if flags.ranks > 1 and self.rank == 0 else None
        import torch

        self._torch = torch
        self._device = f"cuda:{flags.device}" if flags.gpus else "cpu"
        torch.set_num_threads(1)

    def matrix_product(self, device: int) -> tuple[Callable[[], object], int]:
        """Return a function that does some products and waits for them, and their number."""
        torch, gpus = self._torch, self._flags.gpus
        if gpus:
            torch.cuda.set_device(device)
        size, dtype, count = (GPU_MATRIX, torch.float16, 10) if gpus else (CPU_MATRIX, torch.float32, 1)
        matrix = torch.randn(size, size, dtype=dtype, device=self._device)
        product = torch.empty_like(matrix)

        def multiply() -> object:
            for _ in range(count):
                torch.mm(matrix, matrix, out=product)
            return product[0, 0].item()

        return multiply, count

    def join(self) -> None:
        """Return once all ranks are there."""
        distributed, flags = self._torch.distributed, self._flags
        host, _, port = flags.meet_at[0].rpartition(":")
        options = {"master_listen_fd": self._listener.detach()} if self._listener else {}
        wait = timedelta(minutes=2)
        store = distributed.TCPStore(host, int(port), flags.ranks, self.rank == 0, wait, **options)
        if store.add("ready", 1) == flags.ranks:
            store.set("all ready", "")
        store.wait(["all ready"])
        self._store = store

    def all_reduce(self, floats: int) -> Callable[[float], float]:
        """Return a function that sums a buffer over all ranks. For a buffer of one, it takes and returns that."""
        distributed = self._torch.distributed
        if not distributed.is_initialized():
            distributed.init_process_group(
                self.backend, store=self._store, rank=self.rank, world_size=self._flags.ranks
            )
        buffer = self._torch.zeros(floats, device=self._device)

        def run(first: float) -> float:
            buffer[0] = first
            distributed.all_reduce(buffer)
            return float(buffer[0].item())

        return run


class TensorFlow:
    """One process for all of a node's GPUs."""

    backend = "TensorFlow"

    def __init__(self, flags: Namespace) -> None:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        import tensorflow

        self._tf = tf = tensorflow.compat.v1
        self._flags = flags
        self.devices = list(range(max(flags.gpus, 1)))
        tf.disable_eager_execution()
        config = tf.ConfigProto(intra_op_parallelism_threads=1, device_count={"GPU": flags.gpus})
        config.gpu_options.allow_growth = True
        config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # It would compute only what is fetched.
        self._config, self._job, self._keys = config, "", itertools.count(1)
        self._session = tf.Session(config=config)

    def matrix_product(self, device: int) -> tuple[Callable[[], object], int]:
        tf = self._tf
        size, dtype, count = (GPU_MATRIX, tf.float16, 10) if self._flags.gpus else (CPU_MATRIX, tf.float32, 1)
        with tf.device(self._name(device)):
            matrix = tf.Variable(tf.random.normal([size, size], dtype=dtype), use_resource=True)
            first = tf.add_n([tf.matmul(matrix, matrix)[0, 0] for _ in range(count)])
        self._session.run(matrix.initializer)
        return lambda: self._session.run(first), count

    def join(self) -> None:
        tf, flags, config = self._tf, self._flags, self._config
        self._session.close()
        tf.reset_default_graph()
        target = ""
        if len(flags.meet_at) > 1:
            self._job = f"/job:worker/replica:0/task:{flags.index}"
            config.experimental.collective_group_leader = "/job:worker/replica:0/task:0"
            config.device_filters.append(self._job)
            self._server = tf.train.Server({"worker": flags.meet_at}, "worker", flags.index, config=config)
            target = self._server.target
        self._session = tf.Session(target, config=config)
        self.all_reduce(1)(0)

    def all_reduce(self, floats: int) -> Callable[[float], float]:
        tf, flags = self._tf, self._flags
        given, sums, key = tf.placeholder(tf.float32, [1]), [], next(self._keys)
        for device in self.devices:
            with tf.device(self._name(device)):
                buffer = tf.Variable(tf.zeros([floats]), use_resource=True)
                self._session.run(buffer.initializer)
                summed = tf.raw_ops.CollectiveReduce(
                    input=buffer if floats > 1 else given,
                    group_size=flags.ranks,
                    group_key=1,
                    instance_key=key,
                    merge_op="Add",
                    final_op="Id",
                    subdiv_offsets=[0],
                    communication_hint="nccl" if flags.gpus else "ring",
                )
                sums.append(summed[0])
        return lambda first: float(self._session.run(sums, {given: [first]})[0])

    def _name(self, device: int) -> str:
        return f"{self._job}/device:{'GPU' if self._flags.gpus else 'CPU'}:{device}"


def measure(flags: Namespace) -> None:
    """Measure this process's devices, and then take part in the all-reduce if there are several ranks."""
    step = "load"
    try:
        framework = Torch(flags) if flags.framework == "torch" else TensorFlow(flags)
        step = "matmul"
        for device in framework.devices:
            flags.device = device
            emit("matmul_begun", device=device, seconds_left=flags.until - time.time())
            emit("matmul", device=device, tflops=_best_tflops(framework, device, bool(flags.gpus)))
        if flags.ranks > 1:
            step = "join"
            framework.join()
            step = "all_reduce"
            emit("all_reduce_begun", seconds_left=flags.until - time.time())
            framework.all_reduce(1)(0)
            emit("all_reduce_connected")
            size, seconds = _time_all_reduce(framework, GPU_BYTES if flags.gpus else CPU_BYTES)
            emit("all_reduce", backend=framework.backend, ranks=flags.ranks, bytes=size, seconds=seconds)
    except Exception as error:
        seconds_left = flags.until - time.time()
        emit("device_error", step=step, device=flags.device, error=describe_error(error), seconds_left=seconds_left)
        traceback.print_exc()
    time.sleep(0.5 if flags.ranks > 1 else 0)  # The other ranks may still be receiving.
    os._exit(0)  # A framework's own shutdown may wait for its peers.


def _best_tflops(framework: Any, device: int, is_gpu: bool) -> float:
    """Return the best of many short readings. A CPU's are by CPU time, so that its other work does not count."""
    multiply, count = framework.matrix_product(device)
    clock = time.monotonic if is_gpu else time.process_time
    size, seconds = (GPU_MATRIX, GPU_SECONDS) if is_gpu else (CPU_MATRIX, CPU_SECONDS)
    multiply()
    times: list[float] = []
    while sum(times) < seconds or len(times) < REPEATS:
        began = clock()
        multiply()
        times.append(clock() - began)
    return float(count * 2 * size**3 / min(filter(None, times)) / 1e12)


def _time_all_reduce(framework: Any, largest: int) -> tuple[int, float]:
    """Return the bytes and the median seconds of the largest all-reduce that is quick enough on all ranks."""
    size, vote = SMALLEST_BYTES, framework.all_reduce(1)
    while True:
        run, times = framework.all_reduce(size // 4), []
        run(0)
        for _ in range(REPEATS):
            began = time.monotonic()
            run(0)
            times.append(time.monotonic() - began)
        if size >= largest or vote(min(times) > LONG_ENOUGH_SECONDS):
            return size, sorted(times)[len(times) // 2]
        size *= 4
