"""The state folder is private, and nothing that is wrong with it stands between a user and ending a bill."""

import json
import shutil
import stat
import subprocess
import sys

import pytest

import launcher
from launcher.state.home import computer_id, launcher_home
from tests.helpers import cli

DAMAGE = [
    "",
    "[]",
    '{"format": 1}',
    '{"format": 1, "settings": 5, "status": 5, "failure": null, "tasks": [], "nodes": 5}',
]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_home_is_private_and_an_existing_one_becomes_so(local, home):
    launcher.launch(command="true")
    assert mode(home) == 0o700
    home.chmod(0o755)
    launcher.status(provider="local")
    assert mode(home) == 0o700


def test_of_a_folder_that_holds_other_files_only_the_launchers_are_closed(home):
    for folder in (home, home / "runs", home / "notes"):
        folder.mkdir()
        folder.chmod(0o755)
    launcher_home()
    assert (mode(home), mode(home / "runs"), mode(home / "notes")) == (0o755, 0o700, 0o755)


def test_a_computer_whose_id_is_damaged_has_a_steady_one(home):
    home.mkdir()
    (home / "computer.json").touch()
    assert computer_id() == computer_id() != ""


@pytest.mark.parametrize("text", [DAMAGE[0], *(pytest.param(text, marks=pytest.mark.slow) for text in DAMAGE[1:])])
def test_damaged_files_block_neither_status_nor_terminate(bare_ec2, home, text):
    launcher.launch(command="true")
    for path in home.rglob("*.json"):
        path.write_text(text)
    assert [len(run.nodes) for run in launcher.status()] == [1]
    assert (len(launcher.terminate(run="default")), bare_ec2.instances()) == (1, [])


def test_a_damaged_key_blocks_neither_status_nor_terminate(bare_ec2, home):
    launcher.launch(command="true")
    (home / "keys/id_ed25519").write_text("")
    assert [len(run.nodes) for run in launcher.status()] == [1]
    assert (len(launcher.terminate(run="default")), bare_ec2.instances()) == (1, [])


def test_the_jobs_record_stands_in_for_a_damaged_location(ec2, home, monkeypatch):
    launcher.launch(command="true")
    next(home.glob("runs/default/place-*.json")).write_text("")
    monkeypatch.setenv("LAUNCHER_REGION", "us-west-2")
    done = cli("terminate", "default", "--yes")
    assert (done.returncode, "Cannot read" in done.stderr, ec2.instances()) == (0, True, [])
    assert not list(home.glob("runs/default/place-*.json"))


def test_a_damaged_local_node_can_be_ended(local, home):
    launcher.launch(command="true")
    next(home.glob("local/*/node.json")).write_text("")
    assert (len(launcher.terminate(run="default")), list(home.glob("local/*"))) == (1, [])


def test_a_damaged_settings_file_is_left_out_where_the_run_is_certain(local, tmp_path, monkeypatch):
    launcher.launch(command="true")
    (tmp_path / "settings.yaml").write_text("run: [")
    with monkeypatch.context() as patch:
        patch.setenv("LAUNCHER_CONFIG", str(tmp_path / "settings.yaml"))
        patch.setenv("KEY_NAME", "shared")
        assert len(json.loads(cli("status", "--json").stdout)) == 1
        unnamed = cli("terminate", "--yes")
        assert (unnamed.returncode, "--config=/dev/null" in unnamed.stderr) == (2, True)
        assert cli("terminate", "default", "--yes").returncode == 0
    assert launcher.status("default") == []


@pytest.mark.namespaces
@pytest.mark.parametrize("fault", ["read-only", "full"])
def test_a_home_that_cannot_be_written_blocks_neither_status_nor_terminate(bare_ec2, home, tmp_path, fault):
    launcher.launch(command="true")
    shutil.copytree(home, tmp_path / "copy")
    spoil = 'mount -o remount,ro "$1"' if fault == "read-only" else '! cat /dev/zero >"$1/.filler"'
    steps = ['mount -t tmpfs -o size=1m tmpfs "$1"', 'cp -a "$2/." "$1"', spoil]
    steps += ['"$0" -m launcher status', '"$0" -m launcher terminate default --yes']
    command = ["unshare", "--mount", "sh", "-c", " && ".join(steps), sys.executable, home, tmp_path / "copy"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (done.returncode, "1 node" in done.stdout, bare_ec2.instances()) == (0, True, []), done.stderr


@pytest.mark.slow
@pytest.mark.namespaces
def test_with_a_home_that_cannot_be_read_terminate_names_the_way_out(bare_ec2, home):
    launcher.launch(command="true")
    home.chmod(0)
    command = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", sys.executable, "-m", "launcher"]
    command += ["terminate", "default", "--yes"]
    kept = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (kept.returncode, "--force" in kept.stderr) == (3, True), kept.stderr
    forced = subprocess.run([*command, "--force"], capture_output=True, text=True, timeout=240)
    assert (forced.returncode, bare_ec2.instances()) == (0, [])
