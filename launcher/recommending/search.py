"""From the trials so far to an estimate for every shape, and to the next trial. It does no I/O."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from launcher.recommending.ranges import Range, measured_range
from launcher.recommending.shapes import Family, Outcome, Setback, Shape, TrialRate

if TYPE_CHECKING:
    from launcher.recommending.model import Model

WORTH_A_TRIAL = 0.02
"""A shape is tried only if it could beat the best one so far by more than this share."""
SCOUT_SHARE = 0.25
"""Before a large trial comes one with at most this share of its nodes, which may show that it cannot win."""
MEMORY_RETRY_FACTOR = 4
"""A sharded model fits on more workers, so a type that runs out of memory gets one more trial, this much larger."""
FIRST_TRIAL_SECONDS = 300
"""What a trial is expected to take, until one has run."""
TEARDOWN_SECONDS = 90
"""The money for this long is held back, to stop a trial, download its logs and terminate its nodes."""


class Goal(NamedTuple):
    work: float | None = None
    """Without it, shapes are compared by a million units, with no start-up."""
    deadline_hours: float | None = None


class Estimate(NamedTuple):
    """What the whole work takes on one shape."""

    shape: Shape
    measured: bool
    throughput: Range
    hours: Range
    cost: Range | None
    startup_seconds: float


@dataclass(frozen=True, eq=False)
class Search:
    shapes: Sequence[Shape]
    """Those that may be recommended."""
    triable: Sequence[Shape]
    """Those that may have a trial. Some may be there only to predict larger ones from."""
    outcomes: Mapping[Shape, Outcome]
    goal: Goal
    teardown_seconds: float = TEARDOWN_SECONDS

    @cached_property
    def measurements(self) -> dict[Shape, TrialRate]:
        return {shape: outcome for shape, outcome in self.outcomes.items() if isinstance(outcome, TrialRate)}

    @cached_property
    def _setbacks(self) -> dict[Shape, Setback]:
        return {shape: outcome for shape, outcome in self.outcomes.items() if isinstance(outcome, Setback)}

    @cached_property
    def models(self) -> dict[Family, "Model"]:
        from launcher.recommending.model import Model  # NumPy loads slowly.

        families = dict.fromkeys(shape.family for shape in self.measurements)
        return {family: Model(self._measured_in(family)) for family in families}

    @cached_property
    def estimates(self) -> list[Estimate]:
        """Those of the shapes that can run and are measured or predicted. The best is first, and late ones last."""
        estimates = filter(None, map(self._estimate, self.shapes))
        return sorted(estimates, key=lambda estimate: (self.is_late(estimate.hours.value), _score(estimate).value))

    @property
    def in_time(self) -> list[Estimate]:
        return [estimate for estimate in self.estimates if not self.is_late(estimate.hours.value)]

    def is_late(self, hours: float) -> bool:
        return hours > (self.goal.deadline_hours or math.inf)

    def why_ruled_out(self, shape: Shape) -> str | None:
        """Return why the shape cannot run, by its own trial or by that of another shape."""
        if shape in self.outcomes:
            return self._setbacks[shape].reason if shape in self._setbacks else None
        return self._why_out_of_memory(shape) or self._why_like_a_failure(shape)

    def trial_seconds(self, shape: Shape) -> float:
        """Return how long the shape's trial is expected to take: as long as the longest like it."""
        trials = self._measured_in(shape.family) or self.measurements
        return max((trial.seconds for trial in trials.values()), default=FIRST_TRIAL_SECONDS)

    def trial_price(self, shape: Shape) -> float:
        return (shape.hourly_cost or 0) * self.trial_seconds(shape) / 3600

    def budget_needed(self, shape: Shape) -> float:
        return self.trial_price(shape) + (shape.hourly_cost or 0) * self.teardown_seconds / 3600

    def next_trials(self, budget: float = math.inf) -> list[Shape]:
        """Return the first trials that are due, or else the one that could change the answer most, or else none."""
        untried = filter(self._is_open, self.triable)
        possible = sorted((shape for shape in untried if self.budget_needed(shape) <= budget), key=_size)
        if first := self._first_trials(possible):
            return first
        trials = (self._step_towards(target, possible) for target in self._open_questions())
        trial = next(filter(None, trials), None) or self._second_size(possible)
        return [trial] if trial else []

    def _first_trials(self, possible: Sequence[Shape]) -> list[Shape]:
        """Return a trial for each family that has no rate yet, the cheapest first."""
        first: dict[Family, Shape] = {}
        for shape in possible:
            if shape.family in self.models:
                continue
            workers = max((small.num_workers for small in self._too_small(shape.worker_type)), default=0)
            chosen = first.setdefault(shape.family, shape)
            if chosen.num_workers < shape.num_workers <= MEMORY_RETRY_FACTOR * workers:
                first[shape.family] = shape
        return list(first.values())

    def _open_questions(self) -> Iterator[Shape]:
        """Yield the untried shapes that could be the answer, the most promising first."""
        proven = [_score(estimate).value for estimate in self.in_time if estimate.shape in self.outcomes]
        to_beat = min(proven, default=math.inf) * (1 - WORTH_A_TRIAL)
        untried = [shape for shape in self.shapes if self._is_open(shape) and shape.family in self.models]
        for case in sorted(map(self._best_case, untried), key=lambda case: _score(case).value):
            if _score(case).value < to_beat and not self.is_late(case.hours.value):
                yield case.shape
        if self.in_time and self.in_time[0].shape not in self.outcomes:
            yield self.in_time[0].shape

    def _best_case(self, shape: Shape) -> Estimate:
        """Return the shape at the top of its range, but no faster than perfect scaling from a smaller trial."""
        model, trials = self.models[shape.family], self._measured_in(shape.family)
        perfect = {
            tried: measured_range(trial).value * shape.num_workers / tried.num_workers
            for tried, trial in trials.items()
        }
        if model.fits:
            rate = min([model.predict(shape).high, *(rate for tried, rate in perfect.items() if shape.extends(tried))])
        else:
            rate = max(perfect.values())
        return self._at_rate(shape, Range(rate, rate, rate))

    def _step_towards(self, target: Shape, possible: Sequence[Shape]) -> Shape | None:
        """Return a much smaller trial that says more about the target, or the target, or the nearest that may run."""
        model = self.models[target.family]
        if not model.fits:
            return target if target in possible else None
        known = min(map(target.doublings_from, model.tried))
        nearer = [shape for shape in possible if shape.family == target.family and target.doublings_from(shape) < known]
        scouts = [shape for shape in nearer if shape.nodes <= SCOUT_SHARE * target.nodes]
        return min(scouts or nearer, key=target.doublings_from, default=None)

    def _second_size(self, possible: Sequence[Shape]) -> Shape | None:
        """Return a small second trial for the winner's family, whose scaling would otherwise only be assumed."""
        if not self.in_time:
            return None
        first, *others = self.models[self.in_time[0].shape.family].tried
        near = (shape for shape in possible if shape.family == first.family and shape.doublings_from(first) <= 2)
        return None if others else next(near, None)

    def _is_open(self, shape: Shape) -> bool:
        return shape not in self.outcomes and not self.why_ruled_out(shape)

    def _why_out_of_memory(self, shape: Shape) -> str | None:
        too_small = self._too_small(shape.worker_type)
        for tried in too_small:
            if shape.num_workers <= tried.num_workers:
                return f"On {tried}: {self._setbacks[tried].reason}"
        if len(too_small) > 1 and not any(tried.worker_type == shape.worker_type for tried in self.measurements):
            sizes = " and ".join(str(tried.num_workers) for tried in too_small)
            return f"It ran out of memory on {sizes} workers. If a sharded model needs more, list only those sizes."
        return None

    def _why_like_a_failure(self, shape: Shape) -> str | None:
        """Return the failure of a smaller shape, unless a larger one has run. One accident is forgiven."""
        if any(tried.extends(shape) for tried in self.measurements):
            return None
        too_small = self._too_small(shape.worker_type)
        failed = [tried for tried in self._setbacks if shape.extends(tried) and tried not in too_small]
        if not failed or [self._setbacks[tried].cause for tried in failed] == ["accident"]:
            return None
        return f"On {failed[-1]}: {self._setbacks[failed[-1]].reason}"

    def _too_small(self, worker_type: str | None) -> list[Shape]:
        """Return the shapes of this type that ran out of memory, unless one with no more workers did not."""
        fitted = [shape.num_workers for shape in self.measurements if shape.worker_type == worker_type]
        out_of_memory = [shape for shape, setback in self._setbacks.items() if setback.cause == "memory"]
        fewest = min(fitted, default=math.inf)
        return [shape for shape in out_of_memory if shape.worker_type == worker_type and shape.num_workers < fewest]

    def _measured_in(self, family: Family) -> dict[Shape, TrialRate]:
        return {shape: trial for shape, trial in self.measurements.items() if shape.family == family}

    def _estimate(self, shape: Shape) -> Estimate | None:
        model, own = self.models.get(shape.family), self.measurements.get(shape)
        if not model or self.why_ruled_out(shape) or not (own or model.fits):
            return None
        return self._at_rate(shape, measured_range(own) if own else model.predict(shape))

    def _at_rate(self, shape: Shape, rate: Range) -> Estimate:
        # A trial that reuses nodes starts sooner than the real launch will.
        startup = max(trial.startup_seconds for trial in self._measured_in(shape.family).values())
        work, before = (self.goal.work, startup) if self.goal.work else (1e6, 0)
        hours = Range(*((before + work / bound) / 3600 for bound in (rate.value, rate.high, rate.low)))
        has_prices = any(other.hourly_cost for other in self.shapes)
        cost = Range(*(bound * (shape.hourly_cost or 0) for bound in hours)) if has_prices else None
        own = self.measurements.get(shape)
        return Estimate(shape, bool(own and not own.sustained), rate, hours, cost, startup)


def _score(estimate: Estimate) -> Range:
    """Return what is to be made small."""
    return estimate.cost or estimate.hours


def _size(shape: Shape) -> tuple[float, int]:
    return shape.hourly_cost or 0, shape.nodes
