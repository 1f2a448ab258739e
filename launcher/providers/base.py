"""The Provider seam."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from launcher.core import Node, Slot
from launcher.errors import SettingsError
from launcher.events import Listener
from launcher.remote.shell import Shell
from launcher.settings.groups import RunSettings
from launcher.waiting import Interrupt

TASK_PORTS = range(20000, 32000)
"""Below the range that kernels use for outgoing connections."""


class NotSetUp(SettingsError):
    """The provider has no account to work with."""


class Provider(ABC):
    """Serves one launch or one command. Which nodes exist is known from the provider alone."""

    name: str

    def __init__(self, run: RunSettings, report: Listener, interrupt: Interrupt) -> None:
        self.run = run
        self.report = report
        self.interrupt = interrupt

    @property
    @abstractmethod
    def where(self) -> str:
        """For messages, such as "in us-east-1"."""

    @abstractmethod
    def place(self) -> dict[str, Any]:
        """The settings that lead a later command back here. No secrets."""

    @abstractmethod
    def gpus_per_worker(self) -> int: ...

    @abstractmethod
    def plan(self, slots: Sequence[Slot]) -> list[Node]:
        """Check that the slots can be had, changing nothing. Returns the nodes that `acquire` will reuse."""

    @abstractmethod
    def acquire(self) -> list[Node]:
        """Reuse, restart or create the planned nodes, and return them running, in the slots' order."""

    @abstractmethod
    def created(self) -> list[Node]:
        """The nodes that `acquire` created, even if it then failed."""

    @abstractmethod
    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        """Every owner's nodes that have not ended. Given a key alone, also machines that we did not launch."""

    @abstractmethod
    def release(self, nodes: Sequence[Node]) -> None:
        """End the nodes and verify it. Raises CloudError, naming those that live on."""

    def tidy(self, *, run: str | None, key_name: str | None, owner: str | None) -> list[str]:
        """Remove what was made for matching runs that have no nodes left, and name it."""
        return []

    @abstractmethod
    def shell(self, node: Node) -> Shell:
        """A Shell that has not connected yet."""

    @contextmanager
    def task_network(self, slots: Sequence[Slot]) -> Iterator[tuple[str, ...]]:
        """A command prefix that leads into the network where the tasks run."""
        yield ()

    def ports(self, count: int) -> list[int]:
        """Other ports each time, so that no task ever talks to a server left from an earlier attempt."""
        shuffled = random.SystemRandom().sample(TASK_PORTS, len(TASK_PORTS))
        return sorted(islice(filter(self.port_is_free, shuffled), count))

    def port_is_free(self, port: int) -> bool:
        return True

    def own_nodes(self) -> list[Node]:
        """The nodes of this run and owner."""
        return [node for node in self.nodes(run=self.run.run) if node.owner == self.run.owner]


def node_names(slots: Sequence[Slot]) -> list[str]:
    return list(dict.fromkeys(slot.node for slot in slots))
