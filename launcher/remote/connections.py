"""The way to a node's SSH port: a socket, or a channel through jump hosts."""

import hashlib
import ipaddress
import logging
import re
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import fabric
import paramiko
from paramiko.packet import Packetizer

from launcher.errors import LauncherError
from launcher.remote import keys, ssh_config
from launcher.remote.host_key_policy import HostKeyPolicy, KnownHosts, Pin
from launcher.remote.keyring import Keyring
from launcher.remote.ssh_config import Destination, Endpoint
from launcher.settings.groups import AccessSettings

TRY_SECONDS = 10
OWN_MACHINE_SECONDS = 5
"""For a TCP connection. Commands wait this long for a machine of the user's that is switched off."""
PING_SECONDS = 12
"""Of silence. A node whose lease is being renewed is never silent for so long."""
DEAD_LINK_SECONDS = 30
LINK_ERRORS = (OSError, EOFError, paramiko.SSHException)
Hops = tuple[Destination, ...]


class JumpHostPool:
    """All nodes share one connection to a jump host, whose sshd would drop many at once.

    On the way to the user's `own_machines`, ssh_config must be readable and known_hosts must have every jump host.
    Other nodes can do without both, but `--host_keys=strict` also needs known_hosts.
    """

    def __init__(self, access: AccessSettings, *, own_machines: bool = False) -> None:
        self.keyring = Keyring(access)
        self._jump_host = access.jump_host
        self._own_machines = own_machines
        self._pins_jump_hosts = not own_machines and access.host_keys != "strict"
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._clients: dict[Hops, paramiko.SSHClient] = {}
        self._failures: dict[Hops, tuple[float, Exception]] = {}

    @property
    def user_count(self) -> int:
        return len(self._users)

    def hops(self, host: str) -> Hops:
        return ssh_config.find_hops(host, self._jump_host, lenient=not self._own_machines)

    def open(self, hops: Hops, address: str, port: int, key: paramiko.PKey | None, user: object) -> Any:
        """Something that paramiko takes for a socket. The jump hosts stay connected until every `user` has left.

        They are offered `key` before the user's others.
        """
        self._users.add(user)
        return self._open(self._shared_gateway(hops, key), address, port)

    def source_address(self, address: str, identity: keys.Identity | None) -> str:
        """Where a connection to a private address comes from, as that sees it. Raises one of LINK_ERRORS."""
        gateway = self._shared_gateway(self.hops(address), identity.key if identity else None)
        if not gateway:
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                probe.connect((address, 22))  # This only picks a route, and sends nothing.
                return str(probe.getsockname()[0])
        command = f"PATH=$PATH:/usr/sbin:/sbin ip route get {ipaddress.ip_address(address)}"
        answer = gateway.exec_command(command, timeout=TRY_SECONDS)[1].read().decode(errors="replace")
        if not (found := re.search(r"\bsrc ([\d.]+)", answer)):
            raise OSError("the jump host does not tell its address")
        return found[1]

    def leave(self, user: object) -> None:
        self._users.discard(user)
        for client in [] if self._users else reversed(list(self._clients.values())):
            close_quietly(client)

    def _shared_gateway(self, hops: Hops, key: paramiko.PKey | None) -> paramiko.SSHClient | None:
        if not hops:
            return None
        asked = time.monotonic()
        with self._lock:
            # One failed try answers for all who waited for it.
            if hops in self._failures and self._failures[hops][0] > asked:
                raise self._failures[hops][1]
            try:
                return self._gateway(hops, key)
            except (*LINK_ERRORS, LauncherError) as error:
                self._failures[hops] = (time.monotonic(), error)
                raise

    def _gateway(self, hops: Hops, key: paramiko.PKey | None) -> paramiko.SSHClient | None:
        if not hops:
            return None
        transport = self._clients[hops].get_transport() if hops in self._clients else None
        if not (transport and transport.is_active()):
            endpoint = ssh_config.resolve(hops[-1], hops[:-1], lenient=not self._own_machines)
            self._clients[hops] = self._log_in(endpoint, self._gateway(hops[:-1], key), key)
        return self._clients[hops]

    def _log_in(self, hop: Endpoint, through: paramiko.SSHClient | None, key: paramiko.PKey | None) -> Any:
        whose = f"the jump host {hop.given}"
        trust: HostKeyPolicy = KnownHosts(hop, whose)
        if self._pins_jump_hosts and not trust.expected():
            trust = Pin(f"jump-{hashlib.sha256(hop.known_as.encode()).hexdigest()[:12]}", whose)
        try:
            with self.keyring.login(hop, key) as credentials:
                return log_in(self._open(through, hop.address, hop.port), hop.user, credentials, trust).client
        except paramiko.AuthenticationException as error:
            raise self.keyring.rejection(hop, f"The jump host {hop.given}") from error
        except LINK_ERRORS as error:
            raise OSError(f"{whose} does not answer ({describe(error)})") from error

    def _open(self, gateway: paramiko.SSHClient | None, host: str, port: int) -> Any:
        seconds = OWN_MACHINE_SECONDS if self._own_machines else TRY_SECONDS
        if gateway and (transport := gateway.get_transport()):
            return transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=seconds)
        if gateway:
            raise EOFError("the connection to the jump host is closed")
        try:
            link = socket.create_connection((host, port), seconds)
        except UnicodeError as error:
            raise socket.gaierror(socket.EAI_NONAME, "that is no host name") from error
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link


def log_in(link: Any, user: str, credentials: Mapping[str, Any], trust: HostKeyPolicy) -> fabric.Connection:
    """Begin SSH on a link, which is closed if that fails."""

    def make_transport(sock: Any, **options: Any) -> paramiko.Transport:
        transport = _Transport(sock, packetizer_class=_Packetizer, **options)
        known = {key.get_name() for key in trust.expected()}
        security = transport.get_security_options()
        security.key_types = sorted(
            security.key_types, key=lambda name: re.sub("^rsa-.*", "ssh-rsa", name) not in known
        )
        security.ciphers = sorted(security.ciphers, key=lambda name: "gcm" not in name)  # Twice as fast, for logs.
        return transport

    # Without a handler, logging prints paramiko's traceback for every banner error of a booting machine.
    logger = logging.getLogger("paramiko")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
    connection = fabric.Connection(
        "link",
        user=user,
        config=fabric.Config(lazy=True),
        connect_timeout=TRY_SECONDS,
        connect_kwargs={**credentials, "sock": link, "transport_factory": make_transport},
    )
    connection.client.set_missing_host_key_policy(trust)  # fabric checks no host keys by itself.
    try:
        connection.open()
        link.settimeout(PING_SECONDS)  # paramiko would look ten times a second whether it has been closed.
        _close_when_silent(connection.transport)
        trust.logged_in(connection.transport)
    except BaseException:
        close_quietly(connection.client, link)
        raise
    return connection


class _Packetizer(Packetizer):
    last_heard = 0.0

    def read_message(self) -> tuple[int, paramiko.Message]:
        message = super().read_message()
        self.last_heard = time.monotonic()
        return message


class _Transport(paramiko.Transport):
    def close(self) -> None:
        if isinstance(self.sock, socket.socket):
            with suppress(OSError):  # This wakes the thread that reads, which keeps the socket open.
                self.sock.shutdown(socket.SHUT_RDWR)
        super().close()


def close_quietly(*connections: Any) -> None:
    """Closing one that leads through a jump host writes to that, which may have gone."""
    for connection in connections:
        with suppress(*LINK_ERRORS):
            connection.close()


def _close_when_silent(transport: Any) -> None:
    """TCP notices a cut link late, and never one beyond a jump host. So the server is asked, and has to answer."""

    def ping() -> None:
        while transport.is_active():
            if (wait := transport.packetizer.last_heard + PING_SECONDS - time.monotonic()) > 0:
                transport.join(wait)
                continue
            deadline = threading.Timer(DEAD_LINK_SECONDS, close_quietly, [transport])
            deadline.daemon = True
            deadline.start()
            with suppress(*LINK_ERRORS):
                transport.global_request("keepalive@openssh.com")
            deadline.cancel()

    threading.Thread(target=ping, daemon=True).start()


def describe(error: BaseException | None) -> str:
    return str(getattr(error, "strerror", None) or error or "").rstrip(".") or type(error).__name__
