"""Where a command stops: payload/run_command.sh with real shells and pipes."""

import shutil
import subprocess
import sys

import pytest

from launcher.workloads.base import shell_argv
from tests.helpers import REPOSITORY

CRASH = """python -c 'print(1); raise ValueError("own")'"""
CHATTER = "python -c 'while True: print(1)'"


@pytest.fixture
def run(tmp_path, monkeypatch):
    for script in (REPOSITORY / "launcher/payload").glob("*.sh"):
        shutil.copy(script, tmp_path)
    monkeypatch.setenv("LAUNCHER_TASK_PYTHON", sys.executable)

    def run(command):
        argv = shell_argv(command, str(tmp_path), "127.0.0.1")
        done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        return done.returncode, done.stdout.split()

    return run


@pytest.mark.parametrize(
    ("command", "exit_code"),
    [
        (f"{CRASH} | tee log", 1),
        (CRASH, 1),
        (f"{CRASH} | head", 1),
        (f"{CRASH} 2>&1 | cat | head -n 1 | cat", 1),
        ("(echo 1; exit 3) | head -1", 3),
        ("(seq 100000; exit 3) | head -1", 3),
        ("yes | head -1 | (exit 4)", 4),
        ("yes | head -1; (exit 5) | cat", 5),
        ("echo a | grep -q b", 1),
        ("f() { (exit 6) | head; }; f", 6),
        ("sh -c 'kill -PIPE $$'; yes | head -1", 141),
    ],
)
def test_a_command_stops_at_its_first_error(run, command, exit_code):
    code, words = run(f"{command}\necho after")
    assert (code, "after" in words) == (exit_code, False)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("yes | head -1", "y"),
        ("yes|head -n $((1 + 1))|wc -l # a comment", "2"),
        ("yes | cat |\n  head -1 && echo and", "y and"),
        ("set -euo pipefail; yes | head -1 >/dev/null 2>&1; echo $?", "0"),
        ('f() { yes | head -1; }; echo "$(f)"; x="$(yes n | head -1)"; (f); echo $x', "y y n"),
        ("f() { yes | head -1; }; export -f f; bash -c f", "y"),
        ("if yes | grep -q y; then echo found; fi; yes | grep -m1 y", "found y"),
        ("if ! echo a | grep -q b; then echo missing; fi", "missing"),
        (f"{CHATTER} | head -1; {CHATTER} 2>&1 | head -1", "1 1"),
        ("false | head || echo handled; false && yes | head; false | cat || true", "handled"),
        ("set +e; false; false | head -1; echo $?", "1"),
        ("echo 'a | head' \"b | head\" # c | head\ncat <<END | head -1\nd | head\nEND", "a | head b | head d | head"),
        ("case head in tail|head) echo $((1|head)) ;; esac", "1"),
        ("echo 1 >f; seq 2 | while read -r n; do false || head f; done", "1 1"),
    ],
)
def test_a_pipe_that_its_reader_closes_is_no_error(run, command, words):
    assert run(f"{command}\necho after") == (0, [*words.split(), "after"])


def test_a_closed_pipe_may_be_the_last_line(run):
    assert run("yes | head -1") == (0, ["y"])


def test_several_commands_run_each_in_its_own_shell_until_one_fails(run):
    steps = ["x=1; echo a; exit", "yes | head -1; echo ${x-unset}", "(exit 3) | cat; echo b", "echo c"]
    assert run(steps) == (3, ["a", "y", "unset"])


def test_without_bash_a_command_stops_too(run, tmp_path, monkeypatch):
    (tmp_path / "tools").mkdir()
    for name in ("sh", "yes", "head", "grep"):
        (tmp_path / "tools" / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tmp_path / "tools"))
    monkeypatch.setenv("LAUNCHER_TASK_PYTHON", "none")
    assert run("yes | head -1; (exit 3); echo after") == (3, ["y"])
