"""What comes back from the nodes: downloads, and a folder as output."""

import json
import shutil
import signal
from pathlib import Path

import pytest

import launcher
from tests.helpers import cli, eventually, finish, job_of, job_processes, log_containing, output, start_cli, write


@pytest.mark.slow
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
    assert [Path(path).name for path in raised.value.result.downloads] == ["early"]
    assert not launcher.status(provider="local")


def test_a_link_that_leads_nowhere_hides_no_other_match(local):
    result = launcher.launch(command="mkdir out; ln -s gone out/best; touch out/model", download="out/*", down=True)
    assert [Path(path).name for path in result.downloads] == ["model"]


def test_a_failed_job_leaves_the_local_file_alone(local, tmp_path, capsys):
    mine = write(tmp_path, {"model": "good"}) / "model"
    with pytest.raises(launcher.JobFailed) as raised:
        launcher.launch(command=": >model; exit 1", download=f"model:{mine}", down=True)
    assert [Path(path).read_text() for path in (mine, *raised.value.result.downloads)] == ["good", ""]
    assert f"{mine} is unchanged" in capsys.readouterr().err


def test_a_download_into_the_uploaded_folder_loses_no_local_version(local, home, tmp_path):
    code = write(tmp_path / "code", {"train.py": "old", "notes": "old", "model": "old"})
    command = f"echo waiting; until [ -e '{tmp_path}/go' ]; do sleep 0.1; done; printf job | tee notes model made"
    job = launcher.Cluster().start(command=command, upload=code, download=f".:{code}", down=True)
    log_containing(home, "worker/0", "waiting")
    write(code, {"train.py": "edited", "notes": "edited"})
    (tmp_path / "go").touch()
    job.wait()
    assert {path.name: path.read_text() for path in code.iterdir()} == {
        "train.py": "edited",
        "notes": "job",
        f"notes.local-{job.id}": "edited",
        "model": "job",
        "made": "job",
    }
    assert [path.read_text() for path in home.glob("runs/*/*/replaced/**/model")] == ["old"]


def test_a_repository_made_on_the_node_does_not_replace_the_local_one(local, tmp_path):
    mine = write(tmp_path / "mine", {".git/HEAD": "mine"})
    launcher.launch(command="mkdir -p out/.git; touch out/.git/HEAD out/model", download=f"out:{mine}", down=True)
    assert ((mine / ".git/HEAD").read_text(), (mine / "model").exists()) == ("mine", True)


def test_paths_that_differ_only_in_where_they_start_stay_apart(local, tmp_path):
    result = launcher.launch(
        command="printf inner >m.txt; printf outer >../m.txt",
        upload=write(tmp_path / "code", {"a": ""}),
        download=["m.txt", "../m.txt"],
        down=True,
    )
    assert [Path(path).read_text() for path in result.downloads] == ["inner", "outer"]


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
