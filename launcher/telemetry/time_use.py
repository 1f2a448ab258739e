"""Sum up how a job's ranks spent their time, in the few figures that a report compares between jobs."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from typing_extensions import TypedDict

from launcher.telemetry.links import backlogs, suspects
from launcher.telemetry.nodes import SampledNode, is_crowded, machines
from launcher.telemetry.ranks import sampled_ranks, slowest_rank

FULL_MEMORY = 0.95


class TimeUse(TypedDict):
    """Shares of the timed steps, as in SampledRank. They are means over the ranks other than the `slowest`."""

    stacks: int
    input: float
    own: float
    peers: float
    running: float
    waiting: float
    gpu_idle: float | None
    slowest: str | None
    lag: float
    input_lag: float
    """How long the others waited for the slowest rank's input. `lag` is how long they did for another reason."""
    compute: float | None
    """The slowest rank's step without communication, if the workload has timed that."""
    queued: float
    """How often the busiest link had a backlog."""
    slow_link: str | None
    """The one node that was on all links with a backlog."""
    is_crowded: bool
    may_contend: bool
    """Whether workers shared a machine, or one had no memory left."""


def time_use(nodes: Sequence[SampledNode]) -> TimeUse | None:
    """Return None if no worker was sampled often enough."""
    if not (ranks := sampled_ranks(nodes)):
        return None
    lag = slowest_rank(nodes)
    typical = [rank for rank in ranks if not lag or rank.task != lag.task] or ranks
    stacked = [rank for rank in typical if rank.stacks]
    idle = [rank.gpu_idle for rank in typical if rank.gpu_idle is not None]
    computes = [rank.compute for rank in ranks if rank.compute]
    queued = backlogs(nodes)
    ends = suspects(nodes, queued)
    is_shared = any(sum(len(node.tasks("worker")) for node in machine) > 1 for machine in machines(nodes))
    return TimeUse(
        stacks=sum(rank.stacks for rank in stacked),
        input=_mean(rank.input for rank in stacked),
        own=_mean(rank.own for rank in stacked),
        peers=_mean(rank.peers for rank in stacked),
        running=_mean(rank.running for rank in typical),
        waiting=_mean(rank.waiting for rank in typical),
        gpu_idle=_mean(idle) if idle else None,
        slowest=lag.task if lag else None,
        lag=round(lag.share, 3) if lag and not lag.is_input else 0,
        input_lag=round(lag.share, 3) if lag and lag.is_input else 0,
        compute=round(min(max(computes), 1), 3) if computes else None,
        queued=round(max(queued.values(), default=0), 3),
        slow_link=ends.pop() if len(ends) == 1 else None,
        is_crowded=any(map(is_crowded, machines(nodes))),
        may_contend=is_shared or any(map(_has_full_memory, nodes)),
    )


def _has_full_memory(node: SampledNode) -> bool:
    return (node.usage["peak_memory_mib"] or 0) >= FULL_MEMORY * node.hardware.get("memory_mib", float("inf"))


def _mean(values: Iterable[float]) -> float:
    return round(fmean(list(values) or [0]), 3)
