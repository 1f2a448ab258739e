"""SSH connections to nodes and jump hosts. fabric logs in and tunnels; this adds host key checks and keepalives."""

import io
import ipaddress
import logging
import re
import socket
import threading
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import fabric
import paramiko
from paramiko.packet import Packetizer

from launcher.concurrency import in_parallel
from launcher.errors import LauncherError, SettingsError
from launcher.remote.ssh.config import Destination, Endpoint, Hops, SshConfig
from launcher.remote.ssh.host_keys import HostKeyPolicy, KnownHosts, Pin
from launcher.remote.ssh.keys import Identity, Keyring, KeySource
from launcher.remote.ssh.proxy import EXIT_SECONDS, Proxy, ProxyFailed, ProxySocket
from launcher.settings.groups import AccessSettings, ways_in
from launcher.timers import call_later
from launcher.types import short_digest

TRY_SECONDS = 10
PROXY_SECONDS = 30
"""The same for a try through a proxy command, which has to start and may call an API first."""
OWN_MACHINE_SECONDS = 5
"""The TCP timeout for the user's own machines. Commands wait this long for one that is switched off."""
PING_SECONDS = 12
"""The silence after which a keepalive is sent. A node whose lease is being renewed is never silent for so long."""
DEAD_LINK_SECONDS = 30
MOST_CHANNELS = 8
"""By default sshd allows ten on a connection, and frees them a little late."""
LARGE_PACKET, READ_AHEAD_BYTES = 4096, 512 * 1024
BY_APPLICATION = 11
"""The reason for an orderly disconnect, in RFC 4253."""
LINK_ERRORS = (OSError, EOFError, paramiko.SSHException)

# Without a handler, logging prints paramiko's traceback for every banner error of a booting machine.
logging.getLogger("paramiko").addHandler(logging.NullHandler())


@dataclass(frozen=True, kw_only=True)
class Login:
    """Where and how to log in to one machine, and for how many seconds a Shell tries."""

    address: str
    port: int
    user: str
    credentials: KeySource
    host_key_policy: HostKeyPolicy
    jump_hosts: "JumpHostPool"
    hops: Hops | None = None
    """The jump hosts, if they have been looked up already."""
    jump_key: paramiko.PKey | None = None
    """The key that the jump hosts are sent first."""
    proxy: Proxy | None = None
    """What leads to the machine in place of a TCP connection."""
    timeout: float = 0

    def route(self) -> Hops:
        """Return the jump hosts. Each node's are looked up in the thread that connects, because that starts ssh."""
        return self.jump_hosts.hops(self.address) if self.hops is None else self.hops


class Connection(fabric.Connection):  # type: ignore[misc]
    """A connection that checks the host key before it logs in, and closes itself when the link goes silent."""

    __setattr__ = object.__setattr__  # invoke would store new attributes in its configuration.

    def __init__(self, login: Login, gateway: "Connection | None") -> None:
        no_files = fabric.Config(lazy=True)  # ssh has read ssh_config for us.
        super().__init__("unset", login.user, login.port, no_files, gateway=gateway, connect_timeout=TRY_SECONDS)
        self.login = login
        self.channels: list[paramiko.Channel] = []
        self.has_had_session = False
        self._most_channels = MOST_CHANNELS
        self.host = login.address  # The constructor would take a mistyped HostName for USER@HOST:PORT.
        self.client.set_missing_host_key_policy(login.host_key_policy)  # fabric's default accepts any host key.
        self.connect_kwargs = {
            "auth_strategy": self,
            "transport_factory": self._make_transport,
            "channel_timeout": login.jump_hosts.tcp_seconds,  # For the tunnels that fabric opens through a jump host.
        }
        if login.proxy:
            self.connect_timeout = self.connect_kwargs["banner_timeout"] = PROXY_SECONDS

    def open(self) -> None:
        """Log in, or raise one of LINK_ERRORS or a LauncherError."""
        link = None
        try:
            if not self.gateway:
                link = ProxySocket(self.login.proxy) if self.login.proxy else self._open_socket()
                self.connect_kwargs["sock"] = link
            super().open()
            self.transport.sock.settimeout(PING_SECONDS)  # paramiko would poll it ten times a second.
            call_later(PING_SECONDS, partial(_close_when_silent, self.transport))
            self.login.host_key_policy.logged_in(self.transport)
        except BaseException as error:
            close_quietly(self.client, *filter(None, [link]))
            is_link_error = isinstance(error, LINK_ERRORS) and not isinstance(error, paramiko.AuthenticationException)
            if is_link_error and isinstance(link, ProxySocket) and (failure := link.failure()):
                raise failure from error
            raise

    def has_room(self) -> bool:
        self.channels = [channel for channel in self.channels if not channel.closed]
        return len(self.channels) < self._most_channels

    def open_session(self) -> paramiko.Channel | None:
        """Return a new session. If the server refuses (MaxSessions), return None and have no room for so many again."""
        for _ in range(2):  # The first request may have overtaken the end of an earlier session.
            with suppress(paramiko.ChannelException):
                self.channels.append(self.transport.open_session(timeout=DEAD_LINK_SECONDS * 2))
                self.has_had_session = True
                return self.channels[-1]
        self._most_channels = len(self.channels)
        return None

    def authenticate(self, transport: paramiko.Transport) -> None:
        """Try the keys in turn. paramiko's own `auth_strategy` takes the first of two factors for a login."""
        tried = set()
        with closing(self.login.credentials()) as keys:
            for key in keys:
                blob = key.public_blob.key_blob if key.public_blob else key.asbytes()
                if blob not in tried:
                    tried.add(blob)
                    with suppress(paramiko.SSHException, EOFError):
                        transport.auth_publickey(self.user, key)
                if transport.is_authenticated():
                    return
                if len(tried) == 1 and not transport.is_active():  # sshd does not hang up after one wrong key.
                    raise EOFError("the connection broke")
        raise paramiko.AuthenticationException("no key is accepted")

    def _open_socket(self) -> socket.socket:
        """Connect directly. paramiko would try no second address after a timeout, and would hide why it failed."""
        try:
            link = socket.create_connection((self.host, self.port), self.login.jump_hosts.tcp_seconds)
        except UnicodeError as error:
            raise socket.gaierror(socket.EAI_NONAME, "that is no host name") from error
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link

    def _make_transport(self, sock: Any, **options: Any) -> paramiko.Transport:
        transport = _Transport(sock, packetizer_class=_Packetizer, **options)
        known = {key.get_name() for key in self.login.host_key_policy.expected()}
        security = transport.get_security_options()
        security.key_types = sorted(
            security.key_types, key=lambda name: re.sub("^rsa-.*", "ssh-rsa", name) not in known
        )
        security.ciphers = sorted(security.ciphers, key=lambda name: "gcm" not in name)  # Twice as fast, for logs.
        return transport


class JumpHost(Connection):
    """A gateway that many threads share. fabric calls `open` for each tunnel, which logs in again if need be."""

    def __init__(self, login: Login, gateway: "JumpHost | None", hop: Endpoint) -> None:
        super().__init__(login, gateway)
        self._hop = hop
        self._lock = threading.Lock()
        self._failure: tuple[float, Exception] | None = None

    def open(self) -> None:
        asked = time.monotonic()
        if self.gateway:
            self.gateway.open()  # First, so that its failure is not blamed on this jump host.
        with self._lock:
            if self._failure and self._failure[0] > asked:  # One failed try answers for all who waited for it.
                raise self._failure[1]
            try:
                if not self.is_connected:
                    super().open()
            except (*LINK_ERRORS, LauncherError) as error:
                self._failure = (time.monotonic(), self._explain(error))
                raise self._failure[1]  # noqa: B904

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, paramiko.AuthenticationException):
            return self.login.jump_hosts.keyring.rejection(self._hop, f"The jump host {self._hop.given}")
        if isinstance(error, ProxyFailed):  # Its command names the jump host, and the caller needs its verdict.
            return error
        if isinstance(error, LINK_ERRORS):
            return OSError(f"the jump host {self._hop.given} does not answer ({describe(error)})")
        return error


class JumpHostPool:
    """Gives all nodes one connection to a jump host, whose sshd would drop many at once.

    On the way to the user's `own_machines`, ssh_config must be readable and known_hosts must have every jump host.
    Other nodes can do without both, but `--host_keys=strict` also needs known_hosts.
    """

    def __init__(self, access: AccessSettings, *, own_machines: bool = False) -> None:
        _check_one_way(access)
        self.config = SshConfig(lenient=not own_machines)
        self.keyring = Keyring(access, self.config)
        self.tcp_seconds = OWN_MACHINE_SECONDS if own_machines else TRY_SECONDS
        self._access = access
        self._lenient = not own_machines
        self.users: set[object] = set()
        self._jump_hosts: dict[tuple[Hops, paramiko.PKey | None], JumpHost] = {}

    def hops(self, address: str) -> Hops:
        """Return the jump hosts on the way to a node that is known only by its address."""
        access = self._access
        return self.config.find_hops(Destination(access.ssh_user, address, access.ssh_port), access.jump_host)

    def endpoint(self, host: Destination) -> Endpoint:
        access = self._access
        hops = () if access.proxy_command not in (None, "", "none") else self.config.find_hops(host, access.jump_host)
        return self.config.resolve(host, hops, access.proxy_command)

    def login(self, host: Endpoint, policy: HostKeyPolicy, key: paramiko.PKey | None, timeout: float = 0) -> Login:
        """Return the login to a machine that ssh_config describes, which tries `key` first."""
        return Login(
            address=host.address,
            port=host.port,
            user=host.user,
            credentials=self.keyring.for_host(host, key),
            host_key_policy=policy,
            jump_hosts=self,
            hops=host.hops,
            proxy=Proxy(host.proxy_command) if host.proxy_command else None,
            timeout=timeout,
        )

    def gateway(self, hops: Hops, key: paramiko.PKey | None, user: object) -> JumpHost | None:
        """Return the last of the jump hosts, which try `key` first. They stay connected until every `user` has left."""
        self.users.add(user)
        if not hops:
            return None
        if (hops, key) not in self._jump_hosts:
            hop = self.config.resolve(hops[-1], hops[:-1])
            jump_host = JumpHost(self.login(hop, self._policy(hop), key), self.gateway(hops[:-1], key, user), hop)
            self._jump_hosts.setdefault((hops, key), jump_host)  # Another thread may have been quicker.
        return self._jump_hosts[hops, key]

    def leave(self, user: object) -> None:
        self.users.discard(user)
        if not self.users:
            close_quietly(*reversed(list(self._jump_hosts.values())))

    def source_address(self, address: str, identity: Identity | None) -> str:
        """Return the address that a node at this private address sees us come from, or raise one of LINK_ERRORS."""
        user = object()
        try:
            gateway = self.gateway(self.hops(address), identity.key if identity else None, user)
            if not gateway:
                with socket.socket(type=socket.SOCK_DGRAM) as probe:
                    probe.connect((address, 22))  # This only picks a route, and sends nothing.
                    return str(probe.getsockname()[0])
            gateway.open()
            command = f"sh -c 'PATH=$PATH:/usr/sbin:/sbin ip route get {ipaddress.ip_address(address)}'"
            route = gateway.client.exec_command(command, timeout=TRY_SECONDS)[1].read().decode(errors="replace")
        finally:
            self.leave(user)
        if not (found := re.search(r"\bsrc ([\d.]+)", route)):
            raise OSError("the jump host does not tell its address")
        return found[1]

    def _policy(self, hop: Endpoint) -> HostKeyPolicy:
        whose = f"the jump host {hop.given}"
        known_hosts = KnownHosts(hop, whose)
        if known_hosts.expected() or not self._lenient or self._access.host_keys == "strict":
            return known_hosts
        return Pin(f"jump-{short_digest(hop.known_as, 12)}", whose)


def _check_one_way(access: AccessSettings) -> None:
    if len(given := [f"--{name}" for name in ways_in(vars(access))]) > 1:
        raise SettingsError(
            f"{' and '.join(given)} are different ways to the nodes. Give only one.\n"
            "To turn off one from a file or a variable: --ssm=false, --proxy_command=none or --jump_host=none"
        )


class _ReadAhead:
    """A socket that reads a flood in large parts. paramiko would make four system calls for each packet."""

    def __init__(self, link: Any) -> None:
        self.send, self.close, self._link = link.send, link.close, link
        self._ahead = io.BytesIO()

    def recv(self, size: int) -> bytes:
        if data := self._ahead.read(size):
            return data
        self._ahead = io.BytesIO(self._link.recv(READ_AHEAD_BYTES if size >= LARGE_PACKET else size))
        return self._ahead.read(size)


class _Packetizer(Packetizer):
    last_heard = 0.0

    def __init__(self, link: Any) -> None:
        super().__init__(cast(socket.socket, _ReadAhead(link)))

    def read_message(self) -> tuple[int, paramiko.Message]:
        message = super().read_message()
        self.last_heard = time.monotonic()
        return message


class _Transport(paramiko.Transport):
    def close(self) -> None:
        if isinstance(self.sock, ProxySocket):
            self._say_goodbye()
        elif isinstance(self.sock, socket.socket):
            with suppress(OSError):  # This wakes the thread that reads, which keeps the socket open.
                self.sock.shutdown(socket.SHUT_RDWR)
        super().close()

    def _say_goodbye(self) -> None:
        """Have sshd hang up, as ssh does. Session Manager keeps a session whose proxy has merely gone."""
        message = paramiko.Message()
        message.add_byte(paramiko.common.cMSG_DISCONNECT).add_int(BY_APPLICATION).add_string("").add_string("")
        if self.is_authenticated():
            with suppress(*LINK_ERRORS):  # Also when the time is up: a proxy that hangs takes nothing.
                in_parallel(self.packetizer.send_message, [message], timeout=EXIT_SECONDS)
                self.join(EXIT_SECONDS)


def _close_when_silent(transport: Any) -> None:
    """Close the transport once a keepalive goes unanswered. TCP notices that late, and never beyond a jump host."""
    if not transport.is_active():
        return
    if (wait := transport.packetizer.last_heard + PING_SECONDS - time.monotonic()) <= 0:
        deadline = threading.Timer(DEAD_LINK_SECONDS, close_quietly, [transport])
        deadline.daemon = True
        deadline.start()
        with suppress(*LINK_ERRORS):
            transport.global_request("keepalive@openssh.com")
        deadline.cancel()
    call_later(wait if wait > 0 else PING_SECONDS, partial(_close_when_silent, transport))


def close_quietly(*connections: Any) -> None:
    """Close them and ignore link errors. Closing a tunnel writes to its jump host, which may have gone."""
    for connection in connections:
        with suppress(*LINK_ERRORS):
            connection.close()


def describe(error: BaseException | None) -> str:
    return str(getattr(error, "strerror", None) or error or "").rstrip(".") or type(error).__name__
