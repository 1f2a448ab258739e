"""What supervising costs: the delay of a log line, the rate of a flood, and the load of quiet nodes."""

import argparse
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import quantiles

import boto3
import psutil
from bench import LAUNCHER, control, logs_of, peak_megabytes, require_rig, show, timed

REPEATS = 3
GIGABYTE = 10**9
WATCHED_SECONDS = 30
LINE = "2026-01-01 12:00:00,000 INFO [loader] Read 4096 records from the shard train-00017.tar in 0.031 sec"


@contextmanager
def running(run: str, nodes: int, command: str) -> Iterator[psutil.Popen]:
    """Once every task has begun."""
    words = [*LAUNCHER, f"--run={run}", f"--num_workers={nodes}", f"--command=echo; {command}"]
    with psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        while sum(bool(log.stat().st_size) for log in logs_of(run)) < nodes:
            assert launcher.poll() is None, f"the launch of {run} failed"
            time.sleep(0.01 * nodes)
        try:
            yield launcher
        finally:
            launcher.kill()
    control("reset")


def delay(nodes: int = 64) -> None:
    """Each task prints the time twice a second. The local files are looked at every 5 ms."""
    ticking = "exec 3<> <(:); while :; do echo $EPOCHREALTIME; read -t 0.5 -u 3 || :; done"
    with running("delay", nodes, ticking), ExitStack() as stack:
        time.sleep(20)  # Until then, the sidecars of all nodes are starting on the same cores.
        logs = [stack.enter_context(path.open("rb", buffering=0)) for path in logs_of("delay")]
        for log in logs:
            log.read()
        delays: list[float] = []
        end = time.time() + WATCHED_SECONDS
        while time.time() < end:
            for log in logs:
                delays += [(time.time() - float(line)) * 1000 for line in log.read(4096).split()]
            time.sleep(0.005)
    percentiles = quantiles(delays, n=100)
    print(
        f"{nodes} nodes, {len(delays)} lines: median {percentiles[49]:.0f} ms, 99th percentile {percentiles[98]:.0f} ms"
    )


def volume() -> None:
    """A gigabyte of 100-byte lines, which a task prints from a file on its node."""
    timed(*LAUNCHER, "--run=volume", f"--command=yes '{LINE}' | head -c {GIGABYTE} >~/flood; sync")
    (reservation,) = boto3.client("ec2").describe_instances()["Reservations"]
    ssh = ["ssh", "-F/dev/null", f"-i{os.environ['SSH_KEY_PATH']}", "-oStrictHostKeyChecking=no", "-oLogLevel=ERROR"]
    ssh += ["-oUserKnownHostsFile=/dev/null", f"ubuntu@{reservation['Instances'][0]['PublicIpAddress']}"]
    copy, samples = Path(os.environ["LAUNCHER_HOME"], "copy"), defaultdict(list)
    for _ in range(REPEATS):
        shutil.rmtree(Path(os.environ["LAUNCHER_HOME"], "runs/volume"))
        subprocess.run([*ssh, "rm -f .launcher-node/*/*/jobs/*/*/worker/0/log; sync"], check=True)
        with copy.open("wb") as sink, subprocess.Popen([*ssh, "echo; cat flood"], stdout=sink):
            samples["ssh cat"].append(megabytes_per_second(copy))
        copy.unlink()
        words = [*LAUNCHER, "--run=volume", "--command=echo; sleep 1; cat ~/flood; sleep 1"]
        with psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
            while not logs_of("volume"):
                time.sleep(0.05)
            samples["launcher"].append(megabytes_per_second(logs_of("volume")[0]))
            samples["memory"].append(peak_megabytes(launcher))
    control("reset")
    memory = samples.pop("memory")
    show("1 GB of log, MB/s", samples, ["ssh cat"])
    show("1 GB of log, peak MB", {"launcher": memory})


def megabytes_per_second(path: Path) -> float:
    """From the flood's first byte in the file to its last."""
    moments = []
    for size in (1, GIGABYTE):
        while path.stat().st_size <= size:
            time.sleep(0.005)
        moments.append(time.monotonic())
    return GIGABYTE / 1e6 / (moments[1] - moments[0])


def quiet(nodes: int = 256) -> None:
    with running("quiet", nodes, "sleep 3600") as launcher:
        time.sleep(10)
        spent = sum(launcher.cpu_times()[:2])
        time.sleep(2 * WATCHED_SECONDS)
        share = (sum(launcher.cpu_times()[:2]) - spent) / (2 * WATCHED_SECONDS)
        print(f"{nodes} quiet nodes: {share:.1%} of a core, peak {peak_megabytes(launcher):.0f} MB")


if __name__ == "__main__":
    measures: dict[str, Callable[[], None]] = {"delay": delay, "volume": volume, "quiet": quiet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=measures)
    only = parser.parse_args().only
    require_rig()
    for name in [only] if only else measures:
        measures[name]()
