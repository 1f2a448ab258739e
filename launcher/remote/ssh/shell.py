"""A Shell over an SSH connection, which is opened again if it breaks."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

import paramiko
import tenacity

from launcher.concurrency import Interrupt, retrying
from launcher.errors import LauncherError, NodeError
from launcher.remote.shell import CHUNK, ConnectionDropped, Sink, Size, Terminal
from launcher.remote.ssh.config import Hops
from launcher.remote.ssh.connection import (
    DEAD_LINK_SECONDS,
    LINK_ERRORS,
    Connection,
    JumpHostPool,
    close_quietly,
    describe,
)
from launcher.remote.ssh.host_keys import HostKeyPolicy
from launcher.remote.ssh.keys import KeySource
from launcher.remote.standby import StandbyShell
from launcher.types import Node

REJECTED_KEY_SECONDS = 90
"""A booting machine rejects keys for a while. After this long, the key or the user is wrong."""
BOOT_POLL_SECONDS = 0.1
"""How often a booting machine is tried. Every node bills while the last is waited for."""
MOST_TRIES_PER_SECOND = 500
"""The limit for all booting machines together."""
MOST_CHANNELS = 8
"""sshd allows ten on a connection, and frees them a little late."""
OUTPUT_BEGINS = b"launcher-output-begins\n"


@dataclass(frozen=True, kw_only=True)
class Login:
    """Where and how to log in to one node, and for how many seconds to try."""

    address: str
    port: int
    user: str
    credentials: KeySource
    trust: HostKeyPolicy
    links: JumpHostPool
    hops: Hops
    jump_key: paramiko.PKey | None = None
    timeout: float


class ConnectPolicy(Protocol):
    """The provider's part in connecting to a node. The first two methods raise if trying is of no use."""

    def before_connecting(self, node: Node, *, again: bool) -> None: ...

    def after_failed_try(self, node: Node, seconds: float, error: BaseException, *, again: bool) -> bool:
        """Return whether this computer is online, so that the silence is the node's."""

    def explain(self, node: Node, login: Login, error: BaseException) -> LauncherError:
        """Return the error to raise when the time is up."""


class SshShell(StandbyShell):
    def __init__(self, node: Node, login: Login, interrupt: Interrupt, policy: ConnectPolicy) -> None:
        super().__init__(node)
        self._login = login
        self._interrupt = interrupt
        self._policy = policy
        self._lock = threading.Lock()
        self._connections: list[tuple[Connection, list[paramiko.Channel]]] = []
        self._has_connected = False
        self._given_up: NodeError | None = None

    def connect(self) -> None:
        with self._lock:
            self._connection()

    def stream(self, command: str, errors: Sink | None = None) -> "_SshStream":
        channel = self._open_channel()
        with _link(self.node):
            # The marker separates our output from whatever the user's shell start-up files print.
            channel.exec_command(f"echo {OUTPUT_BEGINS.decode().strip()}; {command}")
        return _SshStream(channel, self.node, errors, has_marker=True)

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

    def _open_channel(self) -> paramiko.Channel:
        with self._lock:
            connection, channels = self._connection()
            with _link(self.node):
                channel: paramiko.Channel = connection.transport.open_session(timeout=DEAD_LINK_SECONDS * 2)
            channels.append(channel)
        return channel

    def _hang_up(self) -> None:
        close_quietly(*(connection for connection, _ in self._connections))
        self._login.links.leave(self)

    def _connection(self) -> tuple[Connection, list[paramiko.Channel]]:
        """Return a connection with room for a channel, and its channels. Only a node with many tasks needs two."""
        if self._given_up:
            raise self._given_up
        self._connections = [pair for pair in self._connections if pair[0].is_connected]
        for connection, channels in self._connections:
            channels[:] = [channel for channel in channels if not channel.closed]
            if len(channels) < MOST_CHANNELS:
                return connection, channels
        try:
            self._connections.append((self._connect_with_retries(), []))
        except NodeError as error:
            self._given_up = error
            raise
        finally:
            if self._given_up:  # Also if it was closed while it connected.
                self._hang_up()
        return self._connections[-1]

    def _connect_with_retries(self) -> Connection:
        self._policy.before_connecting(self.node, again=self._has_connected)
        self._login.trust.before_login()
        rejected_since: float | None = None
        since = time.monotonic()

        def is_hopeless(_: tenacity.RetryCallState) -> bool:
            now = time.monotonic()
            return now - since > self._login.timeout or now - (rejected_since or now) > REJECTED_KEY_SECONDS

        def after(state: tenacity.RetryCallState) -> None:
            nonlocal since, rejected_since
            error = state.outcome and state.outcome.exception()
            assert error
            rejected = isinstance(error, paramiko.AuthenticationException)
            rejected_since = (rejected_since or time.monotonic()) if rejected else None
            seconds = state.seconds_since_start or 0
            online = self._policy.after_failed_try(self.node, seconds, error, again=self._has_connected)
            if self._has_connected and not online:  # The job goes on, however long this computer is cut off.
                since = time.monotonic()

        def pause(state: tenacity.RetryCallState) -> float:
            if self._has_connected or rejected_since:  # sshd may punish haste after a rejected key.
                return tenacity.wait_exponential(multiplier=0.1, max=1)(state)
            return max(BOOT_POLL_SECONDS, self._login.links.user_count / MOST_TRIES_PER_SECOND)

        rules = {"retry": tenacity.retry_if_exception_type(LINK_ERRORS), "stop": is_hopeless, "after": after}
        repeat = retrying(0, self._interrupt, longest_pause=0, wait=pause, **rules)
        try:
            connection: Connection = repeat(self._try_to_connect)
        except LINK_ERRORS as error:
            raise self._policy.explain(self.node, self._login, error) from error
        self._has_connected = True
        return connection

    def _try_to_connect(self) -> Connection:
        if self._given_up:
            raise self._given_up
        login = self._login
        gateway = login.links.gateway(login.hops, login.jump_key, self)
        connection = Connection(
            login.address, login.port, login.user, login.credentials, login.trust, gateway, login.links.tcp_seconds
        )
        connection.open()
        return connection


def _dropped(node: Node) -> ConnectionDropped:
    return ConnectionDropped(f"The connection to {node.name} ({node.id}) broke.")


@contextmanager
def _link(node: Node) -> Iterator[None]:
    try:
        yield
    except LINK_ERRORS as error:
        raise _dropped(node) from error


class _SshStream:
    """A command on a raw channel, because fabric's `run` garbles multi-byte text and keeps all output in memory."""

    def __init__(self, channel: paramiko.Channel, node: Node, errors: Sink | None, *, has_marker: bool) -> None:
        self._channel = channel
        self._node = node
        self._errors = errors or self._keep_stderr
        self._greeting = b"" if has_marker else None
        # Unread, standard error would fill the channel's window and stop the output too.
        self._stderr = b""
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()

    @property
    def is_open(self) -> bool:
        return not (self._channel.closed or self._channel.eof_received)

    def read(self) -> bytes:
        data = self._receive()
        while data and self._greeting is not None:
            self._greeting, marker, data = (self._greeting + data).partition(OUTPUT_BEGINS)
            if marker:
                self._greeting = None
            data = data or self._receive()
        if not data and self._channel.recv_exit_status() < 0:
            raise _dropped(self._node)
        return data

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
        self._stderr_reader.join()
        return self._channel.recv_exit_status(), self._stderr.decode(errors="replace")

    def close(self) -> None:
        close_quietly(self._channel)

    def _receive(self) -> bytes:
        with _link(self._node):  # Receiving also sends, to make room for more.
            return self._channel.recv(CHUNK)

    def _read_stderr(self) -> None:
        with suppress(*LINK_ERRORS):
            while data := self._channel.recv_stderr(CHUNK):
                self._errors(data)

    def _keep_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-CHUNK:]
