"""A Shell over one SSH connection, which is opened again if it breaks."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import fabric
import paramiko
import tenacity

from launcher.core import Node
from launcher.errors import NodeError
from launcher.remote import keys
from launcher.remote.shell import CHUNK, ConnectionDropped, Shell, Stream
from launcher.waiting import Interrupt, retrying

TRY_SECONDS = 10
DEAD_LINK_SECONDS = 30
REJECTED_KEY_SECONDS = 90
"""A booting machine rejects keys for a while. After this long, the key or the user is wrong."""
LINK_ERRORS = (OSError, EOFError, paramiko.SSHException)
OUTPUT_BEGINS = b"launcher-output-begins\n"


@dataclass(frozen=True)
class Login:
    user: str
    port: int
    identity: keys.Identity
    timeout: float


class SshShell(Shell):
    """`on_failed_try` gets the node, the seconds spent so far and the error. It raises if the node is gone."""

    def __init__(
        self, node: Node, login: Login, interrupt: Interrupt, on_failed_try: Callable[[Node, float, str], None]
    ) -> None:
        super().__init__(node)
        self._login = login
        self._interrupt = interrupt
        self._on_failed_try = on_failed_try
        self._address = node.public_address or node.private_address
        self._lock = threading.Lock()
        self._connection: fabric.Connection | None = None
        self._rejected_since: float | None = None
        self._given_up: NodeError | None = None
        # Without a handler, logging prints paramiko's traceback for every banner error of a booting machine.
        logger = logging.getLogger("paramiko")
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())

    def connect(self) -> None:
        self._transport()

    def stream(self, command: str) -> Stream:
        return _SshStream(self._transport(), command, self.node)

    def close(self) -> None:
        self._given_up = NodeError(f"The connection to {self.node.name} is closed.")
        if self._connection:
            self._connection.client.close()

    def _transport(self) -> paramiko.Transport:
        with self._lock:
            if self._given_up:
                raise self._given_up
            if not (self._connection and self._connection.is_connected):
                try:
                    self._connection = self._connect_patiently()
                except NodeError as error:
                    self._given_up = error
                    raise
            transport: paramiko.Transport = self._connection.transport
            return transport

    def _connect_patiently(self) -> fabric.Connection:
        def rejected_for_long(_: tenacity.RetryCallState) -> bool:
            since = self._rejected_since
            return since is not None and time.monotonic() - since > REJECTED_KEY_SECONDS

        def after(state: tenacity.RetryCallState) -> None:
            assert state.outcome
            rejected = isinstance(state.outcome.exception(), paramiko.AuthenticationException)
            self._rejected_since = (self._rejected_since or time.monotonic()) if rejected else None
            self._on_failed_try(self.node, state.seconds_since_start or 0, _describe(state.outcome.exception()))

        self._rejected_since = None
        try:
            return retrying(
                0,
                self._interrupt,
                longest_pause=1,
                retry=tenacity.retry_if_exception_type(LINK_ERRORS),
                stop=tenacity.stop_after_delay(self._login.timeout) | rejected_for_long,  # type: ignore[operator]
                after=after,
            )(self._try_to_connect)
        except LINK_ERRORS as error:
            raise NodeError(self._explain(error)) from error

    def _try_to_connect(self) -> fabric.Connection:
        if self._given_up:
            raise self._given_up
        login = self._login
        pinned = keys.pinned_host_key(self.node.id)
        with login.identity.login() as credentials:
            connection = fabric.Connection(
                self._address,
                user=login.user,
                port=login.port,
                config=fabric.Config(lazy=True),
                connect_timeout=TRY_SECONDS,
                connect_kwargs={**credentials, "sock": (link := _open_socket(self._address, login.port))},
            )
            if pinned:
                # fabric checks no host keys by itself.
                name = self._address if login.port == 22 else f"[{self._address}]:{login.port}"
                connection.client.get_host_keys().add(name, pinned.get_name(), pinned)
                connection.client.set_missing_host_key_policy(paramiko.RejectPolicy())
            try:
                connection.open()
            except LINK_ERRORS as error:
                connection.client.close()
                link.close()
                if isinstance(error, paramiko.BadHostKeyException):
                    raise NodeError(self._explain(error)) from error
                raise
        if not pinned:
            # Only now: a booting machine may still replace the keys that came with its image.
            keys.pin_host_key(self.node.id, connection.transport.get_remote_server_key())
        connection.transport.set_keepalive(TRY_SECONDS)
        return connection

    def _explain(self, error: BaseException) -> str:
        node, login = self.node, self._login
        where = f"{node.name} ({node.id}, {self._address} port {login.port})"
        if isinstance(error, paramiko.BadHostKeyException):
            return (
                f"The host key of {where} has changed, so another machine may be answering.\n"
                f"If you changed it yourself, delete {keys.host_key_path(node.id)}."
            )
        if self._rejected_since:
            return (
                f"{where} keeps rejecting {login.identity.description} for the user {login.user}.\n"
                "Check --ssh_user (ubuntu on Ubuntu, ec2-user on Amazon Linux) and SSH_KEY_PATH."
            )
        route = "" if node.public_address else " It has no public address, so this computer must be in its network."
        return (
            f"{where} did not answer SSH within {login.timeout:g} s: {_describe(error)}.{route}\n"
            "Check that the security group admits that port from this computer, or raise --start_timeout."
        )


def _describe(error: BaseException | None) -> str:
    return str(getattr(error, "strerror", None) or error or "").rstrip(".") or type(error).__name__


def _open_socket(address: str | None, port: int) -> socket.socket:
    link = socket.create_connection((address, port), TRY_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Keepalives alone do not notice a dead link.
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, DEAD_LINK_SECONDS * 1000)
    return link


class _SshStream:
    """A raw channel: fabric's `run` garbles multi-byte text and keeps all output in memory."""

    def __init__(self, transport: paramiko.Transport, command: str, node: Node) -> None:
        self._node = node
        self._greeting: bytes | None = b""
        with self._link():
            self._channel = transport.open_session(timeout=DEAD_LINK_SECONDS * 2)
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
            raise self._dropped()
        return data

    def write(self, data: bytes) -> None:
        with suppress(*LINK_ERRORS):  # Reading will say whether the command or the link ended.
            self._channel.sendall(data)

    def close_input(self) -> None:
        with self._link():
            self._channel.shutdown_write()

    def wait(self) -> tuple[int, str]:
        self._stderr_reader.join()
        return self._channel.recv_exit_status(), self._stderr.decode(errors="replace")

    def close(self) -> None:
        with suppress(*LINK_ERRORS):
            self._channel.close()

    def _receive(self) -> bytes:
        with self._link():  # Receiving also sends, to make room for more.
            return self._channel.recv(CHUNK)

    def _read_stderr(self) -> None:
        with suppress(*LINK_ERRORS):
            while data := self._channel.recv_stderr(CHUNK):
                self._stderr = (self._stderr + data)[-CHUNK:]

    def _dropped(self) -> ConnectionDropped:
        return ConnectionDropped(f"The connection to {self._node.name} ({self._node.id}) broke.")

    @contextmanager
    def _link(self) -> Iterator[None]:
        try:
            yield
        except LINK_ERRORS as error:
            raise self._dropped() from error
