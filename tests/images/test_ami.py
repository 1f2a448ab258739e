"""The real setup script on simulated nodes, the images made of them, and launches without AMI."""

import json
import signal
import subprocess
from pathlib import Path

import pytest

import launcher
from launcher.bundled import recipe_of
from launcher.providers.ec2 import images, recipe
from launcher.providers.ec2.settings import RecipeSettings
from tests.helpers import cli, eventually, finish, output, start_cli
from tests.rigs.mirror import OLDER_TENSORFLOW, PINS, UV

INSTALLED = "pip list --local --format=freeze"


@pytest.fixture
def account(bare_ec2, monkeypatch):
    """Give the test credentials, and nothing else."""
    monkeypatch.delenv("AMI")
    return bare_ec2


def build(*flags):
    done = cli("ami", "build", *flags)
    assert (done.returncode, done.stdout[:15]) == (0, "export AMI=ami-"), done.stderr
    return done.stdout.strip().partition("=")[2]


def built():
    return {image["id"]: image for image in json.loads(cli("ami", "list", "--json").stdout)}


def own_snapshots(rig):
    return rig.client.describe_snapshots(Filters=[{"Name": "tag-key", "Values": ["launcher:recipe"]}])["Snapshots"]


def planned_image(rig, **settings):
    image = launcher.plan(workload="cnn", **settings).requests[0]["ImageId"]
    return rig.client.describe_images(ImageIds=[image])["Images"][0]


def assert_nothing_is_left(rig):
    assert (rig.instances("pending", "running", "stopping", "stopped"), rig.own_groups()) == ([], [])


@pytest.mark.slow
def test_from_an_empty_account_to_training_on_a_built_image(account, tmp_path, capsys):
    (tmp_path / "extra.sh").write_text("python -c 'import sys; print(sys.prefix)' >extra\n")
    flags = [f"--extra_script={tmp_path}/extra.sh", "--env=TOKEN=s3cr3t"]
    image = build(*flags)
    assert_nothing_is_left(account)
    disk = account.folder / image
    assert (disk / "home/extra").read_text().endswith("/launcher-env\n")
    (packages,) = disk.glob("home/launcher-env/lib/*/site-packages")
    assert ("uv" in next(packages.glob("boto3-*/INSTALLER")).read_text()) == UV.exists()
    assert list(packages.glob("__pycache__/boto3_marker.*.pyc")) and not list(disk.glob("home/.cache/uv"))
    assert not any((disk / "home" / name).exists() for name in (".ssh/authorized_keys", ".launcher-node"))
    assert subprocess.run(["grep", "-rq", "s3cr3t", disk]).returncode == 1
    if account.environment.get("LAUNCHER_SSH_PORT") is None:  # Only there does the stand-in for sudo act.
        assert (list((disk / "etc/ssh").iterdir()), (disk / "etc/machine-id").read_text()) == ([], "")

    assert (build(*flags), len(account.calls("RunInstances"))) == (image, 1)
    for settings in ({}, {"workload": "cnn", "num_ps": 0}):
        result = launcher.launch(num_batches=20, extra_script=tmp_path / "extra.sh", **settings)
        assert ({node["image"] for node in result.nodes}, result.images_per_sec > 0) == ({image}, True)
    assert "Installing" not in capsys.readouterr().err
    launcher.terminate(run="default")

    newer = build(f"--tensorflow_version={OLDER_TENSORFLOW}", "--benchmarks_commit=master")
    assert [image["tensorflow"] for image in built().values()] == [OLDER_TENSORFLOW, PINS["tensorflow"]]
    assert planned_image(account, tensorflow_version=OLDER_TENSORFLOW, benchmarks_commit="master")["ImageId"] == newer
    assert planned_image(account)["Name"].startswith("Deep Learning")
    assert planned_image(account, extra_script=tmp_path / "extra.sh")["ImageId"] == image
    assert planned_image(account, worker_type="c5.large")["Name"].startswith("ubuntu/")

    assert cli("ami", "delete", image).returncode == 2  # No terminal to ask on.
    assert cli("ami", "delete", image, "--yes").returncode == 0
    assert (list(built()), [snapshot["SnapshotId"] for snapshot in own_snapshots(account)]) == (
        [newer],
        built()[newer]["snapshots"],
    )


@pytest.mark.slow
def test_credentials_alone_are_enough(account, capsys):
    plain = output(launcher.launch(command=f"command -v python; {INSTALLED}"))
    assert "/launcher-env/bin/python" in plain and "boto3" in plain and "tensorflow" not in plain

    result = launcher.launch(num_batches=20)
    assert (result.workload, result.images_per_sec > 0) == ("tf_cnn_benchmarks", True)
    assert "ami build --worker_type=g4dn.xlarge" in capsys.readouterr().err

    result = launcher.launch(command=INSTALLED, num_workers=2, num_ps=1)
    assert [log.name for log in Path(result.tasks[0].log).parents[1].glob("image_*/*")] == ["1.log"]
    worker, added = (Path(task.log).read_text().split() for task in result.tasks[:2])
    assert f"tensorflow=={PINS['tensorflow']}" in worker and worker == added
    on_ps = launcher.Cluster().exec(f"launcher-env/bin/{INSTALLED}")[0].output.replace("_", "-")
    assert f"tensorflow-cpu=={PINS['tensorflow']}" in on_ps


@pytest.mark.slow
def test_the_script_waits_for_the_apt_lock_and_is_safe_to_repeat(account, tmp_path):
    """git appears only once a stand-in for apt, which is locked at first, has installed it."""
    programs = {
        "git": '[ -e ~/installed ] && exec /usr/bin/git "$@"',
        "sudo": 'shift; exec "$@"',
        "cloud-init": "sleep 1; touch ~/booted; exit 2",
        "apt-get": """[ -e ~/booted ] || exit 1
          [ -e ~/tried ] || { touch ~/tried; echo 'E: Could not get lock /var/lib/apt/lists/lock'; exit 100; }
          case $* in *install*git*) touch ~/installed;; esac""",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    uploads = [f"{Path(__file__).parents[2]}/ami:ami", *(f"{tmp_path / name}:stand-ins/" for name in programs)]
    bare = planned_image(account, worker_type="c5.large")["ImageId"]
    settings = {
        "ami": bare,
        "worker_type": "c5.large",
        "upload": uploads,
        "command": "PATH=~/stand-ins:$PATH ami/setup.sh",
    }
    first, second = (Path(launcher.launch(max_attempts=1, **settings).tasks[0].log).read_text() for _ in range(2))
    assert "Waiting for the apt lock" in first and "Installing tensorflow-cpu" in first
    assert "Installing" not in second and "total images/sec" in second


def test_recipes_have_the_digests_that_are_in_the_tags_of_built_images():
    """The first two were computed by release 0.1.0. Only a change to what is installed may change them."""
    own = RecipeSettings(extra_script="true", tensorflow_version="2.19.1")
    recipes = [(RecipeSettings(), "nvidia"), (own, "cpu"), (RecipeSettings(), "nvidia", "PyTorch")]
    assert [recipe.digest(*given) for given in recipes] == ["848e3e21bce3ccbc", "bb98bf4d61bfe91c", "c190039b5121141f"]


@pytest.mark.slow
def test_a_node_that_was_set_up_with_pip_is_left_as_it_is(account, monkeypatch, home):
    settings = {"command": "cat ~/setups # for tensorflow", "setup": "echo once >>~/setups"}
    script = recipe.setup_script
    with monkeypatch.context() as earlier:
        earlier.setattr(recipe, "setup_script", lambda *given: recipe_of(script(*given)))
        launcher.launch(**settings)
    assert output(launcher.launch(**settings)) == "once\n"
    (log,) = home.glob("runs/*/*/attempt-1/image_worker/0.log")
    assert "Successfully installed boto3" in log.read_text()


def test_a_plain_launch_takes_only_an_image_of_the_default_recipe(account):
    bare, own_base = planned_image(account)["ImageId"], account.environment["AMI"]
    made = []

    def register(base, digest, **more):
        made.append(account.make_image())
        tags = {"recipe": digest, "base": base, "accelerator": "nvidia", **more}
        listed = [{"Key": f"launcher:{key}", "Value": value} for key, value in tags.items()]
        account.client.create_tags(Resources=made[-1:], Tags=listed)
        return made[-1]

    default = recipe.digest(RecipeSettings(), "nvidia")
    try:
        scripted = register(bare, recipe.digest(RecipeSettings(extra_script="true"), "nvidia"))
        rebased = register(own_base, default)
        assert planned_image(account)["ImageId"] == bare
        assert planned_image(account, extra_script="true")["ImageId"] == scripted
        assert planned_image(account, base_ami=own_base)["ImageId"] == rebased
        for tags in ({"digest": default}, {"digest": "of another version", "default_recipe": "true"}):
            plain = register(bare, **tags)
            assert planned_image(account)["ImageId"] == plain
            account.client.deregister_image(ImageId=made.pop())
    finally:
        for image in made:
            account.client.deregister_image(ImageId=image)


@pytest.mark.parametrize(
    ("worker_type", "name"),
    [
        ("g6.xlarge", "Deep Learning Base"),
        ("g5g.xlarge", "Deep Learning ARM64 Base"),
        ("c5.large", "noble-24.04-amd64"),
        ("c7g.large", "noble-24.04-arm64"),
    ],
)
def test_the_base_image_fits_the_type_also_without_ssm(account, worker_type, name):
    assert name in planned_image(account, worker_type=worker_type, num_ps=0)["Name"]
    account.configure(faults=[{"action": "GetParameter", "code": "AccessDeniedException"}])
    assert name in planned_image(account, worker_type=worker_type, num_ps=0)["Name"]


@pytest.mark.parametrize(
    ("worker_type", "message"), [("trn3.48xlarge", "no TensorFlow for the GPUs"), ("g6.xlarge", "--base_ami")]
)
def test_a_type_without_a_base_image_is_refused(account, monkeypatch, worker_type, message):
    account.configure(faults=[{"action": "GetParameter", "code": "ParameterNotFound"}])
    monkeypatch.setattr(images, "GPU_BASE_NAME", "that AWS has withdrawn")
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.plan(worker_type=worker_type, num_ps=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "configuration", "exit_code", "message"),
    [
        (["--benchmarks_commit=nowhere"], {}, 1, "no commit, tag or branch nowhere"),
        (["--device=gpu"], {}, 1, "TensorFlow sees no GPU"),
        ([], {"image_state": "failed"}, 3, "it is failed"),
        ([], {"faults": [{"action": "CreateImage", "code": "ResourceLimitExceeded"}]}, 3, "ResourceLimitExceeded"),
    ],
)
def test_a_failed_build_leaves_nothing(account, flags, configuration, exit_code, message):
    account.configure(has_environment=True, **configuration)
    done = cli("ami", "build", *flags)
    assert (done.returncode, message in done.stderr, done.stdout) == (exit_code, True, ""), done.stderr
    assert (built(), own_snapshots(account)) == ({}, [])
    assert_nothing_is_left(account)


@pytest.mark.slow
@pytest.mark.parametrize("action", ["RunInstances", "CreateImage"])
def test_a_builder_shows_in_status_and_goes_with_ctrl_c(account, action):
    account.configure(has_environment=True, image_seconds=600)
    process = start_cli("ami", "build")
    eventually(lambda: account.calls(action), 200)
    (run,) = eventually(lambda: [found for found in launcher.status() if found.nodes])
    assert run.run.startswith("ami-build-") and account.calls("RunInstances")[0]["UserData"]
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == 130
    assert (built(), own_snapshots(account)) == ({}, [])
    assert_nothing_is_left(account)


def test_only_built_images_are_deleted(ec2):
    done = cli("ami", "delete", ec2.environment["AMI"], "--yes")
    assert (done.returncode, "deletes no others" in done.stderr, ec2.calls("DeregisterImage")) == (2, True, [])
    assert "build, list or delete" in cli("ami").stderr
