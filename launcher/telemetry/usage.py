"""Reduce a node's samples to the few figures that findings rest on."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean

from launcher.state.result import GpuUsage, NodeUsage, RankUsage, TaskUsage
from launcher.telemetry.gpu_tools import Gpu
from launcher.telemetry.samples import Sample


def node_usage(samples: Sequence[Sample], steps: tuple[float, float], gpus: Collection[int]) -> NodeUsage:
    """Summarize the samples between the times of the first and last of the `steps`, or all if there are none.

    Only the numbered `gpus` count.
    """
    # The first sample of the steps covers the time before them.
    timed = [sample for sample in samples if steps[0] <= sample.time <= steps[1]][1:]
    chosen = timed or samples
    readings = [gpu for sample in chosen for gpu in sample.gpu_readings if gpu.number in gpus]
    if not readings:  # A costly tool may not have been asked during a short job's steps.
        latest = next((sample.gpu_readings for sample in reversed(samples) if sample.gpu_readings), [])
        readings = [gpu for gpu in latest if gpu.number in gpus]
    queues = [sample.queues for sample in chosen if sample.queues]
    polls = sum(queue.polls for queue in queues)
    unsent = sum((Counter(queue.unsent) for queue in queues), Counter[str]())
    return NodeUsage(
        samples=len(chosen),
        cpu_percent=_mean(sample.cpu_percent for sample in chosen),
        peak_memory_mib=_peak(sample.memory_used_mib for sample in chosen),
        received_mbit=_mean(sample.received_mbit for sample in chosen),
        sent_mbit=_mean(sample.sent_mbit for sample in chosen),
        gpus=gpu_usage(readings),
        tasks=_task_usage(chosen),
        ranks=_rank_usage(samples, steps),
        queue_samples=polls,
        unsent={peer: round(count / max(polls, 1), 3) for peer, count in unsent.items()},
        unread=round(sum(queue.unread for queue in queues) / max(polls, 1), 3),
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


def _rank_usage(samples: Sequence[Sample], steps: tuple[float, float]) -> list[RankUsage]:
    phases: dict[tuple[str, int], str] = defaultdict(str)
    for sample in samples:
        for recording in sample.stacks:
            phases[recording.task, recording.index] += recording.between(*steps)
    return [
        RankUsage(
            task=task,
            samples=len(letters),
            input=round(letters.count("i") / len(letters), 3),
            peers=round(letters.count("p") / len(letters), 3),
            own=round(letters.count("o") / len(letters), 3),
        )
        for (task, _), letters in phases.items()
        if letters
    ]


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(fmean(known), 3) if known else None


def _peak(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _shares(samples: Sequence[Sequence[str]]) -> dict[str, float]:
    counts = Counter(name for names in samples for name in names)
    return {name: round(count / len(samples), 3) for name, count in counts.items()}
