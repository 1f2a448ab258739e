"""Standard streams that are full, closed, or not UTF-8."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import launcher
from tests.helpers import cli

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def redirected(redirection, *words):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, "-m", "launcher", *words]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


@needs_full_device
@pytest.mark.parametrize(
    "words", ["status --json --provider=local", "export kubernetes --image=busybox --command=true", "--help"]
)
def test_output_to_a_full_disk_is_an_error(words):
    done = redirected(">/dev/full", *words.split())
    assert (done.returncode, "No space left on device" in done.stderr, "Traceback" in done.stderr) == (2, True, False)


@needs_full_device
def test_a_full_disk_costs_a_job_neither_its_record_nor_its_down(local):
    assert redirected(">/dev/full 2>&1", "--command=echo hello", "--down", "--json").returncode == 2
    assert (launcher.attach("default").wait().status, launcher.status("default")) == ("succeeded", [])
    assert redirected(">/dev/full", "logs", "default").returncode == 2


@pytest.mark.parametrize("redirection", ["2>&-", "<&- >&- 2>&-"])
def test_closed_streams_change_nothing_about_a_job(local, redirection):
    done = redirected(redirection, "--command=echo hello", "--down", "--json")
    assert (done.returncode, launcher.status("default")) == (0, [])
    if redirection == "2>&-":
        assert json.loads(done.stdout)["status"] == "succeeded"
    assert redirected(redirection, "logs", "default").returncode == 0


def test_a_console_that_is_not_utf_8_gets_escapes(local):
    launcher.launch(command="echo 'é ✓'")
    options = {"env": {**os.environ, "PYTHONIOENCODING": "latin-1"}, "encoding": "latin-1"}
    for words in (["logs", "default"], ["report", "default", "--csv"], ["ssh", "default", "--", "echo 'é ✓'"]):
        done = cli(*words, **options)
        assert (done.returncode, "é \\u2713" in done.stdout) == (0, True), done.stderr
