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
"""Both count from the first rate."""
STEADY_READINGS, FEWEST_READINGS = 9, 4
STEADY_WITHIN = 0.01
NO_RATE = "bogus_result"
NO_RATE_ADVICE = (
    "If it is just slow, raise --start_timeout, or let it log more often, as with --logging_steps=10. "
    "--metric reads the rate of a trainer that is not recognised."
)


def unsteadiness(readings: Sequence[float], rates_so_far: Sequence[float]) -> float:
    """Return the share by which a rate may yet change, from the log's readings and what the rate was at each look."""
    readings = readings[warm_up_length(readings) :]
    middle = median(readings)
    # For normal noise, the standard error of a median is 1.86 median deviations over the root of the count.
    error = 1.86 * median(abs(reading - middle) for reading in readings) / math.sqrt(len(readings))
    trend = abs(median(readings[-len(readings) // 3 :]) - middle)
    # A mean since the start still holds the warm-up, by as much as it has moved in the second half.
    moved = abs(rates_so_far[len(rates_so_far) // 2] / rates_so_far[-1] - 1)
    return max(error / middle, trend / middle, moved)


def is_steady(readings: Sequence[float], rates_so_far: Sequence[float]) -> bool:
    has_enough = len(readings) - warm_up_length(readings) >= STEADY_READINGS
    return has_enough and unsteadiness(readings, rates_so_far) <= STEADY_WITHIN


class TrialWatch:
    """It has readers of its own, so that nothing which a task prints while it is being stopped changes the rate."""

    def __init__(self, plan: Plan, followers: Sequence[Follower], *, saw_launch: bool) -> None:
        self._plan = plan
        mains = [follower for follower in followers if follower.task.kind == "main"]
        self._tails = {main.task.name: LogTail(main, plan.workload.reader(main.task.name)) for main in mains}
        self._steps: dict[str, list[Step]] = {task: [] for task in self._tails}
        self._latest = Rates(None, {})
        self._rates_so_far: list[float] = []
        self._rate_times: list[float] = []
        self._began = self._polled = time.monotonic()
        self._seconds_before_tasks = time.time() - plan.began.timestamp() if saw_launch else None
        self._trial = Trial(stopped=None, startup_seconds=None, unsteadiness=None)

    def is_over(self) -> bool:
        """Return whether the tasks can be stopped. Raise JobFailed if they print no rate."""
        if (now := time.monotonic()) - self._polled < POLL_SECONDS:
            return False
        self._polled = now
        silence, limit = now - (self._rate_times or [self._began])[-1], self._plan.settings.job.start_timeout
        if self._read_steps() and self._note_rate(now):
            self._decide(now - self._rate_times[0])
        # A benchmark has time-outs of its own, but a command may go on for days without a rate.
        elif self._plan.workload.commands and silence > limit:
            raise JobFailed(self._no_rate(f"The trial printed no rate of training for {limit:g} s. {NO_RATE_ADVICE}"))
        return bool(self._trial["stopped"])

    def rates(self, final_readers: Mapping[str, LogReader]) -> Rates | Failure:
        """Return the rate of a trial that was stopped, or of one that has finished and whose readers are given."""
        rates = self._latest if self._trial["stopped"] else self._plan.workload.rates(final_readers)
        if isinstance(rates, Failure):
            return rates
        if not self._is_same_unit(rates):
            rates = self._latest
        if not rates.rate:
            advice = " --metric reads the rate of a trainer that is not recognised." * bool(
                self._plan.workload.commands
            )
            return self._no_rate(rates.warning or f"The trial ended without a rate.{advice}")
        self._trial["startup_seconds"] = self._startup_seconds()
        return rates._replace(result_fields={**rates.result_fields, "trial": self._trial})

    def _read_steps(self) -> bool:
        """Read what is new in the logs, and return whether it has a step of training."""
        has_news = False
        for task, tail in self._tails.items():
            steps = [step for step in tail.new_steps() if 0 < step.rate < math.inf]
            if steps and tail.reader.has_trained:
                self._steps[task] += steps
                has_news = True
        return has_news

    def _note_rate(self, now: float) -> bool:
        """Keep the rate that the job has now, and return whether it has one."""
        workload = self._plan.workload
        rates = workload.rates_so_far({task: tail.reader for task, tail in self._tails.items()})
        if workload.commands and not (rates.rate or rates.warning):
            # Hugging Face's Trainer has only a progress bar until its end.
            readings, unit = self._readings(), self._series()[0].unit
            rates = Rates(median_rate(readings[warm_up_length(readings) :], unit=unit), {})
        if not (rates.rate and self._is_same_unit(rates)):
            return False
        self._latest = rates
        self._rate_times.append(now)
        self._rates_so_far.append(rates.rate.value)
        return True

    def _decide(self, seconds: float) -> None:
        readings = self._readings()
        if seconds >= SHORTEST_SECONDS and is_steady(readings, self._rates_so_far):
            self._trial["stopped"] = "steady"
        elif seconds >= LONGEST_SECONDS and len(readings) >= FEWEST_READINGS:
            self._trial["stopped"] = "unsteady"
        if self._trial["stopped"]:
            self._trial["unsteadiness"] = round(unsteadiness(readings, self._rates_so_far), 4)

    def _startup_seconds(self) -> float | None:
        """The first rate follows as much training as the second does, and that part is no start-up."""
        if self._seconds_before_tasks is None:
            return None
        first, second = self._rate_times[:2] if len(self._rate_times) > 1 else (self._began, self._began)
        return round(self._seconds_before_tasks + max(first - self._began - (second - first), 0), 1)

    def _is_same_unit(self, rates: Rates) -> bool:
        """A trainer may change its unit at its end, but all trials must count the same thing, stopped or not."""
        return not (rates.rate and self._latest.rate) or rates.rate.unit == self._latest.rate.unit

    def _series(self) -> list[Step]:
        """Return the steps of the first task that reports any."""
        return next(filter(None, self._steps.values()))

    def _readings(self) -> list[float]:
        return [step.rate for step in self._series()]

    def _no_rate(self, message: str) -> Failure:
        task, tail = next(iter(self._tails.items()))
        return Failure(NO_RATE, task, message, tail.reader.last_lines)
