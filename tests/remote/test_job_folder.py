"""The node-side script's own guarantees, on a folder of this computer."""

import io
import os
import subprocess
from dataclasses import replace

import pytest

from launcher import CloudError, RunBusy
from launcher.concurrency import in_parallel
from launcher.providers.local.provider import this_computer
from launcher.remote import files
from launcher.remote.job_folder import JobFolder, Opening, TaskStart
from launcher.remote.lease import Lease
from launcher.types import Task
from tests.helpers import eventually, job_processes

pytestmark = pytest.mark.xdist_group("job folder")  # Their jobs have one name, so each would stop the others'.
TASK = Task(name="worker/0", node="worker/0", argv=(), kind="main")
SIDECAR = Task(name="telemetry_worker/0", node="worker/0", argv=(), kind="sidecar")


@pytest.fixture
def take(tmp_path):
    leases = []

    def take(job, holder):
        leases.append(Lease(JobFolder(this_computer(tmp_path), job), holder))
        leases[-1].take("work")
        return leases[-1]

    yield take
    for lease in leases:
        lease.folder.stop()
        lease.release()


def output_of(folder):
    stream = folder.follow_log(1, TASK.name, 0)
    while stream.read():
        pass
    stream.close()
    log = io.BytesIO()
    return folder.read_rest(1, TASK.name, 0, log.write).state, log.getvalue()


def test_starting_twice_starts_once(take):
    folder = take("job", "me").folder
    for _ in range(2):
        folder.start("me", 1, [TaskStart(TASK, "echo once; exit 7")])
    assert output_of(folder) == ("7", b"once\n")


def test_a_request_that_is_cut_short_starts_nothing(take, monkeypatch):
    folder = take("job", "me").folder
    check = folder.shell.check
    with monkeypatch.context() as broken_link, pytest.raises(CloudError):
        broken_link.setattr(folder.shell, "check", lambda doing, command, data: check(doing, command, data[:-4]))
        folder.start("me", 1, [TaskStart(TASK, "true")], Opening("{}", ["began"]))
    assert (folder.tasks(), folder.describe()) == ({}, ("", ""))


def state_of(folder, task):
    return folder.read_rest(1, task.name, 0, lambda _: None).state


def test_a_sidecar_waits_until_it_is_woken_and_then_starts_once(take, tmp_path):
    folder = take("job", "me").folder
    folder.start("me", 1, [TaskStart(SIDECAR, "echo woken >>count", waits=True), TaskStart(TASK, "true")])
    assert (output_of(folder), state_of(folder, SIDECAR)) == (("0", b""), "waiting")
    in_parallel(lambda _: folder.wake(1, ()), range(4))
    eventually(lambda: state_of(folder, SIDECAR) == "0")
    assert (tmp_path / "count").read_text() == "woken\n"


def test_a_sidecar_that_cannot_start_is_an_error_and_can_be_tried_again(take, tmp_path):
    folder = take("job", "me").folder
    folder.start("me", 1, [TaskStart(SIDECAR, "true", waits=True)])
    obstacle = tmp_path / folder.path / "attempt-1" / SIDECAR.name / "log"
    obstacle.mkdir()
    with pytest.raises(CloudError, match="Could not start the sidecars"):
        folder.wake(1, ())
    obstacle.rmdir()
    folder.wake(1, ())
    eventually(lambda: state_of(folder, SIDECAR) == "0")


def test_a_sidecar_of_a_stopped_job_is_never_woken(take):
    folder = take("job", "me").folder
    folder.start("me", 1, [TaskStart(SIDECAR, "sleep 600", waits=True), TaskStart(TASK, "sleep 600")])
    folder.stop()
    folder.wake(1, ())
    assert (state_of(folder, SIDECAR), job_processes("job")) == ("unstarted", {})


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_node_wakes_its_sidecars_itself_if_the_launcher_has_gone(take, tmp_path, is_silent):
    lease = take("job", "me")
    (control,) = tmp_path.glob(".launcher-node/v1/local/control-*.sh")
    seconds = 1 if is_silent else 600
    control.with_name("edited").write_text(control.read_text().replace("WAKE_SECONDS=20", f"WAKE_SECONDS={seconds}"))
    control.with_name("edited").replace(control)
    lease.folder.start("me", 1, [TaskStart(SIDECAR, "sleep 600", waits=True), TaskStart(TASK, "sleep 600")])
    if not is_silent:
        lease.release()
    eventually(lambda: state_of(lease.folder, SIDECAR) == "running")


def test_a_lease_that_is_not_renewed_expires_and_its_holder_can_start_nothing(take, tmp_path):
    first = take("first", "sleeper")
    with pytest.raises(RunBusy):
        take("second", "me")
    lease = tmp_path / ".launcher-node/v1/local/lease"
    holder, pid, renewed = lease.read_text().split()
    lease.write_text(f"{holder} {pid} {int(renewed) - 60}\n")
    second = take("second", "me")
    with pytest.raises(RunBusy, match="took over"):
        first.folder.start("sleeper", 1, [TaskStart(TASK, "true")])
    first.release()
    assert lease.read_text().startswith("me ")
    second.release()
    assert not lease.exists()


@pytest.mark.parametrize("may_linger", [True, False])
def test_under_systemd_a_task_leaves_the_login_if_the_user_may_linger(take, tmp_path, monkeypatch, may_linger):
    enable = "echo Linger=yes >lingers" if may_linger else "false"
    stand_ins = {
        "loginctl": f'case "$*" in *enable-linger) {enable} ;; *) cat lingers ;; esac',
        "systemd-run": (
            '[ "$1 $2" = "--user --scope" ] && while [ "${1#--}" != "$1" ]; do shift; done && SCOPE=own exec "$@"'
        ),
    }
    for name, text in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_SESSION_ID", "7")
    folder = take("job", "me").folder
    folder.start("me", 1, [TaskStart(TASK, "echo ${SCOPE:-login}")])
    assert output_of(folder) == ("0", b"own\n" if may_linger else b"login\n")


def test_a_reused_process_id_is_not_mistaken_for_a_task(take, tmp_path):
    lease = take("job", "me")
    task = tmp_path / ".launcher-node/v1/local/jobs/job/attempt-1/worker/0"
    task.mkdir(parents=True)
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as bystander:
        (task / "pid").write_text(f"{bystander.pid} another-boot 1\n")
        lease.folder.stop()
        assert bystander.poll() is None
        bystander.kill()


def test_stopping_a_job_spares_the_job_of_another_node(take, tmp_path):
    own = take("job", "me").folder
    shell = this_computer(tmp_path)
    shell.node = replace(shell.node, id="lacol")
    other = Lease(JobFolder(shell, "job"), "me")
    other.take("work")
    for folder in (own, other.folder):
        folder.start("me", 1, [TaskStart(TASK, "exec env -i sleep 600")])
    own.stop()
    states = [folder.tasks()[1, TASK.name].state for folder in (own, other.folder)]
    other.folder.stop()
    other.release()
    assert states == ["stopped", "running"]


def test_a_file_that_arrives_in_part_replaces_nothing(tmp_path):
    (tmp_path / "target").write_text("old")
    (tmp_path / "source").write_text("the whole new text")

    class Cut(type(tmp_path)):
        def open(self, *_):
            return io.BytesIO(b"the whole")

    with pytest.raises(CloudError, match="Could not write target"):
        files.put_local_file(this_computer(tmp_path), "target", Cut(tmp_path / "source"))
    assert (tmp_path / "target").read_text() == "old"
    assert not [name for name in os.listdir(tmp_path) if name.startswith(".")]  # noqa: PTH208
