"""A job whose node is taken, stopped, restarted or cut off."""

import time
from datetime import timedelta

import pytest

import launcher
from launcher.jobs.attempt import Attempt
from launcher.providers.ec2 import instances
from tests.helpers import ENDLESS, eventually, job_processes, log_containing, script

SPOT = "Server.SpotInstanceTermination"


def start(endless_attempts, **settings):
    tasks = {f"worker/0@{attempt + 1}": ENDLESS for attempt in range(endless_attempts)}
    return launcher.Cluster(**settings).start(workload_args=script(tasks))


def end_during(ec2, home, attempt, role, **how):
    log_containing(home, "worker/0", "images/sec", attempt)
    (victim,) = ec2.ids(role)
    ec2.control("end", instance=victim, **how)
    return victim


@pytest.mark.slow
@pytest.mark.parametrize("role", ["worker", "ps"])
def test_a_node_that_aws_took_is_replaced(ec2, home, role):
    job = start(1, down=True)
    log_containing(home, "worker/0", "images/sec")
    before = {instance["InstanceId"] for instance in ec2.instances()}
    victim = end_during(ec2, home, 1, role, reason="Server.InternalError")
    result = job.wait()
    assert (result.attempts, result.images_per_sec, result.retried[0].kind) == (2, 100.5, "node_reclaimed")
    assert before - {node["id"] for node in result.nodes} == {victim}
    assert (len(ec2.instances("terminated")), ec2.instances(), ec2.own_groups()) == (3, [], [])


@pytest.mark.slow
def test_a_node_that_aws_stopped_is_started_again_and_gives_up_its_log(ec2, home):
    job = start(1)
    victim = end_during(ec2, home, 1, "worker", reason="Server.ScheduledStop", state="stopped")
    assert job.wait().nodes[0]["id"] == victim
    on_node = ec2.job_folder(victim, job.id) / "attempt-1/worker/0/log"
    assert log_containing(home, "worker/0", "images/sec").read_bytes() == on_node.read_bytes()


@pytest.mark.slow
def test_a_node_that_aws_stops_as_the_tasks_end_gives_up_its_samples(ec2, home, telemetry, monkeypatch):
    def stop_too_late(attempt):
        ec2.control("end", instance=ec2.ids("worker")[0], reason="Server.ScheduledStop", state="stopped")
        ec2.control("advance")
        return real_stop(attempt)

    real_stop = Attempt._stop
    monkeypatch.setattr(Attempt, "_stop", stop_too_late)
    result = launcher.launch(num_ps=0, workload_args=script({"worker/0": [["await_sampler"], ["steps"], ["total"]]}))
    on_node = ec2.job_folder(result.nodes[0]["id"], result.job) / "attempt-1/telemetry_worker/0/log"
    samples = on_node.read_bytes()
    launcher.terminate()
    assert samples
    assert (home / f"runs/default/{result.job}/attempt-1/telemetry_worker/0.log").read_bytes() == samples
    assert (result.images_per_sec, ec2.instances()) == (100.5, [])


@pytest.mark.slow
def test_spot_interruptions_have_a_budget_of_their_own(ec2, home):
    job = start(3, spot=True, max_attempts=1, max_interruptions=2)
    for attempt in (1, 2, 3):
        log_containing(home, "worker/0", "images/sec", attempt)
        ec2.configure(faults=[{"action": "RunInstances", "code": "MaxSpotInstanceCountExceeded", "times": 1}])
        end_during(ec2, home, attempt, "ps", reason=SPOT)
    with pytest.raises(launcher.CloudError, match=SPOT) as raised:
        job.wait()
    result = raised.value.result
    assert (result.attempts, result.failure.kind, result.billing_nodes) == (3, "spot_interruption", 1)
    assert not job_processes(job.id)


def test_a_persons_choice_beats_an_interruption_at_the_same_time(ec2, home):
    job = start(1, spot=True)
    end_during(ec2, home, 1, "ps", reason=SPOT)
    end_during(ec2, home, 1, "worker", reason="Client.UserInitiatedShutdown")
    with pytest.raises(launcher.CloudError, match="UserInitiatedShutdown") as raised:
        job.wait()
    assert (ec2.instances(), raised.value.result.hourly_cost, raised.value.result.cost > 0) == ([], 0.5, True)


def test_a_node_that_ec2_has_forgotten_is_not_waited_for(ec2, home, monkeypatch):
    job = start(1, num_ps=0)
    log_containing(home, "worker/0", "images/sec")
    monkeypatch.setattr(instances, "STILL_LISTED", timedelta(0))
    ec2.control("reset")
    with pytest.raises(launcher.CloudError, match="EC2 no longer lists it"):
        job.wait()


@pytest.mark.slow
def test_leaving_a_cluster_ends_what_a_detached_job_replaced(ec2, home):
    with launcher.Cluster(spot=True) as cluster:
        job = cluster.start(detach=True, workload_args=script({"worker/0@1": ENDLESS}))
        end_during(ec2, home, 1, "ps", reason=SPOT)
        assert job.wait().attempts == 2
    assert not ec2.instances()


@pytest.mark.slow
def test_a_replacement_that_cannot_be_had_still_honours_down(ec2, home):
    job = start(1, spot=True, down=True)
    log_containing(home, "worker/0", "images/sec")
    ec2.configure(faults=[{"action": "RunInstances", "code": "InsufficientInstanceCapacity", "status": 500}])
    end_during(ec2, home, 1, "ps", reason=SPOT)
    with pytest.raises(launcher.CloudError, match="no capacity"):
        job.wait()
    assert (ec2.instances(), ec2.own_groups()) == ([], [])


def test_a_reboot_costs_an_attempt(ec2, home):
    job = start(1)
    log_containing(home, "worker/0", "images/sec")
    ec2.control("reboot", instance=ec2.ids("worker")[0])
    result = job.wait()
    assert (result.attempts, "vanished" in result.retried[0].message, len(ec2.instances())) == (2, True, 2)


@pytest.mark.namespaces
@pytest.mark.slow
def test_a_link_that_goes_silent_costs_no_attempt_and_no_byte(ec2, home, quick_links):
    tasks = {"worker/0": [["steps", 80, 0.1], ["total"]]}
    job = launcher.Cluster(num_ps=0, stall_timeout=2).start(workload_args=script(tasks))
    log = log_containing(home, "worker/0", "images/sec")
    (node,) = ec2.ids("worker")
    asked = len(ec2.calls("DescribeInstances"))
    ec2.control("set_link", instance=node, up=False)
    eventually(lambda: len(ec2.calls("DescribeInstances")) > asked)
    time.sleep(1)  # The outage must outlast the stall timeout.
    ec2.control("set_link", instance=node, up=True)
    assert job.wait().attempts == 1
    assert log.read_bytes() == (ec2.job_folder(node, job.id) / "attempt-1/worker/0/log").read_bytes()


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_computer_that_is_offline_waits_beyond_every_time_out(ec2, home, quick_links):
    tasks = {"worker/0": [["steps", 20, 0.1], ["total"]]}
    job = launcher.Cluster(num_ps=0).up().start(start_timeout=8, workload_args=script(tasks))
    log_containing(home, "worker/0", "images/sec")
    (node,) = ec2.ids("worker")
    ec2.configure(faults=[{"hang_up": True}])
    ec2.control("set_link", instance=node, up=False)
    time.sleep(14)  # The outage must outlast the start timeout and every connection's.
    ec2.configure(faults=[])
    ec2.control("set_link", instance=node, up=True)
    assert job.wait().images_per_sec == 100.5
