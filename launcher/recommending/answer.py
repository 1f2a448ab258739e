"""The evidence that a search has gathered, and the sentences that say what follows from it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from launcher.display.text import duration
from launcher.recommending.choices import Choices
from launcher.recommending.launch_command import LaunchCommand, launch_command
from launcher.recommending.outcomes import counts_batches, unit_of
from launcher.recommending.ranges import Range
from launcher.recommending.search import Estimate, Search
from launcher.recommending.shapes import Family, Shape
from launcher.recommending.spot import CHECKPOINT_MINUTES, HOURS_BETWEEN_INTERRUPTIONS, SpotOutlook
from launcher.settings.groups import Settings
from launcher.state.result import JobResult
from launcher.sweeps.runner import is_settled
from launcher.types import SHARED_UNITS, counted, dollars, plural

if TYPE_CHECKING:
    from launcher.recommending.model import Model

NOT_TRIED = "Not tried."
CONVERGENCE = (
    "This measures throughput only. More workers make a larger global batch, which can change how a model converges, "
    "and so how much work it needs."
)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    choices: Choices
    search: Search
    results: Mapping[Shape, JobResult]
    hopeless: str | None
    """Why the trials give no answer, whatever their rates."""
    next_trials: Sequence[Shape]
    """Those that are still due."""
    limit: str | None
    """The setting that keeps them from running, if one does."""
    spot: SpotOutlook | str | None
    spent: float

    @property
    def settings(self) -> Settings:
        return next(iter(self.choices.cells.values())).settings

    @property
    def is_dry_run(self) -> bool:
        return self.choices.expansion.options.dry_run

    @property
    def unit(self) -> str | None:
        return unit_of(self.results)

    @property
    def estimates(self) -> list[Estimate]:
        return [] if self.hopeless else self.search.estimates

    @property
    def models(self) -> Mapping[Family, "Model"]:
        return {} if self.hopeless else self.search.models

    @property
    def in_time(self) -> list[Estimate]:
        return [] if self.hopeless else self.search.in_time

    @property
    def fastest(self) -> Estimate | None:
        return min(self.estimates, key=lambda estimate: estimate.hours.value, default=None)

    @property
    def command(self) -> LaunchCommand | None:
        if not self.in_time:
            return None
        has_ps = any(cell.settings.run.num_ps is not None or shape.num_ps for shape, cell in self.choices.cells.items())
        return launch_command(self.in_time[0].shape, self.choices.launch_keywords, self.settings.job.env, has_ps=has_ps)

    @cached_property
    def unranked(self) -> dict[Shape, str]:
        """The shapes that have no estimate, each with the reason."""
        estimated = {estimate.shape for estimate in self.estimates}
        shapes = [shape for shape in dict.fromkeys([*self.choices.asked, *self.results]) if shape not in estimated]
        reasons = {shape: reason for shape in shapes if (reason := self._why_unranked(shape))}
        return reasons | self.choices.refused

    def _why_unranked(self, shape: Shape) -> str | None:
        if reason := self.search.why_ruled_out(shape):
            return reason
        if shape not in self.choices.asked:
            return None
        if shape in self.results:
            return "Its trial cannot be used."
        model = self.search.models.get(shape.family)
        if model and not model.fits:
            return "Not tried, and not predicted, because no model fits."
        return f"Not tried, because of {self.limit}." if self.limit else NOT_TRIED


def answer(evidence: Evidence) -> Iterator[str]:
    """Yield the sentences that come first."""
    search, fastest = evidence.search, evidence.fastest
    if evidence.is_dry_run:
        yield from _dry_run(evidence)
    if not fastest:
        if not evidence.is_dry_run:
            yield f"There is no recommendation. {evidence.hopeless or 'No trial has given a rate.'}"
        return
    work = f"{_amount(search.goal.work or 1e6)} {counted(evidence.unit)}"
    deadline = search.goal.deadline_hours and f" within {search.goal.deadline_hours:g} h"
    if not evidence.in_time:
        yield f"No shape with a known rate trains {work}{deadline}. The fastest is {_described(fastest)}."
        yield from _provisos(evidence)
        return
    best, *others = evidence.in_time
    startup = f"{duration(best.startup_seconds)} of start-up included" if search.goal.work else "without start-up"
    quality = "cheapest" if best.cost else "fastest"
    yield f"The {quality} way to train {work}{deadline or ''} is {_described(best, startup)}."
    if search.is_late(best.hours.high):
        yield "At the slow end of that range, it misses the deadline."
    if not best.measured:
        yield _why_unconfirmed(best, evidence)
    yield from _provisos(evidence)
    if best.cost and fastest is best:
        yield f"{best.shape} is also the fastest."
    if others:
        yield f"The runner-up{', and the fastest,' if fastest is others[0] else ''} is {_described(others[0])}."
    if fastest in others[1:]:
        yield f"The fastest is {_described(fastest)}."
    if evidence.spot:
        yield _spot(best, evidence.spot, evidence)


def describe_models(evidence: Evidence) -> list[str]:
    """Describe the models that have something to say: more than one trial, or a prediction."""
    predicting = {estimate.shape.family for estimate in evidence.estimates if estimate.shape not in evidence.results}
    return [
        _describe_model(family, model, evidence.unit)
        for family, model in evidence.models.items()
        if len(model.tried) > 1 or family in predicting
    ]


def notes(evidence: Evidence) -> Iterator[str]:
    """Yield what a reader must know to use the figures."""
    values = evidence.settings.values()
    if evidence.next_trials and not evidence.is_dry_run:
        yield _how_to_go_on(evidence)
    if any(result.status == "failed" and is_settled(result) for result in evidence.results.values()):
        yield "To run the failed trials again, add --retry_failed."
    if not all(map(is_settled, evidence.results.values())):
        yield "The same command tries again where the cloud or a node has failed."
    if not evidence.estimates:
        return
    yield CONVERGENCE
    yield "A range is meant to hold nine times in ten. The hours leave out pauses for evaluation and checkpoints."
    if not evidence.search.goal.work:
        yield "For the time and cost of the whole training, add --work."
    if values["metric"] and not values["metric_scope"]:
        yield "--metric is taken as the whole cluster's rate. If it is one worker's or device's, add --metric_scope."
    for shape, result in evidence.results.items():
        if result.trial and result.trial["stopped"] == "unsteady":
            yield f"The rate of {shape} did not become steady, so its range is wider."
        if (trial := evidence.search.measurements.get(shape)) and trial.sustained:
            yield (
                f"The trial of {shape} reached {figure(trial.throughput)} {evidence.unit or 'a second'} on burst "
                "bandwidth, which does not last. Its figures are predicted for the bandwidth that its nodes sustain."
            )
    if evidence.in_time and (winner := evidence.results.get(evidence.in_time[0].shape)):
        yield from (f"On {evidence.in_time[0].shape}: {finding.message}" for finding in winner.findings)


def figure(number: float) -> str:
    """Return a number with three significant digits, or with all those before its point."""
    return f"{number:,.{max(2 - math.floor(math.log10(number)), 0)}f}" if number > 0 else "0"


def money(amount: float) -> str:
    return f"${amount:,.0f}" if amount >= 100 else dollars(amount) if amount >= 0.01 else f"${figure(amount)}"


def hours_text(hours: Range) -> str:
    factor, unit = (1, "h") if hours.value >= 1 else (60, "min") if hours.value >= 1 / 60 else (3600, "s")
    value, low, high = (figure(bound * factor) for bound in hours)
    return f"{value} {unit} ({low} to {high})"


def cost_text(cost: Range) -> str:
    return f"{money(cost.value)} ({money(cost.low)} to {money(cost.high)})"


def basis(estimate: Estimate) -> str:
    return "measured" if estimate.measured else "predicted"


def _amount(work: float) -> str:
    for size, word in (1e12, "trillion"), (1e9, "billion"), (1e6, "million"):
        if work >= size:
            return f"{work / size:,g} {word}"
    return f"{work:,g}"


def _described(estimate: Estimate, detail: str = "") -> str:
    parts = [hours_text(estimate.hours) + (f" and {cost_text(estimate.cost)}" if estimate.cost else ""), detail]
    return f"{estimate.shape}: {', '.join(filter(None, parts))}, at a {basis(estimate)} rate"


def _priced(shape: Shape, search: Search) -> str:
    return f"{shape}, for about {dollars(price)}" if (price := search.trial_price(shape)) else str(shape)


def _provisos(evidence: Evidence) -> Iterator[str]:
    """Yield what could make the answer the wrong one."""
    if counts_batches(evidence.results):
        yield (
            "The trainer reports steps, and each device is taken to have its own batch in every step. So --work counts "
            "batches, not samples: your samples divided by those that one device takes in a step. With Hugging Face, "
            "that is the batch size per device times the gradient accumulation steps."
        )
    elif evidence.unit in SHARED_UNITS:
        yield "The work is counted in steps of the whole cluster, which assumes that the global batch stays the same."
    if evidence.next_trials:
        yield "The search is not finished, so this may change."
    elif evidence.unranked and not evidence.is_dry_run:
        yield f"This leaves out {plural(len(evidence.unranked), 'shape')}, for the reasons below."


def _dry_run(evidence: Evidence) -> Iterator[str]:
    search, trials = evidence.search, evidence.next_trials
    if not trials:
        yield "Nothing was changed, and no further trial is needed."
        return
    yield f"All checks passed. Nothing was changed. The {'next' if evidence.results else 'first'} trials would be:"
    for shape in trials:
        hourly = f" ({duration(search.trial_seconds(shape))} at {dollars(shape.hourly_cost or 0)} an hour)"
        yield f"  {_priced(shape, search)}{hourly if shape.hourly_cost else ''}"
    if total := sum(map(search.trial_price, trials)):
        most = evidence.choices.expansion.options.max_cost
        yield f"That is about {dollars(total)}. Their results decide about any others, up to --max_cost={most:g}."


def _how_to_go_on(evidence: Evidence) -> str:
    due, limit = evidence.next_trials[0], evidence.limit
    goes_on = f"the same command goes on with {_priced(due, evidence.search)}."
    if not limit:
        return f"The search did not finish, and {goes_on}"
    if not limit.startswith("--max_cost"):
        return f"The search stopped at {limit}, and {goes_on}"
    needed = dollars(evidence.spent + 1.1 * evidence.search.budget_needed(due))
    return f"The search stopped at {limit}. With a limit of {needed}, which leaves time to end the nodes, {goes_on}"


def _why_unconfirmed(best: Estimate, evidence: Evidence) -> str:
    if best.shape in evidence.results:
        return "Its trial ran on burst bandwidth, so this is the rate that its network sustains."
    why = "yet"
    if best.shape not in evidence.choices.triable:
        why = f"because of --max_trial_workers={evidence.choices.options.max_trial_workers}"
    elif evidence.limit:
        why = f"because of {evidence.limit}"
    is_assumed = len(evidence.search.models[best.shape.family].tried) == 1
    return f"No trial has confirmed it {why}." + " With only one size tried, its scaling is assumed." * is_assumed


def _spot(best: Estimate, spot: SpotOutlook | str, evidence: Evidence) -> str:
    if isinstance(spot, str):
        return f"What --spot would save is not known. {spot}"
    if evidence.settings.values()["spot"]:
        price = "These are spot prices."
    else:
        change = f"save {money(spot.saving)}" if spot.saving >= 0 else f"cost {money(-spot.saving)} more"
        price = f"With --spot, {best.shape} would {change}, at today's {dollars(spot.hourly_cost)} an hour in all."
    is_late = evidence.search.is_late(best.hours.value + spot.lost_hours)
    return (
        f"{price} Interruptions would add about {duration(spot.lost_hours * 3600)} and {money(spot.lost_cost)}"
        f"{', and miss the deadline' if is_late else ''}, if each node is interrupted once in "
        f"{HOURS_BETWEEN_INTERRUPTIONS} h and you save a checkpoint every {CHECKPOINT_MINUTES} min."
    )


def _describe_model(family: Family, model: "Model", unit: str | None) -> str:
    trials = plural(len(model.tried), "trial")
    if not model.fits:
        return f"{family}: no model comes within {model.largest_misfit:.0%} of all {trials}, so nothing is predicted."
    if len(model.tried) == 1:
        return f"{family}: only one size was tried, so its scaling is assumed, and its ranges are wide."
    compute, communication, per_peer = model.curve
    traffic = (
        f"{communication:.1%} for each worker that a ps serves" if family.has_ps else f"at most {communication:.1%}"
    )
    return (
        f"{family}, from {trials}: a worker computes {figure(1 / compute)} {unit or 'units/s'}. "
        f"Communication adds {traffic} to that time, and each peer adds {per_peer:.2%}."
    )
