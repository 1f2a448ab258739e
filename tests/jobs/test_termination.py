"""No node ends while it holds the only copy of a job's output, unless the user forces it."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import launcher
from launcher.api.terminate import plan_teardown
from launcher.jobs.fleet import Fleet
from tests.helpers import cli, eventually, finish, job_of, job_processes, log_containing, start_cli

WRITES_LATER = """echo waiting; until [ -e go ]; do sleep 0.1; done
  echo made >model; mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; echo 7 >"$LAUNCHER_CHECKPOINT_DIR/step" """


def stopped_node_with_output(ec2, home, workers=1):
    """Leave a job's output on nodes that have stopped, and return the job's folder here."""
    process = start_cli(f"--command={WRITES_LATER}", "--download=model", f"--num_workers={workers}")
    for rank in range(workers):
        job = job_of(log_containing(home, f"worker/{rank}", "waiting"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    for instance in ec2.ids("worker"):
        (ec2.home(instance) / "go").touch()
    eventually(lambda: not job_processes(job))
    ec2.client.stop_instances(InstanceIds=ec2.ids("worker"))
    eventually(lambda: len(ec2.instances("stopped")) == workers)
    return home / "runs/default" / job


@pytest.mark.namespaces
@pytest.mark.slow
def test_terminate_keeps_only_the_node_whose_download_cannot_be_read_until_forced(ec2):
    command = "touch model; [ $RANK = 0 ] || chmod 0 model"
    assert cli(f"--command={command}", "--num_workers=2", "--download=model", "--down").returncode == 3
    done = cli("terminate", "--yes")
    assert (done.returncode, "--force" in done.stderr) == (3, True)
    assert [found["AmiLaunchIndex"] for found in ec2.instances()] == [1]
    assert (cli("terminate", "--yes", "--force").returncode, ec2.instances(), ec2.own_groups()) == (0, [], [])


@pytest.mark.namespaces
def test_a_second_try_at_a_kept_node_leaves_the_checkpoints_whole(ec2, home):
    command = """mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; echo $RANK >"$LAUNCHER_CHECKPOINT_DIR/shard-$RANK"
      until [ -e "$LAUNCHER_CHECKPOINT_DIR/../attempt-1/checkpoints_worker/$RANK/pid" ]; do sleep 0.1; done
      touch model; [ $RANK = 0 ] || chmod 0 model"""
    with pytest.raises(launcher.CloudError, match="only copy"):
        launcher.launch(command=command, num_workers=2, download="model", down=True)
    launcher.Cluster().exec("chmod 644 model")
    result = launcher.attach("default").wait()
    assert sorted(path.name for path in home.glob("runs/*/*/checkpoints*/*")) == ["shard-0", "shard-1"]
    assert (len(result.downloads), result.pending_downloads, ec2.instances()) == (2, {}, [])
    assert len(list(home.glob("runs/*/*/attempt-1/checkpoints_worker/*.log"))) == 2


@pytest.mark.parametrize("computer", ["this one", pytest.param("another", marks=pytest.mark.slow)])
def test_terminate_starts_a_stopped_node_to_fetch_its_output(ec2, home, computer):
    folder = stopped_node_with_output(ec2, home)
    if computer == "another":
        shutil.rmtree(home)
    launcher.terminate(run="default")
    assert [(folder / name).read_text() for name in ("downloads/worker/0/model", "checkpoints/step")] == [
        "made\n",
        "7\n",
    ]
    assert not ec2.instances()


@pytest.mark.slow
def test_a_stopped_node_gets_longer_to_boot_than_a_running_one_gets_to_answer(ec2, home, monkeypatch):
    folder = stopped_node_with_output(ec2, home)
    for module in ("launcher.api.search", "launcher.jobs.termination"):
        monkeypatch.setattr(f"{module}.CONNECT_SECONDS", 1)
    ec2.configure(pending_seconds=2, boot={"refuse": 2})
    launcher.terminate(run="default")
    assert ((folder / "checkpoints/step").read_text(), ec2.instances()) == ("7\n", [])


@pytest.mark.slow
@pytest.mark.parametrize("computer", ["this one", "another"])
def test_a_stopped_node_that_cannot_be_started_is_kept_until_forced(ec2, home, computer):
    stopped_node_with_output(ec2, home)
    if computer == "another":
        shutil.rmtree(home)
    ec2.configure(faults=[{"action": "StartInstances", "code": "InsufficientInstanceCapacity"}])
    with pytest.raises(launcher.CloudError, match="only copy"):
        launcher.terminate(run="default")
    assert len(ec2.instances("stopped")) == 1
    assert (len(launcher.Cluster().terminate(force=True)), ec2.instances()) == (1, [])


@pytest.mark.slow
def test_a_smaller_job_overwrites_no_download_of_the_one_before(ec2, home):
    folder = stopped_node_with_output(ec2, home, workers=2)
    launcher.launch(command="echo second >model", down=True)
    assert [path.read_text() for path in folder.glob("downloads/worker/*/model")] == ["made\n"] * 2
    assert not ec2.instances()


@pytest.mark.namespaces
def test_a_launch_is_refused_while_it_could_overwrite_a_download(ec2):
    with pytest.raises(launcher.CloudError):
        launcher.launch(command="echo first >model; chmod 0 model", download="model")
    with pytest.raises(launcher.CloudError, match="could overwrite"):
        launcher.launch(command="rm -f model")
    assert launcher.Cluster().exec("chmod 644 model; cat model")[0].output.split() == ["first"]
    assert launcher.launch(command="rm -f model", down=True).billing_nodes == 0


def test_terminate_fetches_from_the_survivor_of_a_job_that_lost_its_launcher_and_a_node(ec2, home):
    process = start_cli("--command=echo 1 >model; echo made; sleep 600", "--num_workers=2", "--download=model")
    logs = [log_containing(home, f"worker/{rank}", "made") for rank in (0, 1)]
    process.send_signal(signal.SIGKILL)
    finish(process)
    ec2.client.terminate_instances(InstanceIds=ec2.ids("worker")[:1])
    eventually(lambda: ec2.instances("terminated"))
    launcher.terminate(run="default")
    assert (len(list(logs[0].parents[2].glob("downloads/worker/*/model"))), ec2.instances()) == (1, [])


@pytest.mark.slow
def test_attach_carries_on_when_a_node_is_lost_just_as_it_takes_the_job_over(ec2, home, monkeypatch):
    command = "--command=echo began; case $LAUNCHER_TASK_TOKEN in */attempt-1/*) sleep 600; esac"
    process = start_cli(command, "--num_workers=2", "--spot", "--down")
    log_containing(home, "worker/1", "began")
    process.send_signal(signal.SIGKILL)
    finish(process)
    take_over = Fleet.take_over

    def lose_a_node_and_take_over(fleet, job):
        ec2.control("end", instance=ec2.ids("worker")[0], reason="Server.SpotInstanceTermination")
        eventually(lambda: ec2.instances("terminated"))
        take_over(fleet, job)

    monkeypatch.setattr(Fleet, "take_over", lose_a_node_and_take_over)
    result = launcher.attach("default").wait()
    assert ([failure.kind for failure in result.retried], ec2.instances()) == (["spot_interruption"], [])


def test_terminate_keeps_a_node_whose_download_had_a_typo_until_a_job_fetches_it(local):
    with pytest.raises(launcher.CloudError, match="modle"):
        launcher.launch(command="echo 1 >model", download="modle", down=True)
    with pytest.raises(launcher.CloudError, match="left nothing at modle"):
        launcher.terminate(run="default")
    (path,) = launcher.launch(command="true", download="model").downloads
    assert (Path(path).read_text(), len(launcher.terminate(run="default"))) == ("1\n", 1)


def test_a_node_that_has_gone_since_it_was_listed_is_not_called_kept(ec2):
    with pytest.raises(launcher.CloudError, match="modle"):
        launcher.launch(command="true", download="modle")
    teardown = plan_teardown({"run": "default"}, print)
    ec2.client.terminate_instances(InstanceIds=ec2.ids("worker"))
    eventually(lambda: ec2.instances("terminated"))
    assert (len(teardown.carry_out()), ec2.own_groups()) == (1, [])


def test_a_with_block_keeps_such_a_node_too(local):
    with pytest.raises(launcher.CloudError, match="modle"), launcher.Cluster() as cluster:
        cluster.start(command="echo 1 >model", download="modle").wait()
    assert len(launcher.status(provider="local")) == 1


def test_a_sweep_whose_download_has_a_typo_keeps_its_node(local, tmp_path):
    file = tmp_path / "study.yaml"
    file.write_text(json.dumps({"download": "modle.pt", "command": "echo 1 >model.pt"}))
    done = cli("sweep", file)
    assert (done.returncode, "only copy" in done.stderr) == (3, True)
    assert len(launcher.status(provider="local")) == 1


def test_a_cell_does_not_get_the_file_of_the_cell_before(local, home):
    with pytest.raises(launcher.CloudError, match="model"):
        launcher.sweep({"download": "model", "command": ["echo 1 >model", "echo 2 >elsewhere"]})
    assert len(list(home.glob("runs/*/*/downloads/worker/0/model"))) == 1


def test_an_empty_folder_is_no_failure(local, tmp_path):
    command = 'mkdir -p out "$LAUNCHER_CHECKPOINT_DIR"'
    launcher.launch(command=command, download=f"out:{tmp_path}/mine", output=tmp_path / "output", down=True)
    assert (list((tmp_path / "mine").iterdir()), launcher.status(provider="local")) == ([], [])


def test_cancel_lets_the_supervisor_fetch_and_carry_out_down(anywhere, home):
    result = launcher.launch(command="echo 1 >model; echo made; sleep 600", download="model", down=True, detach=True)
    log_containing(home, "worker/0", "made")
    done = cli("cancel", "default")
    assert (done.returncode, launcher.status(provider=anywhere)) == (0, []), done.stderr
    assert (home / "runs/default" / result.job / "downloads/worker/0/model").read_text() == "1\n"
