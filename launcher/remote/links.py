"""The way to a node's SSH port: a socket, or a channel through jump hosts."""

import getpass
import hashlib
import ipaddress
import re
import socket
import threading
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import paramiko

from launcher.errors import NodeError, SettingsError
from launcher.remote import keys

TRY_SECONDS = 10
PING_SECONDS = 10
DEAD_LINK_SECONDS = 30
LINK_ERRORS = (OSError, EOFError, paramiko.SSHException)
HOP = re.compile(r"(?:ssh://)?(?:(?P<user>.+)@)?(?P<host>\[[^]]+\]|[^:@\s]+)(?::(?P<port>\d{1,5}))?")


class Links:
    """All nodes share one connection to a jump host, whose sshd would drop many at once."""

    def __init__(self, jump_host: str | None) -> None:
        self._jump_host = jump_host
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._clients: dict[tuple[str, ...], paramiko.SSHClient] = {}

    def hops(self, address: str) -> tuple[str, ...]:
        """The jump hosts on the way: `jump_host`, else the ProxyJump that ssh_config has for this address."""
        jump = self._jump_host or self._configured(address).get("proxyjump") or "none"
        return () if jump.lower() == "none" else tuple(hop.strip() for hop in jump.split(","))

    def open(self, address: str, port: int, identity: keys.Identity, user: object) -> Any:
        """Something that paramiko takes for a socket. The jump hosts stay connected until every `user` has left."""
        self._users.add(user)
        with self._lock:
            gateway = self._gateway(self.hops(address), identity)
        return _open(gateway, address, port)

    def source_address(self, address: str, identity: keys.Identity | None) -> str:
        """Where a connection to a private address comes from, as that sees it. Raises one of LINK_ERRORS."""
        with self._lock:
            gateway = self._gateway(self.hops(address), identity)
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

    def _gateway(self, hops: tuple[str, ...], identity: keys.Identity | None) -> paramiko.SSHClient | None:
        if not hops:
            return None
        transport = self._clients[hops].get_transport() if hops in self._clients else None
        if not (transport and transport.is_active()):
            self._clients[hops] = self._log_in(hops[-1], self._gateway(hops[:-1], identity), identity)
        return self._clients[hops]

    def _log_in(self, hop: str, through: paramiko.SSHClient | None, identity: keys.Identity | None) -> Any:
        if not (parts := HOP.fullmatch(hop)):
            raise SettingsError(f"The jump host {hop!r} must have the form [USER@]HOST[:PORT].")
        configured = self._configured(parts["host"].strip("[]"))
        host, given_port = configured["hostname"], parts["port"] or configured.get("port", "22")
        if not (given_port.isdecimal() and (port := int(given_port)) < 65536):
            raise SettingsError(f"The jump host {hop} cannot have the port {given_port}.")
        user = parts["user"] or configured.get("user") or getpass.getuser()
        key_files = (Path(each).expanduser() for each in configured.get("identityfile", []))
        client: Any = paramiko.SSHClient()
        with suppress(OSError, ValueError, paramiko.hostkeys.InvalidHostKey):
            client.load_system_host_keys()  # The user's known_hosts, which is only read.
        client.set_missing_host_key_policy(_PinOnFirstUse())
        try:
            client.connect(
                host,
                port,
                user,
                pkey=identity and identity.key,
                key_filename=[str(each) for each in key_files if each.is_file()],
                sock=_open(through, host, port),
                timeout=TRY_SECONDS,
            )
        except (*LINK_ERRORS, NodeError, UnicodeError) as error:
            transport = client.get_transport()
            answered = bool(transport and transport.initial_kex_done and transport.is_active())
            close_quietly(client)
            if isinstance(error, paramiko.BadHostKeyException):
                raise NodeError(f"The host key of the jump host {hop} is not the one in your known_hosts.") from error
            if isinstance(error, NodeError):
                raise
            if answered:
                raise NodeError(
                    f"The jump host {hop} rejects every key for the user {user}.\n"
                    "Name the user as USER@HOST, and give its key as IdentityFile in ~/.ssh/config or with ssh-add."
                ) from error
            raise OSError(f"the jump host {hop} does not answer ({describe(error)})") from error
        close_when_silent(client.get_transport())
        return client

    def _configured(self, host: str) -> dict[str, Any]:
        return self._ssh_config.lookup(host)

    @cached_property
    def _ssh_config(self) -> paramiko.SSHConfig:
        # A file that paramiko cannot read must not keep anyone from nodes that need no jump host.
        with suppress(OSError, ValueError, paramiko.SSHException):
            text = (Path.home() / ".ssh/config").read_text()
            return paramiko.SSHConfig.from_text(re.sub(r"[ \t]+#.*", "", text))  # It keeps comments after values.
        return paramiko.SSHConfig()


class _PinOnFirstUse(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        name = f"jump-{hashlib.sha256(hostname.encode()).hexdigest()[:12]}"
        if not (pinned := keys.pinned_host_key(name)):
            keys.pin_host_key(name, key)
        elif pinned != key:
            raise NodeError(
                f"The host key of the jump host {hostname} has changed, so another machine may be answering.\n"
                f"If you changed it yourself, delete {keys.host_key_path(name)}."
            )


def close_quietly(*connections: Any) -> None:
    """Closing one that leads through a jump host writes to that, which may have gone."""
    for connection in connections:
        with suppress(*LINK_ERRORS):
            connection.close()


def close_when_silent(transport: Any) -> None:
    """TCP notices a cut link late, and never one beyond a jump host. So the server is asked, and has to answer."""

    def ping() -> None:
        while transport.is_active():
            transport.join(PING_SECONDS)
            deadline = threading.Timer(DEAD_LINK_SECONDS, close_quietly, [transport])
            deadline.daemon = True
            deadline.start()
            with suppress(*LINK_ERRORS):
                transport.global_request("keepalive@openssh.com")
            deadline.cancel()

    threading.Thread(target=ping, daemon=True).start()


def describe(error: BaseException | None) -> str:
    return str(getattr(error, "strerror", None) or error or "").rstrip(".") or type(error).__name__


def _open(gateway: paramiko.SSHClient | None, host: str, port: int) -> Any:
    if gateway and (transport := gateway.get_transport()):
        return transport.open_channel("direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=TRY_SECONDS)
    if gateway:
        raise EOFError("the connection to the jump host is closed")
    link = socket.create_connection((host, port), TRY_SECONDS)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link
