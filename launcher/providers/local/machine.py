"""Probe this computer for memory, GPUs, ports and a way to confine servers."""

import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path

import psutil

from launcher.remote.shell import Shell
from launcher.telemetry.gpu_list import list_gpus

GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory_mib() -> int:
    limits = [psutil.virtual_memory().available]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits) // 2**20


def visible_gpus(shell: Shell) -> list[str]:
    """Return a value for CUDA_VISIBLE_DEVICES for each GPU that the user lets us see."""
    for variable in GPU_VARIABLES:
        if variable in os.environ:
            return [gpu for gpu in os.environ[variable].split(",") if gpu not in ("", "-1")]
    return [gpu.uuid or str(gpu.number) for gpu in list_gpus(shell)[0]]


def port_is_free(port: int) -> bool:
    # Asked by connecting: binding would have to listen on every interface.
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex(("127.0.0.1", port)) != 0


@contextmanager
def private_network() -> Iterator[tuple[str, ...] | None]:
    """Yield a command prefix into a new network that has only loopback, or None if the system allows none.

    The network lives as long as this context or any process in it.
    """
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        yield None
        return
    holder = files("launcher").joinpath("payload").joinpath("private_network.py").read_text()
    ways = [
        (["--net"], ["--net"]),
        (["--net", "--map-current-user", "--keep-caps"], ["--net", "--user", "--preserve-credentials"]),
    ]
    for create, enter in ways:
        with subprocess.Popen(
            ["unshare", *create, sys.executable, "-I", "-c", holder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as process:
            prefix = ("nsenter", f"--target={process.pid}", *enter)
            assert process.stdout
            if process.stdout.readline() and not subprocess.run([*prefix, "true"], capture_output=True).returncode:
                yield prefix
                return
    yield None
