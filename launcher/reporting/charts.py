"""Draw a report's charts as PNG."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from launcher.display.text import printable
from launcher.reporting.groups import SERIES, SHAPE, RepeatGroup, by_unit, label, partition, varying
from launcher.reporting.losses import CAUSES, LOSSES
from launcher.reporting.table import Table
from launcher.reporting.timelines import Points, Timeline, read_timeline
from launcher.telemetry.findings import LOSS_KINDS
from launcher.types import IMAGES, counted, dollars, rate_name, rate_text

MOST_PANELS, MOST_LINES, MOST_BARS, MOST_SEARCHED = 6, 6, 30, 100
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
"""They stay apart for the colour-blind."""
LOSS_COLOURS = ("#7fd1b9", "#56b4e9", "#ee8866", "#f0e442", "#dda0c8", "#cccccc")
"""These are light enough for black text."""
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
LATENCY_AXIS = "latency of a batch, ms: p50, dotted to p99\n(the numbers are batch sizes)"
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.10g}")


class Chart(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes


def draw_charts(groups: Sequence[RepeatGroup], table: Table, *, k80: bool, thermal_threshold: float) -> list[Chart]:
    """Return the charts for which there is data."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")
        runs = [group for group in groups if group.first.source != "telemetry"]
        charts = [_losses(runs, table), _scaling(runs, table, k80), _latency(runs, table)]
        for number, (unit, members) in enumerate(by_unit(runs).items()):  # One axis cannot show two units.
            suffix = f"-{number + 1}" if number else ""
            charts += [_throughput(members, table, unit, suffix), _cost(members, table, suffix)]
        return list(filter(None, [*charts, _over_time(groups, table, thermal_threshold)]))


def _series_by_model(groups: Iterable[RepeatGroup], names: Sequence[str]) -> dict[str, list[list[RepeatGroup]]]:
    """Return each model's series, in which the groups have the same values for `names`."""
    models = defaultdict(list)
    for group in groups:
        models[group.first.model or f"{group.first.workload}, {group.rate_name}"].append(group)
    return {model: list(partition(own, names).values()) for model, own in models.items()}


def _scaling(groups: Sequence[RepeatGroup], table: Table, k80: bool) -> Chart | None:
    models = _series_by_model((group for group in groups if group.speedup and group.first.devices), SERIES)
    room = MOST_PANELS - 1 if k80 else MOST_PANELS
    drawn = dict(sorted(models.items(), key=lambda item: -sum(map(len, item[1])))[:room])
    if k80 and not any(model in drawn for model, _ in K80):
        drawn["resnet50"] = []
    if not drawn:
        return None
    figure, panels = _panels(len(drawn), 3.2 + 0.3 * min(max(map(len, drawn.values())), MOST_LINES))
    count = 0
    for panel, (model, series) in zip(panels, sorted(drawn.items()), strict=True):
        axes, sizes = panel.subplots(), set()
        lines = sorted(filter(_is_line, series), key=_prominence)[:MOST_LINES]
        names = varying([members[0] for members in series], SERIES) or ["batch_size", "precision"]
        for colour, members in zip(COLOURS, lines, strict=False):
            sizes |= _scaling_line(
                axes, members, colour, _wrapped(label(table.shown[members[0]], names) or "measured", 70)
            )
        count += len(lines)
        if lines:
            axes.plot([], [], ":", color="grey", label="ideal")
        published = [batch for name, batch in K80 if k80 and name == model]
        measured = {members[0].first.batch_size for members in lines}
        for batch in [batch for batch in published if batch in measured] or published[:1]:
            name = f"reference: K80 as published in 2017, batch {batch}"
            axes.plot(K80_GPUS, K80[model, batch], "s--", color="black", markersize=3, linewidth=1, label=name)
            sizes.update(K80_GPUS)
        _label_panel(panel, axes, model, series, "devices")
        axes.set(yscale="log")
        axes.set_xticks(sorted(sizes), map(str, sorted(sizes)))
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        log_ticks(axes.yaxis, (1, 2, 5) if high > 20 * low else (1, 1.5, 2, 3, 5, 7))
    available = sum(_is_line(members) for series in models.values() for members in series)
    caption = "The dotted lines grow in proportion to the devices. Whiskers are one standard deviation of the repeats."
    return _chart("scaling", "Scaling", caption + _share(count, available, "series"), figure)


def _is_line(members: Sequence[RepeatGroup]) -> bool:
    return members != [members[0].base]


def _prominence(members: Sequence[RepeatGroup]) -> tuple[bool, int, float]:
    return members[0].first.mode == "inference", -len(members), -max(group.mean or 0 for group in members)


def _scaling_line(axes: Any, members: Sequence[RepeatGroup], colour: str, name: str) -> set[int]:
    """Draw a line through the fastest group of each size, and return the sizes."""
    base = members[0].base
    assert base and base.mean and base.first.devices
    points = [(group.first.devices or 1, group.mean or 0, group.stdev or 0) for group in (base, *members)]
    best = {devices: mean for devices, mean, _ in sorted(points)}
    axes.plot(best.keys(), best.values(), "o-", color=colour, markersize=4, label=name)
    axes.errorbar(*zip(*points, strict=True), fmt="o", color=colour, markersize=3, capsize=3)
    axes.plot(best.keys(), [base.mean * devices / base.first.devices for devices in best], ":", color=colour)
    return set(best)


def _losses(groups: Sequence[RepeatGroup], table: Table) -> Chart | None:
    """Draw a bar for each row, from what it achieved through each cause of loss to the ideal."""
    if not (scaled := [group for group in groups if group.losses]):
        return None
    rows = {table.name(group): group.losses for group in _fastest_of_each_model(scaled) if group.losses}
    parts = {"achieved": [1 - losses.gap for losses in rows.values()]}
    parts |= {name: [losses.shares[cause] for losses in rows.values()] for cause, name in CAUSES.items()}
    figure = Figure((10, 1.0 + 0.42 * len(rows)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(rows)
    for (name, shares), colour in zip(parts.items(), LOSS_COLOURS, strict=True):
        bars = axes.barh(range(len(rows)), shares, 0.7, left=ends, color=colour, edgecolor="white", label=name)
        axes.bar_label(bars, [f"{share:.0%}" if share >= 0.045 else "" for share in shares], label_type="center")
        ends = [end + share for end, share in zip(ends, shares, strict=True)]
    axes.set_yticks(range(len(rows)), [_wrapped(name, 40) for name in rows])
    axes.secondary_yaxis("right").set_yticks(range(len(rows)), [losses.certainty for losses in rows.values()])
    axes.set(xlabel="share of the ideal rate", xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=len(parts))
    caption = "The ideal is the rate of the smallest run, times the growth in devices."
    return _chart("losses", LOSSES, caption + _share(len(rows), len(scaled), "rows"), figure)


def _latency(groups: Sequence[RepeatGroup], table: Table) -> Chart | None:
    """Draw a panel for each model, and in it a line through the batch sizes of each concurrency."""
    names = [name for name in SHAPE if name not in ("model", "batch_size")]
    if not (models := _series_by_model((group for group in groups if group.mean and group.mean_of("p50_ms")), names)):
        return None
    figure, panels = _panels(min(len(models), MOST_PANELS), 4)
    count = 0
    for panel, (model, series) in zip(panels, sorted(models.items()), strict=False):
        axes = panel.subplots()
        differing = varying([members[0] for members in series], names) or ["options"]
        for colour, members in zip(COLOURS, series, strict=False):
            members.sort(key=lambda group: group.first.batch_size or 0)
            _latency_line(axes, members, colour, _wrapped(label(table.shown[members[0]], differing) or "measured", 70))
            count += 1
        _label_panel(panel, axes, model, series, LATENCY_AXIS)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
        log_ticks(axes.xaxis, (1, 2, 5))
        axes.yaxis.set_major_formatter(PLAIN_NUMBERS)
    caption = "Each point is a median, with its batch size. The dotted line reaches to the 99th percentile."
    caption += _share(count, sum(map(len, models.values())), "series")
    return _chart("latency", "Throughput against latency", caption, figure)


def _latency_line(axes: Any, members: Sequence[RepeatGroup], colour: str, name: str) -> None:
    rows = [(group.mean, group.mean_of("p50_ms"), group.mean_of("p99_ms")) for group in members]
    rates, medians, tails = zip(*rows, strict=True)
    axes.plot(medians, rates, "o-", color=colour, markersize=4, label=name)
    axes.hlines(rates, medians, tails, color=colour, linewidth=1, linestyles=":")
    axes.plot(tails, rates, "|", color=colour)
    for group, *point in zip(members, medians, rates, strict=True):
        axes.annotate(group.first.batch_size, point, (0, 5), textcoords="offset points", ha="center", color=colour)


def _label_panel(panel: Any, axes: Any, model: str, series: list[list[RepeatGroup]], xlabel: str) -> None:
    axes.set(
        title=_wrapped(model, 60),
        xlabel=xlabel,
        ylabel=series[0][0].rate_name if series else rate_name(IMAGES),
        xscale="log",
    )
    axes.grid()
    panel.legend(loc="outside lower left")


def log_ticks(axis: Any, multiples: Sequence[float] | Literal["all"]) -> None:
    axis.set(major_locator=LogLocator(subs=multiples), major_formatter=PLAIN_NUMBERS, minor_formatter=NullFormatter())


def _throughput(groups: Sequence[RepeatGroup], table: Table, unit: str, suffix: str) -> Chart:
    def bar(group: RepeatGroup) -> tuple[float, float | None, str]:
        if not group.mean:
            return 0, None, group.outcomes_without_rate
        text = f"{group.mean:,.0f}" if group.mean > 100 else rate_text(group.mean)
        return group.mean, group.stdev, f"{text} (ambiguous scope)" if group.is_ambiguous else text

    caption = f"Means of the repeats, with one standard deviation.{_share(MOST_BARS, len(groups), 'rows')}"
    title = "Throughput" if unit == "throughput" else f"Throughput, {unit}"
    return _chart(f"throughput{suffix}", title, caption, _bars(groups, table, bar, unit))


def _cost(groups: Sequence[RepeatGroup], table: Table, suffix: str) -> Chart | None:
    def bar(group: RepeatGroup) -> tuple[float, None, str]:
        price = group.dollars_per_million or 0
        return price, None, dollars(price)

    if not (priced := [group for group in groups if group.dollars_per_million]):
        return None
    share = _share(MOST_BARS, len(priced), "rows")
    caption = f"The job's instances at its rate, without the time to start them.{share}"
    unit = f"US dollars per million {counted(priced[0].first.unit)}"
    return _chart(f"cost{suffix}", "Cost", caption, _bars(priced, table, bar, unit))


def _fastest_of_each_model(groups: Sequence[RepeatGroup]) -> list[RepeatGroup]:
    """Return at most MOST_BARS groups, by model."""
    by_model = partition(sorted(groups, key=lambda group: -(group.mean or 0)), ["model"])
    ranks = {group: rank for members in by_model.values() for rank, group in enumerate(members)}
    kept = set(sorted(ranks, key=ranks.__getitem__)[:MOST_BARS])
    return sorted((group for group in groups if group in kept), key=lambda group: group.first.model or "")


def _bars(
    groups: Sequence[RepeatGroup],
    table: Table,
    bar: Callable[[RepeatGroup], tuple[float, float | None, str]],
    unit: str,
) -> Figure:
    """Draw a bar for each group. `bar` returns its length, its whisker and its text."""
    groups = _fastest_of_each_model(groups)
    labels = [_wrapped(table.name(group), 64) for group in groups]
    row_height = 0.42 if any("\n" in text for text in labels) else 0.28
    figure = Figure((10, 0.7 + len(groups) * row_height), layout="constrained")
    axes = figure.subplots()
    models = list(dict.fromkeys(group.first.model for group in groups))
    for row, group in enumerate(groups):
        value, error, text = bar(group)
        if value:
            axes.barh(row, value, 0.7, xerr=error, color=COLOURS[models.index(group.first.model) % len(COLOURS)])
        end = (value + (error or 0), row)
        axes.annotate(text, end, (4, 0), textcoords="offset points", va="center", color="black" if value else "#b00020")
    axes.set_yticks(range(len(groups)), labels)
    axes.set(xlabel=unit, ylim=(len(groups) - 0.4, -0.6), xlim=(0, axes.get_xlim()[1] * 1.1))
    axes.xaxis.set_major_formatter(PLAIN_NUMBERS)
    axes.grid(axis="x")
    return figure


def _over_time(groups: Sequence[RepeatGroup], table: Table, threshold: float) -> Chart | None:
    def interest(group: RepeatGroup) -> tuple[bool, bool, int]:
        kinds = {finding.kind for entry in group.entries for finding in entry.findings} - set(LOSS_KINDS)
        return not kinds, not group.mean, -(group.first.devices or 0)

    drawn: list[tuple[Timeline, str]] = []
    for group in sorted(groups, key=interest)[:MOST_SEARCHED]:
        entry = max(group.entries, key=lambda entry: len(entry.findings))
        if len(drawn) < MOST_PANELS and (line := read_timeline(entry)):
            drawn.append((line, table.name(group) if group in table.shown else entry.path))
    if not drawn:
        return None
    figure, panels = _panels(len(drawn), 3.2)
    for panel, (line, name) in zip(panels, drawn, strict=True):
        _draw_timeline(panel, line, _wrapped(name, 52), threshold)
    caption = (
        "The rate as one task printed it, whose axis says if it is per worker, per device or for the cluster. Under it "
        "are the GPUs' temperatures or else the CPU's load. One run for each row of the table: those with findings "
        "first, then the largest."
    )
    return _chart("timeline", "Over time", caption + _share(len(drawn), len(groups), "rows"), figure)


def _draw_timeline(panel: Any, line: Timeline, title: str, threshold: float) -> None:
    began = min(points[0][0] for points in (line.rates, line.cpu, *line.temperatures) if points)

    def plot(axes: Any, points: Points, **style: Any) -> None:
        axes.plot([time - began for time, _ in points], [value for _, value in points], **style)

    above, below = panel.subplots(2, sharex=True)
    plot(above, line.rates, color=COLOURS[0], marker="." if len(line.rates) < 50 else None)
    peak = max((rate for _, rate in line.rates if math.isfinite(rate)), default=0) or 1
    above.set(title=title, ylabel=line.rate_label, ylim=(0, 1.15 * peak))
    for points in line.temperatures:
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
    return f" It shows {drawn} of {available} {what}." if drawn < available else ""


def _chart(name: str, title: str, caption: str, figure: Figure) -> Chart:
    return Chart(name, title, caption, as_png(figure))


def as_png(figure: Figure) -> bytes:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": "launcher"})
    return png.getvalue()
