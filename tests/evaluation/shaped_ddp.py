"""Check `recommend`'s predictions for real DDP over slow links against whole jobs. It needs an idle machine."""

import io
import os
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path
from typing import NamedTuple

from tests.rigs.isolation import isolate, refuse_other_connections

ISOLATION = isolate()
refuse_other_connections()

import launcher  # noqa: E402
from tests.evaluation.held_out import Check, Score  # noqa: E402
from tests.helpers import forget_settings  # noqa: E402
from tests.rigs.simulated_ec2 import SimulatedEc2  # noqa: E402

TRIED, LARGEST_TRIALS, HELD_OUT = (1, 2, 4, 8), (4, 8), (6, 8, 12, 16)
STEPS = 30


class Training(NamedTuple):
    megabytes: float
    link_mbit: int
    device_ms: int


TRAININGS = [
    Training(megabytes=0.5, link_mbit=100, device_ms=600),
    Training(megabytes=1, link_mbit=40, device_ms=500),
]


def checks_of(training):
    flags = f"--megabytes={training.megabytes} --device_ms={training.device_ms}"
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


def evaluate(training):
    print(training, flush=True)
    with SimulatedEc2() as rig, tempfile.TemporaryDirectory() as home:
        rig.configure(boot={"receives_mbit": training.link_mbit})
        os.environ.update(rig.environment, LAUNCHER_HOME=home)
        with redirect_stderr(io.StringIO()):  # After each job, the launcher says that its nodes still run.
            return list(checks_of(training))


if __name__ == "__main__":
    if ISOLATION != "namespaces":
        sys.exit("Shaping a link needs root and iproute2.")
    forget_settings(os.environ.pop)
    print(Score.of([check for training in TRAININGS for check in evaluate(training)]))
