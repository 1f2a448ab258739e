"""How long `sweep --dry_run` takes, for matrices of several shapes.

Given the folder of another checkout, it runs that one too, and compares the output.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench import LAUNCHER, require_rig, show

import launcher
from launcher.state.home import write_document
from launcher.state.job_record import JobRecord
from launcher.sweeps.runner import plan_sweep

ROOT = Path(__file__).resolve().parents[2]
COMMAND = 'python train.py --batch_size "$bs" --lr "$lr"'


def numbers(count: int) -> list[int]:
    return list(range(1, count + 1))


def matrices(upload: Path) -> dict[str, dict[str, Any]]:
    two_axes = {"bs": numbers(100), "lr": numbers(100)}
    many_axes = {f"p{axis}": numbers(count) for axis, count in enumerate([2, 2, 2, 2, 5, 5, 5, 5])}
    benchmark = {"model": ["resnet50", "vgg16"], "precision": ["fp32", "fp16"], "batch_size": numbers(50)}
    return {
        "two_axes": {"command": COMMAND, "params": two_axes},
        "eight_axes": {"command": COMMAND, "params": many_axes, "exclude": [{"params": {"p0": 1, "p7": [1, 2]}}]},
        "benchmark": {"workload": "cnn", "matrix": {**benchmark, "num_batches": numbers(50)}},
        "clusters": {"command": COMMAND, "num_workers": numbers(20), "params": {"bs": numbers(20), "lr": numbers(25)}},
        "upload": {
            "command": COMMAND,
            "upload": str(upload),
            "num_workers": [1, 2, 4, 8],
            "params": {"bs": numbers(2500)},
        },
        "env": {"command": COMMAND, "matrix": {"env": [f"SEED={seed}" for seed in numbers(100)]}},
        "resumed": {"command": COMMAND, "params": two_axes},
        "resumed_env": {"command": COMMAND, "matrix": {"env": [f"SEED={seed}" for seed in numbers(100)]}},
    }


def store_results(file: Path, provider: str) -> None:
    """Leave the records of a sweep that was stopped after a tenth of its cells. One real job stands for them all."""
    real = launcher.launch(command="true", provider=provider, down=True, quiet=True)
    template = JobRecord.named(str(real.run), str(real.job)).read()
    assert template
    sweep = plan_sweep(file, {"provider": provider}, lambda event: None)
    for number, cell in enumerate(sweep.cells):
        result = cell.planned
        if number < len(sweep.cells) / 10:
            job = f"{provider}-{number}"
            result = replace(template, run=cell.run, job=job, cell=cell.values, inputs=cell.planned.inputs)
            write_document(JobRecord.named(cell.run, job).folder / "result.json", result.to_dict())
        sweep.record.write_outcome(cell.key, result)
    sweep.record.write()


def dry_run(checkout: Path, file: Path, provider: str) -> tuple[float, str]:
    """The seconds from the start of the process to its exit, and all that it printed but the progress."""
    argv = [*LAUNCHER, "sweep", str(file), "--dry_run", f"--provider={provider}"]
    began = time.monotonic()
    done = subprocess.run(argv, cwd=file.parent, env={**os.environ, "PYTHONPATH": str(checkout)}, capture_output=True)
    seconds = time.monotonic() - began
    if done.returncode:
        sys.exit(f"{argv} failed:\n{done.stderr.decode()}")
    remarks = [line for line in done.stderr.decode().splitlines() if not line.startswith("Checking the cells")]
    return seconds, "\n".join([*remarks, done.stdout.decode()])


def measure(file: Path, provider: str, repeats: int, other: Path | None) -> None:
    seconds, outputs = zip(*(dry_run(ROOT, file, provider) for _ in range(repeats)), strict=True)
    samples = {"this checkout": seconds}
    if other:
        other_seconds, output = dry_run(other, file, provider)
        if {output} != set(outputs):
            sys.exit(f"The checkouts print different things for {file.stem} on {provider}.")
        samples["the other"] = (other_seconds,)
    show(f"{file.stem} on {provider}: {outputs[0].splitlines()[-1]}", samples)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the matrices; default: all")
    parser.add_argument("--providers", default="ec2,local")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compare", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    require_rig()
    with tempfile.TemporaryDirectory() as folder:
        code = Path(folder, "code")
        code.mkdir()
        for number in range(500):
            (code / f"module{number}.py").write_text(f"VALUE = {number}\n" * 200)
        for name, matrix in matrices(code).items():
            if name in options.names or not options.names:
                file = Path(folder, f"{name}.yaml")
                file.write_text(json.dumps(matrix))
                for provider in options.providers.split(","):
                    if name.startswith("resumed"):
                        store_results(file, provider)
                    measure(file, provider, options.repeats, options.compare)
