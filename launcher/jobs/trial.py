"""A trial is a job that runs only until its rate is steady. Its rate is the one that it had at that moment."""

import math
import time
from collections.abc import Mapping, Sequence
from statistics import median

from launcher.errors import JobFailed
from launcher.jobs.follower import Follower
from launcher.jobs.log_tail import LogTail
from launcher.planning.plans import Plan
from launcher.state.result import Trial
from launcher.types import Failure, Rates
from launcher.workloads.logs import LogReader, Step
from launcher.workloads.rates import median_rate, warm_up_length

POLL_SECONDS = 0.5
SHORTEST_SECONDS, LONGEST_SECONDS = 10, 300
"""Both count from the first reading."""
STEADY_READINGS, FEWEST_READINGS = 9, 4
STEADY_WITHIN = 0.01
NO_RATE = "bogus_result"


def is_steady(rates: Sequence[float]) -> bool:
    """Return whether the median after the warm-up is known to 1%, and the latest third of the readings agrees."""
    rates = rates[warm_up_length(rates) :]
    if len(rates) < STEADY_READINGS:
        return False
    middle = median(rates)
    # For normal noise, the standard error of a median is 1.86 median deviations over the root of the count.
    error = 1.86 * median(abs(rate - middle) for rate in rates) / math.sqrt(len(rates))
    drift = abs(median(rates[-len(rates) // 3 :]) - middle)
    return max(error, drift) <= STEADY_WITHIN * middle


class TrialWatch:
    """It has readers of its own, so that nothing which a task prints while it is being stopped changes the rate."""

    def __init__(self, plan: Plan, followers: Sequence[Follower], *, saw_launch: bool) -> None:
        self._plan = plan
        self._saw_launch = saw_launch
        mains = [follower for follower in followers if follower.task.kind == "main"]
        self._tails = {main.task.name: LogTail(main, plan.workload.reader(main.task.name)) for main in mains}
        self._steps: dict[str, list[Step]] = {task: [] for task in self._tails}
        self._polled = self._stepped = time.monotonic()
        self._first_stepped = math.inf
        self._trial = Trial(stopped=None, startup_seconds=None)

    def is_over(self) -> bool:
        """Return whether the tasks can be stopped. Raise JobFailed if they print no rate."""
        if (now := time.monotonic()) - self._polled < POLL_SECONDS:
            return False
        self._polled = now
        has_news = self._read(now)
        rates, seconds = self._readings(), now - self._first_stepped
        if has_news and seconds >= SHORTEST_SECONDS and is_steady(rates):
            self._trial["stopped"] = "steady"
        elif seconds >= LONGEST_SECONDS and len(rates) >= FEWEST_READINGS:
            self._trial["stopped"] = "unsteady"
        # The benchmarks' own time-outs cover this, but a command may go on for days without a rate.
        elif self._plan.workload.commands and now - self._stepped > (limit := self._plan.settings.job.start_timeout):
            advice = "If it is just slow, raise --start_timeout."
            raise JobFailed(self._no_rate(f"The trial printed no rate for {limit:g} s. {advice}"))
        return bool(self._trial["stopped"])

    def rates(self, final_readers: Mapping[str, LogReader]) -> Rates | Failure:
        """Return the rate of a trial that was stopped, or of one that has finished and whose readers are given."""
        rates: Rates | Failure
        if self._trial["stopped"]:
            rates = self._plan.workload.rates_so_far({task: tail.reader for task, tail in self._tails.items()})
        else:
            self._read(time.monotonic())
            rates = self._plan.workload.rates(final_readers)
        if isinstance(rates, Failure):
            return rates
        # A trainer may give its real unit only at its end. All trials must count the same thing, stopped or not.
        if (steps := self._series()) and not rates.warning and (not rates.rate or rates.rate.unit != steps[0].unit):
            readings = self._readings()
            rates = Rates(median_rate(readings[warm_up_length(readings) :], unit=steps[0].unit), {})
        if not rates.rate:
            return self._no_rate(rates.warning or "The trial ended without a rate.")
        return rates._replace(result_fields={**rates.result_fields, "trial": self._trial})

    def _read(self, now: float) -> bool:
        """Read what is new in the logs, and return whether it has a step."""
        for task, tail in self._tails.items():
            if steps := [step for step in tail.new_steps() if 0 < step.rate < math.inf]:
                self._steps[task] += steps
                self._stepped = now
        if self._first_stepped == math.inf and self._series():
            self._first_stepped = now
            if self._saw_launch:
                self._trial["startup_seconds"] = round(time.time() - self._plan.began.timestamp(), 1)
        return self._stepped == now

    def _series(self) -> list[Step]:
        """Return the steps of the first task that reports any."""
        return next(filter(None, self._steps.values()), [])

    def _readings(self) -> list[float]:
        steps = self._series()
        return [step.rate for step in steps if step.unit == steps[0].unit]

    def _no_rate(self, why: str) -> Failure:
        task, tail = next(iter(self._tails.items()))
        advice = " --metric reads the rate of a trainer that is not recognised." if self._plan.workload.commands else ""
        return Failure(NO_RATE, task, why + advice, tail.reader.last_lines)
