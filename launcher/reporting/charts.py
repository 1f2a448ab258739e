"""The charts, as PNG."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from launcher.display.text import printable
from launcher.reporting.groups import SERIES, SIZE, Group, key_of, label, varying
from launcher.reporting.timelines import Points, Timeline, timeline
from launcher.types import dollars

MOST_PANELS, MOST_LINES, MOST_BARS, MOST_SEARCHED = 6, 6, 30, 100
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
"""They stay apart for the colour-blind."""
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
    "legend.fontsize": 8,
    "legend.frameon": False,
}
K80_GPUS = (1, 8, 16, 32, 64)
K80 = {
    ("resnet50", 64): (52.4, 378, 751, 1388, 2744),
    ("resnet50", 32): (48.4, 333, 667, 1180, 2315),
    ("inception3", 64): (29.7, 229, 459, 902, 1783),
    ("inception3", 32): (29.2, 219, 427, 820, 1608),
    ("resnet152", 32): (19.4, 146, 291, 565, 981),
}
"""TensorFlow's published images/sec of May 2017, on p2.8xlarge with synthetic data, by model and batch per GPU."""
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


class Chart(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes


def draw_charts(groups: Sequence[Group], *, k80: bool, thermal_threshold: float) -> list[Chart]:
    """Those for which there is data."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        runs = [each for each in groups if each.first.source != "telemetry"]
        return [
            *_scaling(runs, k80),
            *_latency(runs),
            *_throughput(runs),
            *_cost(runs),
            *_over_time(groups, thermal_threshold),
        ]


def _scaling(groups: Sequence[Group], k80: bool) -> Iterator[Chart]:
    models: dict[str, dict[object, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in (each for each in groups if each.base and each.speedup and each.first.devices):
        models[group.first.model or "command"][key_of(group.first, SERIES)].append(group)
    drawn = dict(sorted(models.items(), key=lambda item: -sum(map(len, item[1].values())))[: MOST_PANELS - k80])
    if k80 and not any(model in drawn for model, _ in K80):
        drawn["resnet50"] = {}
    if not drawn:
        return
    figure, panels = _panels(len(drawn), 3.2 + 0.3 * min(max(map(len, drawn.values())), MOST_LINES))
    count = 0
    for panel, (model, series) in zip(panels, sorted(drawn.items()), strict=True):
        axes = panel.subplots()
        lines = [each for each in series.values() if each != [each[0].base]]
        lines = sorted(lines, key=_prominence)[:MOST_LINES]
        names, sizes = varying([each[0] for each in series.values()], SERIES) or ["batch_size", "precision"], set()
        for colour, members in zip(COLOURS, lines, strict=False):
            sizes |= _scaling_line(axes, members, colour, _wrapped(label(members[0].first, names), 70))
        count += len(lines)
        if lines:
            axes.plot([], [], ":", color="grey", label="ideal")
        batches = [each[0].first.batch_size for each in lines]
        published = [each for each in K80 if k80 and each[0] == model]
        for key in [each for each in published if each[1] in batches] or published[:1]:
            name = f"reference: K80 as published in 2017, batch {key[1]}"
            axes.plot(K80_GPUS, K80[key], "s--", color="black", markersize=3, linewidth=1, label=name)
            sizes.update(K80_GPUS)
        axes.set(title=_wrapped(model, 60), xlabel="devices", ylabel="images/sec", xscale="log", yscale="log")
        axes.set_xticks(sorted(sizes), map(str, sorted(sizes)))
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(
            matplotlib.ticker.LogLocator(subs=(1, 2, 5) if high > 20 * low else (1, 1.5, 2, 3, 5, 7))
        )
        axes.yaxis.set(major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())
        axes.grid()
        panel.legend(loc="outside lower left")
    available = sum(each != [each[0].base] for series in models.values() for each in series.values())
    caption = "The dotted lines grow in proportion to the devices. Whiskers are one standard deviation of the repeats."
    yield _chart("scaling", "Scaling", caption + _share(count, available, "series"), figure)


def _prominence(series: Sequence[Group]) -> tuple[bool, int, float]:
    return series[0].first.mode == "inference", -len(series), -max(each.mean or 0 for each in series)


def _scaling_line(axes: Any, members: Sequence[Group], colour: str, name: str) -> set[int]:
    """Through the fastest at each size. Returns the sizes."""
    base = members[0].base
    assert base and base.mean and base.first.devices
    points = [(each.first.devices or 1, each.mean or 0, each.stdev or 0) for each in (base, *members)]
    best = {devices: mean for devices, mean, _ in sorted(points)}
    axes.plot(best.keys(), best.values(), "o-", color=colour, markersize=4, label=name)
    axes.errorbar(*zip(*points, strict=True), fmt="o", color=colour, markersize=3, capsize=3)
    axes.plot(best.keys(), [base.mean * each / base.first.devices for each in best], ":", color=colour)
    return set(best)


def _latency(groups: Sequence[Group]) -> Iterator[Chart]:
    """A panel for each model, and in it a line through the batch sizes of each concurrency."""
    names = [name for name in (*SERIES, *SIZE) if name not in ("model", "batch_size")]
    models: dict[str, dict[object, list[Group]]] = defaultdict(lambda: defaultdict(list))
    for group in (each for each in groups if each.mean and each.latency("p50_ms")):
        models[str(group.first.model)][key_of(group.first, names)].append(group)
    if not models:
        return
    figure, panels = _panels(min(len(models), MOST_PANELS), 4)
    for panel, (model, series) in zip(panels, sorted(models.items()), strict=False):
        axes, differing = panel.subplots(), varying([each[0] for each in series.values()], names) or ["options"]
        for colour, members in zip(COLOURS, series.values(), strict=False):
            members.sort(key=lambda each: each.first.batch_size or 0)
            medians, tails = ([each.latency(name) for each in members] for name in ("p50_ms", "p99_ms"))
            rates = [each.mean for each in members]
            axes.plot(
                medians, rates, "o-", color=colour, markersize=4, label=_wrapped(label(members[0].first, differing), 70)
            )
            axes.hlines(rates, medians, tails, color=colour, linewidth=1, linestyles=":")
            axes.plot(tails, rates, "|", color=colour)
            for group, point in zip(members, zip(medians, rates, strict=True), strict=True):
                axes.annotate(
                    group.first.batch_size, point, (0, 5), textcoords="offset points", ha="center", color=colour
                )
        latency = "latency of a batch, ms: p50, dotted to p99\n(the numbers are batch sizes)"
        axes.set(title=_wrapped(model, 60), xlabel=latency, ylabel="images/sec", xscale="log")
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set(major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())
        axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
        axes.grid()
        panel.legend(loc="outside lower left")
    counts = [len(series) for _, series in sorted(models.items())]
    drawn = sum(min(count, MOST_LINES) for count in counts[:MOST_PANELS])
    caption = "Each point is a median, with its batch size. The dotted line reaches to the 99th percentile."
    yield _chart("latency", "Throughput against latency", caption + _share(drawn, sum(counts), "series"), figure)


def _throughput(groups: Sequence[Group]) -> Iterator[Chart]:
    if not any(each.mean for each in groups):
        return
    chosen = _for_bars(groups)
    texts = [f"{each.mean:,.{0 if each.mean > 100 else 2}f}" if each.mean else each.trouble for each in chosen]
    figure = _bars(chosen, [each.mean for each in chosen], [each.stdev for each in chosen], texts, "images/sec")
    caption = f"Means of the repeats, with one standard deviation.{_share(len(chosen), len(groups), 'rows')}"
    yield _chart("throughput", "Throughput by model", caption, figure)


def _cost(groups: Sequence[Group]) -> Iterator[Chart]:
    if chosen := _for_bars(priced := [each for each in groups if each.dollars_per_million_images]):
        prices = [each.dollars_per_million_images for each in chosen]
        texts = [dollars(each or 0) for each in prices]
        figure = _bars(chosen, prices, [None] * len(chosen), texts, "US dollars per million images")
        caption = "The job's instances at its rate, without the time to start them."
        yield _chart("cost", "Cost", caption + _share(len(chosen), len(priced), "rows"), figure)


def _for_bars(groups: Sequence[Group]) -> list[Group]:
    """If there are too many, the fastest of each model."""
    by_model = defaultdict(list)
    for group in sorted(groups, key=lambda each: -(each.mean or 0)):
        by_model[group.first.model].append(id(group))
    ranks = {identity: rank for members in by_model.values() for rank, identity in enumerate(members)}
    kept = set(sorted(ranks, key=ranks.__getitem__)[:MOST_BARS])
    return sorted((each for each in groups if id(each) in kept), key=lambda each: each.first.model or "")


def _bars(
    groups: Sequence[Group],
    values: Sequence[float | None],
    errors: Sequence[float | None],
    texts: Sequence[str],
    unit: str,
) -> Figure:
    differing = varying(groups, (*SERIES, *SIZE))
    names = [
        "model",
        *(name for name in differing if name != "model" and not (name == "workers" and "devices" in differing)),
    ]
    labels = [_wrapped(label(each.first, names) or each.first.path, 64) for each in groups]
    figure = Figure(
        (10, 0.7 + len(groups) * (0.42 if any("\n" in each for each in labels) else 0.28)), layout="constrained"
    )
    axes, models = figure.subplots(), list(dict.fromkeys(each.first.model for each in groups))
    for row, (group, value, error, text) in enumerate(zip(groups, values, errors, texts, strict=True)):
        if value:
            axes.barh(row, value, 0.7, xerr=error, color=COLOURS[models.index(group.first.model) % len(COLOURS)])
        end = ((value or 0) + (error or 0), row)
        axes.annotate(text, end, (4, 0), textcoords="offset points", va="center", color="black" if value else "#b00020")
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel=unit, ylim=(len(groups) - 0.4, -0.6), xlim=(0, axes.get_xlim()[1] * 1.1))
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(axis="x")
    return figure


def _over_time(groups: Sequence[Group], threshold: float) -> Iterator[Chart]:
    def interest(group: Group) -> tuple[bool, bool, int]:
        kinds = {finding.kind for each in group.entries for finding in each.findings} - {"nan_loss"}
        return not kinds, not group.mean, -(group.first.devices or 0)

    entries = (max(each.entries, key=lambda entry: len(entry.findings)) for each in sorted(groups, key=interest))
    lines = ((entry, line) for entry in islice(entries, MOST_SEARCHED) if (line := timeline(entry)))
    if not (drawn := list(islice(lines, MOST_PANELS))):
        return
    figure, panels = _panels(len(drawn), 3.2)
    names = dict.fromkeys(
        ["model", *varying(groups, ("system", "batch_size", "precision", "mode", "options")), "devices"]
    )
    for panel, (entry, line) in zip(panels, drawn, strict=True):
        _timeline(panel, line, _wrapped(label(entry, names) or entry.path, 52), threshold)
    caption = (
        "The first worker's own rate, averaged over its steps so far, and under it the GPUs' temperatures or else the "
        "CPU's load. One run for each row of the table: those with findings first, then the largest."
    )
    yield _chart("timeline", "Over time", caption + _share(len(drawn), len(groups), "rows"), figure)


def _timeline(panel: Any, line: Timeline, title: str, threshold: float) -> None:
    began = min(points[0][0] for points in (line.rates, line.cpu, *line.temperatures.values()) if points)

    def plot(axes: Any, points: Points, **style: Any) -> None:
        axes.plot([time - began for time, _ in points], [value for _, value in points], **style)

    above, below = panel.subplots(2, sharex=True)
    plot(above, line.rates, color=COLOURS[0], marker="." if len(line.rates) < 50 else None)
    peak = max((rate for _, rate in line.rates if math.isfinite(rate)), default=0) or 1
    above.set(title=title, ylabel="images/sec", ylim=(0, 1.15 * peak))
    for points in line.temperatures.values():
        plot(below, points, color=COLOURS[1], linewidth=1)
    if line.temperatures:
        below.axhline(threshold, color="grey", linestyle="--", linewidth=1)
        below.set(ylabel="GPU °C")
    else:
        plot(below, line.cpu, color=COLOURS[2])
        below.set(ylabel="CPU %", ylim=(0, 105))
    below.set(xlabel="seconds")
    above.yaxis.set_major_formatter(PLAIN_NUMBERS)
    above.grid()
    below.grid()


def _panels(count: int, height: float) -> tuple[Figure, list[Any]]:
    columns, rows = min(count, 2), math.ceil(count / 2)
    figure = Figure((10 if count > 1 else 7, height * rows), layout="constrained")
    return figure, list(figure.subfigures(rows, columns, squeeze=False).flat)[:count]


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")


def _share(drawn: int, available: int, what: str) -> str:
    return f" It shows {drawn} of {available} {what}." * (drawn < available)


def _chart(name: str, title: str, caption: str, figure: Figure) -> Chart:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return Chart(name, title, caption, png.getvalue())
