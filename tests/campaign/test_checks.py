"""The campaign's own checks must fail when they should, or its figures mean nothing."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.campaign.cases import Case, all_cases
from tests.campaign.training import Training
from tests.helpers import REPOSITORY

NODES = ["i-0", "i-1"]
FAILED = [{"status": "failed"}]


@pytest.fixture
def training(tmp_path):
    """A job that has run to its end on two folders, which stand for nodes."""
    empty_s3 = SimpleNamespace(list_objects_v2=lambda Bucket: {})
    rig = SimpleNamespace(folder=tmp_path, home=tmp_path.joinpath, s3=empty_s3)
    (tmp_path / "outside").mkdir()
    training = Training(rig, tmp_path / "home", output="", quirk="")
    training.set_the_scene()
    run_attempt(tmp_path, 1)
    return training


def run_attempt(folder, attempt):
    ranks = []
    for rank, node in enumerate(NODES):
        (folder / node).mkdir(exist_ok=True)
        variables = {"RANK": str(rank), "LAUNCHER_TASK_TOKEN": f"attempt-{attempt}", "STEP_SECONDS": "0"}
        variables["LAUNCHER_CHECKPOINT_DIR"] = str(folder / node / "checkpoints")
        words = [sys.executable, REPOSITORY / "tests/rigs/stand_in_training.py", folder / "outside/job"]
        ranks.append(subprocess.Popen(words, cwd=folder / node, env={**os.environ, **variables}))
    assert [rank.wait(60) for rank in ranks] == [0, 0]


def share_checkpoints(folder):
    for source, target in (NODES, NODES[::-1]):
        ignore = shutil.ignore_patterns("rng")
        shutil.copytree(
            folder / source / "checkpoints", folder / target / "checkpoints", ignore=ignore, dirs_exist_ok=True
        )


def test_a_node_that_ends_with_the_only_copy_is_a_loss(training):
    assert training.check(NODES, FAILED)["destroyed"] == 0
    with pytest.raises(AssertionError, match=r"files were lost.*step-4/shard-1"):
        training.check(["i-0"], FAILED)


def test_a_fault_excuses_only_what_had_no_copy(training, tmp_path):
    copy = shutil.copy(tmp_path / "i-1/checkpoints/step-4/shard-1", tmp_path / "i-0/copy")
    training.lose_disk("i-1", ["i-0"])
    assert training.check(["i-0"], FAILED)["destroyed"] == 9  # Two shards, three rng and four metrics.
    copy.unlink()
    with pytest.raises(AssertionError, match=r"files were lost: \['step-4/shard-1[^,]*\]"):
        training.check(["i-0"], FAILED)


def test_a_node_holds_something_until_all_its_files_are_here(training, tmp_path):
    shutil.copytree(tmp_path / "i-1", tmp_path / "home")
    assert [training.holds_something(node) for node in NODES] == [True, False]


def test_a_retry_from_the_whole_set_passes(training, tmp_path):
    share_checkpoints(tmp_path)
    run_attempt(tmp_path, 2)
    assert training.check(NODES, FAILED)["resumed"] == 1


def test_a_retry_from_a_half_written_shard_is_found(training, tmp_path):
    share_checkpoints(tmp_path)
    shutil.copytree(tmp_path / "i-1", tmp_path / "home")
    (tmp_path / "i-1/checkpoints/step-4/shard-1").write_text("step-4/sh")
    run_attempt(tmp_path, 2)
    with pytest.raises(AssertionError, match="attempt 2 began with"):
        training.check(NODES, FAILED)


def test_a_failed_job_that_changes_local_is_found(training, tmp_path):
    (tmp_path / "users-files/local/metrics").touch()
    with pytest.raises(AssertionError, match="changed LOCAL"):
        training.check(NODES, FAILED)


def test_the_first_cases_have_every_scenario_with_one_fault_and_with_two():
    rehearsal = {"calls": ["RunInstances", "DescribeInstances"], "phases": {"Attempt 1 of": 1, "Running": 1}}
    cases = all_cases({"first": rehearsal, "train": rehearsal}, seed=1)
    shapes = [(case.scenario, len(case.faults)) for case in cases[:4]]
    assert shapes == [("first", 1), ("first", 2), ("train", 1), ("train", 2)]
    assert [Case.parse(json.dumps(case)) for case in cases] == cases
    assert not any(fault.at == "RunInstances" for case in cases if case.scenario == "train" for fault in case.faults)
