"""The node probe: prints one line of JSON about this Python and its PyTorch, or exits with what is missing.

Usage: probe.py GPUS_WANTED CACHE_FILE PACKAGE>=VERSION...
Importing PyTorch takes seconds, so that is done only for GPUs.
"""

import json
import re
import shlex
import sys
from importlib import metadata
from typing import Any


def numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def find_versions(requirements: "list[str]") -> "dict[str, str]":
    versions, problems = {"python": sys.version.split()[0]}, []
    for requirement in requirements:
        package, _, oldest = requirement.partition(">=")
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            problems.append(f"no {package}")
        if package in versions and numbers(versions[package]) < numbers(oldest):
            problems.append(f"only {package} {versions[package]}")
    if problems:
        sys.exit(
            f"The torch workload needs PyTorch and Transformers, but {sys.executable} has {' and '.join(problems)}.\n"
            f'Install them with --setup="pip install {shlex.join(requirements)}",\n'
            "or use an image from `launcher ami build --workload=torch`. On this computer, the extra `torch` has them."
        )
    return versions


def find_gpus() -> "dict[str, Any]":
    import torch

    if not torch.backends.cuda.is_built():
        return {"gpus": 0, "gpu_problem": "this PyTorch is a build for CPUs only"}
    try:
        torch.cuda.init()  # Counting alone does not show whether the driver fits.
    except RuntimeError as error:
        return {"gpus": 0, "gpu_problem": str(error).splitlines()[0].rstrip(".")}
    return {"gpus": torch.cuda.device_count(), "gpu_problem": "the driver offers no more"}


if __name__ == "__main__":
    facts = {"python": sys.executable, "versions": find_versions(sys.argv[3:]), "gpus": 0}
    print("launcher-probe", json.dumps({**facts, **(find_gpus() if int(sys.argv[1]) else {})}))
