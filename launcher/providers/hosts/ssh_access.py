"""SSH to the user's machines. They are up or they are not, so only a link that has worked is waited for."""

import errno
import shlex
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from importlib.resources import files
from typing import TypeVar

import paramiko

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import LauncherError, NodeError, SettingsError, command_hint
from launcher.events import Alert, Listener
from launcher.remote.shell import Shell
from launcher.remote.ssh import config
from launcher.remote.ssh.config import Destination, Endpoint
from launcher.remote.ssh.connection import JumpHostPool, describe
from launcher.remote.ssh.host_keys import KnownHosts
from launcher.remote.ssh.keys import Keyring
from launcher.remote.ssh.shell import Login, SshShell
from launcher.settings.groups import AccessSettings
from launcher.types import Node

Value = TypeVar("Value")
Answer = defaultdict[str, list[str]]

CROWDED_SECONDS = 3
"""sshd drops some connections when many come at once."""
SILENT_WAIT_SECONDS = 10
REMEMBERED_SECONDS = 10
"""One command asks several times, and should wait only once for a host that is switched off."""


class HostConnector:
    def __init__(self, access: AccessSettings, timeout: float, report: Listener) -> None:
        self._links = JumpHostPool(access, own_machines=True)
        self._timeout = timeout
        self._report = report
        self._failures: dict[Destination, tuple[float, LauncherError]] = {}

    def endpoint(self, host: Destination) -> Endpoint:
        return config.resolve(host, self._links.hops(host.host))

    def shell(self, node: Node, host: Destination, interrupt: Interrupt) -> SshShell:
        endpoint = self.endpoint(host)
        login = Login(
            address=endpoint.address,
            port=endpoint.port,
            user=endpoint.user,
            credentials=self._links.keyring.for_host(endpoint),
            trust=KnownHosts(endpoint, str(host)),
            links=self._links,
            hops=endpoint.hops,
            timeout=self._timeout,
        )
        return SshShell(node, login, interrupt, _Guide(endpoint, self._links.keyring, self._report))

    def visit(
        self, hosts: Iterable[Destination], work: Callable[[Destination, Shell], Value], seconds: float
    ) -> tuple[dict[Destination, Value], dict[Destination, LauncherError]]:
        """Do the work on all hosts at once. Returns what came of it, and why nothing came of it on the others."""
        values: dict[Destination, Value] = {}
        errors: dict[Destination, LauncherError] = {}

        def visit_one(host: Destination) -> None:
            if host in self._failures and time.monotonic() - self._failures[host][0] < REMEMBERED_SECONDS:
                errors[host] = self._failures[host][1]
                return
            try:
                shell = shells.enter_context(closing(self.shell(_stand_in(host), host, Interrupt())))
                (values[host],) = in_parallel(partial(work, host), [shell], timeout=seconds)
                return
            except TimeoutError:
                errors[host] = NodeError(f"{host} gave no answer within {seconds:g} s. Its disks or GPUs may hang.")
            except LauncherError as error:
                errors[host] = error
            self._failures[host] = (time.monotonic(), errors[host])

        hosts = list(dict.fromkeys(hosts))
        with ExitStack() as shells:  # Closed together, because the last to close hangs up on the jump host.
            in_parallel(visit_one, hosts)
        return values, {host: errors[host] for host in hosts if host in errors}


def ask(shell: Shell, *words: str) -> Answer:
    """One of the questions of host.sh."""
    program = files(__package__).joinpath("host.sh").read_text()
    said = shell.check("look around", shlex.join(["sh", "-c", program, "host", *words]))
    answer: Answer = defaultdict(list)
    for line in said.decode(errors="replace").splitlines():
        word, _, value = line.partition(" ")
        answer[word].append(value.strip())
    return answer


@dataclass
class _Guide:
    endpoint: Endpoint
    keyring: Keyring
    report: Listener
    has_told: bool = False

    def before_connecting(self, node: Node, *, again: bool) -> None:
        self.has_told = False
        if self.endpoint.needs_proxy_command:
            raise SettingsError(
                f"~/.ssh/config reaches {self.endpoint.given} by a ProxyCommand, which the launcher does not run.\n"
                "Give it a ProxyJump instead, or use --jump_host."
            )

    def after_failed_try(self, node: Node, seconds: float, error: BaseException, *, again: bool) -> bool:
        may_be_crowded = type(error) in (paramiko.SSHException, EOFError, ConnectionResetError)
        if not (again or (may_be_crowded and seconds < CROWDED_SECONDS)):
            raise self._refusal(error) from error
        if seconds > SILENT_WAIT_SECONDS and not self.has_told:
            self.has_told = True
            self.report(Alert(f"{self.endpoint.given} is out of reach: {describe(error)}. Still trying."))
        return getattr(error, "errno", None) != errno.ENETUNREACH

    def explain(self, node: Node, login: Login, error: BaseException) -> LauncherError:
        if not node.run:
            return self._refusal(error)
        return NodeError(
            f"{node.name} on {self.endpoint.given} did not come back in time (--start_timeout): {describe(error)}.\n"
            f"Its tasks may still run. Once it answers again: {command_hint('attach', node.run)}"
        )

    def _refusal(self, error: BaseException) -> LauncherError:
        endpoint, host = self.endpoint, self.endpoint.given
        if isinstance(error, paramiko.AuthenticationException):
            return self.keyring.rejection(endpoint, str(host))
        if isinstance(error, socket.gaierror):
            return NodeError(
                f"The name {endpoint.address} does not resolve: {describe(error)}.\n"
                f"Check the spelling of {host.host}, which may be a host, an alias in ~/.ssh/config or a host file."
            )
        return NodeError(
            f"{host} ({endpoint.address} port {endpoint.port}) does not answer SSH: {describe(error)}.\n"
            f"Check that it is switched on, and that this works: {endpoint.ssh_command}"
        )


def _stand_in(host: Destination) -> Node:
    """For a Shell on a host that need not have a node."""
    name, now = str(host), datetime.now(timezone.utc)
    return Node(id=name, name=name, provider="hosts", run=None, owner=None, state="running", type="", launched=now)
