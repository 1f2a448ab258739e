"""What telemetry and stack sampling cost a job that keeps all cores of this computer busy."""

import argparse
import math
import os
import tempfile
import time
from statistics import fmean, stdev

import psutil
from bench import spread

import launcher


def run(steps: int, *, telemetry: bool) -> tuple[float, float]:
    """Return the job's rate, and the share of all cores that its samplers and their py-spy used during its steps."""
    cores = len(os.sched_getaffinity(0))
    with launcher.Cluster(provider="local", num_workers=cores, quiet=True) as cluster:
        job = cluster.start(workload="torch", num_batches=steps, telemetry=telemetry)
        readings = [(time.monotonic(), sampling_seconds(job.id)) for line in job.logs(follow=True) if "loss" in line]
        (began, before), (ended, after) = readings[0], readings[-1]
        return job.wait().throughput or math.nan, (after - before) / (ended - began) / cores


def sampling_seconds(job: str) -> float:
    samplers = [process for process in psutil.process_iter(["cmdline"]) if f"{job}/sampler.py" in str(process.info)]
    return sum(sum(process.cpu_times()[:4]) for sampler in samplers for process in [sampler, *sampler.children()])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    given, ratios, shares = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as os.environ["LAUNCHER_HOME"]:
        for pair in range(given.pairs):
            runs = {on: run(given.steps, telemetry=on) for on in ((True, False) if pair % 2 else (False, True))}
            ratios.append(runs[True][0] / runs[False][0])
            shares.append(100 * runs[True][1])
    print(f"Rate with sampling over rate without: {fmean(ratios):.3f} ± {stdev(ratios) / math.sqrt(len(ratios)):.3f}")
    print(f"Percent of all cores that sampling used: {spread(shares)}")
