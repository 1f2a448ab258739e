"""The cost meter of jobs and sweeps. Amounts are in US dollars, and times are Unix times."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from launcher.state.result import JobResult
from launcher.types import Node


class Charge(NamedTuple):
    """A price per hour, and the time up to which it has been counted."""

    hourly_cost: float
    counted: float

    @classmethod
    def of(cls, node: Node, counted: float) -> "Charge":
        """Return a node's charge. The time before the node was launched costs nothing."""
        return cls(node.hourly_cost or 0, max(counted, node.launched.timestamp()))


def accrued(charges: Iterable[Charge], until: float, *, max_seconds: float = math.inf) -> float:
    """Return what the charges have added since they were counted, each for at most `max_seconds`."""
    return sum(price * min(max(until - counted, 0), max_seconds) for price, counted in charges) / 3600


def metered(result: JobResult, until: datetime, nodes: Sequence[Node] | None = None) -> JobResult:
    """Return the result with its time and cost carried forward, for `nodes` or else at its recorded price."""
    started = datetime.fromisoformat(str(result.started)).timestamp()
    counted = started + (result.seconds or 0)
    end = max(until.timestamp(), counted)
    result = replace(result, seconds=round(end - started, 2))
    if result.hourly_cost is None:
        return replace(result, cost=None, costs={})
    charges = [Charge(result.hourly_cost, counted)] if nodes is None else [Charge.of(node, counted) for node in nodes]
    added, costs = accrued(charges, end), dict(result.costs)
    if result.activity:
        costs[result.activity] = round(costs.get(result.activity, 0) + added, 6)
    return replace(result, cost=round((result.cost or 0) + added, 6), costs=costs)


def with_redone(result: JobResult, seconds: float) -> JobResult:
    """Return the result with the cost of that much training counted as redone work."""
    training, redone = result.costs.get("training", 0), result.costs.get("redone", 0)
    moved = min((result.hourly_cost or 0) * seconds / 3600, training)
    costs = {**result.costs, "training": round(training - moved, 6), "redone": round(redone + moved, 6)}
    return replace(result, costs=costs) if moved > 0 else result
