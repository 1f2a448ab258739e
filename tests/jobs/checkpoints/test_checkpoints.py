"""One checkpoint folder for a job whose nodes each have their own disk."""

import importlib.util
import json
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import launcher
from launcher.jobs.checkpoints.sharing import CheckpointSync
from launcher.jobs.prepare import node_probe
from launcher.workloads.base import NodeFacts
from tests.helpers import eventually, finish, job_of, job_processes, log_containing, start_cli

ENTER = 'mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; cd "$LAUNCHER_CHECKPOINT_DIR"\n'
SHOW = 'find . -type f | sort | while read -r name; do echo "${name#./}=$(cat "$name")"; done\n'
ATTEMPT = "attempt=${LAUNCHER_TASK_TOKEN#*/attempt-}; attempt=${attempt%%/*}\n"


def seen(result):
    return [Path(task.log).read_text().split() for task in result.tasks]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text().strip() for path in folder.rglob("*") if path.is_file()}


def folder_of(result):
    return Path(result.tasks[0].log).parents[2]


def is_waiting(process):
    """Whether this is the command's own `sleep`, and not one of the launcher's scripts."""
    with suppress(psutil.Error):
        return process.cmdline() == ["sleep", "600"]
    return False


def launch_with_kills(home, saves, last=SHOW, **settings):
    """Run each of `saves` in an attempt that ends with rank 1 killed, and then `last`."""
    cases = "".join(f"{number}) {save}\necho saved; sleep 600 ;;\n" for number, save in enumerate(saves, 1))
    job = launcher.Cluster().start(
        command=f"{ENTER}{ATTEMPT}case $attempt in\n{cases}*) {last} ;; esac", num_workers=2, **settings
    )
    for attempt in range(1, len(saves) + 1):
        for rank in (0, 1):
            log_containing(home, f"worker/{rank}", "saved", attempt)
        eventually(lambda: [found for found in job_processes(job.id)["worker/1"] if is_waiting(found)])[0].kill()
    return job.wait()


def worker(ec2, rank):
    return next(found["InstanceId"] for found in ec2.instances("running") if found["AmiLaunchIndex"] == rank)


def reclaim(ec2, rank):
    ec2.control("end", instance=worker(ec2, rank), reason="Server.SpotInstanceTermination")


def last_snapshot(ec2, bucket, job, rank):
    """The start, the end and the files of that worker's latest snapshot which would outlive it."""
    texts = [bucket.read(f"default/{job}/checkpoint-sync/indexes/worker/{rank}")]
    paths = ec2.home(worker(ec2, 1 - rank)).glob(f".launcher-node/**/{job}/**/copies/worker/{rank}/index.json")
    texts += [path.read_bytes() for path in paths]
    snapshots = [snapshot for text in texts if text for snapshot in json.loads(text)[0]]
    return snapshots[-1][1:] if snapshots else (0, 0, {})


def copied(ec2, bucket, job, rank):
    """The names in that snapshot, once it has been seen to last."""
    since, until, files = last_snapshot(ec2, bucket, job, rank)
    return set(files) if until > since + 1 else set()


def await_next_snapshot(ec2, bucket, job, rank):
    now = time.time()
    eventually(lambda: last_snapshot(ec2, bucket, job, rank)[1] > now)


def test_down_keeps_every_ranks_files_and_resume_gives_each_its_own(anywhere, tmp_path):
    save = f"{ENTER}mkdir step-1; echo $RANK >step-1/shard-$RANK; echo r$RANK >rng; echo same >config\n"
    result = launcher.launch(command=save + 'ln -s "$PWD/step-1" latest', num_workers=2, down=True)
    shared = {"step-1/shard-0": "0", "step-1/shard-1": "1", "rng": "r0", "config": "same"}
    assert contents(folder_of(result) / "checkpoints") == shared
    assert contents(folder_of(result) / "checkpoints-by-node") == {"worker/1/rng": "r1"}
    assert not launcher.status(provider=anywhere)
    resumed = launcher.launch(command=f"{ENTER}{SHOW}readlink latest", num_workers=2, resume=folder_of(result))
    for rank, words in enumerate(seen(resumed)):
        assert words == ["config=same", f"rng=r{rank}", "step-1/shard-0=0", "step-1/shard-1=1", "step-1"]


def test_a_link_to_the_latest_save_stays_a_link_on_one_node_too(local):
    command = f"""{ENTER}step=$(cat latest/step 2>/dev/null || echo 0); echo $step
      mkdir $((step += 10)); echo $step >$step/step; ln -sfn $step latest"""
    result = launcher.launch(command=command)
    for expected in ("10", "20"):
        result = launcher.launch(command=command, resume=folder_of(result))
        assert seen(result) == [[expected]]


def test_a_retry_gives_every_rank_what_rank_0_saved(anywhere, home):
    assert seen(launch_with_kills(home, ['[ "$RANK" = 1 ] || echo 110 >step'])) == [["step=110"]] * 2


@pytest.mark.slow
def test_a_checkpoint_server_that_dies_is_started_again(local, home, monkeypatch):
    def script(sync, node, verb, request):
        if (node, verb) == ("worker/0", "serve") and not died:
            died.append(node)
            return "kill -9 $$"
        return real_script(sync, node, verb, request)

    died, real_script = [], CheckpointSync._script
    monkeypatch.setattr(CheckpointSync, "_script", script)
    monkeypatch.setattr(CheckpointSync, "sidecars", lambda *_: [])  # Or worker/1 would have a copy already.
    result = launch_with_kills(home, ['[ "$RANK" = 1 ] || echo weights >model'])
    assert (died, result.attempts, seen(result)) == (["worker/0"], 2, [["model=weights"]] * 2)


@pytest.mark.slow
def test_a_later_version_or_a_deletion_wins_over_the_copies_and_own_versions_stay(local, home, tmp_path):
    first = "echo a >old-$RANK; echo a >shard-$RANK; echo a$RANK >own; echo a >common"
    second = "rm old-$RANK; echo b >shard-$RANK; if [ $RANK = 0 ]; then echo b0 >own; else echo b >common; fi"
    result = launch_with_kills(home, [first, second], output=tmp_path / "out")
    assert seen(result) == [["common=b", f"own={own}", "shard-0=b", "shard-1=b"] for own in ("b0", "a1")]
    assert contents(Path(result.output, "checkpoints-by-node")) == {"worker/1/own": "a1"}


def test_a_checkpoint_folder_that_is_a_link_stays_one(local):
    command = f"""{ATTEMPT}if [ $attempt = 1 ]; then mkdir mine; ln -s "$PWD/mine" "$LAUNCHER_CHECKPOINT_DIR"; fi
      ls mine; echo $RANK >mine/$attempt-$RANK
      if [ $attempt = 1 ]; then until [ -e ../*/mine/1-$((1 - RANK)) ]; do sleep 0.1; done; kill -9 $$; fi"""
    result = launcher.launch(command=command, num_workers=2, down=True)
    assert seen(result) == [["1-0", "1-1"]] * 2
    assert sorted(contents(folder_of(result) / "checkpoints")) == ["1-0", "1-1", "2-0", "2-1"]


def test_odd_names_times_and_a_file_that_is_anothers_folder(local, home):
    save = """touch -t 202001010000 $'a b\\n%41?#\\xff'$RANK
      if [ $RANK = 0 ]; then echo file >x; else mkdir x; echo inner >x/y; fi"""
    result = launch_with_kills(home, [save], "find . -type f ! -newermt 2021-01-01 -printf x; cat x/y 2>&- || cat x")
    assert seen(result) == [["xxfile"], ["xxinner"]]
    assert sorted(contents(folder_of(result) / "checkpoints")) == ["a b\n%41?#\udcff0", "a b\n%41?#\udcff1", "x"]
    assert contents(folder_of(result) / "checkpoints-by-node") == {"worker/1/x/y": "inner"}


@pytest.mark.slow
def test_s3_gets_the_merged_folder_from_the_nodes_alone(ec2, bucket):
    ec2.configure(denied_s3=["testing"])
    command = f"{ENTER}echo $RANK >shard-$RANK; echo r$RANK >rng; ln -s shard-0 latest"
    result = launcher.launch(command=command, num_workers=2, output="s3://bucket", down=True)
    names = ["checkpoints/shard-0", "checkpoints/shard-1", "checkpoints/rng", "checkpoints-by-node/worker/1/rng"]
    assert [bucket.read(f"default/{result.job}/{name}") for name in names] == [b"0\n", b"1\n", b"r0\n", b"r1\n"]
    assert not (folder_of(result) / "checkpoints").exists()
    resumed = launcher.launch(command=f"{ENTER}{SHOW}readlink latest", num_workers=2, resume=result.output)
    assert seen(resumed) == [[f"rng=r{rank}", "shard-0=0", "shard-1=1", "shard-0"] for rank in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("output", [None, "s3://bucket"])
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_node_takes_all_back_to_the_last_set_that_was_copied_whole(ec2, bucket, home, output, lost):
    """The survivor overwrites its shard and deletes an old file once the other has gone, and is slow to exit."""
    survivor = """echo 10 >shard-$RANK; echo 10 >old-$RANK; echo saved
      trap 'echo 20 >shard-$RANK; rm old-$RANK; sleep 4; exit' TERM; sleep 600 & wait"""
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {survivor}; fi; {SHOW}"
    job = launcher.Cluster(spot=True).start(command=command, num_workers=2, output=output, down=True)
    log_containing(home, "worker/1", "saved")
    eventually(lambda: all(len(copied(ec2, bucket, job.id, rank)) == 2 for rank in (0, 1)))
    reclaim(ec2, lost)
    result = job.wait()
    assert seen(result) == [["old-0=10", "old-1=10", "shard-0=10", "shard-1=10"]] * 2
    set_aside = contents(folder_of(result) / "checkpoints-set-aside")
    assert (set_aside, ec2.instances()) == ({f"worker/{1 - lost}/attempt-1/shard-{1 - lost}": "20"}, [])


@pytest.mark.slow
@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_lost_nodes_save_that_the_others_had_not_finished_is_set_aside(ec2, bucket, home, is_replaced):
    first = """echo 10 >shard-$RANK; echo saved; until [ -e ~/go ]; do sleep 0.1; done
      if [ $RANK = 0 ]; then exec 3>shard-0; echo 2 >&3; echo writing; else echo 20 >shard-1; touch late; fi
      sleep 600"""
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {first}; fi; {SHOW}"
    job = launcher.Cluster(spot=True).start(
        command=command, num_workers=2, down=True, max_interruptions=int(is_replaced)
    )
    log_containing(home, "worker/1", "saved")
    eventually(lambda: all(copied(ec2, bucket, job.id, rank) for rank in (0, 1)))
    (ec2.home(worker(ec2, 0)) / "go").touch()
    log_containing(home, "worker/0", "writing")
    await_next_snapshot(ec2, bucket, job.id, 1)
    (ec2.home(worker(ec2, 1)) / "go").touch()
    eventually(lambda: "late" in copied(ec2, bucket, job.id, 1))
    reclaim(ec2, 1)
    with suppress(launcher.CloudError):
        job.wait()
    folder = home / "runs/default" / job.id
    assert contents(folder / "checkpoints") == {"shard-0": "10", "shard-1": "10"}
    assert sorted(contents(folder / "checkpoints-set-aside").values()) == ["", "2", "20"]


@pytest.mark.slow
@pytest.mark.parametrize("output", [None, "s3://bucket"])
def test_a_first_save_does_not_count_without_the_part_of_a_node_that_was_lost_during_it(ec2, bucket, home, output):
    first = "trap 'touch shard-0 metadata; exit' TERM; echo ready; sleep 600 & wait"
    command = f"{ENTER}{ATTEMPT}if [ $attempt = 1 ]; then {first}; fi; {SHOW}"
    job = launcher.Cluster(spot=True).start(command=command, num_workers=2, output=output)
    log_containing(home, "worker/0", "ready")
    for rank in (0, 1):
        await_next_snapshot(ec2, bucket, job.id, rank)
    reclaim(ec2, 1)
    result = job.wait()
    assert (seen(result), len(contents(folder_of(result) / "checkpoints-set-aside"))) == ([[], []], 2)


@pytest.mark.slow
def test_a_job_that_ends_with_a_lost_node_still_has_its_shard(ec2, bucket, home):
    job = launcher.Cluster().start(
        command=f"{ENTER}echo $RANK >shard-$RANK; echo saved; sleep 600", num_workers=2, down=True
    )
    log_containing(home, "worker/1", "saved")
    eventually(lambda: all(copied(ec2, bucket, job.id, rank) for rank in (0, 1)))
    ec2.client.terminate_instances(InstanceIds=[worker(ec2, 1)])
    with pytest.raises(launcher.LauncherError) as raised:
        job.wait()
    assert contents(folder_of(raised.value.result) / "checkpoints") == {"shard-0": "0", "shard-1": "1"}


@pytest.mark.slow
def test_resume_takes_a_whole_set_from_a_job_whose_nodes_all_went_during_a_save(ec2, bucket, home):
    """A look at a half-written save leaves no trace to wait for, so the pause spans two looks."""
    command = f"""{ENTER}echo 10 >a-$RANK; echo 10 >b-$RANK; echo saved
      until [ -e ~/go ]; do sleep 0.1; done
      echo 20 >a-$RANK; exec 3>b-$RANK; echo 2 >&3; sleep 5; echo halfway; sleep 600"""
    process = start_cli(f"--command={command}", "--num_workers=2", "--spot", "--output=s3://bucket")
    job = job_of(log_containing(home, "worker/1", "saved"))
    eventually(lambda: all(len(copied(ec2, bucket, job, rank)) == 2 for rank in (0, 1)))
    for instance in ec2.ids("worker"):
        (ec2.home(instance) / "go").touch()
    log_containing(home, "worker/0", "halfway")
    process.send_signal(signal.SIGKILL)
    finish(process)
    for rank in (0, 1):
        reclaim(ec2, rank)
    resumed = launcher.launch(provider="local", command=ENTER + SHOW, resume=f"s3://bucket/default/{job}")
    assert seen(resumed) == [["a-0=10", "a-1=10", "b-0=10", "b-1=10"]]


def test_nodes_without_python_keep_their_checkpoints_and_refuse_to_resume_from_half(local, monkeypatch):
    monkeypatch.setattr(node_probe, "NodeFacts", lambda **facts: NodeFacts(**{**facts, "plain_python": None}))
    result = launcher.launch(command=f"{ENTER}echo $RANK >shard-$RANK; echo r$RANK >rng", num_workers=2, down=True)
    assert contents(folder_of(result) / "checkpoints") == {"shard-0": "0", "shard-1": "1", "rng": "r0"}
    assert contents(folder_of(result) / "checkpoints-by-node") == {"worker/1/rng": "r1"}
    with pytest.raises(launcher.CloudError, match="need Python 3"):
        launcher.launch(command="true", num_workers=2, resume=folder_of(result))


def test_a_node_without_python_that_saves_nothing_is_not_taken_for_lost(local, monkeypatch):
    monkeypatch.setattr(node_probe, "NodeFacts", lambda **facts: NodeFacts(**{**facts, "plain_python": None}))
    result = launcher.launch(command=f"if [ $RANK = 0 ]; then {ENTER}echo weights >model; fi", num_workers=2, down=True)
    assert contents(folder_of(result) / "checkpoints") == {"model": "weights"}


@pytest.mark.slow
def test_down_keeps_the_checkpoint_of_cnn():
    result = launcher.launch(
        provider="local", workload="cnn", num_ps=0, num_batches=20, workload_args="--save_model_steps=10", down=True
    )
    assert (folder_of(result) / "checkpoints/checkpoint.npz").stat().st_size > 1000


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pytorch_ends_with_the_same_weights_after_a_killed_worker_a_lost_node_and_a_resume(ec2, bucket, home):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch, which `scripts/test --all` installs")
    script = Path(__file__).with_name("sharded_training.py")
    cluster = launcher.Cluster(spot=True, num_workers=2, upload=script)

    def outcome(result):
        logs = [Path(task.log).read_text() for task in result.tasks]
        return [(re.search(r"starts at step (\d+)", log)[1], re.search("weights .*", log)[0]) for log in logs]

    def start_and_wait_at_step_30(**settings):
        job = cluster.start(command=f"torchrun {script.name} 30", **settings)
        logs = [home / f"runs/default/{job.id}/attempt-1/worker/{rank}.log" for rank in (0, 1)]
        eventually(lambda: all(log.exists() and "waiting" in log.read_text() for log in logs), 300)
        return job

    undisturbed = cluster.start(command=f"torchrun {script.name}").wait()
    weights = outcome(undisturbed)[0][1]

    job = start_and_wait_at_step_30()
    max(job_processes(job.id)["worker/1"], key=lambda process: process.create_time()).terminate()
    assert outcome(job.wait()) == [("20", weights)] * 2

    job = start_and_wait_at_step_30(down=True)
    eventually(lambda: all(f"20/__{rank}_0.distcp" in copied(ec2, bucket, job.id, rank) for rank in (0, 1)))
    reclaim(ec2, 0)
    result = job.wait()
    assert (outcome(result), ec2.instances()) == ([("20", weights)] * 2, [])

    resumed = cluster.start(command=f"torchrun {script.name}", resume=folder_of(result), down=True).wait()
    assert outcome(resumed) == [("40", weights)] * 2
