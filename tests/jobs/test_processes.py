"""No process of a task outlives its job, however it hides, and a task's log and limits are sound."""

import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import launcher
from tests.helpers import cli, eventually, finish, job_processes, kill_at_once, log_containing, start_cli

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has subreapers")

# Perl writes its title over the environment, as setproctitle does.
HIDERS = """
env -i sleep {seconds} &
setsid env -i sleep {seconds} &
(setsid sh -c 'env -i sleep {seconds} &' &)
(ulimit -Sx unlimited; setsid env -i sleep {seconds} &)
(setsid perl -e '$0 = "sleep {seconds}"; {trap} sleep 600' &)
"""


class Hiders:
    """Five processes that are known by their command lines alone."""

    def __init__(self):
        self.seconds = f"600.{os.getpid()}"

    def script(self, *, ignores_sigterm=False):
        return HIDERS.format(seconds=self.seconds, trap='$SIG{TERM} = "IGNORE";' if ignores_sigterm else "")

    def alive(self):
        lines = {process: " ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"])}
        return [process for process, line in lines.items() if line.strip() == f"sleep {self.seconds}"]

    def await_all(self):
        return eventually(lambda: len(found := self.alive()) == 5 and found)


@pytest.fixture
def hiders():
    hiders = Hiders()
    yield hiders
    kill_at_once(hiders.alive())


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setenv("LAUNCHER_PROVIDER", "local")


def test_cancel_ends_them_all_also_for_an_ordinary_user(ec2, hiders):
    job = launcher.Cluster().start(command=f"{hiders.script(ignores_sigterm=True)}sleep 600")
    assert all(process.uids().real != 0 for process in hiders.await_all())
    assert (job.cancel().status, hiders.alive(), job_processes(job.id)) == ("cancelled", [], {})


@pytest.mark.parametrize("down", [False, True])
def test_the_jobs_end_ends_them_and_keeps_the_exit_code(here, hiders, tmp_path, down):
    command = f"{hiders.script()}until [ -e {tmp_path}/go ]; do sleep 0.05; done; seq 20000"
    job = launcher.Cluster(down=down).start(command=command)
    hiders.await_all()
    (tmp_path / "go").touch()
    (task,) = job.wait().tasks
    assert (task.exit_code, Path(task.log).read_text().split()[-1], hiders.alive()) == (0, "20000", [])


def test_a_retry_starts_without_them(here, hiders, tmp_path):
    first = f"{hiders.script()}until [ -e {tmp_path}/go ]; do sleep 0.05; done; touch once; kill -9 $$"
    job = launcher.Cluster().start(command=f"if [ -e once ]; then echo second; sleep 600; fi; {first}")
    hiders.await_all()
    (tmp_path / "go").touch()
    eventually(lambda: "second" in job.logs())
    assert hiders.alive() == []
    job.cancel()


def test_orphans_are_found_after_the_subreaper_was_killed(here, hiders, tmp_path):
    job = launcher.Cluster(max_attempts=1).start(command=f"setsid env -i sleep {hiders.seconds} & sleep 600")
    eventually(hiders.alive)
    with subprocess.Popen(["sleep", "600"]) as bystander:
        kill_at_once(job_processes(job.id)["worker/0"])
        with pytest.raises(launcher.JobFailed, match="vanished"):
            job.wait()
        assert (hiders.alive(), bystander.poll()) == ([], None)
        bystander.send_signal(signal.SIGKILL)


def test_a_task_may_open_as_many_files_as_the_system_allows(here):
    hard = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 16000)
    done = finish(
        start_cli(
            "--command=echo limit $(ulimit -Sn).",
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard)),
        )
    )
    assert f"limit {hard}." in done.stdout + done.stderr


def test_opening_the_standard_streams_by_name_loses_no_line(anywhere):
    script = "echo 10 it/s; echo a >/dev/stderr; echo b >/dev/stdout; echo c | tee /dev/stderr; echo 900 it/s"
    result = launcher.launch(command=script, setup=script, metric=r"(\d+) it/s")
    log = Path(result.tasks[0].log)
    (setup_log,) = log.parents[1].glob("setup_*/0.log")
    assert log.read_text() == setup_log.read_text() == "10 it/s\na\nb\nc\nc\n900 it/s\n"
    assert result.images_per_sec == 900


@pytest.mark.slow
@pytest.mark.parametrize("command", ["{}", 'sh -c "{}"; echo never'], ids=["the command", "a child that outlives it"])
def test_a_cancel_signals_a_task_once_so_that_it_can_save(local, home, command):
    saves = "trap 'echo saving; sleep 2 && echo saved; exit' TERM; echo waiting; while :; do sleep 0.1 || :; done"
    job = launcher.Cluster(command=command.format(saves)).start()
    log = log_containing(home, "worker/0", "waiting")
    assert cli("cancel", "default").returncode == 0
    with pytest.raises(launcher.JobFailed):
        job.wait()
    assert [word for word in log.read_text().split() if word.startswith("sav")] == ["saving", "saved"]


def log_after_a_stop(home, command):
    job = launcher.Cluster(command=command).start()
    log = log_containing(home, "worker/0", "waiting")
    job.cancel()
    return log.read_text()


def test_a_shell_is_told_to_stop_before_its_child_ends(local, home, tmp_path):
    """Or its `wait` would return first, and it would exit without running its trap."""
    (tmp_path / "nest").write_text(
        f"""trap 'echo saved >>{tmp_path}/saves; exit' TERM
        if [ $1 -gt 1 ]; then sh $0 $(($1 - 1)) & else sleep 600 & echo waiting; fi
        wait"""
    )
    assert log_after_a_stop(home, f"sh {tmp_path}/nest 60") == "waiting\n"
    assert (tmp_path / "saves").read_text() == "saved\n" * 60


def test_the_log_has_the_last_words_of_a_child_that_outlives_the_stopped_command(local, home):
    child = "trap 'sleep 1; echo saved; exit' TERM; sleep 600 & echo waiting; wait"
    assert log_after_a_stop(home, f'sh -c "{child}"; echo never') == "waiting\nsaved\n"
