"""A task's progress bar, while it runs and afterwards."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.helpers import cli, finish, log_containing, start_cli

BAR = r"printf '\rbar one\b\b\b\rbar two'; until [ -e ~/go ]; do sleep 0.1; done; printf '\r\033[2Kbar done\n'"


def read_until(read, text):
    seen = b""
    with suppress(OSError):  # A terminal whose program has gone.
        while text not in seen and (data := read()):
            seen += data
    return seen


@pytest.mark.parametrize("is_terminal", [True, False], ids=["terminal", "pipe"])
@pytest.mark.parametrize("viewer", ["launch", "logs"])
def test_a_bar_is_seen_before_its_line_ends(local, home, tmp_path, monkeypatch, viewer, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    words = [f"--command={BAR.replace('~', str(tmp_path))}"]
    if viewer == "logs":
        launch, words = start_cli(*words), ["logs", "--follow"]
        log_containing(home, "worker/0", "bar two")
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    process = subprocess.Popen([sys.executable, "-m", "launcher", *words], stdout=theirs, stderr=theirs)
    os.close(theirs)
    expected = b"worker/0 | bar two" if viewer == "launch" else b"bar two"
    seen = read_until(lambda: os.read(ours, 4096), expected)
    (tmp_path / "go").touch()
    seen += read_until(lambda: os.read(ours, 4096), b"the end")
    os.close(ours)
    assert (process.wait(), expected in seen, b"bar done" in seen, "\ufffd".encode() in seen) == (0, True, True, False)
    if is_terminal:
        assert b"K" in seen.partition(expected)[2].partition(b"bar done")[0], "the frame is erased"
    if viewer == "logs":
        assert finish(launch).returncode == 0


def test_a_pipe_gets_few_frames(local):
    done = cli(r"--command=for n in $(seq 30); do printf '\rframe %s' $n; sleep 0.05; done; echo")
    frames = [line for line in done.stderr.splitlines() if line.startswith("worker/0 | frame")]
    assert (len(frames) < 10, frames[-1]) == (True, "worker/0 | frame 30")
