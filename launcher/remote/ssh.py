"""A Shell over an SSH connection, which is opened again if it breaks."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import fabric
import paramiko
import tenacity

from launcher.concurrency import Interrupt, retrying
from launcher.errors import LauncherError, NodeError
from launcher.remote.connections import (
    DEAD_LINK_SECONDS,
    LINK_ERRORS,
    Hops,
    JumpHostPool,
    close_quietly,
    describe,
    log_in,
)
from launcher.remote.host_key_policy import HostKeyPolicy
from launcher.remote.shell import CHUNK, ConnectionDropped, Sink, Size, Terminal
from launcher.remote.standby import StandbyShell
from launcher.types import Node

REJECTED_KEY_SECONDS = 90
"""A booting machine rejects keys for a while. After this long, the key or the user is wrong."""
KNOCK_SECONDS, MOST_KNOCKS_PER_SECOND = 0.1, 500
"""How often a booting machine is tried, and all of them together. Every node bills while the last is waited for."""
MOST_CHANNELS = 8
"""sshd allows ten on a connection, and frees them a little late."""
OUTPUT_BEGINS = b"launcher-output-begins\n"


@dataclass(frozen=True, kw_only=True)
class Login:
    address: str
    port: int
    user: str
    credentials: Callable[[], AbstractContextManager[dict[str, Any]]]
    """Gives the arguments for paramiko's `connect`."""
    trust: HostKeyPolicy
    links: JumpHostPool
    hops: Hops
    jump_key: paramiko.PKey | None = None
    timeout: float


class ConnectPolicy(Protocol):
    """What the provider knows about reaching a node. The first two methods raise if trying is of no use."""

    def before_connecting(self, node: Node, *, again: bool) -> None: ...

    def after_failed_try(self, node: Node, seconds: float, error: BaseException, *, again: bool) -> bool:
        """Whether this computer is online, so that the silence is the node's."""

    def explain(self, node: Node, login: Login, error: BaseException) -> LauncherError:
        """What to raise when the time is up."""


@dataclass
class _Connection:
    opened: fabric.Connection
    channels: list[paramiko.Channel] = field(default_factory=list)

    def has_room(self) -> bool:
        self.channels = [channel for channel in self.channels if not channel.closed]
        return len(self.channels) < MOST_CHANNELS


class SshShell(StandbyShell):
    def __init__(self, node: Node, login: Login, interrupt: Interrupt, guide: ConnectPolicy) -> None:
        super().__init__(node)
        self._login = login
        self._interrupt = interrupt
        self._guide = guide
        self._lock = threading.Lock()
        self._connections: list[_Connection] = []
        self._has_connected = False
        self._rejected_since: float | None = None
        self._given_up: NodeError | None = None

    def connect(self) -> None:
        with self._lock:
            self._connection()

    def stream(self, command: str, errors: Sink | None = None) -> "_SshStream":
        channel = self._open_channel()
        with _link(self.node):
            # The marker parts our output from whatever the user's shell start-up files print.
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
            connection = self._connection()
            with _link(self.node):
                channel: paramiko.Channel = connection.opened.transport.open_session(timeout=DEAD_LINK_SECONDS * 2)
            connection.channels.append(channel)
        return channel

    def _hang_up(self) -> None:
        close_quietly(*(each.opened.client for each in self._connections))
        self._login.links.leave(self)

    def _connection(self) -> _Connection:
        """Usually there is one. A node with many tasks gets more."""
        if self._given_up:
            raise self._given_up
        self._connections = [each for each in self._connections if each.opened.is_connected]
        if not any(each.has_room() for each in self._connections):
            try:
                self._connections.append(_Connection(self._connect_patiently()))
            except NodeError as error:
                self._given_up = error
                raise
            finally:
                if self._given_up:  # Also if it was closed while it connected.
                    self._hang_up()
        return next(each for each in self._connections if each.has_room())

    def _connect_patiently(self) -> fabric.Connection:
        self._guide.before_connecting(self.node, again=self._has_connected)
        self._login.trust.before_login()
        self._rejected_since = None
        since = time.monotonic()

        def is_hopeless(_: tenacity.RetryCallState) -> bool:
            now, rejected = time.monotonic(), self._rejected_since
            return now - since > self._login.timeout or (rejected is not None and now - rejected > REJECTED_KEY_SECONDS)

        def after(state: tenacity.RetryCallState) -> None:
            nonlocal since
            error = state.outcome and state.outcome.exception()
            assert error
            rejected = isinstance(error, paramiko.AuthenticationException)
            self._rejected_since = (self._rejected_since or time.monotonic()) if rejected else None
            seconds = state.seconds_since_start or 0
            online = self._guide.after_failed_try(self.node, seconds, error, again=self._has_connected)
            if self._has_connected and not online:  # The job goes on, however long this computer is cut off.
                since = time.monotonic()

        def pause(state: tenacity.RetryCallState) -> float:
            if self._has_connected or self._rejected_since:  # sshd may punish haste after a rejected key.
                return tenacity.wait_exponential(multiplier=0.1, max=1)(state)
            return max(KNOCK_SECONDS, self._login.links.user_count / MOST_KNOCKS_PER_SECOND)

        rules = {"retry": tenacity.retry_if_exception_type(LINK_ERRORS), "stop": is_hopeless, "after": after}
        try:
            connection = retrying(0, self._interrupt, longest_pause=0, wait=pause, **rules)(self._try_to_connect)
        except LINK_ERRORS as error:
            raise self._guide.explain(self.node, self._login, error) from error
        self._has_connected = True
        return connection

    def _try_to_connect(self) -> fabric.Connection:
        if self._given_up:
            raise self._given_up
        login = self._login
        link = login.links.open(login.hops, login.address, login.port, login.jump_key, self)
        with login.credentials() as credentials:
            return log_in(link, login.user, credentials, login.trust)


def _dropped(node: Node) -> ConnectionDropped:
    return ConnectionDropped(f"The connection to {node.name} ({node.id}) broke.")


@contextmanager
def _link(node: Node) -> Iterator[None]:
    try:
        yield
    except LINK_ERRORS as error:
        raise _dropped(node) from error


class _SshStream:
    """A raw channel: fabric's `run` garbles multi-byte text and keeps all output in memory."""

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
