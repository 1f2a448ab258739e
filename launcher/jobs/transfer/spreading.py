"""Send a large upload from this computer once, and have the nodes pass it on to each other.

The nodes form a chain in the order in which they turn up. Each takes the file from the one before it while that one
still receives it, so all have it at nearly the same time. The last one keeps its copy for a node that is still booting.
Where the chain breaks, this computer sends the rest to the node after the break.
"""

import threading
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from launcher.concurrency import Interrupted
from launcher.errors import NodeError
from launcher.providers.base import TASK_PORTS
from launcher.remote.shell import Shell, despite_drops
from launcher.remote.upload_relay import Peer, Relay, manifest_of, new_credentials
from launcher.types import Node

SMALLEST_FILE = 1_000_000
SMALLEST_SAVING = 32_000_000
"""Below either of these numbers of bytes, starting a relay on each node may take more time than it saves."""
SAME_MACHINE = "127.0.0.1"
"""The address of nodes that have no network between them."""


class Spreader:
    """Spreads one upload over `nodes` nodes. Those that lack the same files get the same archive, and share a chain."""

    def __init__(self, nodes: int) -> None:
        self.detours: dict[str, str] = {}
        """Why this computer had to send to a node after all, by the node's name."""
        self._nodes = nodes
        self._finished: set[str] = set()
        self._chains: dict[Path, Chain] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def deliver(self, shell: Shell, source: Path, folder: str, command: str) -> bool:
        """Run a command that writes into `folder`, with a file as its input. If this returns false, send directly."""
        if shell.node.private_address in (None, SAME_MACHINE) or not (chain := self._chain_for(source)):
            return False
        try:
            if detour := despite_drops(lambda: chain.deliver(shell, folder, command)):
                self.detours[shell.node.name] = detour
        except NodeError as error:
            if self._is_closed:
                raise Interrupted from error
            self.detours[shell.node.name] = str(error)
            return False
        return True

    def finish(self, node: Node) -> None:
        """Note that a node has the upload, by whatever way. After the last one, no relay is needed."""
        with self._lock:
            self._finished.add(node.name)
            if len(self._finished) == self._nodes:
                for chain in self._chains.values():
                    chain.end()

    def close(self) -> None:
        """End all relays. A delivery that is under way raises Interrupted."""
        self._is_closed = True
        with self._lock:
            for chain in self._chains.values():
                chain.close()

    def _chain_for(self, source: Path) -> "Chain | None":
        with self._lock:
            if self._is_closed:
                raise Interrupted
            size, others = source.stat().st_size, self._nodes - len(self._finished) - 1
            if source not in self._chains and size >= SMALLEST_FILE and size * others >= SMALLEST_SAVING:
                self._chains[source] = Chain(source)
            return self._chains.get(source)


class Link(NamedTuple):
    node: str
    relay: Relay
    peer: Peer


class Chain:
    """The relays of one file. Each runs until both its own node and the next one have no more use for it."""

    def __init__(self, source: Path) -> None:
        self._source = source
        self._manifest = manifest_of(source)
        self._credentials = new_credentials()
        self._last: Link | None = None
        self._users: Counter[Relay] = Counter()
        self._is_closed = False
        self._lock = threading.Lock()

    def deliver(self, shell: Shell, folder: str, command: str) -> str | None:
        """Add a node to the chain, and run the command there. If the node before it was of no use, return why."""
        relay = Relay(shell, self._credentials, self._manifest, folder, command)
        try:
            self._hold(relay)
            received, problem = self._join(Link(shell.node.name, relay, relay.listen(TASK_PORTS)))
            relay.feed(self._source, received)
            relay.finish()
        except BaseException:
            relay.close()  # The next node must not wait for bytes that will never come.
            raise
        finally:
            self._release(relay)
        return problem

    def end(self) -> None:
        """Expect no more nodes."""
        with self._lock:
            last, self._last = self._last, None
        if last:
            self._release(last.relay)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            relays = list(self._users)
        for relay in relays:
            relay.close()

    def _join(self, link: Link) -> tuple[int, str | None]:
        """Become the last link, and fetch from the one before. Return how many bytes came, and why not all did."""
        self._hold(link.relay)  # For the next node.
        with self._lock:
            before, self._last = self._last, link
        if not before:
            return 0, None
        try:
            received, problem = link.relay.fetch(before.peer)
        finally:
            self._release(before.relay)
        return received, problem and f"the connection to {before.node} at {before.peer} failed: {problem}"

    def _hold(self, relay: Relay) -> None:
        with self._lock:
            self._users[relay] += 1
            if self._is_closed:
                raise Interrupted

    def _release(self, relay: Relay) -> None:
        with self._lock:
            self._users[relay] -= 1
            is_unused = self._users[relay] == 0
        if is_unused:
            relay.close()
