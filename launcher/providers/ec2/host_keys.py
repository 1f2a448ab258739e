"""A node's host key is pinned only once its login token or its console output vouches for it."""

from collections.abc import Callable
from dataclasses import dataclass

import paramiko

from launcher.concurrency import poll
from launcher.errors import NodeError
from launcher.providers.ec2 import console, login_token
from launcher.providers.ec2.api import Aws, AwsError
from launcher.remote.ssh.host_keys import Pin, is_pinned_unchecked
from launcher.types import Node

CONSOLE_SECONDS = 300
"""How long after a boot the console output may still lack the keys."""


@dataclass(frozen=True)
class Verifier:
    aws: Aws
    timeout: float
    on_wait: Callable[[Node], None]
    """Called while a node's console shows no key. It raises if the node has gone."""

    def console_key(self, node: Node) -> paramiko.PKey | None:
        if not (key := console.printed_host_key(self.aws, node)):
            self.on_wait(node)
        return key

    def await_proof(self, node: Node, is_proven: Callable[[], bool], lacking: str = "") -> None:
        """Raise NodeError unless `is_proven`, which reads the console, comes true. `lacking` is what else was tried."""
        age = self.aws.now() - node.launched.timestamp()
        patience = min(self.timeout, max(CONSOLE_SECONDS, self.timeout) - age)
        why = "Its console output shows no host key."
        try:
            if poll(is_proven, patience, self.aws.interrupt, pause=10):
                return
        except AwsError as error:
            why = " ".join(str(error).splitlines())
        raise NodeError(
            f"The host key of {node.name} ({node.id}) cannot be verified, so nothing was sent to it. {lacking}{why}\n"
            "Another machine may be answering. To trust the first login unchecked, give --host_keys=pin."
        )


class TokenPin(Pin):
    """The default: after the first login, and before anything is sent, asks for the token and then the console."""

    def __init__(self, node: Node, whose: str, verifier: Verifier) -> None:
        super().__init__(node.id, whose)
        self._node = node
        self._verifier = verifier

    def logged_in(self, transport: paramiko.Transport) -> None:
        node, key = self._node, transport.get_remote_server_key()

        def is_proven() -> bool:
            # Asked each time: an image with a key of its own may let us in before its user data has run.
            if login_token.is_shown(transport, node):
                self.pin(key)
            elif printed := self._verifier.console_key(node):
                self.pin(printed)
            return bool(self.expected())

        if not self.expected():
            lacking = "It shows no token from its user data. " if node.token_digest else "It was given no token. "
            self._verifier.await_proof(node, is_proven, lacking)
        if (pinned := self.expected()[0]).get_name() != key.get_name():
            raise paramiko.SSHException(f"the next login has to ask for its {pinned.get_name()} key")
        self.check(key)


class ConsolePin(Pin):
    """For `--host_keys=strict`: takes the key from the console before any login."""

    def __init__(self, node: Node, whose: str, verifier: Verifier) -> None:
        super().__init__(node.id, whose)
        self._node = node
        self._verifier = verifier

    def before_login(self) -> None:
        def is_proven() -> bool:
            if printed := self._verifier.console_key(self._node):
                self.pin(printed)
            return bool(printed)

        if not self.expected() or is_pinned_unchecked(self._node.id):
            self._verifier.await_proof(self._node, is_proven)
