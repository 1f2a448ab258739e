"""What a node gets before its tasks start: the setup and the variables."""

import signal
import subprocess

import psutil
import pytest

import launcher
from tests.helpers import cli, finish, job_of, job_processes, log_containing, output, start_cli, write

SECRET = "s3cr3t-of-env $(x) 'y',Z=1"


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


def test_the_setup_knows_its_rank_and_creates_the_environment_without_a_false_error(local, home):
    setup = 'mkdir -p made/bin; echo "export MADE=$NODE_RANK/$NNODES" >made/bin/activate'
    result = launcher.launch(command="echo $MADE", setup=setup, activate="made", num_workers=2)
    assert [output(result, rank) for rank in (0, 1)] == ["0/2\n", "1/2\n"]
    assert [log.read_text() for log in home.glob("runs/*/*/attempt-1/setup_worker/*.log")] == ["", ""]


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
    # Other tests run at the same time, and have secrets of their own on a command line.
    assert not [found for found in psutil.process_iter(["cmdline"]) if "s3cr3t-of-env" in str(found.info["cmdline"])]
    (disk,) = (ec2.home(node).parent for node in ec2.ids("worker"))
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


def test_a_job_with_secrets_is_watched_but_not_retried(local, home, capsys):
    process = start_cli("--command=echo waiting; sleep 600", "--env=A=b")
    job = job_of(log_containing(home, "worker/0", "waiting"))
    process.send_signal(signal.SIGKILL)
    finish(process)
    next(child for child in job_processes(job)["worker/0"] if child.name() == "sleep").kill()
    with pytest.raises(launcher.JobFailed):
        launcher.attach("default").wait()
    assert "not retried. The values that it was given with --env are not kept" in capsys.readouterr().err
