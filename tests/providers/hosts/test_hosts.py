import json
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import paramiko
import pytest

import launcher
from launcher.concurrency import Interrupt
from launcher.planning.load import load_settings
from launcher.providers.base import ProviderPlan
from launcher.providers.hosts import ssh_access
from launcher.providers.hosts.host_list import listed_hosts
from launcher.providers.registry import create_provider
from launcher.remote.ssh import connection
from launcher.remote.ssh.config import Destination, find_hops, resolve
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
    started,
)
from tests.rigs.gpu_tools import AMD, BROKEN_NVIDIA, ROCM, nvidia
from tests.rigs.hosts import write_key
from tests.rigs.workstations import start_workstations

WAITS = script({"worker/0": [["await_signal"], ["steps"], ["total"]]})


@pytest.fixture
def machines(ec2, monkeypatch):
    return partial(start_workstations, ec2, monkeypatch)


def names(*hosts):
    return ",".join(map(str, hosts))


def ssh_file(name):
    (Path.home() / ".ssh").mkdir(exist_ok=True)
    return Path.home() / ".ssh" / name


def listed(hosts, **settings):
    return [str(host) for host in listed_hosts(load_settings({"hosts": hosts, **settings}))]


def wake_worker(log):
    (process,) = [found for found in job_processes(job_of(log))["worker/0"] if "python" in found.name()]
    process.send_signal(signal.SIGUSR1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_host_files_as_people_type_them(tmp_path, encoding):
    text = "# Jürgen's lab\r\n\r\n  a  # the fast one\r\nme@b:2222\tslots=8\r\nc slots = 4 max_slots=4\r\n[::1]:22, d"
    (tmp_path / "my hosts, new").write_bytes(text.encode(encoding))
    assert listed(tmp_path / "my hosts, new") == ["a", "me@b:2222", "c", "[::1]:22", "d"]


def test_names_and_files_mix_and_the_settings_fill_the_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lab").write_text("c\n")
    assert listed(["a, me@b:2", "lab", "ssh://lab"], ssh_user="u", ssh_port=7) == [
        "u@a:7",
        "me@b:2",
        "u@c:7",
        "u@lab:7",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n10.0.0.1 gpu1\n", r"hosts, line 2: '10.0.0.1 gpu1' is not a host"),
        ("a:99999\nb,4\n", r"(?s)line 1: 'a:99999'.*line 2: '4'"),
        ("# none yet\n", "names no host"),
        (None, "Cannot read the host file"),
    ],
)
def test_a_wrong_host_file_names_its_line(tmp_path, text, message):
    if text:
        (tmp_path / "hosts").write_text(text)
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.plan(hosts=tmp_path / "hosts")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"provider": "hosts"}, "Name the machines"),
        ({"hosts": "127.0.0.1:9", "num_workers": 2}, "2 workers needs a host of its own, but --hosts has 1"),
        ({"hosts": "me@127.0.0.1:9,alias"}, "listed twice, as me@127.0.0.1:9 and alias"),
        ({"hosts": "proxied"}, "ProxyCommand, which the launcher does not run"),
    ],
)
def test_a_wrong_list_is_refused_before_any_connection(settings, message):
    ssh_file("config").write_text("Host alias\n HostName 127.0.0.1\n Port 9\nHost proxied\n ProxyCommand false\n")
    with pytest.raises(launcher.SettingsError, match=message):
        launcher.plan(**settings)


def test_ssh_config_is_read_as_ssh_reads_it():
    ssh_file("config").write_text(
        "Include conf.d/* missing\nUser everyone\n"
        "Host b\n Include only-b\n Port=2200 # after the include\n"
        "Host gate\n ProxyJump outer\nHost * !outer\n ProxyJump me@gate:22\n"
    )
    ssh_file("conf.d").mkdir()
    ssh_file("conf.d/lab").write_text('Host a\n HostName %h.lab\n User anna\n UserKnownHostsFile "~/x y" "~/%h"\n')
    ssh_file("only-b").write_text("Host *\n HostKeyAlias Bee\nHost other\n")
    a, b = (resolve(Destination("", name, 0), ()) for name in "ab")
    assert (a.address, a.user, a.port, a.known_as) == ("a.lab", "anna", 22, "a.lab")
    assert a.known_hosts[:2] == (Path.home() / "x y", Path.home() / "a.lab")
    assert (b.address, b.user, b.port, b.known_as) == ("b", "everyone", 2200, "bee")
    assert [str(hop) for hop in find_hops("a", None)] == ["outer", "me@gate:22"]
    ssh_file("config").write_text("Include config\n")
    with pytest.raises(launcher.SettingsError, match="includes itself"):
        launcher.plan(hosts="a")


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


def test_all_bad_hosts_are_reported_together_and_promptly(machines, monkeypatch, tmp_path):
    unknown, changed, revoked, strict = machines(4)
    ssh_file("known_hosts").write_text(
        f"{changed.known_as} {write_key(tmp_path / 'old').decode()}\n{strict.known_as} {strict.host_key}\n"
        f"{revoked.known_as} {revoked.host_key}\n@revoked * {revoked.host_key}\n"
    )
    look_up = socket.getaddrinfo

    def without_dns(host, *rest):
        if host == "typo":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return look_up(host, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", without_dns)
    strict.user = "nobody-here"
    began = time.monotonic()
    with pytest.raises(launcher.CloudError) as raised:
        launcher.launch(hosts=names(unknown, changed, revoked, strict, "typo", "127.0.0.1:9"), num_workers=5)
    assert time.monotonic() - began < 20
    messages = [str(part) for part in raised.value.parts]
    assert f"fingerprint is right: ssh -p {unknown.port} {unknown.user}@{unknown.address}" in messages[0]
    assert f"has changed from that in {ssh_file('known_hosts')}, line 1" in messages[1]
    assert "ssh-keygen -f" in messages[1]
    assert "is revoked" in messages[2]
    assert f"rejects every key for the user nobody-here ({ssh_file('id_ed25519')})" in messages[3]
    assert "typo does not resolve" in messages[4]
    assert "Connection refused" in messages[5]
    assert "security group" not in str(raised.value)
    assert not any("Accepted" in (host.folder / "sshd.log").read_text() for host in (unknown, changed, revoked))


def test_known_hosts_in_every_form(machines, tmp_path):
    (a,) = machines(1)
    other = f"ecdsa-sha2-nistp256 {paramiko.ECDSAKey.generate().get_base64()}"
    odd = f"\ufeff# hello\r\nrubbish\n{a.known_as} ssh-ed25519 AAA\n|1|x|y {other}\n@cert-authority * {other}\n"
    for names_it in (paramiko.HostKeys.hash_host(a.known_as), f"  other,{a.known_as} ", f"{a.known_as[:4]}*"):
        ssh_file("known_hosts").write_text(f"{odd}{a.known_as} {other}\n{names_it}\t{a.host_key} a comment\r\n")
        assert launcher.plan(hosts=str(a)).nodes == ["worker/0", "ps/0"]
    ssh_file("known_hosts").write_text(f"*,!{a.known_as} {a.host_key}\n[{a.address}]:1 {a.host_key}\n")
    with pytest.raises(launcher.CloudError, match="is not in"):
        launcher.plan(hosts=str(a))


def test_the_server_is_asked_for_the_type_of_key_that_is_known():
    """The simulated machines have one key each, so this server is paramiko's."""
    known, preferred = paramiko.RSAKey.generate(2048), paramiko.ECDSAKey.generate()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        port = listener.getsockname()[1]
        ssh_file("known_hosts").write_text(f"[127.0.0.1]:{port} ssh-rsa {known.get_base64()}\n")
        plan = pool.submit(launcher.plan, hosts=f"127.0.0.1:{port}")
        with paramiko.Transport(listener.accept()[0]) as server:
            server.add_server_key(preferred)
            server.add_server_key(known)
            server.start_server(threading.Event(), paramiko.ServerInterface())
            assert "rejects every key" in str(plan.exception())


@pytest.mark.namespaces
def test_aliases_a_jump_host_and_addresses_that_peers_can_reach(machines):
    gate, a, b = machines(3)
    ssh_file("id_ed25519").rename(ssh_file("lab key"))
    ssh_file("known_hosts").write_text("")
    ssh_file("lab_hosts").write_text(f"first {a.host_key}\n{b.known_as} {b.host_key}\n")
    ssh_file("config").write_text(
        f"Host a\n HostName {a.private_address}\n ProxyJump gate\n HostKeyAlias first\n"
        f"Host b\n HostName {b.address}\nHost gate\n HostName {gate.address}\n"
        f'Host *\n User {a.user}\n Port {a.port}\n IdentityFile "~/.ssh/lab key"\n'
        " UserKnownHostsFile ~/.ssh/lab_hosts\n"
    )
    with pytest.raises(launcher.CloudError, match=r"host key of the jump host gate .* is not in .*lab_hosts"):
        launcher.plan(hosts="a,b")
    with ssh_file("lab_hosts").open("a") as file:
        file.write(f"{gate.known_as} {gate.host_key}\n")
    result = launcher.launch(hosts="a,b", down=True)
    assert result.images_per_sec == 100.5
    assert started(result.tasks[0].log)["flags"]["ps_hosts"].split(":")[0] in (b.address, b.private_address)
    assert not (a.node_folders() or b.node_folders())


@pytest.mark.slow
def test_encrypted_keys_and_the_agent(machines, monkeypatch, tmp_path_factory):
    (a,) = machines(1)
    key, address = ssh_file("id_ed25519"), tmp_path_factory.mktemp("a") / "s"
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(address.exists)
            monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
            others = [address.with_name(str(number)) for number in range(7)]
            for path in others:
                write_key(path)
            subprocess.run(["ssh-add", "-q", *others, key], check=True)
            key.with_suffix(".pub").write_bytes(subprocess.check_output(["ssh-keygen", "-y", "-f", key]))
            subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-f", key, "-N", "sesame"], check=True)
            assert launcher.plan(hosts=str(a)).nodes
        finally:
            agent.terminate()
    monkeypatch.delenv("SSH_AUTH_SOCK")
    with pytest.raises(launcher.SettingsError, match="id_ed25519 is encrypted"):
        launcher.plan(hosts=str(a))
    with pytest.raises(launcher.SettingsError, match="passphrase does not open"):
        launcher.plan(hosts=str(a), ssh_key_passphrase="wrong")
    launcher.Cluster(hosts=str(a), ssh_key_passphrase="sesame").up()
    with pytest.raises(launcher.SettingsError, match="is encrypted"):
        launcher.terminate(run="default")
    assert len(launcher.terminate(run="default", ssh_key_passphrase="sesame")) == 2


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
def test_one_machine_under_two_names_is_refused(machines):
    (a,) = machines(1)
    ssh_file("known_hosts").write_text(f"* {a.host_key}\n")
    with pytest.raises(launcher.SettingsError, match="listed twice"):
        launcher.plan(hosts=f"{a},{a.user}@{a.private_address}")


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
@pytest.mark.namespaces
def test_a_link_that_drops_during_a_job_is_waited_for(machines, ec2, home, quick_links, monkeypatch, capsys):
    monkeypatch.setattr(connection, "OWN_MACHINE_SECONDS", 1)
    monkeypatch.setattr(ssh_access, "SILENT_WAIT_SECONDS", 0)
    (a,) = machines(1)
    job = launcher.Cluster(hosts=str(a)).start(workload_args=WAITS)
    log = log_containing(home, "worker/0", "waiting for a signal")
    ec2.control("set_link", instance=a.id, up=False)
    wake_worker(log)
    eventually(lambda: "Still trying" in capsys.readouterr().err)
    ec2.control("set_link", instance=a.id, up=True)
    assert (job.wait().images_per_sec, job.wait().attempts) == (100.5, 1)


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


@pytest.mark.namespaces
def test_two_jump_hosts_in_a_row_and_the_one_that_fails_is_named(machines):
    outer, inner, a = machines(3)
    with ssh_file("known_hosts").open("a") as file:
        for host in (inner, a):
            host.address = host.private_address
            file.write(f"{host.known_as} {host.host_key}\n")
    assert launcher.plan(hosts=str(a), jump_host=names(outer, inner)).nodes
    with pytest.raises(
        launcher.CloudError, match=r"SSH: the jump host 127.0.0.1:9 does not answer .Connection refused"
    ):
        launcher.plan(hosts=str(a), jump_host=names("127.0.0.1:9", inner))
    with pytest.raises(launcher.CloudError, match=f"The jump host nobody-here@{inner.address} rejects every key"):
        launcher.plan(hosts=str(a), jump_host=names(outer, f"nobody-here@{inner.address}"))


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


@pytest.mark.slow
@pytest.mark.namespaces
def test_nodes_share_a_new_login_to_a_jump_host_that_hung_up(machines, ec2, home):
    gate, a = machines(2)
    a.address = a.private_address
    with ssh_file("known_hosts").open("a") as file:
        file.write(f"{a.known_as} {a.host_key}\n")
    job = launcher.Cluster(hosts=str(a), jump_host=str(gate)).start(workload_args=WAITS)
    log = log_containing(home, "worker/0", "waiting for a signal")

    def logins():
        return (gate.folder / "sshd.log").read_text().count("Accepted publickey")

    before = logins()
    ec2.control("drop_connections", instance=gate.id)
    eventually(lambda: logins() > before)
    assert logins() == before + 1
    wake_worker(log)
    assert (job.wait().images_per_sec, job.wait().attempts) == (100.5, 1)
