"""Helpers for ending a run whose state folder is damaged or read-only."""

import subprocess
import sys

from tests.helpers import finish, job_of, log_containing, start_cli


def leave_a_job_running(home, *flags):
    """Start a job, kill its launcher, and return the job's name."""
    launch = start_cli("--command=echo began; sleep 300", *flags)
    log = log_containing(home, "worker/0", "began")
    launch.kill()
    finish(launch)
    return job_of(log)


def cli_with_read_only(folder, *words):
    """Run the command line with a read-only mount that only it sees, since permissions do not stop root."""
    steps = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", steps, folder, sys.executable, "-m", "launcher", *words]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=240)
