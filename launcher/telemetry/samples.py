"""Parse what a node says of itself: its hardware, and the samples in its sampler's log."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from launcher.payload.sampler import BACKLOG_BYTES
from launcher.state.home import FORMAT
from launcher.state.result import Hardware
from launcher.telemetry.gpu_tools import Gpu, gpu_ids, parse_gpus


@dataclass(frozen=True)
class TaskSample:
    running: float
    waiting: float
    stopped: bool


@dataclass(frozen=True)
class QueueSample:
    """In how many `polls` data waited to be delivered to each peer, and in how many some waited to be read."""

    polls: int
    unsent: dict[str, int]
    unread: int


@dataclass(frozen=True)
class Recording:
    """One rank's stack samples over some seconds. payload/stack_samples.py explains the letters of `phases`."""

    task: str
    index: int
    """Its place among the node's ranks at that time, which a rank that starts again keeps."""
    since: float
    until: float
    phases: str

    def between(self, start: float, end: float) -> str:
        """Return the letters of that time. The samples have no times of their own, but come at an even rate."""
        rate = len(self.phases) / max(self.until - self.since, 0.001)
        first, last = (max(round((time - self.since) * rate), 0) for time in (start, end))
        return self.phases[first:last]


@dataclass(frozen=True)
class Sample:
    """A line of a sampler's log, as docs/formats.md describes it. A reading that was not taken is None or empty."""

    __pydantic_config__ = {"allow_inf_nan": False}  # noqa: RUF012

    time: float
    format: int = FORMAT
    cpu_percent: float | None = None
    memory_used_mib: int | float | None = None
    received_mbit: float | None = None
    sent_mbit: float | None = None
    gpus: str | None = None
    tasks: dict[str, TaskSample] = field(default_factory=dict)
    queues: QueueSample | None = None
    unsent: dict[str, int] | None = None
    unread: int | None = None
    stacks: list[Recording] = field(default_factory=list)
    logs: dict[str, list[tuple[float, int]]] = field(default_factory=dict)

    @cached_property
    def gpu_readings(self) -> list[Gpu]:
        return parse_gpus(self.gpus)

    def migrated(self) -> "Sample":
        """Return it with `queues`. Release 0.1.0 polled once for each sample, and stored the bytes."""
        if self.unsent is None:
            return self
        unsent = {peer: 1 for peer, count in self.unsent.items() if count >= BACKLOG_BYTES}
        return replace(self, queues=QueueSample(1, unsent, (self.unread or 0) >= BACKLOG_BYTES))

    def shifted(self, seconds: float) -> "Sample":
        """Return it by a clock that is ahead by that much."""
        stacks = [replace(one, since=one.since + seconds, until=one.until + seconds) for one in self.stacks]
        return replace(self, time=self.time + seconds, stacks=stacks)


def read_samples(path: Path) -> Iterator[Sample]:
    """Yield the valid samples of a log. One that is missing, or that a newer launcher wrote, has none."""
    with suppress(OSError), path.open("rb") as log:
        for line in log:
            try:
                sample = _validator().validate_json(line)
            except ValueError:  # The line was cut off, is a message of the sampler, or holds nonsense.
                continue
            if sample.format > FORMAT:
                return
            yield sample.migrated()


@cache
def _validator() -> Any:
    import pydantic  # It loads slowly, and exported pods do not have it.

    return pydantic.TypeAdapter(Sample)


def hardware(described: Mapping[str, Any], gpus_used: int) -> Hardware:
    """Return what a job's record keeps of what payload/hardware.py prints. It lists only the job's GPUs."""
    labels = {gpu.number: gpu for gpu in parse_gpus(described["gpu_names"])}
    gpus = _visible(parse_gpus(described["gpus"]), described["visible_gpus"], described["gpu_order"])[:gpus_used]
    return Hardware(
        machine=described["machine"],
        kernel=described["kernel"],
        cpu=described["cpu"],
        cores=described["cores"],
        memory_mib=described["memory_mib"],
        driver=next((labels.get(gpu.number, gpu).driver for gpu in gpus), None),
        gpus=[
            {
                "number": gpu.number,
                "uuid": gpu.uuid,
                "name": labels.get(gpu.number, gpu).name,
                "memory_mib": None if gpu.is_split else gpu.memory_mib,
            }
            for gpu in gpus
        ],
    )


def _visible(gpus: list[Gpu], variable: str | None, order: str | None) -> list[Gpu]:
    """Return the GPUs in the order in which a task sees them, or none if that cannot be told."""
    names = [str(gpu.number) for gpu in gpus] if variable is None else gpu_ids(variable)
    if order != "PCI_BUS_ID" and len({gpu.name for gpu in gpus}) > 1 and any(map(str.isdecimal, names)):
        return []
    return [gpu for name in names for gpu in gpus if name == str(gpu.number) or (gpu.uuid or "").startswith(name)]
