"""The interface that every provider implements, and the values that pass through it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError, NodeLost, SettingsError, command_hint
from launcher.events import Event, Listener
from launcher.providers.lookups import AFRESH
from launcher.remote.shell import Shell
from launcher.settings.groups import Settings
from launcher.settings.volumes import Volume
from launcher.state.job_record import JobRecord
from launcher.state.locations import Location
from launcher.state.result import JobResult
from launcher.types import Framework, Leftover, Node, Slot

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
    """What `plan` returns and `acquire` takes. A provider may return a subclass, but a takeover hands it this class."""

    slots: Sequence[Slot]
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
    identity: str | None = None
    """Who the run's owner is to the cloud, where that tells two people with one user name apart."""
    may_wait: bool = True
    """Whether `acquire` keeps trying for `wait_for_capacity`. If not, its caller has other places to try."""
    no_s3_access: str | None = None
    """What to tell the user, if the nodes are known to have no access to S3."""


class Acquired(NamedTuple):
    nodes: list[Node]
    """All running, in the slots' order."""
    created: list[Node]
    """Those of them that are new."""
    are_booting: bool = False
    """Whether the new ones take their time to answer."""


@dataclass(eq=False)
class PartlyAcquired(Exception):
    """Raised by `acquire` in place of `cause`, so that the caller can end the nodes that were created before it."""

    cause: BaseException
    created: list[Node]
    doubt: LauncherError | None = None
    """Why it is not known whether there are more."""


@contextmanager
def reporting_created(list_created: Callable[[], list[Node]]) -> Iterator[None]:
    """Turn any error of the block into PartlyAcquired."""
    try:
        yield
    except BaseException as cause:
        try:
            created = list_created()
        except LauncherError as doubt:
            raise PartlyAcquired(cause, [], doubt) from cause
        raise PartlyAcquired(cause, created) from cause


@dataclass(frozen=True, kw_only=True)
class TaskNetwork:
    """The network in which a job's tasks run."""

    prefix: tuple[str, ...] = ()
    """The words to put before a command so that it runs there."""
    confines_servers: bool = False
    """Whether a server must answer only on the interface that has its node's address."""
    is_port_free: Callable[[int], bool] = lambda port: True

    def ports(self, count: int) -> list[int]:
        """Return other ports each time, so that no task ever talks to a server left from an earlier attempt."""
        shuffled = random.Random().sample(TASK_PORTS, len(TASK_PORTS))  # A program may have seeded the shared one.
        return sorted(islice(filter(self.is_port_free, shuffled), count))


class Provider(ABC):
    """Where nodes come from. A provider must have the abstract methods, and overrides the others as it needs.

    Creating one calls nothing. Which nodes exist is known from the provider alone.
    """

    replaces_nodes = False
    """Whether a node that is ended and acquired again is another machine."""
    lookups = AFRESH
    """A provider that is made only to check a sweep's cells may share its slow look-ups with the others."""

    def __init__(self, settings: Settings, report: Listener, interrupt: Interrupt, began: datetime) -> None:
        self.run = settings.run.run
        self.owner = settings.run.owner
        self._settings = settings
        self._report = report
        self._interrupt = interrupt

    @abstractmethod
    def location(self) -> Location:
        """Return where this provider's nodes are, and how to get back there."""

    @abstractmethod
    def gpus_per_worker(self) -> int:
        """Return how many GPUs a worker's node has."""

    @abstractmethod
    def plan(self, slots: Sequence[Slot]) -> ProviderPlan:
        """Check that the slots can be had, changing nothing. Raise all problems at once."""

    @abstractmethod
    def acquire(self, plan: ProviderPlan, job: str | None, kept: Sequence[Node]) -> Acquired:
        """Reuse, restart or create the nodes for the plan's slots. Raise PartlyAcquired if some may be left over.

        `kept` are in use already. If one of them has gone, its loss is raised, and it is not replaced.
        """

    @abstractmethod
    def nodes(self, *, run: str | None = None, key_name: str | None = None) -> list[Node]:
        """Return every owner's nodes that have not ended. Given a key alone, also machines that we did not launch.

        A node's `owner` equals this provider's only if it is ours: another person with that name gets a longer one.
        """

    @abstractmethod
    def release(self, nodes: Sequence[Node]) -> None:
        """End the nodes, and verify that they no longer bill. Raise CloudError, naming those that live on."""

    @abstractmethod
    def shell(self, node: Node, gpus: int = 0) -> Shell:
        """Return a Shell that has not connected yet. `gpus` is the job's share, where nodes share a machine's GPUs."""

    def own_nodes(self) -> list[Node]:
        """Return the nodes of this run and owner."""
        return [node for node in self.nodes(run=self.run) if node.owner == self.owner]

    def owns_job(self, record: JobRecord, result: JobResult) -> bool:
        """Return whether a job that this computer knows was launched in this location, by this owner."""
        regions = [result.region]
        if not result.nodes:  # It may move on to another candidate at any time.
            regions += [candidate.get("region") for candidate in result.candidates]
        is_here = result.provider == self._settings.run.provider and self.location().region in regions
        return is_here and result.owner == self.owner

    def successors(self, nodes: Sequence[Node]) -> list[Node]:
        """Return these nodes, but in place of one that the provider has replaced by itself, its replacement."""
        return list(nodes)

    def wake(self, nodes: Sequence[Node]) -> list[Node]:
        """Return these nodes running, and create none."""
        return list(nodes)

    def assign(self, nodes: Sequence[Node], job: str) -> None:  # noqa: B027
        """Make `Node.job` name this job, if that can be done."""

    def set_limits(self, shells: Sequence[Shell], spare: Sequence[Node] = ()) -> None:  # noqa: B027
        """Tell nodes that can power themselves off when to do so, and record the deadline on the `spare` ones too."""

    def setup_script(self, node: Node, framework: Framework = "TensorFlow") -> str | None:
        """Return the shell script that installs the framework, if this node's image is a bare one."""
        return None

    def asks_for_setup(self) -> bool:
        """Return whether the user has given settings for `setup_script`, so that it runs whatever the workload."""
        return False

    def mount_sources(self, volume: Volume, nodes: Sequence[Node]) -> dict[str, str]:
        """Return what `mount` takes for a file system on each of these nodes, by id."""
        raise SettingsError(f"volume={volume} cannot be mounted with --provider={self._settings.run.provider}.")

    def instance_store_script(self, node: Node) -> str | None:
        """If the node has a fast disk of its own, return a script that succeeds once that is at INSTANCE_STORE."""
        return None

    def task_network(self, plan: ProviderPlan) -> AbstractContextManager[TaskNetwork]:
        """Return the network for the plan's tasks, which lasts until the context ends."""
        return nullcontext(TaskNetwork())

    def losses(self, nodes: Sequence[Node]) -> dict[str, NodeLost]:
        """Return why each of these nodes that has stopped or ended did so, by id."""
        present = {node.id for node in self.nodes(run=self.run)}
        return {node.id: NodeLost(f"{node.name} is gone.") for node in nodes if node.id not in present}

    def diagnose(self, shell: Shell) -> NodeLost | None:
        """After a task has failed, return an error if this node, which still runs, is to blame."""
        return None

    def how_to_end(self, nodes: Sequence[Node]) -> str:
        """Return advice on how to end these nodes, for when the launcher cannot."""
        return f"To end them: {command_hint('terminate', f'--run={self.run}')}"

    def how_to_replace(self, nodes: Sequence[Node]) -> str:
        """Return advice on how to be rid of these nodes' faulty GPUs, for when the launcher does not replace them."""
        names = ", ".join(node.name for node in nodes)
        return (
            f"Reset the GPU of {names} with `sudo nvidia-smi --gpu-reset`, or reboot the machine. "
            "If the fault comes back, use another machine, or leave that GPU out with --env CUDA_VISIBLE_DEVICES=..."
        )

    def leftovers(self, run: str | None) -> list[Leftover]:
        """Return all that was made for that run, or for any, besides nodes."""
        return []

    def remove_leftovers(
        self, *, run: str | None, key_name: str | None, owner: str | None, spare_launches: bool
    ) -> list[str]:
        """Remove the leftovers of matching runs that have no nodes, and name them.

        With `spare_launches`, keep those of a run to which another launch is adding nodes.
        """
        return []

    def finish_removals(self) -> None:  # noqa: B027
        """Remove the leftovers that an earlier `remove_leftovers` found still in use. This never raises."""


def node_names(slots: Sequence[Slot]) -> list[str]:
    return list(dict.fromkeys(slot.node for slot in slots))
