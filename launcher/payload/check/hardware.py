"""What the node's own tools say about its GPUs and EFA. Their output is passed on as it is."""

from __future__ import annotations

import ast
import json
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from .records import emit

FOLDER = Path(__file__).parent
KERNEL_LOG_SECONDS = 10


def describe(flags: Namespace) -> None:
    described = _output(sys.executable, "-I", "-S", str(FOLDER.parent / "hardware.py"), "gpus")
    emit("hardware", described=described and json.dumps(ast.literal_eval(described)))
    if flags.gpus:
        has_driver = any(Path(path).exists() for path in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))
        listing, ecc = (_output("sh", str(FOLDER / script)) for script in ("list_gpus.sh", "list_ecc.sh"))
        emit("gpus", listing=listing, ecc=ecc, has_driver=has_driver)
        emit("kernel_log", text=_kernel_log(flags.kernel_log))


def efa_bytes() -> list[int | None]:
    """Return how many bytes each EFA device has moved, or None for one without counters."""
    counts: list[int | None] = []
    for device in sorted(Path("/sys/class/infiniband").glob("*")):
        if (device / "device/driver").resolve().name == "efa":
            counts.append(None)
            with suppress(OSError, ValueError):
                counters = list(device.glob("ports/*/hw_counters/*_bytes"))
                counts[-1] = sum(int(path.read_text()) for path in counters) if counters else None
    return counts


def _kernel_log(copy: str | None) -> str:
    """A container cannot read the log, so a task outside it writes a `copy`."""
    if not copy:
        return _output("sh", str(FOLDER / "kernel_log.sh"))
    until = time.monotonic() + KERNEL_LOG_SECONDS
    while time.monotonic() < until:
        with suppress(OSError):
            return Path(copy).read_text(errors="replace")
        time.sleep(0.2)
    return ""


def _output(*argv: str) -> str:
    return subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout.decode(errors="replace")
