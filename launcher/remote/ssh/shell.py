"""A Shell over an SSH connection, which is opened again if it breaks."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Protocol

import paramiko
from paramiko.buffered_pipe import BufferedPipe

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError, NodeError
from launcher.remote.shell import CHUNK, Completed, ConnectionDropped, Sink, Size, Terminal
from launcher.remote.ssh.connection import LINK_ERRORS, Connection, Login, close_quietly, describe
from launcher.remote.ssh.gateway import Gateway
from launcher.remote.standby import COMMAND, StandbyShell, printf_format
from launcher.types import Node

REJECTED_KEY_SECONDS = 90
"""A booting machine rejects keys for a while. After this long, the key or the user is wrong."""
BOOT_POLL_SECONDS = 0.1
"""How often a booting machine is tried. Every node bills while the last is waited for."""
MOST_TRIES_PER_SECOND = 500
"""The limit for all booting machines together."""
MARKER = "launcher-output-begins"
"""It separates our output from whatever the user's shell start-up files print."""
PROBE = rf"""exec sh -c 'echo {MARKER}; echo ${{#0}}; {COMMAND}' "\\"'\\'"""
"""Starts a standby `sh` from any login shell. The last word has 3 characters in POSIX, 4 in csh and 2 in fish."""
FROM_INPUT = f"""exec sh -c 'echo {MARKER}; IFS= read -r command && eval "$(printf "$command")"'"""
"""Runs the first line of its input in `sh`, so that the login shell never has to parse the command."""


class ConnectPolicy(Protocol):
    """The provider's part in connecting to a node. The first two methods raise if trying is of no use."""

    def before_connecting(self, node: Node, *, again: bool) -> None: ...

    def after_failed_try(self, node: Node, seconds: float, error: BaseException, *, again: bool) -> bool:
        """Return whether this computer is online, so that the silence is the node's."""

    def explain(self, node: Node, login: Login, error: BaseException) -> LauncherError:
        """Return the error to raise when the time is up."""


class SshShell(StandbyShell):
    def __init__(
        self, node: Node, login: Login, interrupt: Interrupt, policy: ConnectPolicy, gateway: Gateway | None = None
    ) -> None:
        """With a `gateway`, the node shares one tunnel with others, and the login's proxy is used only in its turn."""
        super().__init__(node)
        self._gateway = gateway
        self._login = login
        self._interrupt = interrupt
        self._policy = policy
        self._lock = threading.Lock()
        self._connections: list[Connection] = []
        self._probe_lock = threading.Lock()
        self._is_posix: bool | None = None
        self._has_connected = False
        self._given_up: NodeError | None = None

    def connect(self) -> None:
        with self._lock:
            self._connection()

    def stream(self, command: str, errors: Sink | None = None) -> "_SshStream":
        self._probe_login_shell()
        if self._is_posix:
            return self._start(f"echo {MARKER}; {command}", errors)
        stream = self._start(FROM_INPUT, errors)
        stream.write(printf_format(os.fsencode(command)).replace("\n", r"\n").encode() + b"\n")
        return stream

    def terminal(self, kind: str, size: Size) -> Terminal:
        channel = self._open_channel()
        try:
            channel.get_pty(kind, *size)
            channel.exec_command('exec "$SHELL" -l')
        except LINK_ERRORS as error:
            raise NodeError(
                f"{self.node.name} gave no terminal: {describe(error)}.\n"
                "Its sshd may forbid them (PermitTTY, or `restrict` in authorized_keys). A command needs none."
            ) from error
        return _SshStream(channel, self.node, None, has_marker=False)

    def close(self) -> None:
        self._given_up = NodeError(f"The connection to {self.node.name} is closed.")
        self._hang_up()

    def _run(self, command: str, stdin: bytes | IO[bytes], sink: Sink) -> Completed:
        self._probe_login_shell()  # First, because it leaves an idle `sh` for this command.
        return super()._run(command, stdin, sink)

    def _probe_login_shell(self) -> None:
        """Learn once whether the login shell reads POSIX commands, or raise NodeError if it runs none."""
        with self._probe_lock:
            if self._is_posix is not None:
                return
            stream = self._start(PROBE, None)
            if not (answer := stream.read()):
                exit_code, stderr = stream.wait()
                said = " ".join(f"{stream.greeting} {stderr}".split())[-500:] or f"exit code {exit_code}"
                raise NodeError(
                    f"The login shell of {self._login.user} on {self.node.name} does not start sh: {said}\n"
                    "Check the user's shell and its start-up files, and any forced command in sshd or authorized_keys."
                )
            self._is_posix = answer.strip() == b"3"
            self._idle.append(stream)

    def _start(self, command: str, errors: Sink | None) -> "_SshStream":
        channel = self._open_channel()
        stream = _SshStream(channel, self.node, errors, has_marker=True)  # First, so that it gets all standard error.
        with _link(self.node):
            channel.exec_command(command)
        return stream

    def _open_channel(self) -> paramiko.Channel:
        with self._lock:
            while True:
                connection = self._connection()
                with _link(self.node):
                    if channel := connection.open_session():
                        return channel
                if not connection.channels:
                    close_quietly(connection)
                if not connection.has_had_session:
                    raise NodeError(
                        f"{self.node.name} accepts the login but runs no command: it refuses to open a session.\n"
                        "Check that MaxSessions in its sshd_config is not 0."
                    )

    def _hang_up(self) -> None:
        close_quietly(*self._connections)
        (self._gateway or self._login.jump_hosts).leave(self)

    def _connection(self) -> Connection:
        """Return a connection with room for a channel. Many tasks, or a low MaxSessions, need several."""
        if self._given_up:
            raise self._given_up
        self._connections = [connection for connection in self._connections if connection.is_connected]
        for connection in self._connections:
            if connection.has_room():
                return connection
        try:
            self._connections.append(self._connect_with_retries())
        except NodeError as error:
            self._given_up = error
            raise
        finally:
            if self._given_up:  # Also if it was closed while it connected.
                self._hang_up()
        return self._connections[-1]

    def _connect_with_retries(self) -> Connection:
        login = self._login
        again = self._has_connected
        self._policy.before_connecting(self.node, again=again)
        login.host_key_policy.before_login()
        began = silent_since = time.monotonic()
        rejected_since = None
        backoff = 0.1
        while not self._given_up:
            try:
                connection = self._connect()
            except LINK_ERRORS as error:
                is_online = self._policy.after_failed_try(self.node, time.monotonic() - began, error, again=again)
                now = time.monotonic()
                if again and not is_online:  # The job goes on, however long this computer is cut off.
                    silent_since = now
                is_rejected = isinstance(error, paramiko.AuthenticationException)
                rejected_since = (rejected_since or now) if is_rejected else None
                if now - silent_since > login.timeout or now - (rejected_since or now) > REJECTED_KEY_SECONDS:
                    raise self._policy.explain(self.node, login, error) from error
            else:
                self._has_connected = True
                return connection
            boot_poll = max(BOOT_POLL_SECONDS, len(login.jump_hosts.users) / MOST_TRIES_PER_SECOND)
            # sshd may punish rejected keys, and a tunnel is too narrow for so many tries.
            self._interrupt.sleep(backoff if again or is_rejected or login.proxy else boot_poll)
            backoff = min(backoff * 2, 1)
        raise self._given_up

    def _connect(self) -> Connection:
        login = self._login
        if self._gateway:
            return self._gateway.connect(login, self)
        connection = Connection(login, login.jump_hosts.gateway(login.route(), login.jump_key, self))
        connection.open()
        return connection


@contextmanager
def _link(node: Node) -> Iterator[None]:
    try:
        yield
    except LINK_ERRORS as error:
        raise ConnectionDropped(f"The connection to {node.name} ({node.id}) broke.") from error


class _BufferWithReader(BufferedPipe):  # type: ignore[type-arg]
    """Starts its reader at the first data. Most commands have none, and so need no thread."""

    def __init__(self, reader: threading.Thread) -> None:
        super().__init__()
        self._reader = reader

    def feed(self, data: bytes) -> None:
        super().feed(data)
        if not self._reader.ident:
            self._reader.start()


class _SshStream:
    """A command on a raw channel, because fabric's `run` garbles multi-byte text and keeps all output in memory."""

    def __init__(self, channel: paramiko.Channel, node: Node, errors: Sink | None, *, has_marker: bool) -> None:
        self._channel = channel
        self._node = node
        self._greeting = b"" if has_marker else None
        # Unread, standard error would fill the channel's window and stop the output too.
        self._stderr = b""
        self._stderr_reader = threading.Thread(target=self._read_stderr, args=[errors], daemon=True)
        channel.in_stderr_buffer = _BufferWithReader(self._stderr_reader)

    @property
    def is_open(self) -> bool:
        return not (self._channel.closed or self._channel.eof_received)

    @property
    def greeting(self) -> str:
        """What was printed in place of the marker."""
        return (self._greeting or b"").decode(errors="replace")

    def read(self) -> bytes:
        with _link(self._node):  # Receiving also sends, to make room for more.
            while data := self._channel.recv(CHUNK):
                if self._greeting is not None:
                    before, marker, data = (self._greeting + data).partition(f"{MARKER}\n".encode())
                    self._greeting = None if marker else before
                if data:
                    return data
            if self._channel.recv_exit_status() < 0:
                raise EOFError
        return b""

    def write(self, data: bytes) -> None:
        with suppress(*LINK_ERRORS):  # Reading will say whether the command or the link ended.
            self._channel.sendall(data)

    def close_input(self) -> None:
        with _link(self._node):
            self._channel.shutdown_write()

    def resize(self, size: Size) -> None:
        with suppress(*LINK_ERRORS):
            self._channel.resize_pty(*size)

    def wait(self) -> tuple[int, str]:
        if self._stderr_reader.ident:
            self._stderr_reader.join()
        return self._channel.recv_exit_status(), self._stderr.decode(errors="replace")

    def close(self) -> None:
        close_quietly(self._channel)

    def _read_stderr(self, errors: Sink | None) -> None:
        with suppress(*LINK_ERRORS):
            while data := self._channel.recv_stderr(CHUNK):
                if errors:
                    errors(data)
                else:
                    self._stderr = (self._stderr + data)[-CHUNK:]
