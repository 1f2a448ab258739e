"""A Shell over an SSH connection, which is opened again if it breaks."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import fabric
import paramiko
import tenacity

from launcher.core import Node
from launcher.errors import NodeError
from launcher.remote import keys
from launcher.remote.links import (
    DEAD_LINK_SECONDS,
    LINK_ERRORS,
    TRY_SECONDS,
    Links,
    close_quietly,
    close_when_silent,
    describe,
)
from launcher.remote.shell import CHUNK, ConnectionDropped, Shell, Stream
from launcher.waiting import Interrupt, retrying

REJECTED_KEY_SECONDS = 90
"""A booting machine rejects keys for a while. After this long, the key or the user is wrong."""
MOST_CHANNELS = 8
"""sshd allows ten on a connection, and frees them a little late."""
OUTPUT_BEGINS = b"launcher-output-begins\n"


@dataclass(frozen=True)
class Login:
    address: str
    port: int
    user: str
    identity: keys.Identity
    links: Links
    timeout: float


class Guide(Protocol):
    """What the provider knows about reaching a node. Both methods raise if the node is gone."""

    def before_connecting(self, node: Node, *, again: bool) -> None: ...

    def after_failed_try(self, node: Node, seconds: float, error: str) -> bool:
        """Whether this computer is online, so that the silence is the node's."""


@dataclass
class _Connection:
    opened: fabric.Connection
    channels: list[paramiko.Channel] = field(default_factory=list)

    def has_room(self) -> bool:
        self.channels = [channel for channel in self.channels if not channel.closed]
        return len(self.channels) < MOST_CHANNELS


class SshShell(Shell):
    def __init__(self, node: Node, login: Login, interrupt: Interrupt, guide: Guide) -> None:
        super().__init__(node)
        self._login = login
        self._interrupt = interrupt
        self._guide = guide
        self._lock = threading.Lock()
        self._connections: list[_Connection] = []
        self._has_connected = False
        self._rejected_since: float | None = None
        self._given_up: NodeError | None = None
        # Without a handler, logging prints paramiko's traceback for every banner error of a booting machine.
        logger = logging.getLogger("paramiko")
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())

    def connect(self) -> None:
        with self._lock:
            self._connection()

    def stream(self, command: str) -> Stream:
        with self._lock:
            connection = self._connection()
            with _link(self.node):
                channel = connection.opened.transport.open_session(timeout=DEAD_LINK_SECONDS * 2)
            connection.channels.append(channel)
        return _SshStream(channel, command, self.node)

    def close(self) -> None:
        self._given_up = NodeError(f"The connection to {self.node.name} is closed.")
        self._hang_up()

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
        self._rejected_since = None
        since = time.monotonic()

        def is_hopeless(_: tenacity.RetryCallState) -> bool:
            now, rejected = time.monotonic(), self._rejected_since
            return now - since > self._login.timeout or (rejected is not None and now - rejected > REJECTED_KEY_SECONDS)

        def after(state: tenacity.RetryCallState) -> None:
            nonlocal since
            assert state.outcome
            rejected = isinstance(state.outcome.exception(), paramiko.AuthenticationException)
            self._rejected_since = (self._rejected_since or time.monotonic()) if rejected else None
            cause = describe(state.outcome.exception())
            online = self._guide.after_failed_try(self.node, state.seconds_since_start or 0, cause)
            if self._has_connected and not online:  # The job goes on, however long this computer is cut off.
                since = time.monotonic()

        rules = {"retry": tenacity.retry_if_exception_type(LINK_ERRORS), "stop": is_hopeless, "after": after}
        try:
            connection = retrying(0, self._interrupt, longest_pause=1, **rules)(self._try_to_connect)
        except LINK_ERRORS as error:
            raise NodeError(self._explain(error)) from error
        self._has_connected = True
        return connection

    def _try_to_connect(self) -> fabric.Connection:
        if self._given_up:
            raise self._given_up
        login = self._login
        pinned = keys.pinned_host_key(self.node.id)
        link = login.links.open(login.address, login.port, login.identity, self)
        with login.identity.login() as credentials:
            connection = fabric.Connection(
                login.address,
                user=login.user,
                port=login.port,
                config=fabric.Config(lazy=True),
                connect_timeout=TRY_SECONDS,
                connect_kwargs={**credentials, "sock": link},
            )
            if pinned:
                # fabric checks no host keys by itself.
                name = login.address if login.port == 22 else f"[{login.address}]:{login.port}"
                connection.client.get_host_keys().add(name, pinned.get_name(), pinned)
                connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
            try:
                connection.open()
            except LINK_ERRORS as error:
                close_quietly(connection.client, link)
                if isinstance(error, paramiko.BadHostKeyException):
                    raise NodeError(self._explain(error)) from error
                raise
        if not pinned:
            # Only now: a booting machine may still replace the keys that came with its image.
            keys.pin_host_key(self.node.id, connection.transport.get_remote_server_key())
        close_when_silent(connection.transport)
        return connection

    def _explain(self, error: BaseException) -> str:
        node, login = self.node, self._login
        where = f"{node.name} ({node.id}, {login.address} port {login.port})"
        if isinstance(error, paramiko.BadHostKeyException):
            return (
                f"The host key of {where} has changed from the one first seen, at a login or on its console. "
                "Another machine may be answering.\n"
                f"If you changed it yourself, delete {keys.host_key_path(node.id)}."
            )
        if self._rejected_since:
            return (
                f"{where} keeps rejecting {login.identity.description} for the user {login.user}.\n"
                "Check --ssh_user (ubuntu on Ubuntu, ec2-user on Amazon Linux) and SSH_KEY_PATH. "
                "An old image may have missed its key because it cannot use IMDSv2."
            )
        route = ""
        if login.address == node.private_address and not login.links.hops(login.address):
            route = " That is its private address, so this computer must be in its network, or use --jump_host."
        return (
            f"{where} did not answer SSH within {login.timeout:g} s: {describe(error)}.{route}\n"
            "Check that the security group admits that port from this computer (--ssh_from), or raise --start_timeout."
        )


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

    def __init__(self, channel: paramiko.Channel, command: str, node: Node) -> None:
        self._channel = channel
        self._node = node
        self._greeting: bytes | None = b""
        with _link(self._node):
            # The marker parts our output from whatever the user's shell start-up files print.
            self._channel.exec_command(f"echo {OUTPUT_BEGINS.decode().strip()}; {command}")
        # Unread, standard error would fill the channel's window and stop the output too.
        self._stderr = b""
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        self._stderr_reader.start()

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
                self._stderr = (self._stderr + data)[-CHUNK:]
