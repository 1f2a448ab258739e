"""The clusters to choose from, and what their trials have shown."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from launcher.types import plural


class Family(NamedTuple):
    """Shapes that differ only in how many nodes they have, so that one model describes them all."""

    worker_type: str | None
    ps_type: str | None
    has_ps: bool

    def __str__(self) -> str:
        return (self.worker_type or "workers") + (f" with {self.ps_type or 'some'} ps" if self.has_ps else "")


@dataclass(frozen=True)
class Shape:
    """A cluster. The types are None where the provider has none, and `ps_type` also if the ps have no own nodes."""

    worker_type: str | None
    num_workers: int
    num_ps: int = 0
    ps_type: str | None = None
    colocate_ps: bool = False
    hourly_cost: float | None = field(default=None, compare=False)

    @property
    def family(self) -> Family:
        return Family(self.worker_type, self.ps_type, bool(self.num_ps))

    @property
    def nodes(self) -> int:
        return self.num_workers + (0 if self.colocate_ps else self.num_ps)

    @property
    def traffic(self) -> float:
        """How many copies of the gradients the busiest link carries in a step, up to a constant factor."""
        if not self.num_ps:  # An all-reduce.
            return (self.num_workers - 1) / self.num_workers
        return (self.num_workers - self.colocate_ps) / self.num_ps

    def doublings_from(self, other: "Shape") -> float:
        workers, ps = self.num_workers / other.num_workers, max(self.num_ps, 1) / max(other.num_ps, 1)
        return abs(math.log2(workers)) + abs(math.log2(ps))

    def extends(self, other: "Shape") -> bool:
        """Return whether this is the other shape, or that with more nodes and no less traffic on a link."""
        is_larger = self.num_workers >= other.num_workers and self.num_ps >= other.num_ps
        return self.family == other.family and is_larger and self.traffic >= other.traffic

    def __str__(self) -> str:
        workers = f"{self.num_workers} x {self.worker_type}" if self.worker_type else plural(self.num_workers, "worker")
        ps = f"{self.num_ps} x {self.ps_type}" if self.ps_type else self.num_ps
        return f"{workers} + {ps} ps" if self.num_ps else workers


class TrialRate(NamedTuple):
    """A trial that gave a rate."""

    throughput: float
    error: float = 0
    """The standard error of that figure, as a share of it."""
    startup_seconds: float = 0
    seconds: float = 0
    """How long the whole trial took."""
    sustained: float | None = None
    """The throughput that the network allows in the long run, if the trial was faster on burst bandwidth."""


class Setback(NamedTuple):
    """A trial that gave no rate."""

    reason: str
    cause: Literal["lasting", "memory", "accident"] = "lasting"
    """An accident, such as a lost node, says nothing about other shapes."""


Outcome = TrialRate | Setback
