"""A relay deals only with those that have its key, and never outlives the launcher."""

import inspect
import os
import socket
import ssl
import sys
import threading
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from launcher.providers.base import TASK_PORTS
from launcher.remote import upload_relay
from launcher.remote.process import ProcessShell
from launcher.remote.shell import stand_in_node
from launcher.remote.upload_relay import Peer, Relay, RelayFailed, manifest_of, new_credentials
from launcher.workloads.command import search_process
from tests.helpers import eventually, install_program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks at the relays in /proc")
TEXT = b"the user's private data " * 1000
SIZE = len(TEXT)
KEYS = new_credentials()


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(TEXT)
    return tmp_path / "source"


@pytest.fixture
def start(tmp_path, source):
    (home := tmp_path / "node").mkdir()
    node = replace(stand_in_node("id", "worker/0", "test"), private_address="127.0.0.1")
    python = os.environ.get("RELAY_PYTHON", sys.executable)  # To try an older one.
    install_program(tmp_path / "bin", "python3", f'exec "{python}" "$@"')
    shell = ProcessShell(node, home, {"PATH": f"{tmp_path}/bin:{os.defpath}"})
    with ExitStack() as relays:

        def start(keys=KEYS, command="cat >/dev/null", **changes):
            manifest = manifest_of(source)._replace(**changes)
            return relays.enter_context(closing(Relay(shell, keys, manifest, str(home), command)))

        yield start


@pytest.fixture
def holder(start, source):
    """The address of a relay that has all of TEXT."""
    relay = start()
    relay.feed(source, 0)
    return relay.listen(TASK_PORTS)


def running_relays(home=None):
    """Those of this test, on local or simulated nodes."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            # An earlier test's search for --metric starts the same way, and lives until it is collected.
            words = process.cmdline()
            is_relay = words[1:4] == ["-I", "-S", "-c"] and words[4] != inspect.getsource(search_process)
            if is_relay and (not home or process.cwd() == str(home)):
                found.append(process)
    return found


def buffered_bytes(relay):
    files = [path.stat() for path in Path(f"/proc/{relay.pid}/fd").iterdir()]
    return sum(file.st_size for file in files if file.st_nlink == 0)


def is_listening(peer):
    with socket.socket() as probe:
        return probe.connect_ex(peer) == 0


def test_the_data_is_encrypted_between_nodes(start, holder):
    seen = bytearray()

    def copy(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                seen.extend(data)
                sink.sendall(data)

    def tap(server):
        with server.accept()[0] as client, socket.create_connection(holder) as upstream:
            threading.Thread(target=copy, args=[upstream, client], daemon=True).start()
            copy(client, upstream)

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=tap, args=[server], daemon=True).start()
        assert start().fetch(Peer(*server.getsockname())) == (SIZE, None)
    assert len(seen) > SIZE and b"private data" not in seen


def test_a_client_without_the_key_gets_nothing_and_delays_nobody(start, holder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    got = b""
    with socket.create_connection(holder) as link, suppress(OSError), context.wrap_socket(link) as client:
        got = client.recv(100)
    assert got == b""
    with socket.create_connection(holder):  # It says nothing.
        assert start().fetch(holder) == (SIZE, None)


def test_a_relay_takes_nothing_from_one_with_another_key(start, holder):
    received, problem = start(new_credentials()).fetch(holder)
    assert received == 0 and "certificate verify failed" in problem


def test_the_key_and_the_copy_are_in_no_command_line_variable_or_folder(holder, tmp_path):
    (relay,) = running_relays()
    assert KEYS.key.splitlines()[1] not in repr([relay.cmdline(), relay.environ()])
    assert [connection.laddr for connection in relay.net_connections()] == [holder]
    assert not list((tmp_path / "node").iterdir())


def test_a_relay_does_not_start_without_room_for_two_copies(start):
    with pytest.raises(RelayFailed, match="no room for a second copy"):
        start(size=2**60).listen(TASK_PORTS)


def test_a_relay_ends_when_the_launcher_goes_silent(start, monkeypatch):
    monkeypatch.setattr(upload_relay, "PATIENCE_SECONDS", 1.5)
    monkeypatch.setattr(upload_relay, "RENEW_SECONDS", 600)
    relay = start()
    peer = relay.listen(TASK_PORTS)
    eventually(lambda: not is_listening(peer))
    with pytest.raises(RelayFailed, match="the launcher has gone silent"):
        relay.finish()


def test_a_relay_that_has_lost_the_launcher_writes_no_more(start, holder, tmp_path, monkeypatch):
    monkeypatch.setattr(upload_relay, "RENEW_SECONDS", 600)
    relay = start(command="cat >file; : >ended")
    eventually((tmp_path / "node/file").exists)
    assert relay.fetch(holder) == (SIZE, None)
    time.sleep(0.2)
    relay.close()
    eventually((tmp_path / "node/ended").exists)
    assert (tmp_path / "node/file").read_bytes() == b""


@pytest.mark.parametrize(("text", "why"), [(TEXT[:-1] + b"!", "differs"), (TEXT[:-1], "shrunk")], ids=["other", "less"])
def test_only_what_was_meant_to_be_sent_is_placed(start, source, tmp_path, text, why):
    relay = start(command="cat >file; : >ended")
    eventually((tmp_path / "node/file").exists)
    source.write_bytes(text)
    relay.feed(source, 0)
    with pytest.raises(RelayFailed, match=why):
        relay.finish()
    eventually((tmp_path / "node/ended").exists)
    assert (tmp_path / "node/file").read_bytes() == b""


def test_what_has_been_placed_and_passed_on_takes_no_more_room(start, source):
    source.write_bytes(bytes(20_000_000))
    first = start()
    first.feed(source, 0)
    first.finish()
    (process,) = running_relays()
    assert buffered_bytes(process) == 20_000_000
    start().fetch(first.listen(TASK_PORTS))
    assert buffered_bytes(process) <= upload_relay.SMALLEST_PART
