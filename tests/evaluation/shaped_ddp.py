"""Check what `recommend` predicts for real DDP over slow links against whole jobs. Run it on the simulated EC2."""

import io
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import NamedTuple

import launcher
from launcher.concurrency import repeating
from tests.evaluation.held_out import Check, Score

TRIED, LARGEST_TRIALS, HELD_OUT = (1, 2, 4, 8), (2, 4, 8), (3, 4, 6, 8, 12, 16)
STEPS = 30


class Training(NamedTuple):
    megabytes: float
    link_mbit: int
    device_ms: int
    bucket_mb: float


TRAININGS = [
    Training(megabytes=0.5, link_mbit=100, device_ms=600, bucket_mb=25),
    Training(megabytes=1, link_mbit=40, device_ms=500, bucket_mb=25),
    Training(megabytes=2, link_mbit=50, device_ms=700, bucket_mb=0.4),
    Training(megabytes=2, link_mbit=25, device_ms=300, bucket_mb=0.4),
]


def shape_new_links(mbit):
    """Limit what each node receives, on the bridge's side of its link."""
    links = subprocess.run(["ip", "-o", "link", "show", "type", "veth"], capture_output=True, text=True).stdout
    for name in re.findall(r"(?m)^\d+: (v\w{14})@.* qdisc noqueue", links):
        limit = f"tbf rate {mbit}mbit burst 16k latency 400ms".split()
        subprocess.run(["tc", "qdisc", "replace", "dev", name, "root", *limit], capture_output=True)


def checks_of(training):
    flags = f"--megabytes={training.megabytes} --device_ms={training.device_ms} --bucket_mb={training.bucket_mb}"
    job = {"upload": Path(__file__).with_name("train_ddp.py"), "command": f"python train_ddp.py {flags}"}
    job |= {"metric": r"(\S+) samples/sec", "unit": "samples", "metric_scope": "cluster"}
    job |= {"worker_type": "g4dn.xlarge", "telemetry": False, "quiet": True}
    predictions = {}
    for size in TRIED:
        launcher.recommend(**job, num_workers=size, max_cost=100)
        if size in LARGEST_TRIALS:
            answer = launcher.recommend(**job, num_workers=[*TRIED, *HELD_OUT], max_cost=100, dry_run=True)
            predictions |= {row["num_workers"]: row for row in answer.shapes if size < row["num_workers"] <= 2 * size}
    for size in reversed(HELD_OUT):
        true = launcher.launch(**job, num_workers=size, env={"STEPS": STEPS}, down=size == HELD_OUT[0]).throughput
        row = predictions[size]
        print(
            f"  {size} workers: {true:.1f}; predicted {row['throughput']} ({row['low']} to {row['high']})", flush=True
        )
        yield Check(true, row["throughput"], row["low"], row["high"])


if __name__ == "__main__":
    if os.environ.get("RIG_ISOLATION") != "namespaces":
        sys.exit("Run this as root: scripts/simulated-ec2 python -m tests.evaluation.shaped_ddp")
    os.environ.pop("LAUNCHER_WORKLOAD", None)
    checks = []
    for training in TRAININGS:
        print(training, flush=True)
        # After each job, the launcher says that its nodes still run.
        with repeating(0.3, partial(shape_new_links, training.link_mbit)), redirect_stderr(io.StringIO()):
            checks += checks_of(training)
    print(Score.of(checks))
