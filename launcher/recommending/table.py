"""The table of the shapes that have figures."""

from launcher.recommending.answer import Evidence, basis, cost_text, figure, hours_text
from launcher.recommending.search import Estimate, Search
from launcher.types import dollars, rate_name

DEADLINE = ("met", "may miss", "may meet", "missed")
"""By how many of the time's three figures are past the deadline."""


def shape_table(evidence: Evidence, *, is_narrow: bool) -> list[list[str]]:
    """Return the rows, header first. A narrow table has one range for all figures, so that it fits a terminal."""
    rows = [
        {"#": str(number), **_row(estimate, evidence.search, rate_name(evidence.unit).upper(), is_narrow=is_narrow)}
        for number, estimate in enumerate(evidence.estimates, 1)
    ]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _row(estimate: Estimate, search: Search, unit: str, *, is_narrow: bool) -> dict[str, str]:
    rate, low, high = estimate.throughput
    row = {"SHAPE": str(estimate.shape), "RATE IS": basis(estimate)}
    totals = {"TIME": hours_text(estimate.hours), **({"COST": cost_text(estimate.cost)} if estimate.cost else {})}
    if is_narrow:
        row |= {unit: figure(rate), "RANGE": f"{low / rate - 1:+.0%} {high / rate - 1:+.0%}"}
        row |= {name: text.partition(" (")[0] for name, text in totals.items()}
    else:
        row |= {unit: f"{figure(rate)} ({figure(low)} to {figure(high)})", **totals}
        if estimate.cost:
            row["AN HOUR"] = dollars(estimate.shape.hourly_cost or 0)
    if search.goal.deadline_hours:
        row["DEADLINE"] = DEADLINE[sum(map(search.is_late, estimate.hours))]
    return row
