"""Which files a job goes on with when worker/1 has been replaced, at moments that a whole job rarely hits."""

import pytest

from launcher.jobs.checkpoints.choosing import Holdings, choose
from launcher.payload.checkpoints.merging import FOREVER, Entry, Index, Snapshot, view_of

NODES = ["worker/0", "worker/1"]
NOTHING = Holdings(files={}, baseline={}, generation=0, indexes={}, is_new=False, private={}, spares=[])


def entry(content, rank=0, second=1, **more):
    return Entry(content, 1, second * 10**9, 0o644, f"worker/{rank}", 0, **more)


def index(*snapshots, writers=()):
    return Index(list(snapshots), {}, list(writers), has_ended=False)


def choice_with(attempt=1, **survivor):
    return choose({"worker/0": NOTHING._replace(**survivor), "worker/1": NOTHING._replace(is_new=True)}, NODES, attempt)


def contents(choice):
    return {name: found.content for name, found in view_of("worker/1", choice.merged).items()}


@pytest.mark.parametrize(("seen_until", "expected"), [(11, {"model": "a"}), (9, {})])
def test_a_save_counts_if_the_lost_node_was_seen_to_have_no_part_in_it(seen_until, expected):
    indexes = {"worker/0": index(writers=["worker/0"]), "worker/1": index(Snapshot(1, 0, seen_until, {}))}
    assert contents(choice_with(files={"model": entry("a", second=10)}, indexes=indexes)) == expected


def test_a_save_that_was_renamed_after_the_lost_node_was_last_seen_does_not_count():
    indexes = {"worker/0": index(writers=["worker/0"]), "worker/1": index(Snapshot(1, 0, 11, {}))}
    assert not contents(choice_with(files={"step/a": entry("a", second=10)}, folders_changed=12, indexes=indexes))


@pytest.mark.parametrize("indexes", [{}, {node: index(Snapshot(1, 0, FOREVER, {})) for node in NODES}])
def test_a_save_does_not_count_if_the_lost_node_took_no_snapshot_in_that_attempt(indexes):
    files = {"shard-0": entry("a"), "metadata": entry("b")}
    choice = choice_with(attempt=2, files=files, indexes=indexes)
    assert (contents(choice), choice.left_out("worker/0", files)) == ({}, files)


@pytest.mark.parametrize("attempt", [1, 2])
def test_a_job_goes_back_no_further_than_what_was_shared_even_for_an_attempt_that_never_began(attempt):
    old = {node: {f"shard-{rank}": entry(f"old-{rank}", rank)} for rank, node in enumerate(NODES)}
    indexes = {
        node: Index([Snapshot(1, 0, 5, old[node])], {f"old-{rank}": f"s3://bucket/{rank}"}, NODES, has_ended=False)
        for rank, node in enumerate(NODES)
    }
    baseline = {f"shard-{rank}": entry(f"new-{rank}", rank, second=6) for rank in (0, 1)}
    choice = choice_with(attempt, files=baseline, baseline=baseline, shared_for=2, indexes=indexes)
    assert contents(choice) == {"shard-0": "new-0", "shard-1": "new-1"}


@pytest.mark.parametrize("indexes", [{}, {"worker/0": index(Snapshot(1, 0, 5, {}))}])
def test_a_job_without_checkpoints_has_lost_none(indexes):
    assert not choice_with(indexes=indexes, folders_changed=9).lost


@pytest.mark.parametrize(("spares", "expected"), [(["r1"], {"rng": "r1", "shard": "s"}), ([], {})])
def test_a_rank_never_gets_anothers_version_in_place_of_its_own(spares, expected):
    private = {node: {"rng": entry(f"r{rank}", rank, is_private=True)} for rank, node in enumerate(NODES)}
    files = {**private["worker/0"], "shard": entry("s", rank=1)}
    choice = choice_with(files=files, baseline=files, private=private, spares=spares)
    assert contents(choice) == expected
    assert choice.left_out("worker/0", files) == ({} if expected else files)
