"""What an upload sends, and what it leaves alone on the node."""

import shutil
import subprocess
from pathlib import Path

import launcher

LIST = "find . -type f -o -type l | sort"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def output(result, task=0):
    return Path(result.tasks[task].log).read_text()


def test_an_upload_leaves_out_what_git_ignores(local, tmp_path):
    names = ["a.py", "a.log", "keep.log", "build/x", "src/build/y", "src/top", "top", "src/b.tmp", "c.tmp", "src/d.log"]
    rules = {".gitignore": "*.log\r\n!keep.log\nbuild/\n/top\n# a.py\nodd\\\n", "src/.gitignore": "*.tmp\n!d.log\n"}
    code = write(tmp_path / "code", {**dict.fromkeys(names, ""), **rules})
    subprocess.run(["git", "init", "-q", code], check=True)
    tracked = subprocess.check_output(
        ["git", "ls-files", "--others", "--exclude-standard"], cwd=code, text=True
    ).split()
    assert sorted(output(launcher.launch(command=LIST, upload=code)).split()) == [
        f"./{each}" for each in sorted(tracked)
    ]
    for folder, expected in {"src": ["./.gitignore", "./d.log", "./top"], "build": ["./x"]}.items():
        assert sorted(output(launcher.launch(run=folder, command=LIST, upload=code / folder)).split()) == expected


def test_only_what_changed_is_sent_again(ec2, tmp_path, capsys):
    files = dict.fromkeys(["same", "edited", "spoilt", "mode", "gone", "gone but edited", "-a b\\c"], "first")
    code, single = write(tmp_path / "code", files), write(tmp_path, {"single": "one"}) / "single"
    settings = {"command": "true", "upload": [f"{code}:code", f"{single}:code/"]}
    there = ec2.home(launcher.launch(**settings).nodes[0]["id"]) / "code"
    before = {path.name: path.stat().st_ctime_ns for path in there.iterdir()}
    write(code, {"edited": "later", "new": "later"})
    write(there, {"spoilt": "other", "made there": "other", "gone but edited": "other"})
    (code / "mode").chmod(0o755)
    for name in ("gone", "gone but edited"):
        (code / name).unlink()
    launcher.launch(**settings)
    untouched = {path.name for path in there.iterdir() if before.get(path.name) == path.stat().st_ctime_ns}
    assert untouched == {"same", "single"}
    assert {path.name: path.read_text() for path in there.iterdir()} == {
        **{path.name: path.read_text() for path in [*code.iterdir(), single]},
        **dict.fromkeys(["made there", "gone but edited"], "other"),
    }
    assert (there / "mode").stat().st_mode & 0o100
    assert "sent 5 of 6 files" in capsys.readouterr().err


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
