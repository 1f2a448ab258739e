"""How each rank spent the timed steps, and which rank the others waited for."""

import math
from collections.abc import Iterator, Sequence
from statistics import median
from typing import NamedTuple

from launcher.state.result import GpuUsage, RankUsage
from launcher.telemetry.nodes import FEWEST_SAMPLES, SampledNode, is_crowded, machines

FEWEST_STACKS = 30
SMALLEST_LAG = 0.1


class SampledRank(NamedTuple):
    """All figures are shares of the timed steps, except that a rank's threads may add up to more than one."""

    task: str
    stacks: int
    """How many stack samples the next three figures rest on. Without enough, they are all 0."""
    input: float
    own: float
    peers: float
    running: float
    waiting: float
    stopped: float
    gpu_idle: float | None
    clock: float | None
    """That of its GPU, as a share of the maximum, if the GPU was at work."""
    compute: float | None


class Lag(NamedTuple):
    """A rank that the others wait for, and the share of their time that they do."""

    task: str
    share: float
    is_input: bool
    evidence: str


def sampled_ranks(nodes: Sequence[SampledNode]) -> list[SampledRank]:
    """Return the workers' ranks. A worker without stack samples counts as one."""
    ranks = []
    for node in nodes:
        gpus = [gpu for gpu in node.usage["gpus"] if gpu["samples"] >= FEWEST_SAMPLES]
        for name, task in node.tasks("worker").items():
            own = [rank for rank in node.usage.get("ranks", []) if rank["task"] == name]
            own = [rank for rank in own if rank["samples"] >= FEWEST_STACKS]
            own = own or [RankUsage(task=name, samples=0, input=0, peers=0, own=0)]
            for index, rank in enumerate(own):
                idle, clock = _gpu_shares(gpus[index : index + 1] if len(gpus) == len(own) else gpus)
                # A GPU works ahead of its rank's Python, which delays it only while it is idle.
                limit = 1 if idle is None else idle
                waits_for_input = min(rank["input"], limit)
                ranks.append(
                    SampledRank(
                        task=name,
                        stacks=rank["samples"],
                        input=waits_for_input,
                        own=min(rank["own"], limit - waits_for_input),
                        peers=rank["peers"],
                        running=task["running"] / len(own),
                        waiting=task["waiting"] / len(own),
                        stopped=task["stopped"],
                        gpu_idle=idle,
                        clock=clock,
                        compute=node.compute,
                    )
                )
    return ranks


def _gpu_shares(gpus: Sequence[GpuUsage]) -> tuple[float | None, float | None]:
    busy = [percent / 100 for gpu in gpus if (percent := gpu["utilisation"]) is not None]
    clocks = [now / most for gpu in gpus if (now := gpu["clock_mhz"]) and (most := gpu["max_clock_mhz"])]
    if not busy:
        return None, None
    return 1 - sum(busy) / len(busy), min(clocks) if clocks and min(busy) >= 0.5 else None


def core_wait(running: float, waiting: float, gpu_idle: float | None, threads: float = 1) -> float:
    """Return the share of its time that a rank lost waiting for cores, if that many `threads` work at once."""
    share = waiting / max(running + waiting, threads, 1)
    return share if gpu_idle is None else min(share, gpu_idle)


def stack_noise(*counts: float) -> float:
    """Return the largest standard error of a sum or difference of shares, each from that many samples."""
    return math.sqrt(sum(0.25 / count for count in counts))


def slowest_rank(nodes: Sequence[SampledNode]) -> Lag | None:
    """Return the rank that the others wait for. On a crowded machine they all wait, and differ only by chance."""
    ranks = sampled_ranks([node for machine in machines(nodes) if not is_crowded(machine) for node in machine])
    return max(_lags(ranks), key=lambda lag: lag.share, default=None)


def _lags(ranks: Sequence[SampledRank]) -> Iterator[Lag]:
    stacked = [rank for rank in ranks if rank.stacks]
    if len(stacked) > 1:
        fewest = min(rank.stacks for rank in stacked)
        # The more ranks there are, the further the most extreme one strays by chance.
        chance = (1.5 + math.sqrt(2 * math.log(len(stacked)))) * stack_noise(fewest, fewest * (len(stacked) - 1))
        inputs, own = [(rank, rank.input) for rank in stacked], [(rank, rank.own) for rank in stacked]
        has_siblings = len({rank.task for rank in stacked}) < len(stacked)
        who, rest = ("one of its ranks", "the other ranks") if has_siblings else ("it", "the other workers")
        yield from _outlier(inputs, f"{who} waited for input {{}} of the time, {rest} {{}}", chance, is_input=True)
        # The others' wait for their input also leaves them less time in their own code, which is no lag of this rank.
        busy = [(rank, rank.own + rank.input) for rank in stacked]
        excess = {lag.task: lag.share for lag in _outlier(busy, "", chance)}
        for lag in _outlier(own, f"{who} spent {{}} of the time in its own code, {rest} {{}}", chance):
            if lag.task in excess:
                yield lag._replace(share=min(lag.share, excess[lag.task]))
    waits = [(rank, core_wait(rank.running, rank.waiting, rank.gpu_idle)) for rank in ranks]
    cause = "Something else is using its CPU, or it has a quota"
    yield from _outlier(waits, f"it waited for a core up to {{}} of the time, the other workers {{}}. {cause}", 0.15)
    stops = [(rank, rank.stopped) for rank in ranks]
    yield from _outlier(stops, "a signal had it stopped {} of the time, the other workers {}", 0.25)
    computes = [(rank, min(rank.compute, 1)) for rank in ranks if rank.compute]
    yield from _outlier(computes, "its compute alone takes {} of a step, the other workers' {}", 0.2)
    clocks = [(rank, 1 - rank.clock) for rank in ranks if rank.clock]
    yield from _outlier(clocks, "its GPU's clock was {} below the maximum, the other workers' {}", 0.2)


def _outlier(
    shares: Sequence[tuple[SampledRank, float]], evidence: str, least: float, *, is_input: bool = False
) -> Iterator[Lag]:
    """Yield the rank with the highest share, if that exceeds the median of the others' by at least `least`."""
    if len(shares) > 1:
        *others, (rank, share) = sorted(shares, key=lambda pair: pair[1])
        usual = median(other for _, other in others)
        if share - usual >= max(least, SMALLEST_LAG):
            yield Lag(rank.task, share - usual, is_input, evidence.format(f"{share:.0%}", f"{usual:.0%}"))
