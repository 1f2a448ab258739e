"""The error of predictions for shapes that the model has not seen."""

from statistics import median, quantiles
from typing import NamedTuple

from launcher.recommending.model import Model
from launcher.recommending.shapes import Shape, TrialRate


class Check(NamedTuple):
    true: float
    predicted: float | None = None
    """None if no model fitted."""
    low: float = 0
    high: float = 0


class Score(NamedTuple):
    count: int
    unpredicted: int
    median_error: float
    large_error: float
    """The 90th percentile."""
    coverage: float
    median_width: float

    @classmethod
    def of(cls, checks):
        made = [check for check in checks if check.predicted]
        errors = [abs(check.predicted / check.true - 1) for check in made]
        coverage = sum(check.low <= check.true <= check.high for check in made) / len(made)
        width = median((check.high - check.low) / check.predicted / 2 for check in made)
        large = quantiles(errors, n=10, method="inclusive")[-1]
        return cls(len(made), len(checks) - len(made), median(errors), large, coverage, width)

    def __str__(self):
        return (
            f"{self.count} predictions, and {self.unpredicted} declined. Median error {self.median_error:.1%}, "
            f"90th percentile {self.large_error:.1%}. {self.coverage:.0%} in range, which is ±{self.median_width:.0%}."
        )


def held_out(rates, fewest_trials=2):
    """`rates` are by size. Fit the smallest sizes, for each number of them, and check those up to twice as large."""
    sizes = sorted(rates)
    for count in range(fewest_trials, len(sizes)):
        model = Model({Shape(None, size): TrialRate(rates[size]) for size in sizes[:count]})
        for size in sizes[count:]:
            if size <= 2 * sizes[count - 1]:
                yield Check(rates[size], *model.predict(Shape(None, size))) if model.fits else Check(rates[size])
