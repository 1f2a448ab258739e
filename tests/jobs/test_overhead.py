"""What a job costs its nodes and the launcher, and that the savings lose nothing."""

import json
import os
import shlex
import sys
import threading

import pytest

import launcher
from tests.helpers import eventually, install_program, job_processes, log_containing

SPARE_THREADS = 12


@pytest.fixture
def starts(local, tmp_path, monkeypatch):
    """The job's Python notes each start. Returns a function that gives the programs started so far."""
    log = tmp_path / "starts"
    log.touch()
    note = f'echo "${{3##*/}}" >>{shlex.quote(str(log))}'
    install_program(tmp_path, "python", f'echo A banner; {note}; exec {sys.executable} "$@"')
    monkeypatch.setenv("LAUNCHER_PYTHON", str(tmp_path / "python"))
    return lambda: log.read_text().split()


def test_the_hardware_is_described_once_for_each_boot(starts, home):
    first, second = (launcher.launch(command="true") for _ in range(2))
    assert (starts(), second.hardware) == (["hardware.py"], first.hardware)
    assert first.hardware["worker/0"]["cores"] == len(os.sched_getaffinity(0))
    (memory,) = home.glob("local/*/.launcher-node/v1/*/hardware")
    memory.write_text("another-boot" + memory.read_text())
    assert launcher.launch(command="true").hardware == first.hardware
    assert starts() == ["hardware.py"] * 2


def test_a_short_job_starts_no_sidecar(local, telemetry, home, monkeypatch):
    monkeypatch.setattr("launcher.jobs.attempt.SIDECAR_DELAY_SECONDS", 600)  # However busy this machine is.
    result = launcher.launch(command="true", num_workers=2, sample_seconds=600)
    started = {path.parents[1].name for path in home.glob("local/*/.launcher-node/v1/*/jobs/*/attempt-1/*/*/pid")}
    assert (started, [task.log_complete for task in result.tasks]) == ({"worker"}, [True, True])


def test_a_node_whose_task_has_ended_still_gets_its_sidecars(local, home):
    job = launcher.Cluster().start(command='[ "$RANK" = 1 ] || sleep 600', num_workers=2)
    eventually(lambda: {"checkpoints_worker/0", "checkpoints_worker/1"} <= job_processes(job.id).keys())
    job.cancel()


@pytest.mark.slow
def test_one_node_gets_the_final_record_and_all_know_the_outcome(ec2, telemetry, home, monkeypatch):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(command="sleep 3; exit 3", num_workers=3)
    result = raised.value.result
    folders = [ec2.job_folder(node["id"], result.job) for node in result.nodes]
    statuses = [json.loads((folder / "job.json").read_text())["status"] for folder in folders]
    assert statuses == ["failed", "running", "running"]

    def attach_from(computer):
        monkeypatch.setenv("LAUNCHER_HOME", str(home / computer))
        with pytest.raises(launcher.JobFailed) as raised:
            launcher.attach("default").wait()
        return raised.value.result

    seen = attach_from("second")
    assert (seen.failure, seen.telemetry, seen.cost) == (result.failure, result.telemetry, result.cost)
    ec2.client.terminate_instances(InstanceIds=[result.nodes[0]["id"]])
    seen = attach_from("third")
    assert (seen.failure, seen.attempts, len(ec2.calls("RunInstances"))) == (result.failure, 1, 1)


@pytest.mark.slow
def test_a_quiet_node_needs_two_threads(ec2, telemetry, home):
    before = threading.active_count()
    job = launcher.Cluster().start(command="echo up; sleep 600", num_workers=8)
    log_containing(home, "worker/7", "up")
    eventually(lambda: threading.active_count() <= before + 2 * 8 + SPARE_THREADS)
    job.cancel()
