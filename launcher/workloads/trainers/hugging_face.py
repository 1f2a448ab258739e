"""Hugging Face's Trainer, which prints its rate once, at the end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from launcher.types import Scope
from launcher.workloads.logs import Step
from launcher.workloads.trainers.base import TQDM_BAR, Parser, Reading, bar_reading, number_after, to_seconds

VALUE = r"""['"]? *[:=] *['"]?"""
"""This follows a key in a Python dict, in JSON and in the table of `log_metrics`. Version 5 quotes the numbers."""


@dataclass
class Bar:
    """The first and the latest frame of a progress bar that show any work, each as a count and a time."""

    first_count: int
    first_seconds: float
    count: int = 0
    seconds: float = 0


class HuggingFace(Parser):
    markers = ("train_samples_per_second", "train_runtime", "train_steps_per_second", "'loss': ", "it/s", "s/it")

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._final_unit = unit
        self._summary: dict[str, float] = {}
        self._bars: dict[int, Bar] = {}
        """By their totals."""
        self._training_total: int | None = None
        self._has_just_logged = False

    def parse(self, line: str) -> Step | None:
        if "train_" in line or "'loss': " in line:
            return self._parse_metrics(line)
        found = re.search(TQDM_BAR, line)
        if not (found and found[2].isdecimal()):
            return None
        count, total, seconds = int(found[1]), int(found[2]), to_seconds(found[3])
        if self._has_just_logged:  # The Trainer draws its own bar again under each line of metrics.
            self._training_total, self._has_just_logged = total, False
        if not count:
            self._bars.pop(total, None)
            return None
        bar = self._bars.setdefault(total, Bar(count, seconds))
        is_new, bar.count, bar.seconds = count != bar.count, count, seconds
        reading = bar_reading(found[4], found[5]) if is_new and total == self._training_total else None
        return reading and Step(count, reading.rate, unit="steps/s")

    def steady(self) -> Sequence[Reading]:
        """Return the last figure, which already is a mean over the whole training."""
        if rate := self._summary.get("samples_per_second"):
            return [Reading(rate * self._share_done())]
        return self.readings

    def _parse_metrics(self, line: str) -> Step | None:
        if "'loss': " in line and "'epoch': " in line:
            self._summary, self._has_just_logged = {}, True  # Any summary so far was an earlier attempt's.
            tokens = number_after(f"train_tokens_per_second{VALUE}", line)
            self.readings, self.unit = [Reading(tokens)] if tokens else [], "tokens/s"
            return None
        for name in ("runtime", "steps_per_second", "samples_per_second"):
            if value := number_after(f"train_{name}{VALUE}" + r"(?![\d.]+:)", line):  # Not a time such as 0:02:03.
                self._summary[name] = value
        if not ("train_samples_per_second" in line and (rate := self._summary.get("samples_per_second"))):
            return None
        self.unit = self._final_unit
        bar = self._bars.get(self._training_total or 0)
        return Step(bar.count if bar else None, rate * self._share_done(), unit=self.unit)

    def _share_done(self) -> float:
        """Return the share of the steps in the summary that were really run.

        Version 4 divides the whole schedule by this start's time, also after it has resumed or has stopped early.
        """
        seconds, speed = self._summary.get("runtime"), self._summary.get("steps_per_second")
        if not (seconds and speed):
            return 1
        for total, bar in self._bars.items():
            is_summarised = abs(total / seconds - speed) <= 0.0005 + speed / 500
            if is_summarised and bar.seconds + 1 >= 0.8 * seconds:
                has_resumed = bar.first_count - 1 > 2 * speed * (bar.first_seconds + 1)
                done = bar.count - (bar.first_count - 1 if has_resumed else 0)
                return done / total if done < 0.98 * total else 1
        return 1
