"""What goes to the nodes and what comes back: upload, setup, env, download, and a folder as output."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import launcher
from tests.helpers import cli, eventually, finish, job_of, job_processes, log_containing, start_cli

LIST = "find . -type f -o -type l | sort"
SECRET = "s3cr3t $(x) 'y',Z=1"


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


@pytest.mark.slow
def test_setup_runs_once_for_each_node_and_content(ec2, tmp_path):
    code = write(tmp_path / "code", {"needs.txt": "a\n", "other": ""})
    script = tmp_path / "setup.sh"
    script.write_bytes(b"#!/bin/bash\r\ncat needs.txt >>count\r\n")

    def counts(**settings):
        result = launcher.launch(command="cat count", upload=code, setup=script, **settings)
        return [output(result, index).split() for index in range(len(result.tasks))]

    assert counts() == [["a"]]
    write(code, {"other": "changed"})
    assert counts(num_workers=2) == [["a"], ["a"]]
    write(code, {"needs.txt": "b\n"})
    assert counts() == [["a", "b"]]
    script.write_text("echo c >>count")
    assert counts() == [["a", "b", "c"]]
    script.write_text("#!/bin/bash\ncat needs.txt >>count\n")  # What came in between may have undone it.
    assert counts() == [["a", "b", "c", "b"]]


def test_a_failed_setup_stops_the_job_and_is_tried_again(local):
    setup = ["exit 0", "echo trying; test -e ready && true", "echo 'export MADE=yes' >environment"]
    settings = {"command": "echo $MADE", "setup": setup, "activate": "./environment"}
    with pytest.raises(launcher.JobFailed, match=r"(?s)setup_worker/0 exited with code 1.*0\.log.*trying") as raised:
        launcher.launch(**settings)
    assert (raised.value.result.failure.kind, raised.value.result.attempts) == ("setup_failed", 0)
    assert "trying" in cli("logs", "default").stdout
    launcher.Cluster().exec("touch ready")
    assert output(launcher.launch(**settings)) == "yes\n"


def test_env_reaches_tasks_and_nothing_else(ec2, home, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", SECRET)
    command = 'printf %s "$TOKEN$SAME" | cksum; echo waiting; until [ -e go ]; do sleep 0.1; done'
    settings = {
        "env": ["TOKEN", f"SAME={SECRET}"],
        "setup": '[ "$TOKEN" = "$SAME" ] && [ "$SAME" ]',
        "command": command,
    }
    job = launcher.Cluster(**settings).start()
    log = log_containing(home, "worker/0", "waiting")
    assert not [each for each in psutil.process_iter(["cmdline"]) if "s3cr3t" in str(each.info["cmdline"])]
    (disk,) = (ec2.home(each).parent for each in ec2.ids("worker"))
    (disk / "home/go").touch()
    job.wait()
    assert log.read_bytes().startswith(subprocess.check_output(["cksum"], input=SECRET.encode() * 2))
    stored = [path for folder in (home, disk) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in stored if b"s3cr3t" in path.read_bytes()]
    plan = launcher.plan(**settings)
    assert "s3cr3t" not in repr([ec2.control("history"), plan.to_dict(), plan.settings])


@pytest.mark.parametrize("env", ["s3cr3t", "s3cr3t-x=1", "1A=s3cr3t", [["A", "s3cr3t", "more"]], {"a b": "s3cr3t"}])
def test_a_wrong_env_is_refused_without_showing_it(env):
    with pytest.raises(launcher.SettingsError, match="env") as raised:
        launcher.plan(provider="local", env=env)
    assert "s3cr3t" not in str(raised.value)


def test_downloads_and_output_come_home_before_down(ec2, tmp_path):
    command = """mkdir -p out/deep "$LAUNCHER_CHECKPOINT_DIR"; echo $RANK >'out/deep/a b'; ln -s deep/a\\ b out/link
      ln -s nowhere out/broken; ln -s . out/circle
      echo $RANK >"$LAUNCHER_CHECKPOINT_DIR/state"; [ $RANK = 0 ] || touch ~/1.pt ~/2.pt"""
    downloads = [f"out:{tmp_path}/mine", f"~/**.pt:{tmp_path}/models", f"out/link:{tmp_path}/into/"]
    code = write(tmp_path / "code", {"a": ""})
    result = launcher.launch(
        command=command, num_workers=2, upload=code, download=downloads, output=tmp_path / "output", down=True
    )
    assert (ec2.instances(), result.pending_downloads) == ([], {})
    place = tmp_path / "output/default" / result.job
    assert result.output == str(place)
    expected = {"mine/deep/a b": "0\n", "mine/link": "0\n", "into/link": "0\n", "models/1.pt": "", "models/2.pt": ""}
    assert {name: (tmp_path / name).read_text() for name in expected} == expected
    assert (place / "downloads/worker/1/out/deep/a b").read_text() == "1\n"
    assert (place / "checkpoints/state").read_text() == "0\n"
    assert (place / "attempt-1/worker/1.log").is_file()
    assert json.loads((place / "result.json").read_text()) == result.to_dict()
    write(tmp_path, {".gitignore": "state", ".git/HEAD": ""})
    resumed = launcher.launch(provider="local", command='cat "$LAUNCHER_CHECKPOINT_DIR/state"', resume=place)
    assert output(resumed) == "0\n"


@pytest.mark.namespaces
def test_what_cannot_be_read_costs_nothing_else_and_keeps_the_nodes(ec2, home):
    command = "mkdir out; touch out/fine out/closed other; chmod 0 out/closed"
    with pytest.raises(launcher.CloudError):
        launcher.launch(command=command, download=["out", "other"], down=True)
    assert sorted(path.name for path in home.glob("runs/*/*/downloads/**/*") if path.is_file()) == ["fine", "other"]
    launcher.Cluster().exec("chmod 644 out/closed")
    launcher.attach("default").wait()
    assert (len(list(home.glob("runs/*/*/downloads/worker/0/out/*"))), ec2.instances()) == (2, [])


def test_a_download_that_is_not_there_keeps_the_nodes(local, capsys):
    done = cli("--command=touch -t 202001010000 model", "--download=modle", "--down")
    assert (done.returncode, "succeeded" in done.stdout) == (3, True)
    assert "kept despite --down" in done.stderr and "download at modle" in done.stderr
    (path,) = launcher.launch(command="true", download="model", down=True).downloads
    assert Path(path).is_file() and not launcher.status(provider="local")
    assert "older than this job" in capsys.readouterr().err


def test_a_failed_job_gives_what_it_has(local):
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(command="touch early; exit 127", download=["early", "late"], down=True)
    assert [Path(each).name for each in raised.value.result.downloads] == ["early"]
    assert not launcher.status(provider="local")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"download": "a:"}, "REMOTE:LOCAL"),
        ({"download": "*/a"}, "only the last part"),
        ({"download": "a:/dev/null/b"}, "/dev/null is not a folder"),
        ({"output": "/dev/null"}, "not a folder"),
        ({"output": "gs://bucket"}, "s3:// URL"),
        ({"resume": "nowhere"}, "nothing in"),
        ({"setup": "/bin/true"}, "shell script"),
    ],
)
def test_wrong_input_costs_nothing(local, settings, message):
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.launch(command="true", **settings)
    assert not launcher.status(provider="local")


@pytest.mark.parametrize("who", ["attach", "terminate", "another computer"])
def test_downloads_outlive_the_launcher(ec2, home, tmp_path, who):
    command = "echo waiting; until [ -e go ]; do sleep 0.1; done; echo made >model"
    process = start_cli(
        f"--command={command}", f"--download=model:{tmp_path}/model", f"--output={tmp_path}/out", "--down"
    )
    job = job_of(log_containing(home, "worker/0", "waiting"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    (ec2.home(ec2.ids("worker")[0]) / "go").touch()
    eventually(lambda: not job_processes(job))
    if who == "another computer":
        shutil.rmtree(home)
    launcher.terminate(run="default") if who == "terminate" else launcher.attach("default").wait()
    assert (home / "runs/default" / job / "downloads/worker/0/model").read_text() == "made\n"
    assert not ec2.instances()
    # A node's record must not be able to choose where another computer writes.
    assert (tmp_path / "model").exists() == (tmp_path / "out").exists() == (who != "another computer")


def test_a_job_with_secrets_is_watched_but_not_retried(local, home, capsys):
    process = start_cli("--command=echo waiting; sleep 600", "--env=A=b")
    job = job_of(log_containing(home, "worker/0", "waiting"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    next(each for each in job_processes(job)["worker/0"] if each.name() == "sleep").kill()
    with pytest.raises(launcher.JobFailed):
        launcher.attach("default").wait()
    assert "not retried. The values that it was given with --env are not kept" in capsys.readouterr().err
