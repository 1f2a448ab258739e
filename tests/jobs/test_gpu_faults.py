"""A hardware Xid replaces the node, and a program's error does not. The kernels' logs are stand-ins."""

import os
import time

import pytest

import launcher
from launcher.jobs import replacement
from launcher.jobs.gpu_faults import is_on_own_gpu
from launcher.payload.xids import Xid, parse_xids, read_xids
from tests.helpers import install_program, job_of, log_containing, output, stall_only_after, start_cli, write
from tests.jobs.checkpoints.test_checkpoints import ATTEMPT, SHOW, contents, folder_of, seen
from tests.jobs.transfer.test_s3_sync import Bucket
from tests.rigs.gpu_tools import nvidia

BOOTED = "[    0.000000] Linux version 6.8.0\n"
OFF_THE_BUS = "79, pid=2361, name=python, GPU has fallen off the bus."
PAGE_FAULT = "31, pid=2361, name=python, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS"
ILLEGAL_ACCESS = "echo 'RuntimeError: CUDA error: an illegal memory access was encountered'; exit 1"
ECC_ERROR = "echo 'RuntimeError: CUDA error: uncorrectable ECC error encountered'; exit 1"
SAVE = """mkdir -p "$LAUNCHER_CHECKPOINT_DIR"; echo "first$RANK" >loss.txt; cd "$LAUNCHER_CHECKPOINT_DIR"
    echo $RANK >shard-$RANK; echo r$RANK >rng; echo saved
"""
RESUME = f'echo "second$RANK" >loss.txt; cd "$LAUNCHER_CHECKPOINT_DIR"; {SHOW}'


def logs_xid(text, gpu=0, ago=0):
    """Shell text that adds an Xid to the stand-in for the node's kernel log."""
    lines = [f"GPU at PCI:0000:0{gpu}:1e: GPU-{gpu}", f"Xid (PCI:0000:0{gpu}:1e): {text}"]
    stamp = f"""$(awk '{{ printf "%.6f", $1 - {ago} }}' /proc/uptime)"""
    return "".join(f'echo "[{stamp}] NVRM: {line}" >>"$HOME/kernel.log"\n' for line in lines)


def fails_once(ranks, failure):
    """A command that saves and then fails on these ranks, and that shows its checkpoints in the next attempt."""
    first = f"{SAVE}case $RANK in {ranks}) sleep 0.5; {failure} ;; *) sleep 600 ;; esac"
    return f"{ATTEMPT}if [ $attempt = 1 ]; then {first}; else {RESUME}fi"


def ids(result):
    return [node["id"] for node in result.nodes]


@pytest.fixture
def gpu_nodes(ec2, monkeypatch):
    """Settings for workers with one GPU each."""
    monkeypatch.delenv("LAUNCHER_DEVICE")
    install_program(ec2.image / "fake", "nvidia-smi", nvidia(1))
    write(ec2.image, {"kernel.log": BOOTED})
    return {"worker_type": "g4dn.xlarge", "activate": "export PATH=~/fake:$PATH"}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A folder on PATH, in which nothing reaches this machine's kernel log or sudo."""
    for name in ("journalctl", "dmesg", "sudo"):
        install_program(tmp_path / "bin", name, "exit 1")
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return tmp_path / "bin"


@pytest.mark.parametrize(
    ("text", "is_hardware"),
    [
        (OFF_THE_BUS, True),
        ("48, pid='<unknown>', name=<unknown>, An uncorrectable double bit error (DBE) has been detected", True),
        (PAGE_FAULT, False),
        ("94, pid=7, Contained: SM (0x1). RST: No, D-RST: No", False),
        ("479, a number that only ends like one in the table", False),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", True),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", False),
    ],
)
def test_which_xids_blame_the_hardware(text, is_hardware):
    (xid,) = parse_xids(f"[  100.500000] NVRM: Xid (PCI:0000:3B:00): {text}\nlauncher-kernel-clock 102.5\n")
    assert (xid.is_hardware, xid.bus, xid.age) == (is_hardware, "0000:3b:00", 2)


def test_the_log_is_read_in_whichever_way_is_allowed(programs):
    refuses = "echo 'dmesg: read kernel buffer failed: Operation not permitted' >&2; exit 1"
    install_program(programs, "dmesg", refuses)
    install_program(programs, "journalctl", "echo '-- No entries --'")
    assert read_xids() is None
    install_program(programs, "sudo", f"[ \"$*\" = '-n dmesg' ] && printf '{BOOTED}'")
    assert read_xids() == []
    line = f"{time.time() - 100:.6f} ip-10-0-0-5 kernel: NVRM: Xid (PCI:0000:10:1c): {OFF_THE_BUS}"
    install_program(programs, "journalctl", f"echo '{line}'")
    (xid,) = read_xids()
    assert xid.code == 79
    assert 98 < xid.age < 160


@pytest.mark.parametrize(
    ("used", "listed", "uuid", "in_container", "is_own"),
    [
        (["GPU-a"], {"bus": "GPU-a"}, None, False, True),
        (["GPU-a"], {"bus": "GPU-b", "other": "GPU-a"}, None, False, False),
        (["GPU-a"], {}, "GPU-b", False, False),  # Another user's GPU has taken nvidia-smi down.
        (["GPU-a"], {"other": "GPU-b"}, None, False, True),  # Ours has left the bus.
        (["GPU-a"], {"other": "GPU-a"}, None, True, False),  # It is another pod's.
        ([], {"other": "GPU-a"}, None, True, False),
        ([], {}, None, False, True),
    ],
)
def test_whose_gpu_an_xid_is_from(used, listed, uuid, in_container, is_own):
    assert is_on_own_gpu(Xid(79, "bus", uuid, 0, ""), used, listed, in_container=in_container) == is_own


def test_on_this_computer_the_kernels_log_decides_and_nothing_is_retried(local, programs, tmp_path):
    install_program(programs, "nvidia-smi", nvidia(2))
    install_program(programs, "dmesg", f"cat '{tmp_path}/kernel.log'")

    def failure(command):
        with pytest.raises(launcher.JobFailed) as raised:
            launcher.launch(command=f"HOME='{tmp_path}'\n{command}{ILLEGAL_ACCESS}", num_workers=1, num_gpus=1)
        assert raised.value.result.attempts == 1
        return raised.value.failure.kind, raised.value.exit_code, str(raised.value)

    kind, exit_code, text = failure("")
    assert (kind, exit_code) == ("gpu_program_error", 1)
    assert "log of worker/0 cannot be read, so a faulty GPU is not ruled out" in text
    kind, exit_code, text = failure(logs_xid(OFF_THE_BUS, ago=30) + logs_xid(OFF_THE_BUS, gpu=1) + logs_xid(PAGE_FAULT))
    assert (kind, exit_code) == ("gpu_program_error", 1)
    assert "logged Xid 31, which is no sign of a faulty GPU" in text
    assert "Xid 79" not in text
    kind, exit_code, text = failure(logs_xid(OFF_THE_BUS))
    assert (kind, exit_code) == ("gpu_fault", 3)
    assert "worker/0 has a faulty GPU: its kernel logged Xid 79" in text
    assert "nvidia-smi --gpu-reset" in text


@pytest.mark.slow
def test_a_stalled_node_with_an_xid_is_replaced_and_nothing_of_it_is_lost(ec2, gpu_nodes, capsys, monkeypatch):
    command = fails_once("*", f"if [ $RANK = 1 ]; then {logs_xid(OFF_THE_BUS)}fi; echo hangs; sleep 600")
    stall_only_after(monkeypatch, "hangs")
    result = launcher.launch(command=command, num_workers=2, stall_timeout=1, download=["loss.txt"], **gpu_nodes)
    assert [(failure.kind, failure.task) for failure in result.retried] == [("gpu_fault", "worker/1")]
    assert seen(result) == [[f"rng=r{rank}", "shard-0=0", "shard-1=1"] for rank in (0, 1)]
    assert sorted(ec2.ids("worker")) == sorted(ids(result))
    (faulty,) = ec2.instances("shutting-down", "terminated")
    downloads = contents(folder_of(result) / "downloads/worker")
    assert downloads[f"1-{faulty['InstanceId']}/loss.txt"] == "first1"
    assert downloads["1/loss.txt"] == "second1"
    assert "saved" in (folder_of(result) / "attempt-1/worker/1.log").read_text()
    assert "lost" not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("place", ["this computer", "S3"])
def test_the_only_node_is_replaced_after_an_ecc_error(ec2, place, monkeypatch):
    if place == "S3":
        monkeypatch.setenv("LAUNCHER_INSTANCE_PROFILE", "launcher-data")
        monkeypatch.setenv("LAUNCHER_OUTPUT", "s3://bucket/jobs")
        Bucket(ec2)
    result = launcher.launch(command=fails_once("0", ECC_ERROR), num_workers=1, down=True)
    assert [failure.kind for failure in result.retried] == ["gpu_fault"]
    assert output(result).split() == ["rng=r0", "shard-0=0"]
    assert (len(ec2.calls("RunInstances")), ec2.instances(), ec2.own_groups()) == (2, [], [])


@pytest.mark.slow
def test_neighbours_are_replaced_together_by_a_launcher_that_attached(ec2, gpu_nodes, home):
    wait = 'until [ -e "$HOME/go" ]; do sleep 0.1; done'
    command = fails_once("0|1", f"{logs_xid(OFF_THE_BUS)}echo logged; {wait}; {ILLEGAL_ACCESS}")
    flags = [f"--{name}={value}" for name, value in gpu_nodes.items()]
    with start_cli(f"--command={command}", "--num_workers=3", *flags) as first:
        log_containing(home, "worker/0", "logged")
        log_containing(home, "worker/2", "saved")
        job = job_of(log_containing(home, "worker/1", "logged"))
        first.kill()
    before = ec2.ids("worker")
    for instance in before:
        (ec2.home(instance) / "go").touch()
    result = launcher.attach("default").wait()
    assert (result.job, len(set(before) & set(ids(result))), len(ec2.instances())) == (job, 1, 3)
    assert seen(result) == [[f"rng=r{rank}", "shard-0=0", "shard-1=1", "shard-2=2"] for rank in range(3)]
    assert not (folder_of(result) / "checkpoints-set-aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("obstacle", ["no room here", "no capacity", "Ctrl-C"])
def test_a_replacement_that_fails_loses_no_checkpoint_and_leaks_nothing(ec2, obstacle, monkeypatch):
    rescue = replacement.rescue_nodes

    def rescue_with_obstacle(fleet, journal, *more):
        blocker = journal.record.folder / ".checkpoint-parts"
        if obstacle == "no room here":
            blocker.touch()
        try:
            return rescue(fleet, journal, *more)
        finally:
            if obstacle == "no room here":
                blocker.unlink()
            elif obstacle == "no capacity":
                ec2.configure(faults=[{"action": "RunInstances", "code": "InsufficientInstanceCapacity"}])
            else:
                fleet.plan.interrupt.set()

    monkeypatch.setattr(replacement, "rescue_nodes", rescue_with_obstacle)
    with pytest.raises(launcher.LauncherError) as raised:
        launcher.Cluster().start(command=fails_once("0", ECC_ERROR), num_workers=1).wait()
    result = raised.value.result
    assert contents(folder_of(result) / "checkpoints") == {"rng": "r0", "shard-0": "0"}
    if obstacle == "no capacity":
        assert (ec2.instances(), ec2.own_groups(), result.billing_nodes) == ([], [], 0)
    else:
        assert (ec2.ids("worker"), result.billing_nodes) == (ids(result), 1)
    if obstacle == "no room here":
        assert (raised.value.failure.kind, raised.value.exit_code) == ("gpu_fault", 3)
        assert "could not be replaced. Cannot write under" in str(raised.value)


@pytest.mark.slow
def test_a_faulty_node_that_is_reclaimed_during_its_rescue_is_still_replaced(ec2, monkeypatch):
    rescue = replacement.rescue_nodes

    def reclaim_first(fleet, journal, network, nodes):
        ec2.control("end", instance=nodes[0].id, reason="Server.SpotInstanceTermination")
        return rescue(fleet, journal, network, nodes)

    monkeypatch.setattr(replacement, "rescue_nodes", reclaim_first)
    result = launcher.launch(num_workers=2, command=fails_once(1, ECC_ERROR), down=True)
    assert (result.status, [failure.kind for failure in result.retried]) == ("succeeded", ["gpu_fault"])
    assert ec2.instances() == []
