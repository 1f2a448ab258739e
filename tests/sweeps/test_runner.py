import json
import shutil
import signal

import pytest

import launcher
from tests.helpers import ENDLESS, cli, eventually, finish, job_of, job_processes, log_containing, script, start_cli

USUAL = [["steps"], ["total"]]


def jobs(home):
    return sorted(path.name for path in home.glob("runs/*/2*"))


def assert_nothing_is_left(rig):
    assert (rig.instances("pending", "running", "stopping", "stopped"), rig.own_groups()) == ([], [])


@pytest.fixture
def file(tmp_path):
    def write(**content):
        (tmp_path / "study.yaml").write_text(json.dumps(content))
        return tmp_path / "study.yaml"

    return write


@pytest.mark.slow
def test_one_cluster_for_each_type_shrinks_as_the_sweep_goes(ec2, capsys):
    cells = [{"num_workers": 1}, {"num_workers": 2}, {"worker_type": "c5.large", "num_ps": 0}]
    results = launcher.sweep({"cells": cells})
    assert [(result.images_per_sec, result.hourly_cost) for result in results] == [
        (201, 1.137),
        (100.5, 0.611),
        (100.5, 0.085),
    ]
    large, small, other = ({node["id"] for node in result.nodes} for result in results)
    ended = [{value for key, value in call.items() if "InstanceId" in key} for call in ec2.calls("TerminateInstances")]
    assert ended == [large - small, small, other]
    assert_nothing_is_left(ec2)
    assert "left, $" in capsys.readouterr().err
    rows = launcher.report("sweep").rows
    assert [(row["system"], row["speedup"]) for row in rows] == [
        ("g4dn.xlarge (CPU)", 2),
        ("g4dn.xlarge (CPU)", 1),
        ("c5.large", None),
    ]
    assert rows[1]["dollars_per_million_images"] == pytest.approx(0.611 / 100.5 / 3600 * 1e6, rel=1e-5)


def test_a_failed_cell_is_recorded_and_only_what_is_missing_runs_again(local, file, home, tmp_path):
    unknown = ["only", "model", "ssd300", "exit", "ValueError: Invalid model name 'ssd300'"]
    flags = script({"worker/0": [["only", "model", "vgg16", "fit", 1], unknown, *USUAL]})
    common = {"num_ps": 0, "workload_args": flags}
    done = cli("sweep", file(model=["vgg16", "lenet", "ssd300"], **common), "--json")
    got = [
        (result["status"], result["images_per_sec"], (result["failure"] or {}).get("kind"))
        for result in json.loads(done.stdout)
    ]
    assert got == [("failed", None, "oom"), ("succeeded", 100.5, None), ("skipped", None, "no_such_model")]
    assert (done.returncode, launcher.status(provider="local")) == (1, [])

    path = file(model=["vgg16", "lenet", "alexnet"], **common)
    for settings, count in [
        ({"start_timeout": 99}, 4),
        ({"retry_failed": True}, 5),
        ({"fresh": True, "model": "lenet"}, 6),
    ]:
        launcher.sweep(path, **settings)
        assert len(jobs(home)) == count
    launcher.sweep(path)
    shutil.copytree(home / "sweeps/sweep-study", tmp_path / "elsewhere/copy")
    assert [row["status"] for row in launcher.report(tmp_path / "elsewhere/copy").rows] == [
        "failed",
        "succeeded",
        "succeeded",
    ]
    assert len(launcher.report(home).rows) == len(jobs(home)) == 6


@pytest.mark.slow
def test_a_killed_sweep_takes_over_its_job_and_its_nodes(ec2, telemetry, file, home):
    held = script({"worker/0": [["only", "model", "vgg16", "await_signal"], *USUAL]})
    path = file(model=["lenet", "vgg16", "alexnet"], num_ps=0, workload_args=held)
    process = start_cli("sweep", path)
    job = job_of(log_containing(home, "worker/0", "waiting for a signal"))
    with pytest.raises(launcher.RunBusy, match="running already"):
        launcher.sweep(path)
    process.kill()
    finish(process)
    max(job_processes(job)["worker/0"], key=lambda task: task.memory_info().rss).send_signal(signal.SIGUSR1)
    results = launcher.sweep(path)
    assert (sorted(result.job for result in results), results[1].job) == (jobs(home), job)
    assert ({result.status for result in results}, len(ec2.calls("RunInstances"))) == ({"succeeded"}, 1)
    assert_nothing_is_left(ec2)


def test_a_job_that_the_edited_file_no_longer_wants_is_cancelled(local, file, home):
    process = start_cli("sweep", file(num_workers=2, workload_args=script({"worker/0": ENDLESS})))
    job = job_of(log_containing(home, "worker/0", "images/sec"))
    process.kill()
    finish(process)
    assert [result.status for result in launcher.sweep(file(num_ps=0))] == ["succeeded"]
    assert (job_processes(job), launcher.status(provider="local")) == ({}, [])


@pytest.mark.parametrize("how", ["ctrl-c", "cancel"])
def test_a_sweep_that_is_stopped_ends_its_own_nodes_and_no_others(local, file, home, how):
    (earlier,) = launcher.launch(run="mine", num_ps=0).nodes
    process = start_cli("sweep", file(num_workers=[1, 2], run="mine", workload_args=script({"worker/0": ENDLESS})))
    job = job_of(log_containing(home, "worker/1", "images/sec"))
    if how == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        cli("cancel", "mine")
    done = finish(process)
    assert (done.returncode, "2 cells to go" in done.stderr, job_processes(job)) == (130, True, {})
    assert [node.id for node in launcher.status("mine")[0].nodes] == [earlier["id"]]


@pytest.mark.slow
def test_max_cost_ends_it_in_the_middle_of_a_cell(ec2, file, home):
    ec2.configure(prices={"g4dn.xlarge": "3600"})
    path = file(model=["lenet", "vgg16"], num_ps=0, workload_args=script({"worker/0": ENDLESS}))
    done = cli("sweep", path, "--max_cost=8")
    assert (done.returncode, "Stopped at --max_cost=8, with 2 cells to go" in done.stderr) == (1, True), done.stderr
    assert_nothing_is_left(ec2)
    assert json.loads((home / "sweeps/sweep-study/sweep.json").read_text())["cost"] >= 8
    launcher.sweep(path, max_cost=8)
    assert len(ec2.calls("RunInstances")) == 1


def test_a_cloud_error_leaves_a_cell_to_be_run_again(ec2):
    ec2.configure(faults=[{"action": "RunInstances", "code": "VcpuLimitExceeded"}])
    assert launcher.sweep({"num_ps": 0})[0].failure.kind == "cloud_error"
    ec2.configure(faults=[{"action": "TerminateInstances", "code": "OperationNotPermitted"}])
    with pytest.raises(launcher.CloudError, match=r"(?s)may still bill.*terminate --run=sweep"):
        launcher.sweep({"num_ps": 0})
    ec2.configure(faults=[])
    assert launcher.sweep({"num_ps": 0})[0].status == "succeeded"
    eventually(lambda: not ec2.instances())


def test_each_cell_announces_its_own_retries(local, capsys):
    flags = script({"worker/0": [["fit", 20], *USUAL]})
    launcher.sweep({"batch_size": 32, "halve_on_oom": True, "num_ps": 0, "repeats": 2, "workload_args": flags})
    assert capsys.readouterr().err.count("Attempt 1 failed") == 2


def test_the_batch_size_that_one_cell_found_serves_its_repeats(local):
    flags = script({"worker/0": [["fit", 20], *USUAL]})
    results = launcher.sweep({"batch_size": "auto", "num_ps": 0, "repeats": 2, "workload_args": flags})
    assert [(result.settings["batch_size"], result.attempts) for result in results] == [(16, 2), (16, 1)]
