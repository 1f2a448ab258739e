"""SSH to instances: by which address and key, through which rule, and whether silence means that one is gone."""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import paramiko

from launcher.concurrency import Interrupt
from launcher.errors import CloudError, NodeError
from launcher.events import Alert, Listener, Note, Phase
from launcher.providers.ec2 import firewall, groups, instances, key_pairs
from launcher.providers.ec2.api import OFFLINE, Aws, AwsError
from launcher.providers.ec2.host_keys import ConsolePin, TokenPin, Verifier
from launcher.providers.ec2.owners import Owner
from launcher.remote.ssh import keys
from launcher.remote.ssh.connection import LINK_ERRORS, JumpHostPool, describe
from launcher.remote.ssh.host_keys import Pin
from launcher.remote.ssh.shell import Login, SshShell
from launcher.settings.groups import AccessSettings
from launcher.types import Node

RECHECK_SECONDS = 3
READMIT_SECONDS = 30
SILENT_WAIT_SECONDS = 30
SOME_PUBLIC_ADDRESS = "192.0.2.1"
"""Stands in for a node's when ssh_config is consulted before the node exists."""


class SshAccess:
    """An SshShell's Guide."""

    def __init__(
        self, aws: Aws, access: AccessSettings, timeout: float, report: Listener, interrupt: Interrupt
    ) -> None:
        self.access = access
        self._aws = replace(aws, interrupt=interrupt)
        self._timeout = timeout
        self._report = report
        self._interrupt = interrupt
        self._links = JumpHostPool(access)
        self._lock = threading.RLock()
        self._identities: dict[str | None, keys.Identity] = {}
        self._admitted: dict[tuple[str | None, str | None], float] = {}
        self._told: set[str] = set()
        self._recent: dict[str, Node] = {}
        self._recent_time = -math.inf
        self._online = True

    @property
    def is_private(self) -> bool:
        return self.access.private_ip or bool(self.access.jump_host)

    def has_jump(self, address: str) -> bool:
        return bool(self._links.hops(address))

    def identity(self, key_name: str | None, *, must_exist: bool = False) -> keys.Identity:
        with self._lock:
            if key_name not in self._identities or must_exist:
                found = key_pairs.find_identity(self._aws.brief, self.access, key_name, must_exist=must_exist)
                self._identities[key_name] = found
            return self._identities[key_name]

    def shell(self, node: Node) -> SshShell:
        with self._lock:
            self._recent[node.id] = node
        access = self.access
        address = str(self._private_address(node) or node.public_address)
        identity = self.identity(node.key_name)
        login = Login(
            address=address,
            port=access.ssh_port,
            user=access.ssh_user,
            credentials=identity.login,
            trust=self._trust(node, _named(node, address, access.ssh_port)),
            links=self._links,
            hops=self._links.hops(address),
            jump_key=identity.key,
            timeout=self._timeout,
        )
        return SshShell(node, login, self._interrupt, self)

    def sources(self, private_address: str | None, identity: keys.Identity | None) -> list[str]:
        """What nodes must admit SSH from, when they are reached at such a private address or else at public ones."""
        if self.access.ssh_from:
            return firewall.parse_sources(self.access.ssh_from)
        if not private_address and self.has_jump(SOME_PUBLIC_ADDRESS):
            raise firewall.source_unknown("ssh_config sends every connection through a jump host")
        if not private_address:
            return [f"{firewall.public_address(self.access.address_service)}/32"]
        try:
            return [f"{self._links.source_address(private_address, identity)}/32"]
        except LINK_ERRORS as error:
            raise firewall.source_unknown(f"on the way to {private_address}, {describe(error)}") from error
        finally:
            self._links.leave(self)

    def admit(self, run: str | None, owner: str | None, group: groups.Group, sources: Sequence[str]) -> None:
        firewall.admit_ssh(self._aws, group, self.access.ssh_port, sources)
        self._admitted[run, owner] = time.monotonic()

    def before_connecting(self, node: Node, *, again: bool) -> None:
        if again:
            self._check_alive(node)
        if self._online:
            self._keep_admitted(node)

    def after_failed_try(self, node: Node, seconds: float, error: BaseException, *, again: bool) -> bool:
        self._check_alive(node)
        if seconds > SILENT_WAIT_SECONDS and self._online:
            note = Note(f"Still trying SSH to {node.name}, for up to {self._timeout:g} s: {describe(error)}")
            self._tell("silent", note)
        elif seconds > SILENT_WAIT_SECONDS:
            self._tell("offline", Alert("This computer seems to be offline. A job goes on meanwhile; still trying."))
        if self._online:
            self._keep_admitted(node)
        return self._online

    def explain(self, node: Node, login: Login, error: BaseException) -> NodeError:
        where = _named(node, login.address, login.port)
        if isinstance(error, paramiko.AuthenticationException):
            return NodeError(
                f"{where} keeps rejecting {self.identity(node.key_name).description} for the user {login.user}.\n"
                "Check --ssh_user (ubuntu on Ubuntu, ec2-user on Amazon Linux) and SSH_KEY_PATH. "
                "An old image may have missed its key because it cannot use IMDSv2."
            )
        route = ""
        if login.address == node.private_address and not login.hops:
            route = " That is its private address, so this computer must be in its network, or use --jump_host."
        return NodeError(
            f"{where} did not answer SSH within {login.timeout:g} s: {describe(error)}.{route}\n"
            "Check that the security group admits that port from this computer (--ssh_from), or raise --start_timeout."
        )

    def _private_address(self, node: Node) -> str | None:
        """If that is the one to connect to."""
        return node.private_address if self.is_private or not node.public_address else None

    def _check_alive(self, node: Node) -> None:
        with self._lock:
            # One listing answers for all the nodes that are out of reach at the same time.
            if time.monotonic() - self._recent_time > RECHECK_SECONDS:
                try:
                    self._recent.update(instances.refreshed(self._aws.brief, list(self._recent.values())))
                    self._online = True
                except AwsError as error:
                    self._online = error.code != OFFLINE
                self._recent_time = time.monotonic()
            if not (latest := self._recent[node.id]).bills:
                raise instances.lost(latest)

    def _keep_admitted(self, node: Node) -> None:
        """A laptop's address changes. A node with a group of the user's is left to that, unless there is `ssh_from`."""
        with self._lock:
            owner = str(Owner.of(node))
            is_due = time.monotonic() - self._admitted.get((node.run, owner), -math.inf) > READMIT_SECONDS
            if not (is_due and node.security_groups and (self.access.ssh_from or len(node.security_groups) == 1)):
                return
            self._admitted[node.run, owner] = time.monotonic()
            try:
                for group in groups.find_groups(self._aws.brief, instances.exactly("group-id", *node.security_groups)):
                    if instances.tags_of(group).get(instances.RUN) == node.run:
                        sources = self.sources(self._private_address(node), self.identity(node.key_name))
                        self.admit(node.run, owner, group, sources)
            except CloudError as error:
                self._tell("rule", Alert(f"The run's SSH rule may be out of date. {error}"))

    def _trust(self, node: Node, whose: str) -> Pin:
        if self.access.host_keys == "pin":
            return Pin(node.id, whose)
        verifier = Verifier(self._aws, self._timeout, self._note_empty_console)
        return (ConsolePin if self.access.host_keys == "strict" else TokenPin)(node, whose, verifier)

    def _note_empty_console(self, node: Node) -> None:
        self._check_alive(node)
        self._tell("console", Phase("Waiting for host keys on the consoles"))

    def _tell(self, topic: str, event: Note | Alert | Phase) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._report(event)


def _named(node: Node, address: str, port: int) -> str:
    return f"{node.name} ({node.id}, {address} port {port})"
