"""The one verdict on an attempt, whether the launcher or an exported pod supervises it. Time is only a number here."""

from dataclasses import replace

import pytest

from launcher.jobs.judge import ObservedTask, Timeouts, judge
from launcher.types import Failure
from launcher.workloads.benchmark.log import BenchmarkLog
from launcher.workloads.command.log import CommandLog

STEP = "10\timages/sec: 100.0 +/- 0.1 (jitter = 0.2)\t7.5"
TOTAL = "total images/sec: 100.00"
ENDPOINT = "UnavailableError: Endpoint read failed"
LOST_PEER = "RuntimeError: Connection closed by peer [10.0.0.2]:29500"
TRACEBACK = ("Traceback (most recent call last):", '  File "train.py", line 1, in <module>')
TIMEOUTS = Timeouts(start=60, stall=10)


def task(name, *lines, log=BenchmarkLog, **state):
    reader = log(name)
    for line in lines:
        reader.feed(line)
    kind = "service" if name.startswith("ps/") else "main"
    return ObservedTask(name=name, kind=kind, reader=reader, ended="exit_code" in state, **state)


def watch(timeline, timeouts=TIMEOUTS):
    """Return the last verdict on a timeline, which maps each time to the tasks as they were then."""
    verdict = None
    for now, tasks in timeline.items():
        assert not (verdict and verdict.failure), f"The attempt was over before {now} s: {verdict}"
        verdict = judge(tasks, timeouts, now, verdict)
    return verdict


def test_an_attempt_starts_runs_and_succeeds():
    ps = task("ps/0")
    assert watch({0: [task("worker/0"), ps]}).state == "starting"
    assert watch({0: [task("worker/0", STEP), ps]}).state == "running"
    assert watch({0: [task("worker/0", STEP, TOTAL, exit_code=0), ps]}).state == "succeeded"


@pytest.mark.parametrize(("exit_code", "succeeded"), [(0, True), (1, False), (None, False)])
def test_an_attempt_that_is_over_is_judged_without_a_time(exit_code, succeeded):
    tasks = [task("worker/0", STEP, TOTAL, exit_code=exit_code), task("ps/0", exit_code=None)]
    assert (judge(tasks).state == "succeeded") == succeeded


def test_a_service_that_ends_just_before_or_after_the_main_tasks_is_no_failure():
    done, dead = task("worker/0", STEP, TOTAL, exit_code=0), task("ps/0", exit_code=1)
    assert watch({0: [done, dead]}).state == "succeeded"
    assert watch({0: [task("worker/0", STEP), dead], 0.5: [done, dead]}).state == "succeeded"


def test_a_service_that_ends_early_fails_the_attempt():
    tasks = [task("worker/0", STEP), task("ps/0", exit_code=9)]
    assert watch({0: tasks, 0.9: tasks}).state == "failing"
    assert watch({0: tasks, 1: tasks}).failure.message == "ps/0 exited with code 9."


def test_a_cause_that_arrives_a_moment_later_beats_its_symptom():
    symptom = task("worker/0", STEP, ENDPOINT)
    cause = task("worker/1", "OOM when allocating tensor", exit_code=1)
    verdict = watch({0: [symptom, task("worker/1")], 0.5: [symptom, cause], 1: [symptom, cause]})
    assert (verdict.state, verdict.failure.kind, verdict.failure.task) == ("failed", "oom", "worker/1")


def test_an_alarm_that_the_total_overtakes_is_forgotten():
    recovered = [task("worker/0", STEP, ENDPOINT, TOTAL)]
    assert watch({0: [task("worker/0", STEP, ENDPOINT)], 0.5: recovered, 2: recovered}).state == "running"


def test_the_output_of_a_running_service_proves_nothing():
    tasks = [task("worker/0", STEP), task("ps/0", ENDPOINT)]
    assert watch({0: tasks, 5: tasks}).state == "running"


def test_a_lost_node_beats_what_the_other_tasks_make_of_it():
    lost = Failure("node_lost", "ps/0", "It has gone.")
    tasks = [task("worker/0", STEP, ENDPOINT), task("ps/0", error=lost)]
    assert watch({0: tasks, 1: tasks}).failure == lost


@pytest.mark.parametrize(("lines", "seconds"), [((), 5), ((*TRACEBACK, "KeyError: 'label'"), 40)])
def test_a_commands_lost_peer_gets_time_to_exit_with_its_own_error(lines, seconds):
    waiter = task("worker/0", *TRACEBACK, LOST_PEER, log=CommandLog, exit_code=1)
    peer = task("worker/1", *lines, log=CommandLog)
    waiting = {0: [waiter, peer], seconds - 1: [waiter, peer]}
    assert watch(waiting).state == "failing"
    assert watch({**waiting, seconds: [waiter, peer]}).failure.kind == "retryable_endpoint_failure"
    exited = replace(peer, ended=True, exit_code=1)
    assert watch({**waiting, seconds - 0.5: [waiter, exited]}).failure.task == "worker/1"


def test_a_port_that_stays_closed_is_blamed_on_its_task():
    tasks = [task("worker/0"), task("ps/0", "Loading", awaits_port=True)]
    assert watch({0: tasks, 60: tasks}).state == "starting"
    failure = watch({0: tasks, 61: tasks}).failure
    assert (failure.kind, failure.task, failure.lines) == ("hang_waiting_for_peer", "ps/0", ("Loading",))
    assert "did not open its port within 60 s" in failure.message


def test_silence_is_explained_by_the_task_that_knows_most_and_quotes_the_others():
    waiting = "CreateSession still waiting for response from worker: /job:ps/replica:0/task:0"
    tasks = [task("worker/0", "Hello"), task("worker/1", waiting), task("ps/0", "Serving")]
    verdict = watch({0: tasks, 61: tasks})
    assert (verdict.state, verdict.failure.kind) == ("timed_out", "hang_waiting_for_peer")
    assert verdict.failure.lines == (waiting, "worker/0: Hello", "ps/0: Serving")


def test_a_task_that_never_started_is_named_before_those_that_wait_for_it():
    tasks = [task("worker/0", STEP), task("worker/1")]
    assert "worker/1 did not start within 60 s" in watch({0: tasks, 61: tasks}).failure.message


def test_the_end_of_a_task_is_progress():
    slow = task("worker/1", STEP, TOTAL)
    first_done = [task("worker/0", STEP, TOTAL, exit_code=0), slow]
    timeline = {0: [task("worker/0", STEP, TOTAL), slow], 9: first_done, 18: first_done}
    assert watch(timeline).state == "running"
    assert "no progress for 10 s" in watch({**timeline, 20: first_done}).failure.message


def test_a_commands_output_is_progress_without_a_whole_line_and_a_benchmarks_chatter_is_not():
    def timeline(log):
        return {now: [task("worker/0", STEP, log=log, output_bytes=now + 1)] for now in (0, 9, 11)}

    assert watch(timeline(CommandLog)).state == "running"
    assert watch(timeline(BenchmarkLog)).state == "timed_out"


def test_the_time_that_spawning_takes_is_not_the_tasks_silence():
    waiting, spawned = (task("worker/0", log=CommandLog, spawned=state) for state in (False, True))
    assert watch({0: [waiting], 11: [spawned], 20: [spawned]}).state == "running"
    assert watch({0: [waiting], 11: [spawned], 22: [spawned]}).state == "timed_out"


def test_without_a_stall_timeout_silence_is_no_failure():
    tasks = [task("worker/0", STEP)]
    assert watch({0: tasks, 10**6: tasks}, Timeouts(start=60)).state == "running"
