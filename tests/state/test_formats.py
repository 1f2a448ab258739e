"""What users have stored must keep opening. These literals are format 1: add new ones, never change them."""

import json
import shutil

import pytest

import launcher
from launcher.errors import Problems
from launcher.planning.load import stored_values
from launcher.planning.plans import recorded_workload
from launcher.providers.ec2.images import Image
from launcher.providers.ec2.instances import as_node
from launcher.remote.ssh.keys import pair_name
from launcher.state.home import computer_id
from launcher.state.job_record import JobRecord
from launcher.state.locations import saved_locations
from launcher.state.sweep_record import SweepRecord
from tests.helpers import keeps

RESULT = {
    "format": 1,
    "run": "cnn8",
    "job": "20261225-101500-ab12",
    "status": "failed",
    "attempts": 2,
    "images_per_sec": None,
    "failure": {"kind": "oom", "task": "worker/0", "message": "worker/0 ran out of memory.", "lines": ["OOM"]},
    "tasks": [
        {
            "name": "worker/0",
            "node": "worker/0",
            "exit_code": 1,
            "images_per_sec": None,
            "log": "/logs/0.log",
            "log_complete": True,
        }
    ],
    "retried": [{"kind": "task_died", "task": "ps/0", "message": "ps/0 exited with code 1.", "lines": []}],
    "provider": "ec2",
    "workload": "cnn",
    "settings": {"model": "tiny"},
    "gpus": 0,
    "nodes": [{"name": "worker/0", "id": "i-0123"}],
    "versions": {"python": "3.11.7"},
    "started": "2026-12-25T10:15:00.000000+00:00",
    "seconds": 12.5,
    "billing_nodes": 2,
}


def store(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def test_a_result_opens_whole(home):
    store(home / "runs/cnn8/20261225-101500-ab12/result.json", {**RESULT, "added_later": 1})
    assert keeps(RESULT, JobRecord.history("cnn8")[0][1].to_dict())


def test_the_logs_of_a_job_open_though_its_flags_would_now_be_refused(home):
    settings = {"model": "tiny", "workload_args": ["--no_such_flag=1"]}
    store(home / "runs/cnn8/20261225-101500-ab12/result.json", {**RESULT, "settings": settings})
    reader = recorded_workload(JobRecord.history("cnn8")[0][1]).reader("worker/0")
    reader.feed("10\timages/sec: 52.2 +/- 0.1 (jitter = 0.3)\t7.9")
    assert reader.last_step.rate == 52.2


@pytest.mark.parametrize(
    ("text", "message"), [(json.dumps({**RESULT, "format": 99}), "newer launcher"), ("{", "delete it")]
)
def test_a_result_that_cannot_be_read_is_named(home, text, message):
    record = JobRecord.named("cnn8", "job")
    record.folder.mkdir(parents=True)
    (record.folder / "result.json").write_text(text)
    with pytest.raises(launcher.SettingsError, match=message):
        record.read(strict=True)
    assert JobRecord.history("cnn8") == []


def test_a_location_and_a_local_node_open(home):
    location = {"provider": "local", "owner": "me"}
    node = {"id": "local-1", "run": "old", "owner": "me", "name": "ps/2", "launched": "2026-12-25T10:15:00+00:00"}
    store(home / "runs/old/place-1.json", {"format": 1, "settings": location})
    store(home / "local/local-1/node.json", {"format": 1, **node})
    assert saved_locations("old", Problems(), lambda saved: stored_values(saved, "")) == [location]
    assert [node.name for node in launcher.terminate(run="old")] == ["ps/2"]


def test_the_computers_id_and_a_jobs_settings_open(home):
    launch = {"spot": True, "tags": [["team", "vision"]], "max_hours": 2.0, "upload": ["/code:code"], "zone": None}
    store(home / "computer.json", {"format": 1, "id": "0123456789ab"})
    store(home / "runs/old/job/launch.json", {"format": 1, "settings": {**launch, "added_later": 1}})
    assert computer_id() == "0123456789ab"
    assert stored_values(JobRecord.named("old", "job").read_launch(), "") == {
        "spot": True,
        "tags": (("team", "vision"),),
        "max_hours": 2,
        "upload": ("/code:code",),
    }


def test_a_key_keeps_the_name_of_its_key_pair():
    assert pair_name("AAAAC3NzaC1lZDI1NTE5") == "launcher-a8c490b5783f1959"


def test_instance_tags_give_run_owner_and_rank():
    tags = {"format": "1", "run": "cnn8", "owner": "me", "role": "worker", "first_rank": "4", "launch": "ab"}
    instance = {
        "InstanceId": "i-0123",
        "InstanceType": "g4dn.xlarge",
        "LaunchTime": None,
        "AmiLaunchIndex": 2,
        "State": {"Name": "stopped"},
        "Tags": [{"Key": f"launcher:{key}", "Value": value} for key, value in tags.items()],
    }
    node = as_node(instance, "us-east-1")
    assert (node.run, node.owner, node.name, node.hourly_cost) == ("cnn8", "me", "worker/6", None)
    instance["Tags"] += [{"Key": "launcher:job", "Value": "j"}, {"Key": "launcher:hourly_cost", "Value": "0.526000"}]
    node = as_node(instance, "us-east-1")
    assert (node.job, node.hourly_cost) == ("j", 0.526)
    instance["Tags"] += [{"Key": "launcher:setup", "Value": "nvidia"}]
    assert (node.setup_for, as_node(instance, "us-east-1").setup_for) == (None, "nvidia")


def test_a_commands_result_opens_whole(home):
    added = {"downloads": ["/a"], "pending_downloads": {"worker/0": ["launcher-work/r/./out"]}, "output": "s3://b/r/j"}
    settings = {"command": "true", "metric": "(1)", "num_workers": 2, "num_ps": 0, "num_gpus": None}
    stored = {**RESULT, **added, "workload": "command", "settings": settings}
    store(home / "runs/cnn8/20261225-101500-ab12/result.json", stored)
    result = JobRecord.history("cnn8")[0][1]
    assert keeps(stored, result.to_dict())
    assert [slot.name for slot in recorded_workload(result).slots] == ["worker/0", "worker/1"]


def test_image_tags_say_what_it_is_for():
    tags = {"format": "1", "owner": "me", "recipe": "ab", "base": "ami-1", "accelerator": "cpu", "tensorflow": "2.22.0"}
    listed = [{"Key": f"launcher:{key}", "Value": value} for key, value in tags.items()]
    image = Image.of({"ImageId": "ami-2", "State": "available", "Tags": listed})
    assert all(getattr(image, key) == value for key, value in tags.items() if key != "format")


def test_a_sweep_opens_and_knows_its_cells_by_the_same_keys(home):
    key, folder = "7ff9edfac7a5a415-1", home / "sweeps/sweep"
    billing = {"i-0123": {"run": "sweep", "price": 0.526, "counted": 1798273752.6}}
    runs = {"sweep": {"place": {"provider": "ec2", "region": "us-east-1", "owner": "me"}, "before": ["i-9"]}}
    state = {"cells": {key: {}}, "is_finished": False, "cost": 1.5, "billing": billing, "runs": runs}
    added = {"findings": [{"kind": "nan_loss", "subject": "worker/0", "message": "nan"}], "copies": None, "cell": {}}
    store(folder / "sweep.json", {"format": 1, **state})
    store(folder / f"cells/{key}.json", {**RESULT, **added})
    assert state.items() <= vars(SweepRecord.named("sweep")).items()
    (result,) = launcher.sweep({"provider": "local", "model": "tiny", "python": "python3"}, dry_run=True)
    assert keeps({**RESULT, **added}, result.to_dict())


def test_a_saved_report_opens_as_a_baseline(tmp_path):
    row = {"format": 1, "path": "a", "source": "log", "status": "succeeded", "images_per_sec": 9.5, "failure": None}
    row.update(model="vgg16", batch_size=8, options={"xla": True}, devices=2, findings=[], mean=9.5)
    store(tmp_path / "before.json", [row])
    store(tmp_path / "now.json", [{**row, "images_per_sec": 5}])
    assert row.items() <= launcher.report(tmp_path / "before.json").rows[0].items()
    assert len(launcher.report(tmp_path / "now.json", baseline=tmp_path / "before.json").regressions) == 1


def test_checkpoints_that_were_left_on_any_worker_are_downloaded_once(local, home):
    result = launcher.launch(command="true", num_workers=2)
    for rank, node in enumerate(result.nodes):
        (folder,) = home.glob(f"local/{node['id']}/**/jobs/{result.job}")
        (folder / "began").unlink()
        shutil.rmtree(folder / "checkpoint-sync")
        store(folder / f"checkpoints/shard-{rank}", rank)
    launcher.launch(command="true", num_workers=2)
    downloaded = home / "runs/default" / result.job / "checkpoints"
    assert sorted(path.name for path in downloaded.iterdir()) == ["shard-0", "shard-1"]
    shutil.rmtree(downloaded)
    assert (len(launcher.terminate(run="default")), downloaded.exists()) == (2, False)
