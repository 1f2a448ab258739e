"""Leave a job and come back to it."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

import launcher
from tests.helpers import ENDLESS, cli, eventually, finish, job_of, job_processes, log_containing, script, start_cli

HELD = {"worker/0@1": [["steps"], ["await_signal"], ["steps"], ["total"]]}


def let_go(job, number=signal.SIGUSR1):
    """Let a held worker finish, or end it."""
    (worker,) = [process for process in job_processes(job)["worker/0"] if "python" in process.name()]
    worker.send_signal(number)


def abandon(home, *flags, once=lambda job: True):
    """Start a held job, kill its launcher, and return the job's name."""
    process = start_cli(*flags, "--", *script(HELD))
    log = log_containing(home, "worker/0", "waiting for a signal")
    eventually(lambda: once(job_of(log)))
    process.kill()
    finish(process)
    return job_of(log)


def elsewhere(home):
    return {"env": {**os.environ, "LAUNCHER_HOME": str(home / "another computer")}}


def read_until(process, text):
    assert any(text in line for line in process.stderr)


def test_detach_returns_once_the_tasks_run_and_supervision_goes_on(anywhere, home):
    done = cli("--detach", "--down", "--json", "--", *script(HELD))
    job = json.loads(done.stdout)["job"]
    assert (done.returncode, json.loads(done.stdout)["status"]) == (0, "running")
    assert (sorted(job_processes(job)), "attach default" in done.stderr) == (["ps/0", "worker/0"], True)
    log_containing(home, "worker/0", "waiting for a signal")
    let_go(job, signal.SIGKILL)
    eventually(lambda: not launcher.status("default", provider=anywhere))
    result = json.loads(cli("attach", "default", "--json").stdout)
    assert (result["job"], result["attempts"], result["images_per_sec"]) == (job, 2, 100.5)


def test_a_detached_launch_reports_what_fails_before_the_tasks_run(ec2):
    assert "no image" in cli("--detach", "--ami=ami-00000000").stderr
    ec2.configure(pending_seconds=600)
    process = start_cli("--detach")
    eventually(lambda: len(ec2.instances()) == 2)
    process.send_signal(signal.SIGINT)
    assert (finish(process).returncode, ec2.instances()) == (130, [])


@pytest.mark.slow
def test_python_can_detach_attach_and_cancel(local, home):
    result = launcher.launch(detach=True, workload_args=script(HELD))
    job = launcher.attach("default")
    log_containing(home, "worker/0", "waiting for a signal")
    let_go(job.id)
    assert list(job.logs(follow=True))[-1] == "total images/sec: 100.50"
    assert (result.status, job.wait().job, job.wait().status) == ("running", result.job, "succeeded")

    for find in (lambda started: started, lambda started: launcher.attach("default")):
        job = launcher.Cluster(detach=True).start(workload_args=script({"worker/0": [["escape"], *ENDLESS]}))
        eventually(lambda job=job: "images/sec" in "".join(job.logs()))  # Its child has escaped by then.
        assert find(job).cancel().status == "cancelled"
        assert not job_processes(job.id)


@pytest.mark.slow
def test_attach_takes_over_retries_and_carries_out_down(anywhere, home):
    job = abandon(home, "--down")
    process = start_cli("attach", "default", "--json")
    read_until(process, "Attempt 1 of 3")
    let_go(job, signal.SIGKILL)
    result = json.loads(finish(process).stdout)
    assert (result["job"], result["attempts"], result["images_per_sec"]) == (job, 2, 100.5)
    assert launcher.status(provider=anywhere) == []


@pytest.mark.slow
def test_another_computer_gets_the_logs_and_result_of_a_job_that_finished_alone(ec2, telemetry, home):
    def has_samples(job):
        logs = (ec2.job_folder(node, job).glob("attempt-1/telemetry_worker/*/log") for node in ec2.ids("worker"))
        return all(any(log.stat().st_size for log in own) for own in logs)

    job = abandon(home, "--num_workers=2", once=has_samples)
    let_go(job)
    eventually(lambda: sorted(job_processes(job)) == ["ps/0", "telemetry_ps/0"])
    assert "launched from another computer" in cli("status", **elsewhere(home)).stdout
    for computer in (elsewhere(home), {}):
        result = json.loads(cli("attach", "default", "--json", **computer).stdout)
        assert (result["status"], result["images_per_sec"], job_processes(job)) == ("succeeded", 201, {})
        assert "worker/1" in result["telemetry"]
        for task, node in zip(result["tasks"], result["nodes"], strict=True):
            on_node = ec2.job_folder(node["id"], job) / "attempt-1" / task["name"] / "log"
            assert Path(task["log"]).read_bytes() == on_node.read_bytes()
            assert ("another computer" in task["log"]) == bool(computer)


@pytest.mark.slow
def test_without_the_uploads_it_watches_but_does_not_retry(ec2, home, tmp_path):
    (tmp_path / "code.py").touch()
    job = abandon(home, f"--upload={tmp_path / 'code.py'}:code.py")
    let_go(job, signal.SIGKILL)
    done = cli("attach", "default", **elsewhere(home))
    assert (done.returncode, "not retried. Its uploads are not on this computer" in done.stderr) == (1, True)
    assert not job_processes(job)


def test_a_job_that_another_computer_supervises_is_only_watched(ec2, home):
    job = launcher.Cluster(down=True).start(workload_args=script(HELD))
    log_containing(home, "worker/0", "waiting for a signal")
    watcher = start_cli("attach", "default", **elsewhere(home))
    read_until(watcher, "Another launcher supervises")
    let_go(job.id)
    assert job.wait().attempts == 1
    done = finish(watcher)
    assert (done.returncode, "100.50 for the whole cluster" in done.stdout) == (0, True)


@pytest.mark.slow
def test_a_laptop_that_wakes_up_leaves_the_job_to_its_successor(ec2, home):
    sleeper = start_cli("--num_ps=0", "--down", "--", *script(HELD))
    job = job_of(log_containing(home, "worker/0", "waiting for a signal"))
    sleeper.send_signal(signal.SIGSTOP)
    lease = ec2.job_folder(ec2.ids("worker")[0], job).parents[1] / "lease"
    holder, pid, renewed = lease.read_text().split()
    lease.write_text(f"{holder} {pid} {int(renewed) - 60}\n")
    successor = start_cli("attach", "default", **elsewhere(home))
    read_until(successor, "Attempt 1 of 3")
    sleeper.send_signal(signal.SIGCONT)
    assert "Another launcher took over" in finish(sleeper).stderr
    let_go(job)
    assert (finish(successor).returncode, ec2.instances()) == (0, [])


def test_ctrl_c_in_attach_leaves_the_job_running(anywhere, home):
    job = abandon(home, "--down")
    before = job_processes(job)
    process = start_cli("attach", "default")
    read_until(process, "Attempt 1 of 3")
    process.send_signal(signal.SIGINT)
    done = finish(process)
    assert (done.returncode, "The job goes on" in done.stderr, job_processes(job)) == (130, True, before)


@pytest.mark.slow
def test_a_spot_node_that_was_lost_meanwhile_is_replaced(ec2, home):
    abandon(home, "--spot")
    ec2.control("end", instance=ec2.ids("ps")[0], reason="Server.SpotInstanceTermination")
    result = launcher.attach("default").wait()
    assert (result.attempts, result.retried[0].kind, len(ec2.instances())) == (2, "spot_interruption", 2)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGUSR1, "succeeded"), (signal.SIGKILL, "cancelled")])
def test_a_late_cancel_keeps_a_result_and_forbids_a_retry(ec2, home, number, status):
    job = abandon(home, "--num_ps=0")
    let_go(job, number)
    eventually(lambda: not job_processes(job))
    cli("cancel", "default", **elsewhere(home))
    result = json.loads(cli("attach", "default", "--json").stdout)
    assert (result["status"], result["attempts"]) == (status, 1)


@pytest.mark.slow
def test_a_job_that_was_interrupted_is_not_revived_from_another_computer(ec2, home):
    process = start_cli("--spot", "--wait_for_capacity=10", "--", *script(HELD))
    log_containing(home, "worker/0", "waiting for a signal")
    ec2.configure(faults=[{"action": "RunInstances", "code": "InsufficientInstanceCapacity"}])
    ec2.control("end", instance=ec2.ids("worker")[0], reason="Server.SpotInstanceTermination")
    read_until(process, "Waiting for capacity")
    process.send_signal(signal.SIGINT)
    finish(process)
    ec2.configure(faults=[])
    assert (cli("attach", "default", **elsewhere(home)).returncode, ec2.ids("worker")) == (130, [])


@pytest.mark.slow
def test_down_on_another_computer_saves_a_job_that_finished_alone(ec2, home):
    job = abandon(home, "--num_ps=0")
    let_go(job)
    eventually(lambda: not job_processes(job))
    assert cli("--num_ps=0", "--down", **elsewhere(home)).returncode == 0
    assert (
        json.loads((home / f"another computer/runs/default/{job}/result.json").read_text())["images_per_sec"] == 100.5
    )


@pytest.mark.slow
def test_it_fetches_what_an_earlier_job_left_on_a_stopped_node(ec2, home):
    job = abandon(home)
    (ps,) = ec2.ids("ps")
    ec2.client.stop_instances(InstanceIds=[ps])
    let_go(job, signal.SIGKILL)
    launcher.launch(num_ps=0)
    ec2.configure(faults=[{"action": "StartInstances", "code": "InsufficientInstanceCapacity", "times": 1}])
    assert [launcher.attach("default").wait().billing_nodes for _ in range(2)] == [1, 2]
    on_node = ec2.job_folder(ps, job) / "attempt-1/ps/0/log"
    assert (home / f"runs/default/{job}/attempt-1/ps/0.log").read_bytes() == on_node.read_bytes()
    launcher.launch(num_ps=0, down=True)
    assert "billing" not in cli("attach", "default").stderr


@pytest.mark.slow
def test_it_fetches_from_a_stopped_node_that_down_has_kept(ec2, home):
    job = abandon(home)
    (ps,) = ec2.ids("ps")
    ec2.client.stop_instances(InstanceIds=[ps])
    let_go(job, signal.SIGKILL)
    with pytest.raises(launcher.CloudError, match=r"only copy.*\n  ps/0 \(i-\w+, stopp"):
        launcher.launch(num_ps=0, down=True)
    assert [node.id for node in launcher.status("default")[0].nodes] == [ps]
    attached = cli("attach", "default", "--json")
    assert json.loads(attached.stdout)["job"] == job, attached.stderr
    on_node = ec2.job_folder(ps, job) / "attempt-1/ps/0/log"
    assert (home / f"runs/default/{job}/attempt-1/ps/0.log").read_bytes() == on_node.read_bytes()
    assert [node.id for node in launcher.terminate(run="default")] == [ps]


@pytest.mark.slow
def test_the_time_between_a_jobs_end_and_its_takeover_is_not_its_cost(ec2, telemetry, home):
    ec2.configure(prices={"g4dn.xlarge": "3000", "c5.large": "600"})  # A dollar a second.
    began = time.time()
    job = abandon(home)
    ec2.client.terminate_instances(InstanceIds=ec2.ids("worker"))
    worked = time.time() - began
    samples = ec2.job_folder(ec2.ids("ps")[0], job) / "attempt-1/telemetry_ps/0/log"
    eventually(lambda: samples.exists() and samples.stat().st_mtime > began + worked + 3)  # The sampler goes on.
    assert 0 < json.loads(cli("attach", "default", "--json").stdout)["cost"] < worked


@pytest.mark.slow
def test_it_finishes_a_down_that_an_unreachable_node_held_up(ec2, home):
    job = launcher.Cluster(down=True).up().start(start_timeout=8, workload_args=script(HELD))
    log_containing(home, "worker/0", "waiting for a signal")
    (ps,) = ec2.ids("ps")
    keys = ec2.folder / ps / "authorized_keys"
    admitted = keys.read_text()
    keys.write_text("")
    ec2.control("drop_connections", instance=ps)
    let_go(job.id)
    with pytest.raises(launcher.CloudError, match="only copy"):
        job.wait()
    keys.write_text(admitted)
    assert (launcher.attach("default").wait().images_per_sec, ec2.instances()) == (100.5, [])


@pytest.mark.slow
def test_the_first_computer_learns_of_a_retry_that_another_made(ec2, home):
    job = abandon(home, "--num_ps=0")
    let_go(job, signal.SIGKILL)
    assert cli("attach", "default", **elsewhere(home)).returncode == 0
    launcher.terminate(run="default")
    result = launcher.attach("default").wait()
    assert (result.attempts, Path(result.tasks[0].log).read_text().endswith("100.50\n")) == (2, True)


def test_nodes_are_not_started_for_a_job_that_never_began(ec2):
    process = start_cli("--num_ps=0")
    ec2.configure(faults=[{"action": "RunInstances", "after": True, "signal": 9, "pid": process.pid}])
    finish(process)
    ec2.client.stop_instances(InstanceIds=ec2.ids("worker"))
    done = cli("attach", "default")
    assert (done.returncode, "left before any task began" in done.stderr, ec2.instances()) == (3, True, [])


def test_it_says_when_there_is_nothing_to_attach_to(ec2, home):
    with pytest.raises(launcher.SettingsError, match="You have no run default"):
        launcher.attach("default")
    launcher.Cluster().up()
    with pytest.raises(launcher.SettingsError, match="No job has begun"):
        launcher.attach("default")
    abandon(home)
    with pytest.raises(launcher.SettingsError, match="You have no run default in us-west-2"):
        launcher.attach("default", region="us-west-2")
    ec2.client.terminate_instances(InstanceIds=[instance["InstanceId"] for instance in ec2.instances()])
    done = cli("attach", "default")
    assert (done.returncode, "its result did not reach this computer" in done.stderr) == (3, True)
