"""The Workload base class, and the data that it exchanges with the supervisor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.resources import files
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.settings.declaration import changed_settings
from launcher.settings.groups import COMMON_GROUPS, Settings
from launcher.state.result import JobResult
from launcher.types import Failure, Rate, Rates, Slot, Task, is_s3, split_name
from launcher.workloads.logs import LogReader, ReadLog, Spans

CHECKPOINTS = "checkpoints"
TABLES = "tables"


class SourcePatch(NamedTuple):
    """Edits to the Python sources in a folder on a node."""

    folder: str
    entry_point: str
    """A file that must be in the folder."""
    if_missing: str
    """What to tell the user when it is not."""
    fix: Callable[[bytes, str], tuple[bytes, list[str]]]
    """Takes a source and its file name, and returns the fixed source and the rules that applied. Raises SyntaxError."""


class Probe(NamedTuple):
    """A Python program that checks that a node's framework works and sees the GPUs. payload/probe.py is one."""

    framework: str
    program: str
    """Its name in `Preparation.files`."""
    arguments: Sequence[str] = ()
    """These follow the number of GPUs wanted and the path of a file in which it may cache its answer."""


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What each node needs before the first attempt."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """These are put into the job's folder."""
    patch: SourcePatch | None = None
    probe: Probe | None = None
    """Without one, a node needs no Python."""
    setup: str = ""
    """A shell command that installs what the tasks need. It runs in the home, and is quick if it has nothing to do."""
    checks_gpus: bool = False
    """Whether the tasks themselves look for missing GPUs, so that the node probe does not."""
    leaves_tables: bool = False
    """Whether the first task writes CSV files into TABLES in the job's folder, which are then downloaded."""
    inputs: Sequence[str] = ()
    """Paths on the node that a task in a container must be able to read."""
    revision: str | None = None
    """The program's version, unless it is a git checkout on the node."""
    checkpoint_nodes: Sequence[str] = ()
    """The nodes whose tasks may write into CHECKPOINTS in the job's folder."""


@dataclass(frozen=True, kw_only=True)
class NodeFacts:
    """What a prepared node is like."""

    address: str
    home: str
    folder: str
    """Where the preparation's files are."""
    python: str
    versions: Mapping[str, str]
    plain_python: str | None = None
    """A Python 3, if it has one."""
    hardware: Mapping[str, Any] = field(default_factory=dict)
    gpu_variables: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that leave a task only the GPUs that the job has on this node."""
    staged_data: str | None = None
    """The folder with this node's share of `Workload.staged_data`."""
    shared_checkpoints: str | None = None
    """The checkpoint folder of all nodes, if it is on a volume."""
    has_output: bool = False
    efa_interfaces: int = 0

    @property
    def checkpoints(self) -> str:
        """The folder that lasts through the job's attempts."""
        return self.shared_checkpoints or f"{self.folder}/{CHECKPOINTS}"

    def expand(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~/") else path

    def data_folder(self, data_dir: str | None) -> str | None:
        return self.staged_data or (data_dir and self.expand(data_dir))


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a slot's task runs in one attempt."""

    slot: Slot
    node: NodeFacts
    port: int
    confined: bool = False
    """Whether a server must answer only on the interface that has its node's address."""

    def task(self, argv: Sequence[str], **details: Any) -> Task:
        return Task(name=self.slot.name, node=self.slot.node, kind=self.slot.kind, argv=tuple(argv), **details)


class Workload(ABC):
    """What runs on the nodes. It does no I/O there: it describes, and the supervisor acts.

    Only `tasks` is required. By default each worker runs one task, which is judged by its exit code.
    """

    reports_loss = False
    """Whether its steps have a loss, so that a NaN is worth a finding."""
    has_comparable_rates = False
    """Whether its tasks share one piece of work, so that a slower one holds up the others."""

    def __init__(self, settings: Settings, gpus: int) -> None:
        """`settings` has the common groups and those of its spec. `gpus` is how many a worker's node has."""
        self.name = settings.job.workload
        self.given = settings
        self.gpus = gpus

    @property
    def summary(self) -> str:
        """One line for the user that says what will run."""
        return self.name

    @property
    def settings(self) -> Mapping[str, Any]:
        """The settings for the job's record, from which `attach` builds the workload again."""
        recorded: dict[str, Any] = {"num_workers": self.given.run.num_workers, "num_gpus": self.gpus or None}
        recorded |= {name: getattr(self.given.task, name) for name in changed_settings(self.given.task)}
        for group in self.given.groups:
            if type(group) not in COMMON_GROUPS:
                recorded.update(asdict(group))
        return recorded

    @property
    def slots(self) -> Sequence[Slot]:
        """The tasks that need a node. The first one's output is shown."""
        return self.given.run.worker_slots(gpus=self.gpus)

    @property
    def uploads(self) -> Sequence[str]:
        """The files of this computer that it needs on the nodes, as LOCAL:REMOTE."""
        return ()

    @property
    def commands(self) -> Sequence[str]:
        """The user's shell commands, if that is what it runs. A node gets TensorFlow only if they use it."""
        return ()

    @property
    def staged_data(self) -> str | None:
        """The URL in S3 that the nodes copy to their disks before the first attempt."""
        return self.given.task.data_dir if is_s3(self.given.task.data_dir) else None

    @property
    def s3_inputs(self) -> Mapping[str, str]:
        """The URLs in S3 that it reads besides `data_dir`, by the name that messages give them."""
        return {}

    @property
    def step_tasks(self) -> Sequence[str]:
        """The tasks whose steps mark the timed part of the job."""
        return [self.slots[0].name]

    def check(self) -> None:
        """Raise SettingsError if a new job could not run. A recorded job is read without this check."""
        if self.given.run.num_ps and not any(slot.name.startswith("ps/") for slot in self.slots):
            raise SettingsError(f"The {self.name} workload has no parameter servers. Leave out --num_ps.")

    def preparation(self) -> Preparation:
        return Preparation()

    def fit(self, nodes: Sequence[NodeFacts]) -> None:  # noqa: B027
        """Choose the settings that depend on the machines, before the first attempt."""

    def remedy(self, failure: Failure) -> str | None:
        """Say what change may avoid this failure in the next attempt, if any. This changes nothing."""
        return None

    def apply_remedy(self, failure: Failure) -> None:  # noqa: B027
        """Make the change that `remedy` has described."""

    @abstractmethod
    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        """Return one task for each placement, in order."""

    def reader(self, task: str) -> LogReader:
        return LogReader(task)

    def rates(self, readers: Mapping[str, Any]) -> Rates | Failure:
        """Return the job's rate from the readers of its main tasks, once all have exited with 0."""
        return self.rates_so_far(readers)

    def rates_so_far(self, readers: Mapping[str, Any]) -> Rates:
        """Return the rate while the tasks still run."""
        steps = {task: reader.last_step for task, reader in readers.items() if reader.last_step}
        if len(steps) < len(readers):
            return Rates(None, {})
        own = {task: step.rate for task, step in steps.items()}
        return Rates(Rate(value=sum(own.values()), unit=next(iter(steps.values())).unit), own)

    def extend_result(self, result: JobResult, read_log: ReadLog, spans: Spans) -> JobResult:
        """Add this workload's own parts and findings to the result of a job that has ended, in any way."""
        return result


def addresses_by_role(placements: Sequence[Placement]) -> dict[str, list[str]]:
    """Return HOST:PORT of every task, such as {"worker": [...], "ps": [...]}."""
    addresses: dict[str, list[str]] = {}
    for placement in placements:
        role, _ = split_name(placement.slot.name)
        addresses.setdefault(role, []).append(f"{placement.node.address}:{placement.port}")
    return addresses


def shell_argv(command: str | Sequence[str], job_folder: str, address: str) -> tuple[str, ...]:
    """Return a task's argv for a shell command. Several run in turn, each in a shell of its own, until one fails."""
    commands = [command] if isinstance(command, str) else command
    return "sh", f"{job_folder}/run_command.sh", address, *commands


def payload_program(folder: str, package: str) -> dict[str, bytes]:
    """Return payload/FOLDER as a package of that name, and run_FOLDER.py to start it, for `Preparation.files`."""
    sources = files("launcher").joinpath("payload").joinpath(folder).iterdir()
    program = {f"{package}/{file.name}": file.read_bytes() for file in sources if file.name.endswith((".py", ".sh"))}
    return {**program, f"run_{folder}.py": f"from {package}.__main__ import main\n\nmain()\n".encode()}
