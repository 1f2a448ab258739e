"""From the trials so far to an estimate for every shape, and to the next trial. It does no I/O."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from launcher.recommending.model import Model, Range, measured_range
from launcher.recommending.shapes import Family, Measurement, Outcome, Setback, Shape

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
    def measurements(self) -> dict[Shape, Measurement]:
        return {shape: outcome for shape, outcome in self.outcomes.items() if isinstance(outcome, Measurement)}

    @cached_property
    def models(self) -> dict[Family, Model]:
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
            own = self.outcomes[shape]
            return own.reason if isinstance(own, Setback) else None
        too_small = self._too_small(shape.worker_type)
        has_fitted = any(tried.worker_type == shape.worker_type for tried in self.measurements)
        for tried, setback in self.outcomes.items():
            if not isinstance(setback, Setback):
                continue
            if tried in too_small:
                is_affected = shape.num_workers <= tried.num_workers or (len(too_small) > 1 and not has_fitted)
            else:
                is_affected = shape.contains(tried) and not any(other.contains(shape) for other in self.measurements)
            if is_affected:
                return f"On {tried}: {setback.reason}"
        return None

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
        untried = [shape for shape in self.triable if shape not in self.outcomes and not self.why_ruled_out(shape)]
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
        best_cases = [self._best_case(estimate) for estimate in self.estimates if estimate.shape not in self.outcomes]
        for case in sorted(best_cases, key=lambda case: _score(case).low):
            if _score(case).low < to_beat and not self.is_late(case.hours.low):
                yield case.shape
        if self.in_time and self.in_time[0].shape not in self.outcomes:
            yield self.in_time[0].shape
        # Without a model, only a shape's own trial tells anything about it.
        unfit = [family for family, model in self.models.items() if not model.fits]
        for shape in sorted(self.shapes, key=_size):
            if shape.family in unfit and shape not in self.outcomes and not self.why_ruled_out(shape):
                yield shape

    def _best_case(self, estimate: Estimate) -> Estimate:
        """Return the estimate with no more hope than perfect scaling from a smaller trial gives."""
        shape, perfect = estimate.shape, []
        for tried, trial in self.measurements.items():
            if shape.contains(tried) and shape.traffic >= tried.traffic:
                perfect.append(measured_range(trial).value * shape.num_workers / tried.num_workers)
        return self._at_rate(shape, estimate.throughput._replace(high=min([estimate.throughput.high, *perfect])))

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
        """Return a second trial for the winner's family, whose scaling would otherwise only be assumed."""
        if not self.in_time or len(self.models[family := self.in_time[0].shape.family].tried) > 1:
            return None
        return next((shape for shape in possible if shape.family == family), None)

    def _too_small(self, worker_type: str | None) -> list[Shape]:
        """Return the shapes of this type that ran out of memory, unless one with no more workers did not."""
        fitted = [shape.num_workers for shape in self.measurements if shape.worker_type == worker_type]
        return [
            shape
            for shape, outcome in self.outcomes.items()
            if isinstance(outcome, Setback) and outcome.is_out_of_memory
            if shape.worker_type == worker_type and shape.num_workers < min(fitted, default=math.inf)
        ]

    def _measured_in(self, family: Family) -> dict[Shape, Measurement]:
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
