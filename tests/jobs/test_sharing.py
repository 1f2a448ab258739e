"""One job at a time on a run, whatever becomes of its launcher."""

import json
import os
import signal
import threading

import pytest

import launcher
from launcher.concurrency import Interrupted
from launcher.jobs.fleet import Fleet
from tests.helpers import ENDLESS, cli, eventually, finish, job_of, job_processes, log_containing, script, start_cli


def abandoned_job(home, worker, *flags, last_line="images/sec"):
    """Start a job, kill its launcher, and return worker 0's log."""
    process = start_cli(*flags, "--", *script({"worker/0": worker}))
    log = log_containing(home, "worker/0", last_line)
    process.kill()
    finish(process)
    return log


def finished_alone(home, *flags):
    """Return worker 0's log of a job whose worker finished after its launcher was killed."""
    log = abandoned_job(home, [["steps"], ["await_signal"], ["total"]], *flags, last_line="waiting for a signal")
    (worker,) = [process for process in job_processes(job_of(log))["worker/0"] if "python" in process.name()]
    worker.send_signal(signal.SIGUSR1)
    eventually(lambda: "worker/0" not in job_processes(job_of(log)))
    return log


def test_a_busy_run_is_left_alone(anywhere, home):
    job = launcher.Cluster().start(workload_args=script({"worker/0": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    before = job_processes(job.id)
    with pytest.raises(launcher.RunBusy, match=f"busy with job {job.id}"):
        launcher.launch(num_workers=3, down=True)
    (status,) = launcher.status("default")
    assert (len(status.nodes), status.job.job, status.supervised) == (2, job.id, True)
    assert job_processes(job.id) == before
    job.cancel()
    assert launcher.launch().status == "succeeded"


def test_an_interrupt_while_the_lease_is_being_taken_leaves_the_run_free(local, monkeypatch):
    launcher.Cluster().up()
    plan = launcher.plan()
    fleet = Fleet(plan)
    open_shell = plan.provider.shell
    closed = threading.Event()

    def late_shell(*arguments):
        plan.interrupt.set()
        if threading.current_thread() is not threading.main_thread():
            closed.wait()
        return open_shell(*arguments)

    monkeypatch.setattr(plan.provider, "shell", late_shell)
    before = set(threading.enumerate())
    with pytest.raises(Interrupted):
        fleet.bring_up("interrupted")
    fleet.close()
    closed.set()
    eventually(lambda: set(threading.enumerate()) <= before)  # None goes on renewing a lease.
    assert launcher.launch().status == "succeeded"


def test_of_two_launches_on_the_same_nodes_one_wins(anywhere):
    cluster = launcher.Cluster(num_workers=3).up()
    jobs = [cluster.start(workload_args=script({"worker/0": ENDLESS})) for _ in range(2)]
    winner = eventually(lambda: next((job for job in jobs if any("images/sec" in line for line in job.logs())), None))
    jobs.remove(winner)
    with pytest.raises(launcher.RunBusy):
        jobs[0].wait()
    assert winner.cancel().attempts == 1


@pytest.mark.slow
def test_a_job_outlives_its_launcher_until_it_is_cancelled(anywhere, home):
    log = abandoned_job(home, ENDLESS)
    fetched = log.stat().st_size
    refused = cli()
    assert refused.returncode == 3
    assert "has gone, but its tasks still run" in refused.stderr
    assert "its launcher has gone" in cli("status").stdout

    assert f"Cancelled job {job_of(log)}" in cli("cancel", "default").stdout
    assert not job_processes(job_of(log))
    record = json.loads((log.parents[2] / "result.json").read_text())
    assert (record["status"], record["tasks"][0]["log_complete"]) == ("cancelled", True)
    assert log.stat().st_size > fetched
    assert "no job to cancel" in cli("cancel", "default").stdout


@pytest.mark.slow
def test_the_next_launch_clears_a_leftover_ps_and_logs_fetches_the_rest(anywhere, home):
    job = job_of(finished_alone(home))
    eventually(lambda: list(job_processes(job)) == ["ps/0"])
    assert cli("logs", "default").stdout.endswith("total images/sec: 100.50\n")
    assert launcher.launch().status == "succeeded"
    assert not job_processes(job)


@pytest.mark.parametrize("command", [["cancel", "default"], ["terminate", "--run=default", "--yes"]])
def test_a_job_ended_from_outside_is_not_retried(anywhere, home, command):
    process = start_cli("--json", "--", *script({"worker/0": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    elsewhere = {"LAUNCHER_HOME": str(home / "another computer")} if anywhere == "ec2" else {}
    assert cli(*command, env={**os.environ, **elsewhere}).returncode == 0
    done = finish(process)
    result = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["attempts"]) == (130, "cancelled", 1)
    assert not job_processes(result["job"])


def test_a_smaller_launch_clears_all_nodes_and_fetches_the_earlier_logs(anywhere, home):
    log = finished_alone(home, "--num_ps=2")
    launcher.launch()
    assert not job_processes(job_of(log))
    assert log.read_text().endswith("total images/sec: 100.50\n")
    assert json.loads((log.parents[2] / "result.json").read_text())["images_per_sec"] == 100.5


@pytest.mark.slow
def test_terminate_fetches_the_logs_of_the_job_on_those_nodes(ec2, local, home):
    log = finished_alone(home, "--provider=ec2", "--benchmarks_dir=~/git0/benchmarks")
    launcher.launch(num_workers=2)
    launcher.terminate(run="default")
    assert log.read_text().endswith("total images/sec: 100.50\n")
    assert cli("logs", "default", "--provider=ec2").stdout == log.read_text()


def test_cancel_reaches_a_job_that_still_waits_for_its_nodes(ec2):
    ec2.configure(pending_seconds=600)
    job = launcher.Cluster().start()
    eventually(lambda: len(ec2.instances("pending")) == 2)
    done = cli("cancel", "default")
    assert (done.returncode, done.stdout, ec2.instances()) == (0, f"Cancelled job {job.id}.\n", [])
    with pytest.raises(launcher.JobFailed, match="cancelled"):
        job.wait()
