"""What the benchmarks on the simulated EC2 share."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import psutil

LAUNCHER = (sys.executable, "-m", "launcher")


def require_rig() -> None:
    if os.environ.get("RIG_ISOLATION") != "namespaces":
        sys.exit(f"Run this as root, and on the simulated EC2: scripts/simulated-ec2 python {sys.argv[0]}")
    os.environ.pop("LAUNCHER_WORKLOAD", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def control(method: str, **arguments: Any) -> Any:
    """Call a method of the Account in tests/rigs."""
    url, body = f"{os.environ['AWS_ENDPOINT_URL']}/rig/{method}", json.dumps(arguments).encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as answer:
        return json.load(answer)


def timed(*argv: object, **variables: str) -> float:
    """The seconds from the start of a process to its exit, which must be with 0."""
    began = time.monotonic()
    done = subprocess.run(list(map(str, argv)), env={**os.environ, **variables}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{argv} failed:\n{done.stdout}{done.stderr}")
    return time.monotonic() - began


def peak_megabytes(process: psutil.Process) -> float:
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def logs_of(run: str, attempt: int = 1) -> list[Path]:
    """The workers' logs of the run's latest job."""
    jobs = sorted(Path(os.environ["LAUNCHER_HOME"]).glob(f"runs/{run}/2*"))
    return sorted(jobs[-1].glob(f"attempt-{attempt}/worker/*.log")) if jobs else []


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def show(title: str, samples: Mapping[str, Sequence[float]], against: Iterable[str] = ()) -> None:
    """Each median with its range, and its ratio to those named in `against`."""
    print(title)
    for name, values in samples.items():
        ratios = [f"{median(values) / median(samples[other]):.2f} x {other}" for other in against if other != name]
        print(f"  {name:<24}{spread(values):<30}{', '.join(ratios)}".rstrip(), flush=True)
