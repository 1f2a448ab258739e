"""A node's samples, reduced to the few figures that findings rest on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from launcher.telemetry.gpu_tools import Gpu
from launcher.telemetry.samples import Sample

BACKLOG_BYTES = 16 * 1024


@dataclass(frozen=True, kw_only=True)
class GpuUsage:
    """Means, but for the two peaks."""

    number: int
    samples: int
    peak_temperature: float | None
    peak_memory_mib: float | None = None
    utilisation: float | None = None
    power_w: float | None = None
    clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    throttling: dict[str, float] = field(default_factory=dict)
    """The share of the samples that gave each reason."""


@dataclass(frozen=True, kw_only=True)
class TaskUsage:
    samples: int
    running: float
    """In cores."""
    waiting: float
    """How many of its threads were waiting for a core, on average."""
    stopped: float
    """The share of the samples."""


@dataclass(frozen=True, kw_only=True)
class Usage:
    samples: int
    cpu_percent: float | None = None
    peak_memory_mib: float | None = None
    received_mbit: float | None = None
    sent_mbit: float | None = None
    gpus: list[GpuUsage] = field(default_factory=list)
    tasks: dict[str, TaskUsage] = field(default_factory=dict)
    queue_samples: int = 0
    unsent: dict[str, float] = field(default_factory=dict)
    """By peer, the share of the samples in which the network had yet to deliver data to it."""
    unread: float = 0
    """The share of the samples in which data had arrived that no task had read."""


def summarise(samples: Sequence[Sample], gpus: Sequence[int] | None = None) -> Usage:
    """`gpus` are the numbers of those that count; all unless given."""

    def values(name: str) -> list[Any]:
        return [sample[name] for sample in samples if name in sample]

    readings, tasks = defaultdict(list), defaultdict(list)
    for gpu in (gpu for each in values("gpus") for gpu in each if gpus is None or gpu.number in gpus):
        readings[gpu.number].append(gpu)
    for name, task in (item for each in values("tasks") for item in each.items()):
        tasks[name].append(task)
    backlogs = [[peer for peer, count in each.items() if count >= BACKLOG_BYTES] for each in values("unsent")]
    return Usage(
        samples=len(samples),
        cpu_percent=_mean(values("cpu_percent")),
        peak_memory_mib=_peak(values("memory_used_mib")),
        received_mbit=_mean(values("received_mbit")),
        sent_mbit=_mean(values("sent_mbit")),
        gpus=[_gpu_usage(each) for each in readings.values()],
        tasks={name: _task_usage(each) for name, each in tasks.items()},
        queue_samples=len(backlogs),
        unsent=_shares(backlogs),
        unread=_mean(count >= BACKLOG_BYTES for count in values("unread")) or 0,
    )


def _gpu_usage(readings: Sequence[Gpu]) -> GpuUsage:
    return GpuUsage(
        number=readings[0].number,
        samples=len(readings),
        peak_temperature=_peak(each.temperature for each in readings),
        peak_memory_mib=_peak(each.memory_used_mib for each in readings),
        utilisation=_mean(each.utilisation for each in readings),
        power_w=_mean(each.power_w for each in readings),
        clock_mhz=_mean(each.clock_mhz for each in readings),
        max_clock_mhz=_peak(each.max_clock_mhz for each in readings),
        throttling=_shares([each.throttling for each in readings]),
    )


def _task_usage(readings: Sequence[Mapping[str, float]]) -> TaskUsage:
    means = {name: _mean(each[name] for each in readings) or 0 for name in ("running", "waiting", "stopped")}
    return TaskUsage(samples=len(readings), **means)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 3) if known else None


def _peak(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _shares(samples: Sequence[Sequence[str]]) -> dict[str, float]:
    counts = Counter(name for each in samples for name in each)
    return {name: round(count / len(samples), 3) for name, count in counts.items()}
