"""How soon tasks are spawned: after the last node has booted, far away, and after a task has died."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import LAUNCHER, control, logs_of, require_rig, show, timed
from relay import MARK

NODES, REPEATS = 12, 3
ROUND_TRIP_SECONDS, BOOT_SECONDS = 0.08, 20
RULES = (f"priority 10 fwmark {MARK} table main", f"priority 11 ipproto tcp dport 22 table {MARK}")
ROUTE = f"local default dev lo src 198.18.0.1 table {MARK}"
SAY_TIME = "date +%s.%N"


@contextmanager
def ssh_through_relay() -> Iterator[subprocess.Popen[str]]:
    def ip(verb: str) -> None:
        lines = [*(f"rule {verb} {rule}" for rule in RULES), f"route {verb} {ROUTE}"]
        subprocess.run(["ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

    # By these rules, a node's sshd seems to answer from an address of our own.
    Path("/proc/sys/net/ipv4/conf/br0/accept_local").write_text("1")
    words = map(str, [sys.executable, Path(__file__).with_name("relay.py"), ROUND_TRIP_SECONDS, BOOT_SECONDS, NODES])
    with subprocess.Popen(list(words), stdout=subprocess.PIPE, text=True) as relay:
        assert relay.stdout and relay.stdout.readline()
        ip("add")
        try:
            yield relay
        finally:
            relay.terminate()
            ip("delete")


def spawn_times(run: str, attempt: int = 1) -> list[float]:
    return [float(log.read_text().split()[0]) for log in logs_of(run, attempt)]


def after_boot(run: str) -> tuple[float, float]:
    control("reset")
    with ssh_through_relay() as relay:
        timed(*LAUNCHER, f"--run={run}", f"--num_workers={NODES}", f"--command={SAY_TIME}")
        relay.terminate()
        last_sshd = max(map(float, relay.communicate()[0].split()))
    return min(spawn_times(run)) - last_sshd, max(spawn_times(run)) - last_sshd


def after_death(run: str) -> tuple[float, float]:
    control("reset")
    first_attempt = f"[ $RANK = 0 ] || sleep 600; sleep 5; {SAY_TIME}; kill -TERM $$"
    command = f"{SAY_TIME}; case $LAUNCHER_TASK_TOKEN in */attempt-1/*) {first_attempt} ;; esac"
    timed(*LAUNCHER, f"--run={run}", f"--num_workers={NODES}", f"--command={command}")
    death = float(logs_of(run)[0].read_text().split()[1])
    return min(spawn_times(run, 2)) - death, max(spawn_times(run, 2)) - death


if __name__ == "__main__":
    require_rig()
    for title, measure in [("the last sshd", after_boot), ("the death of a task", after_death)]:
        firsts, lasts = zip(*(measure(f"{measure.__name__}{repeat}") for repeat in range(REPEATS)), strict=True)
        show(f"{NODES} nodes, seconds from {title}", {"to the first task": firsts, "to the last task": lasts})
