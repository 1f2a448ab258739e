"""Stacks of real processes, with real py-spy."""

import importlib.util
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import launcher
from launcher.hangs import pace
from launcher.jobs import stalls
from tests.helpers import cli, eventually, job_of, log_containing, output, stall_only_after, write
from tests.rigs import engines
from tests.rigs.kubernetes import HOSTED, HOSTED_VOLUMES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="stacks are taken only on Linux")
PASSWD = "root:x:0:0::/root:/bin/sh\nsshd:x:74:74::/run/sshd:/bin/false\n"
PLAIN = """
import os, time; weights = b"w" * 2**23
def load_batch():
    password = "hunter" + "2"
    print("hangs", flush=True); time.sleep(600)
def exchange():
    print("hangs", flush=True); time.sleep(600)
load_batch() if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("RANK")) == "1" else exchange()
"""
DDP = """
import os, time, torch, torch.distributed as dist
def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=3)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(99, 1), num_workers=1)):
        if step == 3:
            print("hangs", flush=True)
        if step == 3 and rank == 2:
            while not os.path.exists(os.environ["GO_ON"]):
                time.sleep(0.1)
            dist.barrier()
        model(batch).sum().backward()
train(int(os.environ["RANK"]))
"""
SHOWS_HOOK = "import sys; print('TorchWatcher' in str(sys.meta_path))"
PACED = """
import os, sys, time
def score():
    while not os.path.exists(sys.argv[1]):
        sum(range(10**5))
        time.sleep(0.002)
def load_batch():
    time.sleep(600)
for step in range(3):
    print(f"\\r{step}/9 [12.5 it/s]", end="")
score()
load_batch()
"""


@pytest.fixture
def plain(tmp_path):
    return write(tmp_path, {"train.py": PLAIN}) / "train.py"


def start(home, tasks, **settings):
    """Return a job whose tasks have all said that they hang."""
    job = launcher.Cluster(**settings).start()
    for task in tasks:
        log_containing(home, f"worker/{task}", "hangs")
    return job


def end(job):
    job.cancel()
    with pytest.raises(launcher.JobFailed):
        job.wait()


def test_a_job_is_read_while_it_runs_and_a_stopped_rank_is_named(local, home, plain):
    job = start(home, range(3), num_workers=3, upload=plain, command="PYTHONPATH=. python train.py")
    try:
        stacks = launcher.stacks("default")
        expected = "worker/1 is in load_batch (train.py:5); the other 2 ranks are in exchange (train.py:7)."
        assert (stacks.summary, stacks.task) == (expected, "worker/1")
        kept = [path.read_text() for path in home.glob("runs/default/*/attempt-1/stacks-*")]
        assert len(kept) == 2 and all("load_batch" in text and "hunter" not in text for text in kept)
        os.kill(stacks.ranks[2].pid, signal.SIGSTOP)
        assert launcher.stacks("default").summary.startswith("worker/2 is stopped by a signal in exchange")
        os.kill(stacks.ranks[2].pid, signal.SIGCONT)
    finally:
        end(job)
    with pytest.raises(launcher.SettingsError, match=r"no tasks running(.|\n)*last stacks of job"):
        launcher.stacks("default")


def test_the_hook_leaves_the_path_and_the_users_own_sitecustomize_as_they_were(local, tmp_path):
    write(tmp_path, {"own/sitecustomize.py": "print('own')"})
    show = "python -c 'import sys; print(sys.path[1:], len(sys.meta_path))'"
    command = f"""
        PYTHONPATH=$PYTHONPATH:{tmp_path}/own {show}
        PYTHONPATH={tmp_path}/own {show}
        PYTHONPATH=:{tmp_path}/own "$LAUNCHER_TASK_PYTHON" {show.removeprefix("python")}
        PYTHONPATH={tmp_path}/own "$LAUNCHER_TASK_PYTHON" {show.removeprefix("python")}
    """
    lines = output(launcher.launch(command=command, env={"PYTHONPATH": ""})).splitlines()
    paths, finders = zip(*(line.rsplit(" ", 1) for line in lines[1::2]), strict=True)
    assert lines[::2] == ["own"] * 4 and paths[:2] == paths[2:]
    assert int(finders[0]) == int(finders[1]) == int(finders[2]) + 1  # The first two have the hook.


@pytest.mark.parametrize("command", ["sh start.sh", "PYTHONPATH=${PYTHONPATH:-src} python -m own"])
def test_a_default_for_pythonpath_applies_and_keeps_the_hook(local, tmp_path, command):
    files = {"start.sh": "export PYTHONPATH=${PYTHONPATH:-src}; python -m own", "src/own.py": SHOWS_HOOK}
    write(tmp_path, files)
    uploads = [f"{tmp_path}/start.sh", f"{tmp_path}/src:src"]
    assert output(launcher.launch(command=command, upload=uploads, env={"PYTHONPATH": ""})).split() == ["True"]


@pytest.mark.slow
def test_a_bar_that_stops_is_a_stall_by_default_but_not_while_the_job_computes(local, tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(pace, "LOOK_SECONDS", 1)
    monkeypatch.setattr(pace, "STILL_SECONDS", 1)
    monkeypatch.setattr(pace, "PAUSES", 0)
    monkeypatch.setattr(pace, "BUSY_CORES", 0.01)  # This machine may be busy.
    looks, note_look = [], pace.Pace.note_look

    def end_scoring_after_three(self, *arguments):
        looks.append(note_look(self, *arguments))
        if len(looks) == 3:
            (tmp_path / "scored").touch()
        return looks[-1]

    monkeypatch.setattr(pace.Pace, "note_look", end_scoring_after_three)
    program = write(tmp_path, {"train.py": PACED}) / "train.py"
    with pytest.raises(launcher.JobFailed, match=r"worker/0 is in load_batch \(train.py:8\)") as error:
        launcher.launch(command=f"python train.py {tmp_path}/scored", upload=program, metric=r"([\d.]+) it/s")
    assert (error.value.failure.kind, looks[:3]) == ("hang_silent", [None] * 3)
    assert "load_batch" in Path(error.value.result.tasks[0].log).parents[1].joinpath("stacks.txt").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch, which `scripts/test --all` installs")
def test_ddp_under_torchrun_with_a_late_rank_and_then_a_mismatched_collective(local, home, tmp_path):
    program, go_on = write(tmp_path, {"train.py": DDP}) / "train.py", tmp_path / "go on"
    command = "torchrun --nproc-per-node=$((NODE_RANK + 1)) train.py"
    job = start(home, range(2), num_workers=2, upload=program, command=command, env={"GO_ON": str(go_on)})
    try:
        late = "rank 2 of worker/1 is in train (train.py:11); the other 2 ranks wait in all_reduce."
        eventually(lambda: launcher.stacks("default").summary == late)
        go_on.touch()
        stacks = eventually(lambda: (now := launcher.stacks("default")) and "called barrier" in now.summary and now)
        assert (stacks.task, [rank.rank for rank in stacks.ranks]) == ("worker/1", [0, 1, 2])
    finally:
        end(job)


@pytest.mark.slow
def test_a_stall_names_its_task_and_keeps_the_stacks(local, home, plain, monkeypatch):
    stall_only_after(monkeypatch, "hangs")
    wrapped = """python -c 'import os; os.system("python train.py")'"""
    with pytest.raises(launcher.JobFailed, match="worker/1 is in load_batch") as error:
        launcher.launch(num_workers=3, upload=plain, command=wrapped, stall_timeout=1)
    assert error.value.result.failure.task == "worker/1"
    (kept,) = home.glob("runs/default/*/attempt-1/stacks.json")
    assert json.loads(kept.read_text())["task"] == "worker/1"


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.skipif(not (engines.IS_INSTALLED and shutil.which("mpirun")), reason="needs Docker and Open MPI")
def test_another_computer_reads_mpiruns_ranks_in_containers(ec2, home, plain, tmp_path):
    engines.install_engine(ec2.image, "docker")
    lent = dict.fromkeys(["/usr", sys.prefix, sys.base_prefix, "/etc/alternatives", "/etc/openmpi", "/run/host/bin"])
    (tmp_path / "registry").mkdir()
    with engines.serving_registry(tmp_path / "registry") as registry:
        job = start(
            home,
            [0],
            image=registry.publish("mpi", "1", {"etc/passwd": PASSWD}, Env=["PATH=/run/host/bin:/usr/bin:/bin"]),
            volume=[f"host:{folder}:{folder}:ro" for folder in lent],
            num_workers=2,
            num_gpus=2,
            run_on="first",
            upload=plain,
            command=f'mpirun --hostfile "$LAUNCHER_HOSTFILE" --bind-to none {Path(sys.executable).resolve()} train.py',
        )
        try:
            log = log_containing(home, "worker/0", "hangs")
            eventually(lambda: log.read_text().count("hangs") == 4)
            done = cli("stacks", "default", "--json", env={**os.environ, "LAUNCHER_HOME": str(tmp_path / "other")})
        finally:
            end(job)
    stacks = json.loads(done.stdout)
    assert stacks["summary"].startswith("rank 1 of worker/0 is in load_batch (train.py:5); the other 3 ranks")
    assert stacks["job"] == job_of(log)


@pytest.mark.slow
def test_py_spy_is_brought_once_for_the_telemetry_of_a_node_that_lacks_it(local, telemetry, home, plain, monkeypatch):
    python = Path(sys.executable).resolve()
    if shutil.which("py-spy", path=f"{python.parent}:{os.defpath}"):
        pytest.skip("every Python here has py-spy")
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setattr(stalls, "START_SECONDS", 0)
    job = start(home, [0], python=str(python), upload=plain, command="python train.py")
    try:
        brought = eventually(lambda: next(home.glob("local/*/.launcher-node/v1/*/py-spy"), None))
        first = brought.stat().st_ino
        assert launcher.stacks("default").summary == "worker/0 is in exchange (train.py:7)."
        assert brought.stat().st_ino == first
    finally:
        end(job)


@pytest.mark.slow
@pytest.mark.xdist_group("kubernetes")
def test_a_pod_is_read(k8s, home, plain):
    job = start(home, [0], image=HOSTED, volume=HOSTED_VOLUMES, upload=plain, command="python train.py")
    try:
        assert launcher.stacks("default").summary == "worker/0 is in exchange (train.py:7)."
    finally:
        end(job)
