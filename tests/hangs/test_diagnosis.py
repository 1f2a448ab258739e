"""Which rank is named, and when none is."""

import pytest

from launcher.hangs.diagnosis import diagnose
from launcher.hangs.snapshot import Frame
from launcher.hangs.stacks import Stacks
from launcher.jobs.judge import ObservedTask, judge
from launcher.payload.dump_stacks import collectives
from launcher.workloads.command.log import CommandLog
from tests.hangs.samples import (
    ALL_REDUCE,
    BACKWARD,
    BARRIER,
    EXECUTE,
    ITEM,
    LOADING,
    TRAIN_STEP,
    own,
    rank,
    ranks,
    recorded,
)

WAITS, LOADS, STEPS = rank(ALL_REDUCE), rank(LOADING), rank(TRAIN_STEP)
OPEN = recorded("all_reduce")
ENDED = recorded("all_reduce", is_open=False, number=6)
UNREADABLE = rank(state="unreadable", problem="why")
LOGGER = [own("log_forever", 9), Frame("_bootstrap", "/usr/lib/python3.11/threading.py", 1002)]


def test_one_of_32_is_named_and_equal_stacks_are_shown_once():
    stacks = Stacks.of("job", 1, ranks(WAITS, WAITS, LOADS, *[WAITS] * 29), is_stalled=True)
    assert stacks.summary == "worker/2 is in load_batch (train.py:41); the other 31 ranks wait in all_reduce."
    assert (stacks.task, str(stacks).count("distributed_c10d.py:3252")) == ("worker/2", 1)


@pytest.mark.parametrize(
    ("others", "culprit", "words"),
    [
        ([WAITS], LOADS, "worker/0 waits in all_reduce"),
        ([rank(BACKWARD)] * 2, LOADS, "wait in backward"),
        ([rank(BACKWARD, **OPEN)] * 2, rank(BACKWARD, **ENDED), "wait in all_reduce"),
        ([rank(ITEM, **OPEN), rank(BACKWARD, **OPEN)], rank(LOADING, **ENDED), "the other 2 ranks wait in all_reduce"),
        ([STEPS], LOADS, "waits in TensorFlow's execute"),
        ([WAITS] * 2, rank(LOADING, moves=True), "is in load_batch"),
        ([WAITS, UNREADABLE], LOADS, "worker/1 could not be read (why)"),
        ([WAITS, rank(state="exited")], LOADS, "worker/1 has exited"),
        ([rank(state="failed")], LOADS, "worker/0 has failed"),
        ([WAITS, rank(ITEM, is_server=True)], LOADS, "worker/0 waits"),
        ([WAITS] * 2, rank(ALL_REDUCE, state="stopped"), "is stopped by a signal"),
        ([WAITS] * 2, rank(state="exited"), "has exited"),
        ([WAITS] * 2, rank(BARRIER), "is in <module> (train.py:64)"),
        ([rank(ITEM, **OPEN)] * 2, rank(ITEM, **recorded("broadcast")), "called broadcast of shape [8]"),
        ([rank(ITEM, **OPEN)] * 2, rank(ITEM, **recorded("all_reduce", size=9)), "all_reduce of shape [9]"),
        ([STEPS] * 2, rank([EXECUTE, own("<module>", 48)]), "is in <module> (train.py:48)"),
        ([STEPS] * 2, rank(TRAIN_STEP, [own("batches", 12)]), "is in batches (train.py:12)"),
        ([rank(ITEM)] * 2, LOADS, "the other 2 ranks are in log_loss (train.py:20)"),
    ],
)
def test_the_rank_that_the_others_wait_for_is_named(others, culprit, words):
    found = diagnose(ranks(*others, culprit), is_stalled=True)
    assert found.task == f"worker/{len(others)}" and found.summary.startswith(found.task)
    assert words in found.summary


@pytest.mark.parametrize(
    ("each", "words"),
    [
        ([WAITS] * 3, "All 3 ranks wait in all_reduce."),
        ([LOADS] * 3, "All 3 ranks are in load_batch (train.py:41)."),
        ([LOADS], "worker/0 is in load_batch (train.py:41)."),
        ([LOADS, rank(ITEM)], "worker/1 is in log_loss"),
        ([WAITS, rank(BARRIER)], "worker/0 waits in all_reduce; worker/1 waits in barrier."),
        ([rank(ITEM, **OPEN), rank(ITEM, **recorded("barrier"))], "worker/1 waits in barrier"),
        ([rank(ITEM, **OPEN)] * 2 + [rank(BACKWARD, **OPEN)], "All 3 ranks wait in all_reduce."),
        ([WAITS, WAITS, rank([ALL_REDUCE[0], own("on_rank_2", 5)])], "All 3 ranks wait in all_reduce."),
        ([rank(ITEM, **recorded("all_to_all", size=size)) for size in (1, 1, 2)], "wait in all_to_all"),
        ([LOADS, LOADS, WAITS], "worker/0 and worker/1 are in load_batch"),
        ([LOADS, LOADS, WAITS, WAITS], "worker/0 and worker/1 are in load_batch (train.py:41); the other 2"),
        ([WAITS, WAITS, UNREADABLE], "worker/2 could not be read"),
        ([WAITS, rank(state="exited"), UNREADABLE], "worker/1 has exited"),
        ([STEPS, STEPS, rank(TRAIN_STEP, LOGGER)], "All 3 ranks wait"),
    ],
)
def test_no_rank_is_named_without_evidence(each, words):
    found = diagnose(ranks(*each), is_stalled=True)
    assert (found.task, words in found.summary) == (None, True), found.summary


def test_a_job_that_moves_has_no_culprit():
    found = diagnose(ranks(STEPS, STEPS, rank(LOADING, moves=True)), is_stalled=False)
    assert (found.task, found.summary.startswith("The job is moving.")) == (None, True)


def test_the_parts_of_a_batch_of_nccl_end_with_the_batch():
    def entry(name, retired):
        known = {"process_group": ["0", "default_pg"], "collective_seq_id": 1, "input_sizes": [], "is_p2p": True}
        return {**known, "profiling_name": f"nccl:{name}", "retired": retired, "state": "scheduled"}

    entries = [entry("send 0->1", False), entry("coalesced", True), entry("recv 0<-1", False)]
    assert [call["name"] for call in collectives({"entries": entries}) if call["is_open"]] == ["recv 0<-1"]


@pytest.mark.parametrize(
    ("functions", "culprit"),
    [(["step", "sum_metrics", "step"], "worker/1"), (["step"] * 3, None), (["step", "sum_metrics"], None)],
)
def test_tensorflows_mismatch_is_blamed_by_function_and_not_by_the_task_in_its_error(functions, culprit):
    tasks = []
    for index, function in enumerate(functions):
        reader = CommandLog(f"worker/{index}")
        reader.feed(
            "Collective ops is aborted by: Shape mismatch in the collective instance 139. Op at device "
            "/job:worker/replica:0/task:0/device:CPU:0 expected shape [3] but another member in the group expected "
            "shape [262144]. This is likely due to different input shapes at different members of the collective op."
        )
        reader.feed(f"\t [[{{{{node CollectiveReduceV2}}}}]] [Op:__inference_{function}_15{index}]")
        tasks.append(ObservedTask(name=reader.task, kind="main", reader=reader, ended=True, exit_code=1))
    failure = judge(tasks, now=2, previous=judge(tasks)).failure
    assert (failure.task, "same shapes" in failure.message) == (culprit, True)
