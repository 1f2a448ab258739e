"""What all trainers' parsers share: they collect readings, and the rate is the median of the steady ones."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from launcher.types import Rate, Scope
from launcher.workloads.logs import Step
from launcher.workloads.rates import median_rate, warm_up_length

NUMBER = r"(\d[\d,]{0,24}(?:\.\d{0,24})?(?:[eE][-+]?\d{1,2})?)"
TQDM_BAR = rf"\| *(\d{{1,12}})/(\d{{1,12}}|\?) \[([\d:]{{1,12}})[^,\]]{{0,40}}, *(?:{NUMBER}|\?) ?(it/s|s/it)"
"""Its groups are the count, the total, the time so far, the speed and the speed's unit."""
VISIBLE_ROUNDING = 1.02
"""A range is given if its upper end is this many times its lower end, or more."""


class Reading(NamedTuple):
    rate: float
    bounds: tuple[float, float] | None = None
    """What the rate may have been before it was rounded for printing."""
    tflops: float | None = None
    mfu: float | None = None


class Parser(ABC):
    """Reads the lines of one trainer. It searches them, so any prefix may stand before the trainer's own text."""

    markers: tuple[str, ...]
    """It is given only the lines that contain one of these."""

    def __init__(self, unit: str, scope: Scope) -> None:
        self.unit = unit
        self.scope = scope
        self.readings: list[Reading] = []
        self.devices: int | None = None
        """The number of devices in the whole job, if the log says."""
        self.problem: str | None = None
        """Why the readings must not be believed."""
        self.was_interrupted = False
        """Whether the next reading is that of a new start."""

    @abstractmethod
    def parse(self, line: str) -> Step | None:
        """Take in a line, and return the step that it reports."""

    def start_again(self) -> None:
        """Forget the readings of an earlier start."""
        self.readings, self.was_interrupted = [], False

    def steady(self) -> Sequence[Reading]:
        """Return the readings that count."""
        return after_warm_up(self.readings)

    def rate(self, log_format: str) -> Rate | None:
        if not (steady := self.steady()):
            return None
        lows, highs = zip(*(reading.bounds or (reading.rate, reading.rate) for reading in steady), strict=True)
        low, high = median(lows), median(highs)
        tflops = [reading.tflops for reading in steady if reading.tflops]
        mfus = [reading.mfu for reading in steady if reading.mfu]
        return median_rate(
            [reading.rate for reading in steady],
            unit=self.unit,
            scope=self.scope,
            bounds=(low, high) if high >= VISIBLE_ROUNDING * low else None,
            log_format=log_format,
            devices=self.devices,
            tflops=median(tflops) if tflops else None,
            mfu=median(mfus) if mfus else None,
        )


def after_warm_up(readings: Sequence[Reading]) -> Sequence[Reading]:
    return readings[warm_up_length([reading.rate for reading in readings]) :] if readings else []


def to_number(text: str) -> float:
    return float(text.replace(",", ""))


def number_after(label: str, line: str) -> float | None:
    """Return the number that follows a label, which is a regular expression without groups."""
    found = re.search(rf"(?:{label}) *{NUMBER}", line)
    return to_number(found[1]) if found else None


def loss_after(label: str, line: str) -> float:
    loss = number_after(label, line)
    return math.nan if loss is None else loss


def to_seconds(clock: str) -> float:
    """Convert a time such as 1:02:03."""
    return sum(int(part or 0) * 60.0**power for power, part in enumerate(reversed(clock.split(":"))))


def half_of_last_digit(text: str) -> float:
    """Return by how much a number may have been rounded: 0.005 for 1.73."""
    return 0.5 / 10.0 ** len(text.partition(".")[2])


def bar_reading(speed: str | None, unit: str) -> Reading | None:
    """Return the rate in a progress bar, which shows it in it/s or in s/it."""
    if not (speed and (value := to_number(speed))):
        return None
    low, high = value - half_of_last_digit(speed), value + half_of_last_digit(speed)
    return Reading(value, (low, high)) if unit == "it/s" else Reading(1 / value, (1 / high, 1 / low))
