"""The torch workload against a bare torchrun script on the same model, in turns, on this computer's CPUs."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, stdev

from bench import LAUNCHER, show

from launcher.workloads.torch.models import MODELS

WARM_UP_STEPS = 10


def output_of(*words: object) -> str:
    with tempfile.TemporaryDirectory() as home:
        env = {**os.environ, "OMP_NUM_THREADS": "1", "LAUNCHER_HOME": home}
        done = subprocess.run(list(map(str, words)), env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def workload_rate(given: argparse.Namespace) -> float:
    """Launch with the defaults, so with telemetry."""
    names = ("model", "strategy", "num_workers", "num_batches")
    flags = [f"--{name}={getattr(given, name)}" for name in names] + [f"--num_warmup_batches={WARM_UP_STEPS}"]
    text = output_of(*LAUNCHER, "--provider=local", "--workload=torch", "--device=cpu", *flags, "--down", "--json")
    return float(json.loads(text)["throughput"])


def bare_rate(given: argparse.Namespace) -> float:
    model, script = MODELS[given.model], Path(__file__).with_name("bare_torchrun.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={given.num_workers}"]
    sizes = [model.batch_size(on_gpu=False), model.input_size, WARM_UP_STEPS, given.num_batches]
    text = output_of(
        *torchrun, "--master-addr=127.0.0.1", script, json.dumps(model.configuration), given.strategy, *sizes
    )
    return float(text.split()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-tiny")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--num_workers", type=int, default=2)
    parser.add_argument("--num_batches", type=int, default=120)
    parser.add_argument("--pairs", type=int, default=6, help="at least 2")
    given = parser.parse_args()
    measures = {"bare torchrun": bare_rate, "launcher": workload_rate}
    rates: dict[str, list[float]] = {name: [] for name in measures}
    for pair in range(given.pairs):
        for name in sorted(measures, reverse=bool(pair % 2)):  # Each goes first in turn, so that a drift cancels out.
            rates[name].append(measures[name](given))
    show(f"{given.model}, {given.strategy}, {given.num_workers} ranks, {MODELS[given.model].unit}", rates)
    ratios = [ours / bare for bare, ours in zip(*rates.values(), strict=True)]
    error = stdev(ratios) / math.sqrt(len(ratios))
    spread = f"standard error {error:.3f}, {min(ratios):.3f} to {max(ratios):.3f} in {len(ratios)} pairs"
    print(f"  launcher / bare torchrun: {fmean(ratios):.3f} ({spread})")
