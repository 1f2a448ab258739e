"""Data from S3 and output to it, on moto."""

import json
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from tests.helpers import WAITS_IN_FIRST_ATTEMPT, eventually, finish, job_of, log_containing, start_cli

LIST = 'cd "$LAUNCHER_DATA_DIR" && find . -mindepth 1 | cut -c3-'
COUNT = """state=$LAUNCHER_CHECKPOINT_DIR/state; mkdir -p "${state%/*}"
if [ -e "$state" ]; then echo "resumed from $(cat "$state")"; else echo 7 >"$state"; echo saved; sleep 600; fi"""

NET = """import keras
def build():
    untrained = keras.layers.Dense(2, kernel_initializer="zeros")
    return keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), untrained])
"""


class Bucket:
    def __init__(self, rig):
        self.client = rig.connect("us-east-1", "s3")
        self.client.create_bucket(Bucket="bucket")

    def put(self, names, content=b"data"):
        for name in names:
            self.client.put_object(Bucket="bucket", Key=name, Body=content)

    def read(self, key):
        try:
            return self.client.get_object(Bucket="bucket", Key=key)["Body"].read()
        except self.client.exceptions.NoSuchKey:
            return b""


@pytest.fixture
def bucket(ec2, monkeypatch):
    monkeypatch.setenv("LAUNCHER_INSTANCE_PROFILE", "launcher-data")
    return Bucket(ec2)


def lines(result):
    return [set(Path(task.log).read_text().splitlines()) for task in result.tasks]


def plain_bitmap(shade):
    pixels = bytes([shade]) * 12 * 12 * 3
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 12, 12, 1, 24) + pixels


@pytest.mark.slow
def test_each_worker_gets_its_share_once(bucket, capsys):
    shards = {f"train-0000{index}-of-00005" for index in range(5)}
    bucket.put([*(f"set/{name}" for name in [*shards, "labels.txt", "validation-00000-of-00001"]), "set2/other"])
    settings = {"command": LIST, "data_dir": "s3://bucket/set", "num_workers": 2}
    first, second = lines(launcher.launch(**settings))
    assert first & second == {"labels.txt", "validation-00000-of-00001", ".launcher-share"}
    assert (first ^ second, len(first & shards)) == (shards, 3)
    assert re.search(r"worker/0 \| Copied 5 files|worker/1 \| Copied 4 files", capsys.readouterr().err)

    bucket.put(["set/labels.txt"], b"else")
    settings.update(num_workers=1, command=f"{LIST}; cat labels.txt")
    assert lines(launcher.launch(**settings)) == [{*shards, "labels.txt", "validation-00000-of-00001", "else"}]
    assert "Copied 3 files" in capsys.readouterr().err


@pytest.mark.slow
def test_every_worker_has_every_class_folder(bucket):
    bucket.put(
        [
            "cat/1.JPG",
            "cat/2.png",
            "dog/1.jpeg",
            "../escape.jpg",
            "model-00001-of-00002.bin",
            "model-00002-of-00002.bin",
        ]
    )
    first, second = lines(launcher.launch(command=LIST, data_dir="s3://bucket", num_workers=2))
    assert (first - second, second - first) == ({"cat/1.JPG", "dog/1.jpeg"}, {"cat/2.png"})
    assert {"cat", "dog", ".launcher-share"} < first & second
    whole = lines(launcher.launch(command=LIST, data_dir="s3://bucket", num_workers=2, share_data=False))
    assert whole == [(first | second) - {".launcher-share"}] * 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_dir": "s3://bucket/nothing"}, "nothing under s3://bucket/nothing/"),
        ({"output": "s3://bukket/out"}, "no bucket 'bukket'"),
        ({"output": "s3://"}, "no bucket ''"),
        ({"resume": "s3://bucket/job"}, "nothing under s3://bucket/job/checkpoints/"),
    ],
)
def test_a_wrong_url_costs_nothing(ec2, bucket, settings, message):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.launch(command="true", **settings)
    assert not ec2.calls("RunInstances")


def test_nodes_without_a_role_are_not_launched(ec2):
    Bucket(ec2)
    with pytest.raises(launcher.SettingsError, match="Give --instance_profile"):
        launcher.launch(command="true", output="s3://bucket")
    assert not ec2.calls("RunInstances")


@pytest.mark.parametrize(("denied", "setting"), [("node", "data_dir"), ("node PUT", "output")])
def test_a_node_without_access_says_so_before_the_job(ec2, bucket, denied, setting):
    bucket.put(["set/a"])
    ec2.configure(denied_s3=[denied])
    with pytest.raises(launcher.JobFailed, match=r"s3://bucket/set.*AccessDenied.*--instance_profile") as raised:
        launcher.launch(command="true", **{setting: "s3://bucket/set"})
    assert (raised.value.result.failure.kind, raised.value.result.attempts) == ("storage_error", 0)


@pytest.mark.namespaces
def test_data_that_does_not_fit_is_not_begun(ec2, bucket):
    bucket.put(["set/a"])
    (ec2.image / "small").mkdir()
    (ec2.image / "small/sitecustomize.py").write_text(
        "import shutil, types\nshutil.disk_usage = lambda _: types.SimpleNamespace(free=10**8)\n"
    )
    with pytest.raises(launcher.JobFailed, match=r"has 0.1 GB free.*--disk_gb"):
        launcher.launch(command="true", data_dir="s3://bucket/set", activate="export PYTHONPATH=~/small")


@pytest.mark.slow
def test_only_the_nodes_need_access(ec2, bucket):
    ec2.configure(denied_s3=["testing"])
    command = 'echo "said $RANK"; mkdir "$LAUNCHER_CHECKPOINT_DIR"; echo $RANK >"$LAUNCHER_CHECKPOINT_DIR/state"'
    result = launcher.launch(command=command, num_workers=2, output="s3://bucket/out/", down=True)
    place = f"out/default/{result.job}"
    assert (result.output, ec2.instances()) == (f"s3://bucket/{place}", [])
    assert bucket.read(f"{place}/attempt-1/worker/1.log") == b"said 1\n"
    assert bucket.read(f"{place}/checkpoints/state") == b"0\n"
    stored = json.loads(bucket.read(f"{place}/result.json"))
    assert (stored["status"], "launch" in stored) == ("succeeded", False)


@pytest.mark.parametrize("denied", [["node"], ["node", "testing"]])
def test_a_checkpoint_that_a_node_cannot_send_comes_by_way_of_this_computer(ec2, bucket, home, denied):
    command = 'echo waiting; until [ -e go ]; do sleep 0.1; done; mkdir "$LAUNCHER_CHECKPOINT_DIR" && echo 7 >"$_/a"'
    job = launcher.Cluster().start(command=command, output="s3://bucket", down=True)
    log = log_containing(home, "worker/0", "waiting")
    ec2.configure(denied_s3=denied)
    (ec2.home(ec2.ids("worker")[0]) / "go").touch()
    if "testing" in denied:
        with pytest.raises(launcher.CloudError, match="Could not write to s3://bucket"):
            job.wait()
    else:
        assert (job.wait().status, bucket.read(f"default/{job.id}/checkpoints/a")) == ("succeeded", b"7\n")
    assert ((log.parents[2] / "checkpoints/a").read_text(), ec2.instances()) == ("7\n", [])


@pytest.mark.slow
def test_a_replacement_gets_the_current_checkpoints_and_terminate_loses_none(ec2, bucket, home):
    command = """mkdir "$LAUNCHER_CHECKPOINT_DIR"; cd "$_"; echo 1 >first; echo waiting
      until [ -e ~/go ]; do sleep 0.1; done; echo 2 >second; rm first; echo rotated; sleep 600"""
    process = start_cli(f"--command={command}", "--output=s3://bucket")
    job = job_of(log_containing(home, "worker/0", "waiting"))
    eventually(lambda: bucket.read(f"default/{job}/checkpoints.json"))
    ec2.configure(denied_s3=["node"])
    (ec2.home(ec2.ids("worker")[0]) / "go").touch()
    log_containing(home, "worker/0", "rotated")
    process.send_signal(signal.SIGKILL)
    finish(process)
    launcher.terminate(run="default")
    assert json.loads(bucket.read(f"default/{job}/result.json"))["status"] == "cancelled"
    resumed = launcher.launch(
        provider="local", command='ls "$LAUNCHER_CHECKPOINT_DIR"', resume=f"s3://bucket/default/{job}"
    )
    assert lines(resumed) == [{"second"}]


@pytest.mark.slow
def test_a_checkpoint_that_is_replaced_all_the_time_is_sent_and_a_half_written_one_is_not(bucket):
    command = """mkdir "$LAUNCHER_CHECKPOINT_DIR"; cd "$_"
      while sleep 0.05; do echo part; done >growing &
      while sleep 0.1; do echo whole >~/draft; mv ~/draft state; done"""
    job = launcher.Cluster().start(command=command, output="s3://bucket")
    place = f"default/{job.id}/checkpoints"
    eventually(lambda: bucket.read(f"{place}.json"))
    assert (json.loads(bucket.read(f"{place}.json"))["files"], bucket.read(f"{place}/state")) == (["state"], b"whole\n")
    job.cancel()


@pytest.mark.slow
def test_a_spot_job_loses_nothing_while_the_laptop_is_closed(ec2, bucket, home):
    command = f"if [ $RANK = 0 ]; then {COUNT}; fi"
    process = start_cli(f"--command={command}", "--num_workers=2", "--spot", "--output=s3://bucket", "--down")
    job = job_of(log_containing(home, "worker/0", "saved"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    eventually(
        lambda: bucket.read(f"default/{job}/checkpoints/state") and bucket.read(f"default/{job}/attempt-1/worker/0.log")
    )
    first = next(instance for instance in ec2.instances() if instance["AmiLaunchIndex"] == 0)
    ec2.control("end", instance=first["InstanceId"], reason="Server.SpotInstanceTermination")
    eventually(lambda: len(ec2.instances()) == 1)

    result = launcher.attach("default").wait()
    assert ([failure.kind for failure in result.retried], lines(result)[0]) == (
        ["spot_interruption"],
        {"resumed from 7"},
    )
    assert bucket.read(f"default/{job}/attempt-1/worker/0.log") == b"saved\n"
    assert json.loads(bucket.read(f"default/{job}/result.json")) == result.to_dict()
    assert not ec2.instances()
    assert lines(launcher.launch(command=command, resume=result.output)) == [{"resumed from 7"}]


@pytest.mark.slow
def test_training_goes_on_from_its_checkpoint_when_worker_0_is_lost(ec2, bucket, home, tmp_path):
    steps = 60
    (tmp_path / "net.py").write_text(NET + WAITS_IN_FIRST_ATTEMPT)
    settings = {"model": f"{tmp_path}/net.py:build", "num_workers": 2, "num_batches": steps}
    settings["workload_args"] = "--save_model_steps=20"
    job = launcher.Cluster(spot=True, output="s3://bucket").start(**settings)
    log_containing(home, "worker/0", "images/sec")
    listing = {"Bucket": "bucket", "Prefix": f"default/{job.id}/checkpoints/"}
    eventually(lambda: bucket.client.list_objects_v2(**listing)["KeyCount"])
    first = next(
        instance
        for instance in ec2.instances()
        if instance["AmiLaunchIndex"] == 0 and "worker" in instance["Tags"]["Name"]
    )
    ec2.control("end", instance=first["InstanceId"], reason="Server.SpotInstanceTermination")
    result = job.wait()
    log = Path(result.tasks[0].log).read_text()
    resumed, last = int(re.search(r"Resuming from step (\d+)", log)[1]), int(re.findall(r"(\d+)\timages/sec", log)[-1])
    assert (result.attempts, resumed > 0, resumed + last) == (2, True, steps)


@pytest.mark.slow
def test_an_own_model_learns_images_from_s3_and_its_weights_come_back(bucket, tmp_path):
    (tmp_path / "net.py").write_text(NET)
    for label, shade in [("dark", 20), ("light", 235)]:
        bucket.put([f"set/{label}/{index}.bmp" for index in range(5)], plain_bitmap(shade))
    result = launcher.launch(
        model=f"{tmp_path}/net.py:build",
        data_dir="s3://bucket/set",
        output=str(tmp_path / "out"),
        num_workers=2,
        batch_size=4,
        down=True,
    )
    program = (
        "import net, numpy, sys; model = net.build(); model.load_weights(sys.argv[1]); "
        "print(model(numpy.stack([-numpy.ones((8, 8, 3)), numpy.ones((8, 8, 3))])).numpy().argmax(1))"
    )
    weights = f"{result.output}/checkpoints/model.weights.h5"
    assert subprocess.check_output([sys.executable, "-c", program, weights], cwd=tmp_path, text=True) == "[0 1]\n"
