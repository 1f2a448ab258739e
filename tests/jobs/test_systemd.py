"""What systemd does to a task, played by this test. tests/real_boot has the real one."""

import io
import os

import pytest

from launcher.providers.local.provider import this_computer
from launcher.remote.job_folder import JobFolder, TaskStart
from launcher.remote.lease import Lease
from launcher.types import Task
from tests.helpers import eventually, install_program

TASK = Task(name="worker/0", node="worker/0", argv=(), kind="main")


@pytest.mark.parametrize(("system", "state"), [("stopping", "vanished"), ("running", "0"), ("degraded", "0")])
def test_a_task_that_a_shutdown_ends_has_no_exit_code(tmp_path, monkeypatch, system, state):
    install_program(tmp_path / "bin", "systemctl", f"echo {system}; [ {system} = running ]")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    folder, log = JobFolder(this_computer(tmp_path), "job"), io.BytesIO()
    lease = Lease(folder, "me")
    lease.take("work")
    try:
        # The task's group has its keeper too, and systemd tells both to stop.
        folder.start("me", 1, [TaskStart(TASK, "trap 'echo saved; exit 0' TERM; kill -s TERM 0")])
        eventually(lambda: folder.tasks()[1, TASK.name].state != "running")
        assert (folder.read_rest(1, TASK.name, 0, log.write).state, log.getvalue()) == (state, b"saved\n")
    finally:
        folder.stop()
        lease.release()
