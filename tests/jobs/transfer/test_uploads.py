"""What an upload sends, and what it leaves alone on the node."""

import hashlib
import itertools
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

import launcher
from launcher.errors import NodeError, Problems
from launcher.jobs.transfer.uploads import Uploader
from launcher.planning.transfers import plan_transfers
from launcher.providers.local.provider import this_computer
from launcher.settings.groups import JobSettings
from tests.helpers import install_program, output, write
from tests.rigs.workstations import start_workstations

LIST = "find . -type f -o -type l | sort"


def test_only_what_changed_is_sent_again(ec2, tmp_path, capsys):
    files = dict.fromkeys(["same", "edited", "deleted there", "mode", "gone", "gone but edited", "-a b\\c"], "first")
    code, single = write(tmp_path / "code", files), write(tmp_path, {"single": "one"}) / "single"
    settings = {"command": "true", "upload": [f"{code}:code", f"{single}:code/"]}
    there = ec2.home(launcher.launch(**settings).nodes[0]["id"]) / "code"
    before = {path.name: path.stat().st_ctime_ns for path in there.iterdir()}
    write(code, {"edited": "later", "new": "later"})
    write(there, {"made there": "other", "gone but edited": "other"})
    (there / "deleted there").unlink()
    (code / "mode").chmod(0o755)
    for name in ("gone", "gone but edited"):
        (code / name).unlink()
    launcher.launch(**settings)
    untouched = {path.name for path in there.iterdir() if before.get(path.name) == path.stat().st_ctime_ns}
    assert untouched == {"same", "single", "-a b\\c"}
    assert {path.name: path.read_text() for path in there.iterdir()} == {
        **{path.name: path.read_text() for path in [*code.iterdir(), single]},
        **dict.fromkeys(["made there", "gone but edited"], "other"),
    }
    assert (there / "mode").stat().st_mode & 0o100
    assert "sent 4 of 6 files" in capsys.readouterr().err


def test_links_and_folders_may_change_places(local, tmp_path):
    code = write(tmp_path / "code", {"a/b/file": "old"})
    outside = write(tmp_path / "outside", {"file": "outside", "v2.py": "second"})
    (code / "data").symlink_to(outside)
    (tmp_path / "train.py").symlink_to(outside / "v2.py")
    settings = {"upload": [code, tmp_path / "train.py"], "command": "cat data/file train.py; cat a/b || :"}
    assert output(launcher.launch(**settings)).startswith("outsidesecond")
    (code / "data").unlink()
    shutil.rmtree(code / "a")
    write(code, {"data/file": "inside", "a/b": "file"})
    assert (output(launcher.launch(**settings)), (outside / "file").read_text()) == ("insidesecondfile", "outside")


def test_the_launchers_own_folder_is_never_uploaded(local, home, tmp_path):
    write(home, {"keys/id_ed25519": "private"})
    assert "id_ed25519" not in output(launcher.launch(command=LIST, upload=tmp_path))


@pytest.fixture
def node(tmp_path):
    (tmp_path / "node").mkdir()
    return tmp_path / "node"


@pytest.fixture
def send(node, tmp_path):
    """Uploads to the node as a launch does, and returns what the user is told."""

    def run(*texts):
        uploads, said = plan_transfers("run", JobSettings(upload=texts), [], Problems()).uploads, []
        for upload in uploads:
            sender = Uploader(upload, Path(tempfile.mkdtemp(dir=tmp_path)), uploads)
            sender.send(this_computer(node))
            said += [event.text for event in sender.outcome()]
        return "\n".join(said)

    return run


def tree(folder):
    """The files and links, without the random part of a kept copy's name."""
    return {
        re.sub(r"\.node-\w{6}", ".node", str(path.relative_to(folder))): (
            f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
        )
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def become(path, kind, text):
    if path.is_symlink() or path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(exist_ok=True)
    if kind == "link":
        path.symlink_to(text)
    elif kind == "empty folder":
        path.mkdir()
    else:
        write(path.parent, {path.name + ("/deep/file" if kind == "folder" else ""): text})


def test_what_a_job_wrote_outlasts_the_next_upload(local, tmp_path, capsys):
    code = write(tmp_path / "code", {"model": "untrained "})
    settings = {"upload": code, "command": "printf 'trained ' >>model; cat model*"}
    launcher.launch(**settings)
    assert output(launcher.launch(**settings)) == "untrained trained trained "
    assert "changed on a node and not here: model." in capsys.readouterr().err
    write(code, {"model": "new "})
    assert output(launcher.launch(**settings)) == "new trained untrained trained trained "


@pytest.mark.parametrize("name", ["model", "-a b\\c\nd"])
@pytest.mark.parametrize("is_single", [False, True])
def test_a_change_on_the_node_is_never_lost(send, node, tmp_path, name, is_single):
    code = write(tmp_path / "code", {name: "first"})
    upload = f"{code / name if is_single else code}:work/"
    send(upload)
    write(code, {name: "second"})
    assert "kept" not in send(upload)
    write(node / "work", {name: "the job's"})
    assert f"changed on a node and not here: {name}" in send(upload)
    assert tree(node / "work") == {name: "the job's"}
    write(code, {name: "third"})
    assert f"kept there as: {name}.node-" in send(upload)
    assert tree(node / "work") == {name: "third", f"{name}.node": "the job's"}


def test_a_first_upload_keeps_what_it_replaces(send, node, tmp_path):
    write(node, {"work/a": "only copy", "work/same": "same"})
    send(f"{write(tmp_path / 'code', {'a': 'mine', 'same': 'same'})}:work")
    assert tree(node / "work") == {"a": "mine", "a.node": "only copy", "same": "same"}


def test_a_mode_that_the_setup_changed_stays(send, node, tmp_path):
    upload = f"{write(tmp_path / 'code', {'run.sh': 'true'})}:work"
    send(upload)
    (node / "work/run.sh").chmod(0o755)
    send(upload)
    assert (node / "work/run.sh").stat().st_mode & 0o100


def test_another_uploads_file_does_not_pass_for_a_jobs(send, node, tmp_path):
    a, b = (write(tmp_path / name, {"train.py": name}) for name in "ab")
    for uploads, expected in [
        ([f"{a}:work"], "a"),
        ([f"{b}:{node}/work/"], "b"),
        ([f"{a}:work"], "a"),
        ([f"{a}:work", f"{b}/train.py:work/train.py"], "b"),
        ([f"{a}:work"], "a"),
    ]:
        send(*uploads)
        assert tree(node / "work") == {"train.py": expected}


def test_the_patch_does_not_pass_for_a_jobs_work(local, tmp_path):
    for count in (1, 2):
        mine = write(tmp_path, {"variable_mgr.py": f"MINE = xrange({count})\n"}) / "variable_mgr.py"
        launcher.launch(upload=f"{mine}:{local}/")
    assert (local / "variable_mgr.py").read_text() == "MINE = range(2)\n"
    assert [path.read_text()[:10] for path in local.glob("*.node-*")] == ["def unique"]


KINDS = ["file", "folder", "empty folder", "link"]


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(KINDS, 2)))
@pytest.mark.parametrize("is_used", [False, True])
def test_any_kind_may_become_any_other(send, node, tmp_path, before, after, is_used):
    code, work = tmp_path / "code", node / "work"
    become(code / "x", before, "old")
    send(f"{code}:work")
    if is_used and "folder" in before:
        write(work, {"x/cache": "the job's"})
    elif is_used:
        become(work / "x", before, "the job's")
    become(code / "x", after, "new")
    send(f"{code}:work")
    found = tree(work)
    assert [name for name, text in found.items() if "the job's" in text] or not is_used
    assert {name: text for name, text in found.items() if "the job's" not in text} == tree(code)
    assert (work / "x").is_dir() == ("folder" in after)
    send(f"{code}:work")
    assert tree(work) == found


@pytest.mark.parametrize(("ours", "theirs"), [("file", "folder"), ("folder", "file"), ("link", "folder")])
def test_a_kind_that_a_job_changed_stays(send, node, tmp_path, ours, theirs):
    become(tmp_path / "code/x", ours, "mine")
    send(f"{tmp_path}/code:work")
    become(node / "work/x", theirs, "the job's")
    before = tree(node / "work")
    assert "not here: x." in send(f"{tmp_path}/code:work")
    assert tree(node / "work") == before


def test_the_upload_itself_may_become_a_folder(send, node, tmp_path):
    for kind in ("file", "folder"):
        become(tmp_path / "x", kind, kind)
        send(f"{tmp_path}/x:work/x")
    assert tree(node / "work") == {"x/deep/file": "folder"}
    write(node, {"notes": "only copy"})
    with pytest.raises(NodeError, match=r"notes on .* is a file"):
        send(f"{tmp_path}/x:notes/")
    assert (node / "notes").read_text() == "only copy"


def test_a_folder_that_was_linked_to_another_disk_gets_its_files(send, node, tmp_path):
    write(node, {"disk/big": "data"})
    become(node / "work/data", "link", "../disk")
    send(f"{write(tmp_path / 'code', {'data/list': 'mine'})}:work")
    assert (tree(node / "work"), tree(node / "disk")) == ({"data": "-> ../disk"}, {"big": "data", "list": "mine"})


def test_a_link_can_be_replaced_by_what_it_leads_to(send, node, tmp_path):
    code = write(tmp_path / "code", {"a": "a"})
    (code / "data").symlink_to(write(tmp_path / "outside", {"file": "data"}))
    (code / "absolute").symlink_to(code / "a")
    send(f"{code}:work")
    for uploads in itertools.permutations([f"{code}/data:work/data", f"{code}:work"]):
        assert "node" not in send(*uploads).replace(str(tmp_path), "")
        assert tree(node / "work") == {"a": "a", "absolute": "-> a", "data/file": "data"}


def test_a_broken_transfer_is_repaired_by_the_next(send, node, tmp_path, monkeypatch):
    upload = f"{write(tmp_path / 'code', {'a': 'x' * 50_000})}:work"
    send(upload)
    (node / "work/a").unlink()
    install_program(tmp_path / "bin", "tar", f'head -c 20480 | {shutil.which("tar")} "$@"')
    with monkeypatch.context() as patch, pytest.raises(NodeError):
        patch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
        send(upload)
    send(upload)
    assert (node / "work/a").read_text() == "x" * 50_000


def test_a_folder_that_the_node_shares_with_this_computer_loses_nothing(send, tmp_path):
    code = write(tmp_path / "code", {"a": "a", "notes": "only copy"})
    send(f"{code}:{code}")
    write(code, {".gitignore": "notes"})
    send(f"{code}:{code}")
    assert tree(code) == {"a": "a", "notes": "only copy", ".gitignore": "notes"}


def test_a_host_remembers_its_uploads_after_down(ec2, monkeypatch, tmp_path):
    (host,) = start_workstations(ec2, monkeypatch, 1)
    code = write(tmp_path / "code", {"model": "first", "train.py": "first"})
    settings = {"hosts": str(host), "upload": f"{code}:work", "down": True}
    launcher.launch(command="printf trained >work/model", **settings)
    write(code, {"train.py": "second"})
    launcher.launch(command="true", **settings)
    assert tree(host.home / "work") == {"model": "trained", "train.py": "second"}


def test_a_memo_in_the_nodes_own_folder_is_understood(send, node, tmp_path):
    """Release 0.1.0 wrote these."""
    code = write(tmp_path / "code", {"model": "first", "edited": "second", "was a link/file": "file"})
    write(node / "work", {"model": "trained", "edited": "first", "gone": "first"})
    (node / "work/was a link").symlink_to(write(tmp_path / "outside", {"file": "outside"}))
    sent = {**dict.fromkeys(["model", "edited", "gone"], hashlib.sha256(b"first").hexdigest()), "was a link": "link"}
    name = hashlib.sha256(f"{code}\0work".encode()).hexdigest()[:16]
    write(node, {f".launcher-node/v1/local/uploads/{name}.json": json.dumps({"format": 1, "files": sent})})
    for _ in range(2):
        send(f"{code}:work")
        assert tree(node / "work") == {"model": "trained", "edited": "second", "was a link/file": "file"}
    assert tree(tmp_path / "outside") == {"file": "outside"}


def test_a_colon_may_be_part_of_the_name(local, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"run-12/wrong": "", "run-12:30/right": ""}))
    result = launcher.launch(command=f"{LIST}; pwd", upload=["run-12:30", "run-12:30:b", "run-12:./30"])
    *names, folder = output(result).splitlines()
    assert (names, folder.endswith("launcher-work/default")) == (["./30/wrong", "./b/right", "./right"], True)
