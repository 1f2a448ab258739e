"""A large upload leaves this computer once, and arrives whole whatever goes wrong between the nodes."""

import hashlib
import os
import shlex
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

import launcher
from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import NodeError, Problems
from launcher.jobs.transfer.uploads import Uploader
from launcher.planning.transfers import plan_transfers
from launcher.remote.process import ProcessShell
from launcher.remote.shell import stand_in_node
from launcher.settings.groups import JobSettings
from tests.helpers import eventually, finish, install_program, output, start_cli, write
from tests.remote.test_upload_relay import buffered_bytes, running_relays
from tests.rigs.workstations import start_workstations

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has many loopback addresses")
SIZE = 12_000_000


class Machine(ProcessShell):
    """A node at a loopback address of its own. It counts what this computer sends it."""

    def __init__(self, folder, index):
        self.home = folder / f"node{index}"
        self.home.mkdir()
        node = replace(stand_in_node(self.home.name, f"worker/{index}", "test"), private_address=f"127.0.0.{index + 2}")
        env = {
            **os.environ,
            "HOME": str(self.home),
            "PATH": f"{self.home}/bin:{Path(sys.executable).parent}:/usr/bin:/bin",
        }
        super().__init__(node, self.home, env)
        self.sent = 0
        self.on_write = lambda data: data

    def stream(self, command, errors=None):
        stream = super().stream(command, errors)
        send = stream.write

        def count(data):
            self.sent += len(data)
            send(self.on_write(data))

        stream.write = count
        return stream

    def relays(self):
        return running_relays(self.home)

    def files(self):
        found = [path for path in (self.home / "work").rglob("*") if not path.is_dir()]
        return {str(path.relative_to(self.home / "work")): path.read_bytes() for path in found}


@pytest.fixture
def machines(tmp_path):
    machines = [Machine(tmp_path, index) for index in range(4)]
    yield machines
    eventually(lambda: not running_relays(), 5)


@pytest.fixture
def big(tmp_path):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/big").write_bytes(os.urandom(SIZE))
    return path


def uploader_of(source, machines):
    (upload,) = plan_transfers("run", JobSettings(upload=[f"{source}:work/"]), [], Problems()).uploads
    return Uploader(upload, Path(tempfile.mkdtemp(dir=machines[0].home.parent)), nodes=len(machines))


def send(source, machines):
    uploader = uploader_of(source, machines)
    in_parallel(uploader.send, machines)
    return told(uploader)


def told(uploader):
    return "\n".join(event.text for event in uploader.outcome())


def copies_sent(machines):
    return round(sum(machine.sent for machine in machines) / SIZE, 1)


def all_have(big, machines):
    return all(machine.files() == {"big": big.read_bytes()} for machine in machines)


@contextmanager
def halfway(uploader, machines):
    """Chain the nodes in order, and hold the upload when each has half of it. Yields the futures of the sends."""
    may_go_on = threading.Event()

    def hold(data):
        if machines[0].sent > SIZE / 2:
            may_go_on.wait(60)
        return data

    def has_half(machine):
        try:
            return any(buffered_bytes(relay) > 0.48 * SIZE for relay in machine.relays())
        except OSError:
            return False

    machines[0].on_write = hold
    with ThreadPoolExecutor(len(machines)) as pool:
        try:
            sends = []
            for machine in machines:
                sends.append(pool.submit(uploader.send, machine))
                eventually(lambda machine=machine: has_half(machine))
            yield sends
        finally:
            may_go_on.set()


def test_a_folder_is_sent_once_and_later_only_what_changed(machines, big):
    write(big.parent, {"bin/run": "first"})
    (big.parent / "bin/run").chmod(0o755)
    (big.parent / "link").symlink_to("bin/run")
    assert send(big.parent, machines) == f"{big.parent}: sent 2 of 2 files"
    assert copies_sent(machines) == 1
    write(machines[2].home / "work", {"bin/run": "a job's"})
    big.write_bytes(os.urandom(SIZE))
    send(big.parent, machines)
    assert copies_sent(machines) == 2
    for machine in machines:
        script = b"a job's" if machine is machines[2] else b"first"
        assert machine.files() == {"big": big.read_bytes(), "bin/run": script, "link": script}
        assert (machine.home / "work/link").is_symlink() and os.access(machine.home / "work/bin/run", os.X_OK)


def test_a_node_that_comes_late_gets_a_file_from_the_one_before(machines, big):
    big.chmod(0o750)
    uploader = uploader_of(big, machines)
    for machine in machines[:-1]:
        uploader.send(machine)
        assert [other for other in machines if other.relays()] == [machine]
    uploader.send(machines[-1])
    assert all_have(big, machines) and copies_sent(machines) == 1
    assert {(machine.home / "work/big").stat().st_mode & 0o777 for machine in machines} == {0o750}


@pytest.mark.parametrize(("size", "count"), [(2_000_000, 4), (40_000_000, 1)])
def test_no_python_is_started_where_it_would_save_little(machines, big, size, count):
    big.write_bytes(bytes(size))
    for machine in machines:
        install_program(machine.home / "bin", "python3", f": >{shlex.quote(str(big.parent))}/started")
    send(big, machines[:count])
    assert all_have(big, machines[:count]) and not (big.parent / "started").exists()


@pytest.mark.parametrize(
    ("python", "why"),
    [
        ("exec no-such-python", "not found"),
        ("echo Welcome; cat >/dev/null", "python3 printed"),
        (f'ulimit -f 1000; exec {shlex.quote(sys.executable)} "$@"', "the disk is full|File too large"),
    ],
    ids=["missing", "another program", "without room"],
)
def test_a_node_whose_relay_fails_gets_its_own_copy(machines, big, python, why):
    install_program(machines[1].home / "bin", "python3", python)
    uploader = uploader_of(big, machines)
    for machine in machines:
        uploader.send(machine)
    assert all_have(big, machines)
    assert machines[1].sent >= SIZE and machines[3].sent < SIZE / 100
    assert any(text in told(uploader).partition("On worker/1: ")[2] for text in why.split("|"))


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.slow)])
def test_the_chain_goes_on_behind_a_relay_that_dies_or_hangs(machines, big, number):
    uploader = uploader_of(big.parent, machines)
    with halfway(uploader, machines) as sends:
        (relay,) = machines[1].relays()
        relay.send_signal(number)
        sends[3].result(60)
        if number == signal.SIGSTOP:
            relay.kill()
    assert [send.result() for send in sends] == [None] * 4 and all_have(big, machines)
    assert [copies_sent([machine]) for machine in machines] == [1, 1, 0.5, 0]
    assert "sent separately to 2 nodes" in told(uploader)


def test_bytes_that_were_damaged_on_the_way_are_never_placed(machines, big):
    def damage(data):
        return data[:-1] + bytes([data[-1] ^ 1]) if data.startswith(b'["append"') else data

    for machine in machines:
        machine.on_write = damage
    assert "what arrived differs" in send(big, machines)
    assert all_have(big, machines)


def test_an_error_in_placing_the_files_is_told(machines, big):
    install_program(machines[2].home / "bin", "tar", "echo No space left on device >&2; exit 2")
    with closing(uploader_of(big.parent, machines)) as uploader, pytest.raises(NodeError, match="disk of worker/2 is"):
        in_parallel(uploader.send, machines)


def test_closing_stops_the_upload_and_leaves_nothing(machines, big):
    uploader = uploader_of(big, machines)
    with halfway(uploader, machines) as sends:
        uploader.close()
        assert not running_relays()
    assert [type(send.exception()) for send in sends] == [Interrupted] * 4
    eventually(lambda: not any(machine.files() for machine in machines), 10)


def launch_and_check(big, **settings):
    result = launcher.launch(upload=big.parent, command="sha256sum big", num_workers=4, **settings)
    assert {output(result, task).split()[0] for task in range(4)} == {hashlib.sha256(big.read_bytes()).hexdigest()}


def uplink_bytes():
    return psutil.net_io_counters(pernic=True)["br0"].bytes_sent


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.parametrize("provider", ["ec2", "hosts"])
def test_a_launch_puts_one_copy_on_the_uplink(ec2, monkeypatch, big, provider):
    hosts = start_workstations(ec2, monkeypatch, 4) if provider == "hosts" else []
    before = uplink_bytes()
    launch_and_check(big, **({"hosts": ",".join(map(str, hosts))} if hosts else {}))
    assert SIZE < uplink_bytes() - before < 1.5 * SIZE
    eventually(lambda: not running_relays(), 5)


@pytest.mark.slow
@pytest.mark.namespaces
def test_behind_a_firewall_each_node_gets_its_own_copy(ec2, big, capsys):
    ec2.configure(boot={"ip_rules": ["priority 50 ipproto tcp sport 20000-31999 blackhole"]})
    launch_and_check(big)
    said = " ".join(capsys.readouterr().err.split())
    assert "sent separately to 3 nodes" in said and "timed out" in said


@pytest.mark.slow
def test_local_nodes_need_no_relay(local, big, capsys):
    launch_and_check(big)
    assert "separately" not in capsys.readouterr().err


@pytest.fixture
def slow_upload(ec2, big):
    """A launch whose upload is under way on all nodes, and takes about five seconds."""
    ec2.configure(boot={"receives_mbit": 20})
    process = start_cli("--num_workers=4", f"--upload={big}:work/", "--command=true")
    try:
        eventually(lambda: len(running_relays()) == 4)
        yield process
    finally:
        process.kill()
        process.communicate()


@pytest.mark.slow
@pytest.mark.namespaces
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_launcher_that_ends_leaves_nothing_on_the_nodes(ec2, slow_upload, number):
    slow_upload.send_signal(number)
    finish(slow_upload)
    eventually(lambda: not running_relays(), 20)
    eventually(lambda: not list(ec2.folder.glob("i-*/home/work/.*")), 10)


@pytest.mark.slow
@pytest.mark.namespaces
def test_an_upload_outlasts_broken_connections(ec2, slow_upload, big):
    for instance in ec2.ids("worker"):
        ec2.control("drop_connections", instance=instance)
    done = finish(slow_upload)
    assert done.returncode == 0, done.stderr
    assert {(ec2.home(instance) / "work/big").read_bytes() for instance in ec2.ids("worker")} == {big.read_bytes()}
