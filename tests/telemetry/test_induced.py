"""Real programs, with real faults."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import launcher
from launcher.jobs import sidecars
from tests.helpers import eventually, job_processes, log_containing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("telemetry"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs /proc"),
]
ENDLESS = {"num_batches": 10**6, "sample_seconds": 0.5, "workload_args": "--display_every=1"}
SLOW_LOADER = """import os, time
def load_batch(): time.sleep(0.09 * int(os.environ["RANK"]))
while True:
    load_batch()
    time.sleep(0.1 - 0.09 * int(os.environ["RANK"]))
    print(10, "images/sec", flush=True)
"""


@pytest.fixture(autouse=True)
def fresh_samples(monkeypatch):
    """Or those from before the fault would arrive after it, and be counted."""
    monkeypatch.setattr(sidecars, "FETCH_SECONDS", 0.3)


def kinds(result):
    return [(finding.kind, finding.subject) for finding in result.findings]


def await_samples(home, node, reading, count):
    """That many more, and then a step, so that they lie among the timed steps."""
    for log, text, more in [(f"telemetry_{node}", f'"{reading}"', count), ("worker/0", "images/sec", 1)]:
        (path,) = home.glob(f"runs/*/*/attempt-1/{log}.log")
        wanted = path.read_text().count(text) + more
        eventually(lambda: path.read_text().count(text) >= wanted, 200)  # noqa: B023


@pytest.mark.timeout(600)
def test_a_starved_worker_is_named(home):
    job = launcher.Cluster(provider="local", num_workers=2).start(**ENDLESS)
    log_containing(home, "worker/0", "Done warm up")
    hog = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    try:
        # It gets what the hog leaves of one core, whatever else this machine is doing.
        core = {max(os.sched_getaffinity(0))}
        os.sched_setaffinity(hog.pid, core)
        victim = max(job_processes(job.id)["worker/1"], key=lambda process: process.num_threads())
        with suppress(FileNotFoundError):
            Path(f"/proc/{victim.pid}/autogroup").write_text("19")
        for thread in victim.threads():
            os.sched_setaffinity(thread.id, core)
            os.setpriority(os.PRIO_PROCESS, thread.id, 19)
        await_samples(home, "worker/1", "tasks", 8)
    finally:
        hog.kill()
        hog.wait()
    result = job.cancel()
    assert kinds(result) == [("straggler", "worker/1")]
    assert "for a core" in result.findings[0].message


def test_a_slow_loader_is_named_from_sampled_stacks(home, tmp_path):
    (tmp_path / "train.py").write_text(SLOW_LOADER)
    cluster = launcher.Cluster(provider="local", num_workers=2)
    job = cluster.start(command=f"python {tmp_path}/train.py", metric=r"(\d+) images/sec", metric_scope="worker")
    for node in ("worker/0", "worker/1"):
        log_containing(home, f"telemetry_{node}", '"stacks"')
    for node in ("worker/0", "worker/1"):
        await_samples(home, node, "tasks", 3)
    assert kinds(job.cancel()) == [("slow_input", "worker/1")]


@pytest.mark.namespaces
def test_a_slow_link_to_the_ps_is_named(plain_ec2, home):
    job = launcher.Cluster(workload="cnn").start(**ENDLESS)
    log_containing(home, "worker/0", "Done warm up")
    link = f"v{plain_ec2.ids('ps')[0][-14:]}"
    subprocess.run(f"tc qdisc add dev {link} root tbf rate 5mbit burst 32k latency 200ms".split(), check=True)
    for node in ("ps/0", "worker/0"):
        await_samples(home, node, "queues", 8)
    assert kinds(job.cancel()) == [("ps_network", "ps/0")]
