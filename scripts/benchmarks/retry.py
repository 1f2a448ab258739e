"""From a killed worker or a lost node to the first step of the retry, with a checkpoint of 1 GB on two nodes.

It is compared with the program's own restart from a checkpoint that both nodes have, and with one plain copy.
"""

import argparse
import re
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import boto3
from bench import LAUNCHER, control, logs_of, require_rig, show, timed

RUN = "retry"
PROGRAMS = Path(__file__).with_name("retry_programs")
LAUNCH = (*LAUNCHER, f"--run={RUN}", "--num_workers=2", "--spot", f"--upload={PROGRAMS}")
SAY_BEGAN = "date '+began at %s.%N'"
COPY_SECONDS = 7
"""By then the next node has a copy of a new checkpoint."""


def times_of(event: str, attempt: int = 1) -> list[float]:
    texts = [log.read_text() for log in logs_of(RUN, attempt)]
    return [float(found) for text in texts for found in re.findall(rf"{event} at ([\d.]+)", text)]


def training(kill_after: object = "") -> str:
    """The retry deletes the checkpoint in the end, to spare the benchmark its download."""
    train = f'torchrun train.py "$LAUNCHER_CHECKPOINT_DIR" {kill_after}'
    return f'--command={SAY_BEGAN}; {train} && rm "$LAUNCHER_CHECKPOINT_DIR"/*'


def save_outside_the_job() -> None:
    timed(*LAUNCH, "--command=torchrun train.py ~/bare 0 || true")
    plain_copy(sender=0)


def plain_copy(sender: int) -> float:
    timed(*LAUNCH, "--telemetry=false", f"--command=python plain_copy.py ~/bare/checkpoint.pt {sender}")
    return max(times_of("copied")) - max(times_of("began"))


def bare_restart() -> float:
    timed(*LAUNCH, "--telemetry=false", f"--command={SAY_BEGAN}; torchrun train.py ~/bare")
    return max(times_of("resumed")) - max(times_of("began"))


def after_kill(seconds_after_save: float) -> float:
    """Run a job whose last rank is killed, and return when that was."""
    timed(*LAUNCH, training(seconds_after_save))
    return times_of("killed")[0]


def after_loss() -> float:
    """Run a job that loses the node which wrote the checkpoint, and return when that was."""
    listing = boto3.client("ec2").describe_instances(Filters=[{"Name": "instance-state-name", "Values": ["running"]}])
    instances = [instance for reservation in listing["Reservations"] for instance in reservation["Instances"]]
    first = next(instance["InstanceId"] for instance in instances if instance["AmiLaunchIndex"] == 0)
    began = time.time()
    with subprocess.Popen([*LAUNCH, "--quiet", training()], stdout=subprocess.DEVNULL) as launch:
        while launch.poll() is None and max(times_of("saved"), default=0) < began:
            time.sleep(0.2)
        time.sleep(COPY_SECONDS)
        lost = time.time()
        control("end", instance=first, reason="Server.SpotInstanceTermination")
        while launch.poll() is None and not times_of("saved", 2):
            time.sleep(0.2)
        launch.terminate()
    if not times_of("resumed", 2):
        sys.exit("The retry did not resume from the checkpoint.")
    return lost


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    require_rig()
    failures: dict[str, Callable[[], float]] = {
        "killed after the copy": partial(after_kill, COPY_SECONDS),
        "killed before the copy": partial(after_kill, 0),
        "lost node": after_loss,
    }
    samples, waits = defaultdict(list), defaultdict(list)
    save_outside_the_job()
    for _ in range(repeats):
        samples["plain copy"].append(plain_copy(sender=1))  # It also gives a new first node the file.
        for name, fail in failures.items():
            samples["bare restart"].append(bare_restart())
            failed = fail()
            samples[name].append(max(times_of("resumed", 2)) - failed)
            waits[name].append(max(times_of("began", 2)) - failed)
    show("Seconds until the program is started again", waits)
    show("Seconds to the end of the first step", samples, against=["bare restart"])
    restart, copy = median(samples["bare restart"]), median(samples["plain copy"])
    print(f"1.5 x restart + copy: {1.5 * restart + copy:.2f}; 1.5 x (restart + copy): {1.5 * (restart + copy):.2f}")
