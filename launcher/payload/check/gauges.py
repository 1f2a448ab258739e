"""What a node can measure by itself with Python alone: its share of a core, and its disks."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

MIB = 2**20
SPIN_SECONDS = 0.4
DISK_SECONDS = 1
CHUNK_MIB = 4
MOST_MIB = 128
LEAST_FREE_MIB = 1024


def core_share() -> float:
    """Return the share of one core that a busy thread gets."""
    began, spent = time.monotonic(), time.thread_time()
    while time.monotonic() - began < SPIN_SECONDS:
        pass
    return (time.thread_time() - spent) / (time.monotonic() - began)


def busy_seconds() -> float:
    """Return how long this thread has run or waited for a core."""
    return time.thread_time() + _waited_seconds()


def _waited_seconds() -> float:
    with suppress(OSError, IndexError):  # Only Linux tells.
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0


class Stopwatch:
    """Stands still while this thread waits for a core, so that a busy CPU is never taken for a slow disk."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._waited = _waited_seconds()

    def seconds(self) -> float:
        waited = _waited_seconds() - self._waited
        return time.monotonic() - self.began - waited


def unwritten_mib() -> float:
    """Return how much the kernel has yet to write to its disks, where Linux tells."""
    with suppress(OSError):
        sizes = re.findall(r"(?m)^(?:Dirty|Writeback): +(\d+) kB", Path("/proc/meminfo").read_text())
        return sum(map(int, sizes)) / 1024
    return 0


class Disk:
    """A file without a name on the disk that holds `folder`, so that nothing is left behind."""

    def __init__(self, folder: str) -> None:
        if shutil.disk_usage(folder).free < LEAST_FREE_MIB * MIB:
            raise OSError("it has less than 1 GiB free")
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._chunk = os.urandom(CHUNK_MIB * MIB)  # Zeros would be compressed.

    @property
    def is_ebs(self) -> bool:
        device = os.fstat(self._file.fileno()).st_dev
        block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
        models = [path for path in (block / "device/model", block.parent / "device/model") if path.exists()]
        return any("Elastic Block Store" in path.read_text() for path in models)

    def write(self) -> float:
        """Return the MiB/s that reach the disk."""
        stopwatch = Stopwatch()
        self._file.seek(0)
        while self._file.tell() < MOST_MIB * MIB and time.monotonic() - stopwatch.began < DISK_SECONDS:
            self._file.write(self._chunk)
            os.fsync(self._file.fileno())
        return self._file.tell() / MIB / stopwatch.seconds()

    def read(self) -> float:
        """Return the MiB/s at which what was written comes back from the disk."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        stopwatch = Stopwatch()
        self._file.seek(0)
        while self._file.read(CHUNK_MIB * MIB) and time.monotonic() - stopwatch.began < DISK_SECONDS:
            pass
        return self._file.tell() / MIB / stopwatch.seconds()
