"""The chart of cost against time, in characters. Where nodes have no price, their number takes its place."""

import math
from collections.abc import Sequence

from launcher.recommending.answer import figure, money
from launcher.recommending.search import Estimate

WIDTH, HEIGHT = 64, 12
LEGEND = "[n] is row n, measured; (n) is predicted. Both axes are logarithmic."


def text_chart(estimates: Sequence[Estimate], deadline_hours: float | None) -> str:
    if len(estimates) < 2:
        return ""
    times = [estimate.hours.value for estimate in estimates]
    heights = [estimate.cost.value if estimate.cost else estimate.shape.nodes for estimate in estimates]
    lines = [[" "] * (WIDTH + 5) for _ in range(HEIGHT)]
    shows_deadline = deadline_hours and min(times) <= deadline_hours <= max(times)
    if deadline_hours and shows_deadline:
        for line in lines:
            line[_position(deadline_hours, times, WIDTH) + 1] = ":"
    hidden = []
    for number, (estimate, time, height) in enumerate(zip(estimates, times, heights, strict=True), 1):
        mark = f"[{number}]" if estimate.measured else f"({number})"
        line, column = lines[-1 - _position(height, heights, HEIGHT)], _position(time, times, WIDTH)
        if "".join(line[column : column + len(mark)]).strip(" :"):
            hidden.append(mark)
        else:
            line[column : column + len(mark)] = mark

    title, shown = ("cost", money) if estimates[0].cost else ("nodes", str)
    labels = [shown(max(heights)), *[""] * (HEIGHT - 2), shown(min(heights))]
    indent = max(map(len, [title, *labels]))
    first, last = (f"{figure(time)} h" for time in (min(times), max(times)))
    legend = [LEGEND, "The dots are the deadline." if shows_deadline else ""]
    legend.append(f"Behind others: {' '.join(hidden)}" if hidden else "")
    return "\n".join(
        [
            title.rjust(indent),
            *(f"{label:>{indent}} |{''.join(line)}".rstrip() for label, line in zip(labels, lines, strict=True)),
            f"{'':{indent}} +{'-' * (WIDTH + 2)}",
            f"{'':{indent}}  {first}{'time'.center(WIDTH + 2 - len(first) - len(last))}{last}",
            *filter(None, legend),
        ]
    )


def _position(value: float, values: Sequence[float], size: int) -> int:
    """Return the value's place on a logarithmic axis that spans all the values."""
    span = math.log(max(values) / min(values))
    return round((size - 1) * math.log(value / min(values)) / span) if span else 0
