"""A figure with its uncertainty, and how uncertain the rate of a trial is."""

import math
from statistics import NormalDist
from typing import NamedTuple

from launcher.recommending.shapes import TrialRate

COVERAGE = 0.9
REPEAT_NOISE = 0.02
"""The standard deviation of a shape's throughput from one launch to the next, as a share."""


class Range(NamedTuple):
    """A figure, and the bounds between which the true one should lie nine times in ten."""

    value: float
    low: float
    high: float


def noise_of(trial: TrialRate) -> float:
    return math.hypot(REPEAT_NOISE, trial.error)


def measured_range(trial: TrialRate) -> Range:
    """Return what another launch of the same shape may reach."""
    margin = math.exp(NormalDist().inv_cdf((1 + COVERAGE) / 2) * noise_of(trial))
    rate = trial.sustained or trial.throughput
    return Range(rate, rate / margin, rate * margin)
