"""The Provider seam."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import NodeLost, SettingsError, command_hint
from launcher.events import Event, Listener
from launcher.remote.shell import Shell
from launcher.settings.groups import RunSettings
from launcher.state.job_record import JobRecord
from launcher.state.locations import IDENTITY
from launcher.state.result import Result
from launcher.types import Leftover, Node, Slot

TASK_PORTS = range(20000, 32000)
"""Below the range that kernels use for outgoing connections."""
UNREACHABLE = "unreachable"
"""The state of a node whose provider cannot tell whether it runs."""


class NotSetUp(SettingsError):
    """The provider has no account to work with."""


class NoSuchType(SettingsError):
    """The provider has no machines of that type."""


@dataclass(frozen=True, kw_only=True)
class ProviderPlan:
    """How a provider would serve a job."""

    reused: list[Node]
    spare: list[Node] = field(default_factory=list)
    """The run's other nodes."""
    hourly_cost: float | None = None
    ps_ceiling: float | None = None
    baseline_gbit: dict[str, float] = field(default_factory=dict)
    """By type of node, what its network sustains."""
    requests: list[dict[str, Any]] = field(default_factory=list)
    """What it would send to get the missing nodes."""
    remarks: list[Event] = field(default_factory=list)
    """What the user should know before going on."""


class Provider(ABC):
    """Serves one launch or one command. Which nodes exist is known from the provider alone."""

    name: str
    boots = False
    """Whether new nodes take their time to answer."""
    confines_servers = False
    """Whether, inside `task_network`, a benchmark must tie its servers to the interface of its node's address."""

    def __init__(self, run: RunSettings, report: Listener, interrupt: Interrupt) -> None:
        self.run = run
        self.report = report
        self.interrupt = interrupt
        self.slots: Sequence[Slot] = ()
        """What the job needs. Set before `plan` or `acquire`."""

    @property
    @abstractmethod
    def where(self) -> str:
        """For messages, such as "in us-east-1"."""

    @abstractmethod
    def place(self) -> dict[str, Any]:
        """The settings that lead a later command back here. No secrets."""

    @property
    def region(self) -> str | None:
        """That of its nodes and of the results of their jobs."""
        return self.place().get("region")

    @property
    def identity(self) -> str | None:
        """Who the run's owner is to the cloud, where that tells two people with one user name apart."""
        return None

    def owns_job(self, record: JobRecord, result: Result) -> bool:
        """Whether a job that this computer knows was launched in this place, by this owner."""
        return (result.provider, result.region, result.owner) == (self.name, self.region, self.run.owner)

    def scope(self) -> tuple[Any, ...]:
        """Providers with equal scopes list the same nodes, so only one need be asked."""
        place = self.place()
        return tuple(place.get(name) for name in IDENTITY)

    def regions(self) -> list[str]:
        """Those that the account can use, if the provider has any."""
        return []

    @abstractmethod
    def gpus_per_worker(self) -> int: ...

    @abstractmethod
    def plan(self) -> ProviderPlan:
        """Check that the slots can be had, changing nothing. Raises all problems at once."""

    @abstractmethod
    def acquire(self, job: str | None, kept: Sequence[Node]) -> list[Node]:
        """Reuse, restart or create the slots' nodes, and return them running, in the slots' order.

        `kept` are in use already. If one of them has gone, that is raised and not made good.
        """

    @abstractmethod
    def created(self) -> list[Node]:
        """The nodes that the latest `acquire` created and that were not released, even if it then failed."""

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        """Return these nodes running, and create none."""
        return list(nodes)

    def assign(self, nodes: Sequence[Node], job: str) -> None:  # noqa: B027
        """Make `Node.job` name this job, if that can be done."""

    def set_limits(self, shells: Sequence[Shell]) -> None:  # noqa: B027
        """Tell nodes that can power themselves off when to do so."""

    def setup_script(self, node: Node) -> str | None:
        """The shell script that makes up for what this node's image lacks."""
        return None

    @abstractmethod
    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        """Every owner's nodes that have not ended. Given a key alone, also machines that we did not launch.

        A node's `owner` equals `self.run.owner` only if it is ours: a namesake's gets a longer name.
        """

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        """Why each of these nodes that has stopped or ended did so, by id."""
        present = {node.id for node in self.nodes(run=self.run.run)}
        return {node.id: NodeLost(f"{node.name} is gone.") for node in nodes if node.id not in present}

    def diagnose(self, shell: Shell) -> NodeLost | None:
        """After a task has failed: whether this node, which still runs, is to blame."""
        return None

    @abstractmethod
    def release(self, nodes: Sequence[Node]) -> None:
        """End the nodes and verify it. Raises CloudError, naming those that live on."""

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        """For when the launcher cannot."""
        return f"To end them: {command_hint('terminate', f'--run={self.run.run}')}"

    def leftovers(self, run: str | None) -> list[Leftover]:
        """All that was made for that run, or for any, besides nodes."""
        return []

    def tidy(self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool) -> list[str]:
        """Remove the leftovers of matching runs that have no nodes, and name them.

        With `spare_launches`, not those of a run to which another launch is adding nodes.
        """
        return []

    @abstractmethod
    def shell(self, node: Node) -> Shell:
        """A Shell that has not connected yet."""

    @contextmanager
    def task_network(self) -> Iterator[tuple[str, ...]]:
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
