"""Checkpoints of a job in which some node has taken no snapshot: it is new, slow, or has lost its sidecar."""

import pytest

import launcher
from launcher.errors import StorageError
from launcher.jobs.checkpoints import sharing
from launcher.jobs.checkpoints.sharing import CheckpointSync
from tests.helpers import eventually, job_processes, log_containing
from tests.jobs.checkpoints.test_checkpoints import (
    ATTEMPT,
    ENTER,
    SHOW,
    contents,
    copied,
    folder_of,
    reclaim,
    seen,
    worker,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def no_snapshots(monkeypatch):
    """Attempts are over before their sidecars have taken a snapshot, as on a node that is slow to start them."""
    monkeypatch.setattr(CheckpointSync, "sidecars", lambda *_: [])


def lose_worker_1_after_a_save(ec2, home, **settings):
    save = "echo $RANK >shard-$RANK; [ $RANK = 1 ] || echo whole >metadata; echo saved; sleep 600"
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {save}; fi; {SHOW}"
    job = launcher.Cluster(spot=True).start(command=command, num_workers=2, down=True, **settings)
    for rank in (0, 1):
        log_containing(home, f"worker/{rank}", "saved")
    reclaim(ec2, 1)
    return job


@pytest.mark.parametrize("output", [None, "s3://bucket"])
def test_a_retry_gets_no_half_of_a_save_that_came_before_the_first_snapshot(ec2, bucket, home, no_snapshots, output):
    result = lose_worker_1_after_a_save(ec2, home, output=output).wait()
    assert seen(result) == [[], []]
    assert sorted(contents(folder_of(result) / "checkpoints-set-aside").values()) == ["0", "whole"]


def test_the_download_sets_such_a_half_aside(ec2, home, no_snapshots):
    with pytest.raises(launcher.CloudError) as raised:
        lose_worker_1_after_a_save(ec2, home, max_interruptions=0).wait()
    folder = folder_of(raised.value.result)
    assert not contents(folder / "checkpoints")
    assert sorted(contents(folder / "checkpoints-set-aside").values()) == ["0", "whole"]


def test_s3_offers_no_such_half_to_resume_from(ec2, bucket, home, no_snapshots):
    job = lose_worker_1_after_a_save(ec2, home, max_interruptions=0, output="s3://bucket")
    with pytest.raises(launcher.CloudError):
        job.wait()
    assert not bucket.read(f"default/{job.id}/checkpoints/metadata")
    assert bucket.read(f"default/{job.id}/checkpoint-sync/worker/0/0/shard-0") == b"0\n"
    with pytest.raises(launcher.LauncherError, match=r"No checkpoint under .* is whole"):
        resumed_from_s3(job.id)


def refuse(*_):
    raise StorageError("The disk is too small.")


def resumed_from_s3(job):
    return seen(launcher.launch(provider="local", command=ENTER + SHOW, resume=f"s3://bucket/default/{job}"))[0]


@pytest.mark.parametrize("lost", [0, 1])
def test_the_empty_folder_of_a_replacement_does_not_replace_the_lost_nodes_files(ec2, bucket, home, monkeypatch, lost):
    command = f"{ENTER}echo $RANK >shard-$RANK; echo saved; sleep 600"
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointSync, "_share", refuse)
        job = launcher.Cluster(spot=True).start(command=command, num_workers=2, output="s3://bucket", down=True)
        log_containing(home, "worker/1", "saved")
        eventually(lambda: all(copied(ec2, bucket, job.id, rank) for rank in (0, 1)))
        reclaim(ec2, lost)
        with pytest.raises(StorageError, match="too small"):
            job.wait()
    assert (resumed_from_s3(job.id), ec2.instances()) == (["shard-0=0", "shard-1=1"], [])


def test_what_one_attempt_sent_does_not_stand_for_the_next(ec2, bucket, no_snapshots):
    as_the_sidecar_would = "touch ../pushed-all; kill -9 $$"
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {as_the_sidecar_would}; fi; echo weights >model"
    result = launcher.launch(command=command, output="s3://bucket", down=True)
    assert (result.attempts, bucket.read(f"default/{result.job}/checkpoints/model")) == (2, b"weights\n")


def test_rank_0s_save_reaches_s3_although_another_node_never_reports(ec2, bucket, home, monkeypatch):
    def script(s3, shell, verb, request):
        return (
            "exit 1" if shell.node.name == "worker/1" and verb != "describe" else real_script(s3, shell, verb, request)
        )

    real_script = sharing._with_boto3
    monkeypatch.setattr(sharing, "_with_boto3", script)
    command = f"if [ $RANK = 0 ]; then {ENTER}tee model <<<weights; else until [ -e ~/go ]; do sleep 0.1; done; fi"
    job = launcher.Cluster().start(command=command, num_workers=2, output="s3://bucket", down=True)
    log_containing(home, "worker/0", "weights")
    eventually((ec2.job_folder(worker(ec2, 0), job.id) / "pushed-all").exists)
    (ec2.home(worker(ec2, 1)) / "go").touch()
    job.wait()
    assert bucket.read(f"default/{job.id}/checkpoints/model") == b"weights\n"
    assert resumed_from_s3(job.id) == ["model=weights"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_lost_nodes_shard_that_only_a_survivor_has_is_downloaded(
    ec2, bucket, home, no_snapshots, monkeypatch, is_replaced
):
    first = "echo $RANK >shard-$RANK; echo saved; sleep 600"
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {first}; fi; echo resumed; sleep 600"
    job = launcher.Cluster(spot=True).start(
        command=command, num_workers=2, output="s3://bucket", down=True, max_interruptions=int(is_replaced)
    )
    for rank in (0, 1):
        log_containing(home, f"worker/{rank}", "saved")
    eventually(lambda: [found for found in job_processes(job.id)["worker/1"] if found.name() == "sleep"])[0].kill()
    log_containing(home, "worker/1", "resumed", 2)
    monkeypatch.setattr(CheckpointSync, "_share", refuse)
    reclaim(ec2, 1)
    with pytest.raises(launcher.LauncherError):
        job.wait()
    kept = home / "runs/default" / job.id / "checkpoints-set-aside/last/checkpoints"
    assert (contents(kept), ec2.instances()) == ({"shard-0": "0", "shard-1": "1"}, [])
