"""Reduce a node's samples to the few figures that findings rest on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

from launcher.state.result import GpuUsage, NodeUsage, TaskUsage
from launcher.telemetry.gpu_tools import Gpu
from launcher.telemetry.samples import Sample

BACKLOG_BYTES = 16 * 1024


def node_usage(samples: Sequence[Sample], timed: Sequence[Sample], gpus: Collection[int]) -> NodeUsage:
    """Summarize the samples of the `timed` steps if there are any, or else all. Only the numbered `gpus` count."""
    chosen = timed or samples
    readings = [gpu for sample in chosen for gpu in sample.gpu_readings if gpu.number in gpus]
    if not readings:  # A costly tool may not have been asked during a short job's steps.
        latest = next((sample.gpu_readings for sample in reversed(samples) if sample.gpu_readings), [])
        readings = [gpu for gpu in latest if gpu.number in gpus]
    queues = [sample.unsent for sample in chosen if sample.unsent is not None]
    return NodeUsage(
        samples=len(chosen),
        cpu_percent=_mean(sample.cpu_percent for sample in chosen),
        peak_memory_mib=_peak(sample.memory_used_mib for sample in chosen),
        received_mbit=_mean(sample.received_mbit for sample in chosen),
        sent_mbit=_mean(sample.sent_mbit for sample in chosen),
        gpus=gpu_usage(readings),
        tasks=_task_usage(chosen),
        queue_samples=len(queues),
        unsent=_shares([[peer for peer, count in queue.items() if count >= BACKLOG_BYTES] for queue in queues]),
        unread=_mean(sample.unread >= BACKLOG_BYTES for sample in chosen if sample.unread is not None) or 0,
        is_timed=bool(timed),
    )


def gpu_usage(readings: Iterable[Gpu]) -> list[GpuUsage]:
    """Summarize the readings of each GPU."""
    by_number = defaultdict(list)
    for gpu in readings:
        by_number[gpu.number].append(gpu)
    return [
        GpuUsage(
            number=number,
            samples=len(own),
            peak_temperature=_peak(gpu.temperature for gpu in own),
            peak_memory_mib=_peak(gpu.memory_used_mib for gpu in own),
            utilisation=_mean(gpu.utilisation for gpu in own),
            power_w=_mean(gpu.power_w for gpu in own),
            clock_mhz=_mean(gpu.clock_mhz for gpu in own),
            max_clock_mhz=_peak(gpu.max_clock_mhz for gpu in own),
            throttling=_shares([gpu.throttling for gpu in own]),
        )
        for number, own in by_number.items()
    ]


def _task_usage(samples: Sequence[Sample]) -> dict[str, TaskUsage]:
    by_name = defaultdict(list)
    for sample in samples:
        for name, task in sample.tasks.items():
            by_name[name].append(task)
    return {
        name: TaskUsage(
            samples=len(own),
            running=_mean(task.running for task in own) or 0,
            waiting=_mean(task.waiting for task in own) or 0,
            stopped=_mean(task.stopped for task in own) or 0,
        )
        for name, own in by_name.items()
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 3) if known else None


def _peak(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _shares(samples: Sequence[Sequence[str]]) -> dict[str, float]:
    counts = Counter(name for names in samples for name in names)
    return {name: round(count / len(samples), 3) for name, count in counts.items()}
