"""How the throughput of one family of shapes grows with its size.

While each worker does one unit of the work, this much time passes:

    compute * (1 + communication * traffic + per_peer * (workers - 1))

A few trials cannot settle the last two figures. So every curve on a grid of them is weighted by how usual it is and by
how well it matches the trials, and a prediction is a range of what these curves say. Real clusters also drift away from
any such curve, by a random walk with one step for each doubling. That keeps a prediction close to the trials next to
it, and widens its range with the distance from them.
"""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher.recommending.ranges import COVERAGE, REPEAT_NOISE, Range, measured_range, noise_of
from launcher.recommending.shapes import Shape, TrialRate

Array = NDArray[np.float64]

DRIFTS = {0.02: 0.4, 0.05: 0.35, 0.15: 0.25}
"""How far a cluster may drift from the curve with each doubling, and how common each is."""
USUAL_COMMUNICATION, USUAL_PER_PEER = 0.15, 0.005
SPREAD = 1.8
"""The standard deviation of the logarithm of those two: one training in three is more than 6 times off."""

_STEPS = np.linspace(-3, 4.5, 120)
_COMMUNICATION_STEPS, _PER_PEER_STEPS = (axis.ravel() for axis in np.meshgrid(_STEPS, _STEPS))
_COMMUNICATION = USUAL_COMMUNICATION * np.exp(SPREAD * _COMMUNICATION_STEPS)
_PER_PEER = USUAL_PER_PEER * np.exp(SPREAD * _PER_PEER_STEPS) * (1 + _COMMUNICATION)  # A slow network raises both.
_LOG_PRIOR = -(_COMMUNICATION_STEPS**2 + _PER_PEER_STEPS**2) / 2
_NORMAL = np.array([NormalDist().inv_cdf((step + 0.5) / 200) for step in range(200)])
_ANY_LEVEL = 1000
"""A variance so large that the trials alone decide the compute."""


class Curve(NamedTuple):
    compute: float
    """In seconds for one unit. The others are shares of it."""
    communication: float
    per_peer: float


class Model:
    """The curves, weighted by the trials of one family. All figures inside it are logarithms."""

    largest_misfit = 0.1
    """If no curve comes this close to every trial, the model does not fit."""

    def __init__(self, trials: Mapping[Shape, TrialRate]) -> None:
        self.tried = list(trials)
        self._predictions: dict[Shape, Range] = {}
        rates = np.log([measured_range(trial).value for trial in trials.values()])
        # For each curve and trial, the rate of pure compute at which the two would agree.
        self._levels = rates - np.column_stack([_speedups(shape) for shape in self.tried])
        self.fits = bool(np.ptp(self._levels, axis=1).min() / 2 <= self.largest_misfit)

        distances = np.array([[one.doublings_from(other) for other in self.tried] for one in self.tried])
        noise = np.diag([noise_of(trial) ** 2 for trial in trials.values()])
        self._covariances = {drift: _covariance(drift, distances) + noise for drift in DRIFTS}
        offsets = self._levels - self._levels.mean(axis=1, keepdims=True)
        scores = []
        for drift, covariance in self._covariances.items():
            misfit = np.sum(offsets * np.linalg.solve(covariance, offsets.T).T, axis=1)
            scores.append(_LOG_PRIOR + math.log(DRIFTS[drift]) - (misfit + np.linalg.slogdet(covariance)[1]) / 2)
        weights = np.exp(scores - np.max(scores))
        self._weights = weights / weights.sum()

    @property
    def curve(self) -> Curve:
        """The likeliest curve."""
        best = self._weights.sum(axis=0).argmax()
        return Curve(math.exp(-self._levels[best].mean()), float(_COMMUNICATION[best]), float(_PER_PEER[best]))

    def predict(self, shape: Shape) -> Range:
        if shape not in self._predictions:
            self._predictions[shape] = self._predict(shape)
        return self._predictions[shape]

    def _predict(self, shape: Shape) -> Range:
        distances = np.array([shape.doublings_from(other) for other in self.tried])
        speedups, middles, spreads = _speedups(shape), [], []
        for drift, covariance in self._covariances.items():
            closeness = _covariance(drift, distances)
            shares = np.linalg.solve(covariance, closeness)
            middles.append(speedups + self._levels @ (shares / shares.sum()))
            spreads.append(np.full_like(speedups, math.sqrt(_ANY_LEVEL - shares @ closeness + REPEAT_NOISE**2)))
        # Evenly spaced draws stand for all curves, so that the same trials always give the same answer.
        order = np.argsort(np.ravel(middles))
        drawn = order[np.searchsorted(np.cumsum(self._weights.ravel()[order]), (np.arange(500) + 0.5) / 500)]
        rates = np.ravel(middles)[drawn, None] + np.ravel(spreads)[drawn, None] * _NORMAL
        return Range(*np.exp(np.quantile(rates, [0.5, (1 - COVERAGE) / 2, (1 + COVERAGE) / 2])).tolist())


def _speedups(shape: Shape) -> Array:
    """Return how many times as fast as one worker's pure compute the shape is, by each curve."""
    slowdowns = 1 + _COMMUNICATION * shape.traffic + _PER_PEER * (shape.num_workers - 1)
    return np.asarray(np.log(shape.num_workers / slowdowns))


def _covariance(drift: float, distances: Array) -> Array:
    return _ANY_LEVEL - drift**2 * distances / 2
