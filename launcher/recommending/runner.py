"""`recommend`: run the trials that the search asks for, as the cells of a sweep."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from launcher.api.keywords import RecommendKeywords, show_keywords
from launcher.concurrency import Interrupt
from launcher.errors import SettingsError
from launcher.events import Listener, Note
from launcher.planning.plans import Plan
from launcher.recommending.answer import Evidence
from launcher.recommending.choices import check_choices
from launcher.recommending.outcomes import outcomes_of, why_hopeless
from launcher.recommending.recommendation import Recommendation
from launcher.recommending.search import TEARDOWN_SECONDS, Goal, Search
from launcher.recommending.shapes import Shape
from launcher.recommending.spot import spot_outlook
from launcher.settings.groups import Settings
from launcher.state.result import JobResult
from launcher.sweeps.cells import Cell
from launcher.sweeps.runner import Relay, Sweep, progress_for
from launcher.types import dollars, plural

HEAD_START_SECONDS = 30
"""At `max_cost`, the launcher stops a trial this long before its nodes would power themselves off."""
SPOT_GRACE_SECONDS = 600
"""A spot node outlives its deadline by this much, if nobody has downloaded its logs."""


def plan_trials(keywords: Mapping[str, Any], report: Listener) -> "Trials":
    """Check every shape, with its provider too, and return the search for the best. This changes nothing."""
    trials = Trials(keywords, Relay(report), Interrupt())
    trials.check_budget()
    return trials


class Trials(Sweep):
    """A sweep that has a cell for every shape, and after each result chooses the one to run next."""

    def __init__(self, keywords: Mapping[str, Any], relay: Relay, interrupt: Interrupt) -> None:
        self._keywords = keywords
        self._choices = check_choices(keywords, relay, interrupt)
        cells = list(self._choices.cells.values())
        self._held_back_seconds = TEARDOWN_SECONDS + (SPOT_GRACE_SECONDS if cells[0].settings.values()["spot"] else 0)
        self._attempted: set[str] = set()
        """The cells that this command has run. Only a later command repeats one that the cloud has failed."""
        super().__init__(self._choices.expansion, cells, relay, interrupt)

    def check_budget(self) -> None:
        """Refuse a `max_cost` that pays for no trial at all, unless there are nodes to end."""
        wanted = self._next_trials(math.inf)
        if wanted and not (self.record.runs or self._tried() or self._next_trials(self._budget)):
            needed, spent = self._search().budget_needed(wanted[0]), self._nodes.spent
            earlier = f" Earlier commands of this search have spent {dollars(spent)} of it." if spent else ""
            raise SettingsError(
                f"--max_cost={self.options.max_cost:g} pays for no trial.{earlier} The cheapest, {wanted[0]}, "
                f"needs a limit of about {dollars(spent + needed)}, with time to end its nodes."
            )

    def recommendation(self) -> Recommendation:
        """Return the answer from the trials so far."""
        search, tried = self._search(), self._tried()
        hopeless = why_hopeless(tried)
        limit = self.why_stopped or (None if self.interrupt.is_set() else self._limit_in_the_way())
        spot = None
        if search.in_time and search.in_time[0].cost and not (hopeless or (self.interrupt.is_set() and not limit)):
            spot = spot_outlook(search.in_time[0], self._choices.cells[search.in_time[0].shape].settings)
        evidence = Evidence(
            choices=self._choices,
            search=search,
            results=tried,
            hopeless=hopeless,
            next_trials=self._next_trials(self._budget) or self._next_trials(math.inf),
            limit=limit,
            spot=spot,
            spent=self._nodes.spent,
        )
        return Recommendation(evidence)

    @property
    def _budget(self) -> float:
        return (self.options.max_cost or math.inf) - self._nodes.spent

    def _tried(self) -> dict[Shape, JobResult]:
        return {
            shape: self._results[cell.key]
            for shape, cell in self._choices.cells.items()
            if cell.key in self._attempted or not self.is_missing(cell)
        }

    def _search(self) -> Search:
        choices, outcomes = self._choices, outcomes_of(self._tried())
        goal = Goal(choices.options.work, choices.options.deadline_hours)
        return Search(choices.asked, choices.triable, outcomes, goal, self._held_back_seconds)

    def _next_trials(self, budget: float) -> list[Shape]:
        return [] if why_hopeless(self._tried()) else self._search().next_trials(budget)

    def _limit_in_the_way(self) -> str | None:
        is_short = not self._next_trials(self._budget) and self._next_trials(math.inf)
        return f"--max_cost={self.options.max_cost:g}" if is_short else None

    def _settle_earlier_cost(self) -> None:
        """The search for another training, which shares no cell with the last one, also starts from nothing."""
        if self.record.cells.keys().isdisjoint(cell.key for cell in self.cells):
            self.record.earlier_cost = self.record.cost = 0
        super()._settle_earlier_cost()

    def _due_cells(self) -> list[Cell]:
        return [self._choices.cells[shape] for shape in self._next_trials(self._budget)[:1]]

    def _is_finished(self) -> bool:
        return not self._next_trials(math.inf)

    def _announce(self) -> None:
        count = len(self._tried())
        earlier = f" Reusing {plural(count, 'earlier trial')}; --fresh measures again." if count else ""
        self._listener(Note(f"Choosing among {plural(len(self._choices.asked), 'shape')}.{earlier}{self.why_stale}"))

    def _resume(self) -> None:
        """End what a killed launcher has left. Only then is it known how much money and quota remain."""
        self._waiting, had_nodes = [], bool(self.record.runs)
        super()._resume()
        self.record.busy_until = None
        if had_nodes and not self.interrupt.is_set():
            self._nodes.save()
            self._choices = check_choices(self._keywords, self._relay, self.interrupt)
            self._use_cells(list(self._choices.cells.values()))
            self._begin()
        self._waiting = self._due_cells()

    def _settings_for(self, cell: Cell) -> Settings:
        """The nodes get a deadline that keeps `max_cost` even if the launcher is killed."""
        settings = super()._settings_for(cell)
        if not cell.planned.hourly_cost:
            return settings
        hours = self._budget / cell.planned.hourly_cost - (self._held_back_seconds - HEAD_START_SECONDS) / 3600
        return settings.replace(max_hours=min(max(hours, 1e-3), settings.limits.max_hours or math.inf))

    def _job_plan(self, plan: Plan, cell: Cell) -> Plan:
        if plan.hourly_cost and (hours := plan.settings.limits.max_hours):
            self.record.busy_until = (
                plan.began.timestamp() + hours * 3600 + self._held_back_seconds - HEAD_START_SECONDS
            )
        return replace(super()._job_plan(plan, cell), is_trial=True)

    def _conclude(self, cell: Cell, result: JobResult) -> None:
        super()._conclude(cell, result)
        self.record.busy_until = None
        self._attempted.add(cell.key)
        self._waiting = self._due_cells()

    def _check_limits(self, upcoming_cost: float = 0) -> None:
        """Stop early enough that ending the nodes is paid for too. The search has allowed for the upcoming trial."""
        for cell in self._waiting[:1]:
            running = sum(node["price"] for node in self.record.billing.values())
            super()._check_limits(max(running, cell.planned.hourly_cost or 0) * self._held_back_seconds / 3600)

    def _name(self, cell: Cell) -> str:
        return next(str(shape) for shape, own in self._choices.cells.items() if own.key == cell.key)

    def _progress_line(self, text: str, under_way: int = 0) -> str:
        line = f"[trial {len(self._tried()) + under_way}] {text}"
        return f"{line} ({dollars(spent)} so far)" if (spent := self._nodes.spent) else line


@show_keywords
def recommend(**settings: Unpack[RecommendKeywords]) -> Recommendation:
    """Find the cheapest cluster for a training by short trials, and return the answer with its evidence.

    The settings are those of `launch`. `worker_type`, `num_workers`, `ps_type` and `num_ps` may be lists.
    """
    trials = plan_trials(settings, progress_for(settings))
    trials.run_unless_dry()
    return trials.recommendation()
