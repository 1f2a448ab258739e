"""The Workload seam."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from launcher.settings.groups import Settings
from launcher.types import Failure, Rates, Slot, Task

LogLevel = Literal["noise", "normal", "news", "error"]
"""Normal lines are shown of the first task alone."""
CHECKPOINTS, TABLES = "checkpoints", "tables"


class SourcePatch(NamedTuple):
    """Edits to the Python sources in a folder on a node."""

    folder: str
    entry_point: str
    """A file that must be in the folder."""
    if_missing: str
    """What to tell the user when it is not."""
    mend: Callable[[bytes, str], tuple[bytes, list[str]]]
    """Source and file name in; the mended source and the rules that applied out. Raises SyntaxError."""


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """What each node needs before the first attempt."""

    files: Mapping[str, bytes] = field(default_factory=dict)
    """Put into the job's folder."""
    patch: SourcePatch | None = None
    needs_python: bool = True
    """Whether to check that Python runs, and that TensorFlow sees the GPUs."""
    setup: str = ""
    """A shell command that installs what the tasks need. It runs in the home, and is quick if it has nothing to do."""
    leaves_tables: bool = False
    """Whether the first task writes CSV files into TABLES in the job's folder, which then come home."""
    revision: str | None = None
    """Of the program, unless that is a git checkout on the node."""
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
    staged_data: str | None = None
    """The folder with this node's share of a `data_dir` in S3."""
    has_output: bool = False
    """Whether the job has an `output`."""

    @property
    def checkpoints(self) -> str:
        """A folder that lasts through the job's attempts."""
        return f"{self.folder}/{CHECKPOINTS}"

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


class Step(NamedTuple):
    """One report of a rate. What a workload does not print is NaN."""

    step: int
    images_per_sec: float
    uncertainty: float
    jitter: float
    loss: float


class LogReader(Protocol):
    """Reads one task's output line by line, in bounded memory."""

    started: bool
    """Whether start-up is over. Until then `start_timeout` applies, afterwards `stall_timeout`."""
    last_step: Step | None
    """A new object for each line that reports one."""

    @property
    def progress(self) -> int | None:
        """Grows with each line that shows the work advancing. None if any output does."""

    @property
    def last_lines(self) -> tuple[str, ...]: ...

    def feed(self, line: str) -> LogLevel: ...

    def skippable(self, data: bytes, start: int) -> int:
        """The end of the whole lines, from `start` on, that can tell it nothing once it has read those after them."""

    def alarm(self) -> Failure | None:
        """A failure that the output proves, even if the process lives on."""

    def check_finished(self) -> Failure | None:
        """What is wrong with the output of a main task that has exited with 0, judged by itself."""

    def explain_exit(self, exit_code: int | None) -> Failure | None:
        """What is wrong with a service that has ended, or a main task that failed. It may have left no exit code."""

    def explain_silence(self, seconds: float) -> Failure: ...


def step_in(line: str, reader: LogReader) -> Step | None:
    """Feeds the reader, and returns the step that this line reports."""
    before = reader.last_step
    reader.feed(line)
    return None if reader.last_step is before else reader.last_step


class Workload(ABC):
    """What runs on the nodes. It does no I/O there: it describes, and the supervisor acts."""

    def __init__(self, settings: Settings, gpus: int) -> None:
        """`gpus` is how many a worker's node has."""
        self.name = settings.job.workload

    @property
    @abstractmethod
    def summary(self) -> str:
        """One line for the user: what will run."""

    @property
    @abstractmethod
    def settings(self) -> Mapping[str, Any]:
        """What it runs with, defaults filled in, for the record."""

    @property
    @abstractmethod
    def slots(self) -> Sequence[Slot]:
        """The first slot's task is the one whose output is shown."""

    @property
    def uploads(self) -> Sequence[str]:
        """Files of this computer that it needs on the nodes, as LOCAL:REMOTE."""
        return ()

    def check(self) -> None:  # noqa: B027
        """Refuses what a new job could not run. A job on record is read without it."""

    @abstractmethod
    def preparation(self) -> Preparation: ...

    def fit(self, nodes: Sequence[NodeFacts]) -> None:  # noqa: B027
        """Settle what depends on the machines, before the first attempt."""

    def avoid(self, failure: Failure) -> str | None:
        """Change its settings so that the next attempt may not fail in this way, and say how. None if it cannot."""
        return None

    @abstractmethod
    def tasks(self, placements: Sequence[Placement]) -> list[Task]:
        """One task for each seat, in order."""

    @abstractmethod
    def reader(self, task: str) -> LogReader: ...

    @abstractmethod
    def rates(self, readers: Mapping[str, Any]) -> Rates | Failure:
        """What the readers of the main tasks add up to, once all have exited with 0."""
