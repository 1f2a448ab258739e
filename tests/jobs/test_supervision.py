"""How jobs are judged and retried. The tasks are the stand-in's, the processes and sockets real."""

import json
import re
import time
from pathlib import Path

import pytest

import launcher
from launcher.types import FAILURE_KINDS
from tests.helpers import ENDLESS, REPOSITORY, eventually, job_processes, kill_at_once, log_containing, script, started

ENDPOINT = "tensorflow.python.framework.errors_impl.UnavailableError: Endpoint read failed"


def fails(tasks, **settings):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(num_workers=2, workload_args=script(tasks), **settings)
    result = raised.value.result
    assert (result.status, result.images_per_sec) == ("failed", None)
    assert not job_processes(result.job)
    return result


@pytest.mark.slow
def test_a_job_succeeds_and_its_ps_are_stopped(anywhere, home):
    late_ps = {"ps/1": [["sleep", 1], ["escape"], ["serve"]]}
    result = launcher.launch(num_workers=2, num_ps=2, workload_args=script(late_ps))
    assert (result.status, result.attempts, result.images_per_sec, result.failure) == ("succeeded", 1, 201, None)
    assert [(task.name, task.exit_code, task.images_per_sec) for task in result.tasks] == [
        ("worker/0", 0, 100),
        ("worker/1", 0, 101),
        ("ps/0", None, None),
        ("ps/1", None, None),
    ]
    folder = home / "runs/default" / result.job
    assert result.tasks[3].log == str(folder / "attempt-1/ps/1.log")
    assert Path(result.tasks[3].log).read_text().endswith("Running parameter server 1\n")
    assert json.loads((folder / "result.json").read_text()) == result.to_dict()
    assert not job_processes(result.job)


def test_a_controller_gives_the_result(anywhere):
    result = launcher.launch(num_workers=2, variable_update="distributed_all_reduce")
    assert {task.name: task.images_per_sec for task in result.tasks} == {
        "controller/0": 100,
        "worker/0": None,
        "worker/1": None,
    }
    assert (result.images_per_sec, len(result.nodes)) == (100, 2)


@pytest.mark.parametrize(
    ("first_attempt", "kind", "task"),
    [
        ({"worker/1@1": [["say", ENDPOINT], ["exit", 1]]}, "retryable_endpoint_failure", "worker/1"),
        ({"worker/1@1": [["steps"], ["say", ENDPOINT], ["hang"]]}, "retryable_endpoint_failure", "worker/1"),
        ({"worker/0@1": [["say", ENDPOINT], ["hang"]], "worker/1@1": [["die"]]}, "task_died", "worker/1"),
        ({"ps/0@1": [["say", "UnknownError: Could not start gRPC server"], ["exit", 1]]}, "port_in_use", "ps/0"),
        ({"ps/0@1": [["exit", 0]]}, "task_died", "ps/0"),
    ],
)
def test_a_transient_failure_is_retried(local, first_attempt, kind, task):
    result = launcher.launch(num_workers=2, workload_args=script(first_attempt))
    assert (result.status, result.attempts, result.images_per_sec) == ("succeeded", 2, 201)
    assert [(failure.kind, failure.task) for failure in result.retried] == [(kind, task)]
    assert not job_processes(result.job)


@pytest.mark.slow
def test_retries_back_off_and_end(local, capsys):
    result = fails({"worker/0": [["say", ENDPOINT], ["exit", 1]]})
    assert (result.attempts, result.failure.kind, result.failure.lines) == (
        3,
        "retryable_endpoint_failure",
        (ENDPOINT,),
    )
    shown = capsys.readouterr().err
    assert shown.index("Retrying now") < shown.index("Retrying in 2 s")


@pytest.mark.parametrize(
    ("tasks", "kind", "words"),
    [
        ({"ps/0": [["hang"]]}, "hang_waiting_for_peer", "ps/0 did not open its port"),
        (
            {
                "worker/1": [
                    ["say", "CreateSession still waiting for response from worker: /job:ps/replica:0/task:0"],
                    ["hang"],
                ]
            },
            "hang_waiting_for_peer",
            "worker/1 waited 5 s for ps/0",
        ),
        ({"worker/1": [["hang"]]}, "hang_silent", "worker/1 did not start within 5 s"),
        ({"worker/1": [["steps"], *[["say", "chatter"], ["sleep", 0.2]] * 300]}, "hang_silent", "no progress for 2 s"),
    ],
)
def test_silence_ends_an_attempt(local, tasks, kind, words):
    result = fails(tasks, start_timeout=5, stall_timeout=2, max_attempts=1)
    assert result.failure.kind == kind
    assert words in result.failure.message


@pytest.mark.slow
def test_a_stall_is_retried_and_slow_steps_are_no_stall(local):
    tasks = {"worker/0@1": [["steps"], ["hang"]], "worker/0@2": [["steps", 10, 0.4], ["total"]]}
    result = launcher.launch(workload_args=script(tasks), stall_timeout=3)
    assert [failure.kind for failure in result.retried] == ["hang_silent"]
    assert "ps/0: Running parameter server 0" in result.retried[0].lines


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("FATAL Flags parsing error: Unknown command line flag 'x'", "fatal_flag_error"),
        ("ImportError: libcublas.so.9.0: cannot open shared object file", "fatal_environment_error"),
        ("ResourceExhaustedError: OOM when allocating tensor", "oom"),
    ],
)
def test_a_lasting_failure_is_not_retried_and_beats_its_symptoms(local, line, kind):
    result = fails({"worker/0": [["say", ENDPOINT], ["hang"]], "worker/1": [["say", line], ["exit", 1]]})
    assert (result.attempts, result.failure.kind, result.failure.task) == (1, kind, "worker/1")
    assert result.failure.lines == (line,)
    assert result.tasks[1].exit_code == 1


@pytest.mark.parametrize("ending", [[], [["total", 0]], [["total", -3]], [["total", 402]]])
def test_an_untrustworthy_total_fails_the_job(local, ending):
    result = fails({"worker/1": [["steps"], *ending]})
    assert (result.attempts, result.failure.kind) == (1, "bogus_result")


def test_a_bogus_total_is_not_retried_when_a_peer_hangs_on_it(local):
    result = fails({"worker/0": [["total", -5]], "worker/1": [["steps"], ["hang"]]})
    assert (result.attempts, result.failure.kind) == (1, "bogus_result")


def test_logs_arrive_live_and_byte_for_byte(anywhere, home):
    noisy = [["sleep", 0.5], ["clock"], ["sleep", 2], ["bytes", "\xff\xe2\x82\xac\x1b[2J\0", 300_000], ["say", ""]]
    tasks = {"worker/1": [*noisy, ["steps"], ["total"], ["bytes", "no newline"]]}
    job = launcher.Cluster(num_workers=2).start(workload_args=script(tasks))
    log = log_containing(home, "worker/1", "clock ")
    arrived = time.time()
    job.wait()
    content = log.read_bytes()
    assert arrived - float(content.split(b"clock ")[1].split()[0]) < 1
    assert b"\n" + b"\xff\xe2\x82\xac\x1b[2J\0" * 300_000 + b"\nRunning warm up" in content
    assert content.endswith(b"total images/sec: 201.00\nno newline")


def test_a_task_whose_keeper_is_killed_too_is_noticed(anywhere, home):
    job = launcher.Cluster().start(workload_args=script({"worker/0@1": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    kill_at_once(job_processes(job.id)["ps/0"])
    result = job.wait()
    assert (result.attempts, result.retried[0].task) == (2, "ps/0")
    assert "vanished" in result.retried[0].message


def test_a_broken_connection_costs_no_attempt_and_no_byte(ec2, home):
    job = launcher.Cluster().start(workload_args=script({"worker/0": [["steps", 200, 0.03], ["total"]]}))
    for step in ("1000", "10000"):
        log = log_containing(home, "worker/0", f"\n{step}\t")
        for instance in ec2.instances():
            ec2.control("drop_connections", instance=instance["InstanceId"])
    result = job.wait()
    on_node = ec2.job_folder(result.nodes[0]["id"], job.id)
    assert (result.attempts, [task.log_complete for task in result.tasks]) == (1, [True, True])
    assert log.read_bytes() == (on_node / "attempt-1/worker/0/log").read_bytes()
    assert json.loads((on_node / "job.json").read_text())["tasks"][0]["name"] == "worker/0"


@pytest.mark.slow
def test_a_node_that_someone_ends_is_not_brought_back(ec2, home):
    job = launcher.Cluster(down=True).start(workload_args=script({"worker/0": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    (ps,) = ec2.ids("ps")
    ec2.client.terminate_instances(InstanceIds=[ps])
    with pytest.raises(launcher.CloudError, match=r"ps/0 .*Client\.UserInitiatedShutdown") as raised:
        job.wait()
    assert (raised.value.result.failure.kind, raised.value.result.attempts) == ("node_lost", 1)
    assert len(ec2.calls("RunInstances")) == 2
    assert not ec2.instances()


def test_down_keeps_nodes_that_hold_the_only_copy_of_a_log(ec2, home):
    job = launcher.Cluster(down=True, start_timeout=8).start(workload_args=script({"worker/0": ENDLESS}))
    log = log_containing(home, "worker/0", "images/sec")
    (worker,) = ec2.ids("worker")
    (ec2.folder / worker / "authorized_keys").write_text("")
    ec2.control("drop_connections", instance=worker)
    with pytest.raises(launcher.CloudError, match=r"only copy.*\n  worker/0 \(i-\w+, running") as raised:
        job.wait()
    assert (raised.value.exit_code, raised.value.result.tasks[0].log_complete) == (3, False)
    assert [found["InstanceId"] for found in ec2.instances()] == [worker]
    assert started(log)["flags"]["job_name"] == "worker"


def test_the_documented_failures_are_those_of_the_code():
    text = (REPOSITORY / "docs/failures.md").read_text()
    rows = re.findall(r"(?m)^\| `(\w+)` \|.*\| (yes|no|once) \| (\d) \|$", text)
    documented = [(kind, (retry != "no", int(code), retry == "once")) for kind, retry, code in rows]
    assert documented == list(FAILURE_KINDS.items())


def test_other_processes_are_never_stopped(local, home):
    other = launcher.Cluster(run="other").start(workload_args=script({"worker/0": ENDLESS}))
    log_containing(home, "worker/0", "images/sec")
    before = eventually(lambda: job_processes(other.id))
    launcher.launch(down=True)
    assert job_processes(other.id) == before
    assert other.cancel().status == "cancelled"
    assert not job_processes(other.id)
