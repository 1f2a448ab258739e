"""The chart of cost against time, as PNG. Where nodes have no price, their number takes its place."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from launcher.recommending.answer import Evidence
from launcher.recommending.search import Estimate
from launcher.reporting.charts import COLOURS, STYLE, as_png, log_ticks
from launcher.types import counted

CAPTION = (
    "Filled points are measured, and hollow ones predicted. The line through a point is its range, and the number "
    "beside it is its workers, plus any ps."
)


def draw_chart(evidence: Evidence) -> bytes:
    estimates, goal = evidence.estimates, evidence.search.goal
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure((8, 4.5), layout="constrained")
        axes = figure.subplots()
        families = dict.fromkeys(estimate.shape.family for estimate in estimates)
        for family, colour in zip(families, cycle(COLOURS)):
            axes.plot([], [], "s", color=colour, label=str(family))
            for estimate in estimates:
                if estimate.shape.family == family:
                    _draw_estimate(axes, estimate, colour)
        axes.plot([], [], "o", color="grey", label="measured")
        axes.plot([], [], "o", color="grey", markerfacecolor="white", label="predicted")
        for best in evidence.in_time[:1]:
            axes.plot(best.hours.value, _heights(best)[0], "ko", fillstyle="none", markersize=13, label="recommended")
        if goal.deadline_hours:
            axes.axvline(goal.deadline_hours, color="grey", linestyle="--", linewidth=1, label="deadline")
        scope = "" if goal.work else f" for a million {counted(evidence.unit)}"
        axes.set(xscale="log", yscale="log", xlabel=f"hours{scope}")
        axes.set(ylabel=f"US dollars{scope}" if estimates[0].cost else "nodes")
        for axis in axes.xaxis, axes.yaxis:
            low, high = axis.get_view_interval()
            log_ticks(axis, (1, 2, 5) if high > 20 * low else (1, 1.5, 2, 3, 5, 7) if high > 3 * low else "all")
        if not estimates[0].cost:
            sizes = sorted({estimate.shape.nodes for estimate in estimates})
            axes.set(yticks=sizes, ylim=(sizes[0] / 1.3, sizes[-1] * 1.3))
        axes.grid()
        figure.legend(loc="outside right upper", labelspacing=1)
        return as_png(figure)


def _draw_estimate(axes: Any, estimate: Estimate, colour: str) -> None:
    shape, (height, low, high) = estimate.shape, _heights(estimate)
    axes.plot(estimate.hours[1:], [low, high], color=colour, linewidth=1, alpha=0.6)
    axes.plot(estimate.hours.value, height, "o", color=colour, markerfacecolor=colour if estimate.measured else "white")
    size = f"{shape.num_workers}+{shape.num_ps}" if shape.num_ps else str(shape.num_workers)
    axes.annotate(size, (estimate.hours.value, height), (-6, 6), textcoords="offset points", ha="right", color=colour)


def _heights(estimate: Estimate) -> Sequence[float]:
    return estimate.cost or [estimate.shape.nodes] * 3
