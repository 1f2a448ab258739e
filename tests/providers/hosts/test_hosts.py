"""A run on hosts, from its plan to its end."""

import json
import shutil
import socket
from functools import partial

import pytest

import launcher
from launcher.concurrency import Interrupt
from launcher.planning.load import load_settings
from launcher.providers.base import ProviderPlan
from launcher.providers.registry import create_provider
from launcher.remote.ssh import connection
from launcher.remote.upload_memos import digest
from launcher.types import Slot
from tests.helpers import (
    ENDLESS,
    cli,
    eventually,
    finish,
    job_of,
    job_processes,
    log_containing,
    script,
    start_cli,
)
from tests.providers.hosts.helpers import WAITS, names, ssh_file, wake_worker
from tests.rigs.gpu_tools import AMD, BROKEN_NVIDIA, ROCM, nvidia


def test_a_run_from_launch_to_terminate(machines, ec2, home):
    a, b = machines(2)
    known_hosts = ssh_file("known_hosts").read_bytes()
    (a.home / "thesis.tex").write_text("mine")
    done = cli(f"--hosts={names(a, b)}", "--num_workers=2", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["provider"], result["images_per_sec"], result["billing_nodes"]) == ("hosts", 201.0, 0)
    assert [node["public_address"] for node in result["nodes"]] == [a.address, b.address, a.address]
    assert [json.loads(path.read_text())["format"] for path in a.home.glob(".launcher-node/v1/*/node.json")] == [1, 1]

    (status,) = launcher.status("default")
    assert [(node.name, node.state) for node in status.nodes] == [
        (name, "running") for name in ("ps/0", "worker/0", "worker/1")
    ]
    ended = cli("terminate", "default", "--yes")
    assert ended.returncode == 0, ended.stderr
    assert "bill" not in done.stderr + ended.stdout + ended.stderr
    assert not (a.node_folders() or b.node_folders() or list(home.glob("hosts/*")) or list(home.glob("runs/*/place*")))
    assert ((a.home / "thesis.tex").read_text(), len(ec2.instances())) == ("mine", 2)
    assert ssh_file("known_hosts").read_bytes() == known_hosts


@pytest.mark.namespaces
def test_gpus_of_both_makers_are_found_and_never_silently_missed(machines, capsys):
    a, b = machines(2)
    plan = partial(launcher.plan, hosts=names(a, b), num_workers=2)
    a.install(nvidia_smi=nvidia(4))
    b.install(nvidia_smi=BROKEN_NVIDIA, rocm_smi=ROCM)
    assert plan().gpus == 4
    assert f"{a}: 4 x NVIDIA A100; {b}: 2 x Instinct MI210). Each uses 2 GPUs" in capsys.readouterr().err
    b.install(rocm_smi="echo 'ERROR: no library' >&2", amd_smi=AMD)
    assert plan().gpus == 2
    b.install(nvidia_smi=BROKEN_NVIDIA)
    with pytest.raises(launcher.SettingsError, match=f"GPUs of {b} cannot be listed .*version mismatch"):
        plan()
    assert (plan(device="cpu").gpus, plan(num_workers=1).gpus) == (0, 4)
    b.install()
    with pytest.raises(launcher.SettingsError, match=f"No GPU was found on {b}"):
        plan()


@pytest.mark.slow
def test_a_cluster_grows_over_its_hosts_and_leaves_nothing(machines, capsys):
    a, b, c = machines(3)
    with launcher.Cluster(hosts=names(a, b, c)) as cluster:
        assert f"Not used: {c}" in capsys.readouterr().err
        assert cluster.start(num_workers=2, num_ps=3).wait().images_per_sec == 201.0
        answers = cluster.exec('hostname; test "$PWD" = "$HOME" || echo no')
        homes = {answer.node: answer.output.strip() for answer in answers}
        assert [len(host.node_folders()) for host in (a, b, c)] == [2, 3, 1]
        assert list(homes) == ["ps/0", "ps/1", "ps/2", "worker/0", "worker/1"]
        assert homes["ps/0"] in (c.id, socket.gethostname())
        with pytest.raises(launcher.SettingsError, match=f"has its worker/0 on {a}, not on {b}"):
            launcher.plan(hosts=names(b, c))
    assert not any(host.node_folders() for host in (a, b, c))


@pytest.mark.slow
@pytest.mark.namespaces
def test_a_firewall_between_the_hosts_is_warned_of(machines, capsys):
    a, b = machines(2, "ssh-only")
    launcher.plan(hosts=names(a, b))
    assert f"{b} gets no answer from {a} at {a.address} or {a.private_address}" in capsys.readouterr().err


@pytest.mark.namespaces
def test_machines_that_share_a_home_keep_their_nodes_apart(machines):
    a, b = machines(2)
    launcher.Cluster(hosts=str(a), num_ps=0).up()
    shutil.copytree(a.home / ".launcher-node", b.home / ".launcher-node")
    assert [node.public_address for node in launcher.status("default", hosts=names(b, a))[0].nodes] == [a.address]
    assert launcher.status(hosts=str(b)) == []


@pytest.mark.slow
def test_two_runs_share_machines_and_each_ends_alone(machines, home):
    (a,) = machines(1)
    first = launcher.Cluster(run="first", hosts=str(a)).start(workload_args=WAITS)
    log = log_containing(home, "worker/0", "waiting for a signal")
    second = start_cli("--run=second", f"--hosts={a}", "--", *script({"worker/0": ENDLESS}))
    doomed = job_of(log_containing(home, "worker/0", "images/sec"))
    with pytest.raises(launcher.CloudError, match="is busy"):
        launcher.launch(run="first", hosts=str(a))
    assert len(launcher.terminate(run="second")) == 2
    done = finish(second)
    assert (done.returncode, job_processes(doomed), len(a.node_folders())) == (130, {}, 2)
    assert f"Run first has a job on {a} now" in done.stderr
    wake_worker(log)
    assert (first.wait().images_per_sec, first.wait().attempts) == (100.5, 1)


@pytest.mark.slow
def test_another_computer_attaches_given_all_the_hosts(machines, home, monkeypatch, tmp_path):
    a, b = machines(2)
    launch = start_cli(f"--hosts={names(a, b)}", "--", *WAITS)
    log = log_containing(home, "worker/0", "waiting for a signal")
    launch.kill()
    finish(launch)
    monkeypatch.setenv("LAUNCHER_HOME", str(tmp_path / "second computer"))
    with pytest.raises(launcher.CloudError, match=r"ps/0, .* was not found .* name all its machines"):
        launcher.attach("default", hosts=str(a))
    job = launcher.attach("default", hosts=names(b, a))
    wake_worker(log)
    assert job.wait().images_per_sec == 100.5
    assert "Running parameter server 0" in cli("logs", "default", "--task=ps/0").stdout
    assert len(launcher.terminate(run="default")) == 2
    monkeypatch.setenv("LAUNCHER_HOME", str(home))
    assert (launcher.status("default"), list(home.glob("hosts/*"))) == ([], [])


@pytest.mark.slow
def test_a_host_that_is_off_hides_no_run_and_can_be_forgotten(machines, ec2, monkeypatch, capsys):
    monkeypatch.setattr(connection, "OWN_MACHINE_SECONDS", 1)
    a, b = machines(2)
    launcher.Cluster(run="well", hosts=str(a)).up()
    launcher.launch(run="hit", hosts=names(a, b), detach=True, workload_args=WAITS)
    assert "Cancelled job" in cli("cancel", "hit").stdout
    ec2.client.stop_instances(InstanceIds=[b.id])
    eventually(lambda: ec2.instances("stopped"))
    states = {status.run: [node.state for node in status.nodes] for status in launcher.status()}
    assert states == {"hit": ["unreachable", "running"], "well": ["running", "running"]}
    assert f"{b} ({b.address} port {b.port}) does not answer SSH" in capsys.readouterr().err
    with pytest.raises(launcher.CloudError, match=f"(?s)now forgotten them.*terminate --run=hit --hosts={b}"):
        launcher.terminate(run="hit")
    capsys.readouterr()
    assert ([status.run for status in launcher.status()], len(a.node_folders())) == (["well"], 2)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_a_benchmark_on_loopback_spares_the_file_that_a_command_wrote(machines, tmp_path):
    (a,) = machines(1)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/notes").write_text("mine")
    launcher.launch(hosts=str(a), upload=[str(tmp_path / "code")], command="echo job >notes")
    launcher.launch(hosts=str(a), upload=[str(tmp_path / "code")])
    assert [path.read_text() for path in a.home.glob("launcher-work/default/notes*")] == ["job\n"]


def test_a_memo_is_named_by_the_address_at_which_the_launch_reached_the_host(machines, tmp_path):
    (a,) = machines(1)
    (tmp_path / "code").mkdir()
    (tmp_path / "code/notes").write_text("mine")
    launcher.launch(hosts=str(a), upload=[f"{tmp_path}/code:there"], command="true")
    name = digest([a.address, str(tmp_path / "code"), "there"])
    assert [path.stem for path in a.home.glob(".launcher-node/uploads/*")] == [name]


def test_a_run_is_not_called_missing_while_its_host_is_silent():
    provider = create_provider(load_settings({"hosts": "127.0.0.1:9"}), print, Interrupt())
    for _ in range(2):
        with pytest.raises(launcher.CloudError, match="Connection refused"):
            provider.own_nodes()


def test_a_silent_host_is_warned_of_once():
    events = []
    provider = create_provider(load_settings({"hosts": "127.0.0.1:9"}), events.append, Interrupt())
    assert provider.nodes() == provider.nodes() == []
    assert len(events) == 1


@pytest.mark.slow
def test_nodes_can_be_acquired_with_the_plain_plan_of_a_takeover(machines):
    (a,) = machines(1)
    launcher.Cluster(hosts=str(a), num_ps=0).up()
    provider = create_provider(load_settings({"hosts": str(a), "num_ps": 0}), print, Interrupt())
    (node,) = provider.own_nodes()
    plan = ProviderPlan(slots=[Slot(name="worker/0", node="worker/0", kind="main")], reused=[node])
    acquired = provider.acquire(plan, None, [node])
    assert ([found.id for found in acquired.nodes], acquired.created) == ([node.id], [])
