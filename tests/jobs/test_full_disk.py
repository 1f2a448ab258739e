"""A node whose disk is full: here a small tmpfs, in a mount namespace of the test's own."""

import json
import subprocess
import sys

import pytest

from tests.helpers import finish

pytestmark = pytest.mark.namespaces
FILL = "cat /dev/zero >>big"


@pytest.fixture
def cli(home, monkeypatch):
    """Run the command line where the local nodes' folder has 8 MB."""
    monkeypatch.setenv("LAUNCHER_PROVIDER", "local")
    (home / "local").mkdir(parents=True)
    mount = 'mount -t tmpfs -o size=8m small "$0" && echo mounted && read -r _'
    pipes = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        ["unshare", "-m", "sh", "-c", mount, home / "local"], stdin=subprocess.PIPE, **pipes
    ) as owner:
        assert owner.stdout.readline() == "mounted\n"

        def cli(*words):
            argv = ["nsenter", "-m", "-t", str(owner.pid), sys.executable, "-m", "launcher", *words]
            return finish(subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, **pipes))

        yield cli
        assert cli("terminate", "--yes", "--run=default").returncode == 0


def test_exit_0_is_kept_the_disk_is_named_and_a_job_can_clean_up(cli):
    done = cli("--json", f"--command=echo 10 it/s; {FILL} || :; seq 9000; echo 900 it/s", r"--metric=(\d+) it/s")
    result = json.loads(done.stdout)
    assert (result["status"], result["tasks"][0]["exit_code"], result["images_per_sec"]) == ("succeeded", 0, None)
    assert "The disk of worker/0 is full" in done.stderr

    done = cli("--json", f"--command={FILL} 2>/dev/null", "--max_attempts=2")
    result = json.loads(done.stdout)
    assert (done.returncode, result["failure"]["kind"], result["attempts"]) == (3, "storage_error", 1)
    assert result["failure"]["message"].startswith("worker/0 exited with code 1.\nThe disk of worker/0 is full")

    done = cli("--command=rm big")
    assert (done.returncode, "is full" in done.stderr) == (0, False), done.stderr


def test_without_a_reserve_the_error_names_a_way_out_that_works(cli):
    assert cli("--command=true").returncode == 0
    cli("ssh", "default", "worker/0", "--", f"rm -r .launcher-node/v1/*/reserve; {FILL}")
    done = cli("--command=true")
    assert (done.returncode, "The disk of worker/0 is full" in done.stderr) == (3, True), done.stderr
    assert cli("ssh", "default", "worker/0", "--", "rm big").returncode == 0
    assert cli("--command=true").returncode == 0
