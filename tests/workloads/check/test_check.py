"""`launcher check` and --check, on real processes and links with real faults."""

import json
import math
import re
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec

import pytest

import launcher
from launcher.payload.check.looks import look_again
from launcher.payload.check.peers import Peers
from tests.helpers import cli, install_program, log_containing, output, write
from tests.jobs.test_gpu_faults import ECC_ERROR, fails_once

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler and tools")
NVIDIA_SMI = """case $* in
  *ecc*) printf 'pci.bus_id, uuid, ecc\\n00000000:00:1E.0, GPU-a, %s\\n' "${ERRORS:-0}" ;;
  *) printf 'index, uuid, name, memory.total [MiB]\\n0, GPU-a, Tesla T4, 15360 MiB\\n' ;;
esac"""


@pytest.fixture
def without(tmp_path):
    """Returns the settings that hide these packages from the nodes' Python."""

    def settings(*packages):
        hiding = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))"
        return {"upload": str(write(tmp_path / "hide", {"sitecustomize.py": hiding})), "env": {"PYTHONPATH": "."}}

    return settings


@pytest.fixture
def plain(without):
    return without("torch", "tensorflow")


def on(task, command):
    """An `activate` that runs the command before that task alone."""
    return f"case ${{LAUNCHER_TASK_TOKEN:-}} in */{task}) {command} ;; esac"


def kinds(result):
    return sorted({(finding.kind, finding.subject) for finding in result.findings})


def shape(instance):
    subprocess.run(
        f"tc qdisc add dev v{instance[-14:]} root tbf rate 20mbit burst 32k latency 50ms".split(), check=True
    )


def test_the_command_names_a_faulty_gpu_and_stays_out_of_reports(tmp_path, monkeypatch, plain):
    install_program(tmp_path / "bin", "nvidia-smi", NVIDIA_SMI)
    install_program(tmp_path / "bin", "journalctl", "echo $(date +%s).0 'NVRM: Xid (PCI:0000:00:1e): 79, gone'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("ERRORS", "3")
    config = write(tmp_path, {"job.yaml": json.dumps({**plain, "command": "exit 9", "download": "nothing"})})

    done = cli("check", "--provider=local", "--config", config / "job.yaml", "--down", "--json")

    result = json.loads(done.stdout)
    assert (done.returncode, result["failure"]["kind"], result["failure"]["task"]) == (3, "bad_node", "worker/0")
    assert [(found["kind"], found["subject"]) for found in result["findings"]] == [
        ("ecc_error", "worker/0"),
        ("xid_error", "worker/0"),
    ]
    node = result["check"]["nodes"]["worker/0"]
    assert (node["state"], node["gpus"], node["ecc_errors"], node["xids"]) == ("bad", 1, 3, [79])
    assert launcher.status(provider="local") == []
    with pytest.raises(launcher.SettingsError, match="holds no job"):
        launcher.report("default")


def test_a_check_refuses_a_jobs_settings_and_a_busy_run(home):
    with pytest.raises(launcher.SettingsError, match="does not use command"):
        launcher.check(provider="local", command="true")
    job = launcher.Cluster(provider="local").start(command="echo working; sleep 300")
    log_containing(home, "worker/0", "working")

    with pytest.raises(launcher.RunBusy):
        launcher.check(provider="local", down=True)

    assert launcher.status(provider="local")[0].nodes
    assert job.cancel().status == "cancelled"


def test_a_node_listens_only_at_its_address_and_answers_only_its_peers():
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    addresses = [f"127.0.0.2:{port}"]
    Peers(addresses, 0, "token").serve()

    assert Peers(addresses, 1, "token").status_of(0)["stage"] == 0
    with pytest.raises(ConnectionError, match="closed"):
        Peers(addresses, 1, "guess").status_of(0)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.3", port))


def test_a_low_share_of_a_core_gets_second_looks_although_the_peer_also_began_badly():
    with socket.create_server(("127.0.0.2", 0)) as first, socket.create_server(("127.0.0.2", 0)) as second:
        addresses = [f"127.0.0.2:{free.getsockname()[1]}" for free in (first, second)]
    starved, healthy = (Peers(addresses, index, "token") for index in range(2))
    shares = [0.06, 0.9, 1.0]
    starved.gauges["core"], healthy.gauges["core"] = lambda: 0.05, lambda: shares.pop(0)
    starved.note("core", 0.05)
    healthy.serve()

    look_again(starved, {1: {"best": {"core": 0.06}}}, until=math.inf)

    assert shares == []


def test_a_disk_is_not_charged_with_the_wait_for_a_core():
    # Beside a hog, this gets under a tenth of a core.
    program = """
import os, subprocess, time
from launcher.payload.check.gauges import Stopwatch
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
with subprocess.Popen(["timeout", "60", "sh", "-c", "while :; do :; done"]) as hog:
    os.nice(11)
    began, spent, stopwatch = time.monotonic(), time.thread_time(), Stopwatch()
    while time.thread_time() - spent < 0.1:
        pass
    print(stopwatch.seconds(), time.monotonic() - began)
    hog.terminate()
"""
    charged, passed = map(float, subprocess.check_output([sys.executable, "-c", program]).split())

    assert 0.09 < charged < passed / 2


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "backend"), [((), "gloo"), (("torch",), "TensorFlow")])
def test_nodes_are_measured_with_either_framework(without, hidden, backend):
    if not find_spec("tensorflow" if hidden else "torch"):
        pytest.skip("needs the framework")

    result = launcher.check(provider="local", num_workers=2, down=True, **without(*hidden))

    assert all(node["disks"]["home"] for node in result.check["nodes"].values())
    if not re.search("within the check's time|free in time", str(result.check["skipped"])):  # This machine may be busy.
        assert all(node["send_gbit"] for node in result.check["nodes"].values())
        assert all(node["matmul_tflops"][0] > 0 for node in result.check["nodes"].values())
        assert (result.check["all_reduce"]["backend"], result.check["all_reduce"]["ranks"]) == (backend, 2)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_a_starved_node_fails_a_launch_that_cannot_replace_it(plain, tmp_path):
    # It gets a tenth of what a hog beside it gets of one core, whatever else this machine is doing.
    starve = "taskset -pc 0 $$; timeout 20 sh -c 'while :; do :; done' & renice -n 11 $$"
    job = {"command": f"touch {tmp_path}/ran", "activate": on("check_worker/1", starve), "python": sys.executable}

    with pytest.raises(launcher.CloudError, match=r"worker/1 is starved(?s:.*)cannot replace") as caught:
        launcher.launch(provider="local", num_workers=2, check=True, **job, **plain)

    assert (caught.value.exit_code, kinds(caught.value.result)) == (3, [("starved_node", "worker/1")])
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_node_whose_first_start_is_slow_passes_the_check_before_a_job(plain, tmp_path):
    cold = f"case ${{LAUNCHER_TASK_TOKEN:-}} in */*worker/2) ! mkdir {tmp_path}/warm 2>/dev/null || sleep 25 ;; esac"
    job = {"command": "true", "activate": cold, "python": sys.executable}

    result = launcher.launch(provider="local", num_workers=3, check=True, **job, **plain)

    assert {node["state"] for node in result.check["nodes"].values()} == {"ok"}


@pytest.mark.slow
def test_all_of_a_run_is_checked_and_a_node_that_hangs_is_named(plain):
    launcher.launch(provider="local", num_workers=2, command="true")
    hang = {"activate": on("worker/1", "sleep 300"), "python": sys.executable}

    result = launcher.check(provider="local", down=True, **hang, **plain)

    assert (result.status, result.failure.task, kinds(result)) == ("failed", "worker/1", [("hung_node", "worker/1")])
    assert any("neither PyTorch nor TensorFlow" in line for line in result.check["skipped"])


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_shaped_link_is_named_and_its_node_replaced(plain_ec2, plain):
    nodes = launcher.launch(num_workers=3, command="true").nodes
    shape(nodes[0]["id"])

    result = launcher.launch(num_workers=3, command="true", check=True, max_attempts=1, **plain)

    assert "worker/0 receives only 0.0" in result.retried[0].message
    assert [(failure.kind, failure.task) for failure in result.retried] == [("bad_node", "worker/0")]
    assert [new["id"] == old["id"] for new, old in zip(result.nodes, nodes, strict=True)] == [False, True, True]
    assert sorted(plain_ec2.ids("worker")) == sorted(node["id"] for node in result.nodes)
    assert {node["state"] for node in result.check["nodes"].values()} == {"ok"}


@pytest.mark.slow
def test_replacing_has_a_limit_and_leaves_no_instance(plain_ec2, plain):
    with pytest.raises(launcher.CloudError, match=r"lists 0 of the 1 GPU(?s:.*)the limit") as caught:
        launcher.launch(command="true", device="gpu", check=True, **plain)

    assert (caught.value.exit_code, caught.value.failure.task) == (3, "worker/0")
    assert len(plain_ec2.calls("RunInstances")) >= len(plain_ec2.instances("shutting-down", "terminated")) == 3
    assert plain_ec2.instances() == plain_ec2.own_groups() == []


@pytest.mark.slow
def test_a_bad_node_with_the_only_copy_of_some_output_is_kept(plain_ec2, plain):
    with pytest.raises(launcher.LauncherError):
        launcher.launch(command="touch model", download="misspelt")
    before = plain_ec2.ids("worker")

    with pytest.raises(launcher.JobFailed, match=r"could not be replaced(?s:.*)only copy") as caught:
        launcher.launch(command="true", device="gpu", check=True, **plain)

    assert (caught.value.exit_code, plain_ec2.ids("worker")) == (3, before)


@pytest.mark.slow
def test_checkpoints_outlive_a_replacement_that_fails_its_check(ec2, plain):
    install_program(ec2.image / "fake", "nvidia-smi", NVIDIA_SMI)
    activate = f"export PATH=~/fake:$PATH; {on('attempt-2/check_worker/0', 'export ERRORS=1')}"

    result = launcher.launch(command=fails_once("0", ECC_ERROR), device="gpu", activate=activate, check=True, **plain)

    assert [failure.kind for failure in result.retried] == ["gpu_fault", "bad_node"]
    assert "shard-0" in output(result)
    assert ec2.ids("worker") == [result.nodes[0]["id"]]
