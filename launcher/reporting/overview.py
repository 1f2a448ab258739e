"""A report's table and lists, as the terminal and the page both show them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import SERIES, SHAPE, RepeatGroup, field_text, label, varying
from launcher.types import dollars

HEADINGS = {"batch_size": "batch", "tensorflow": "TensorFlow", "variable_update": "update", "ps_type": "ps type"}
FIGURES: dict[str, Callable[[RepeatGroup], str | None]] = {
    "images/sec": lambda group: f"{group.mean:,.2f}" if group.mean else "-",
    "stdev": lambda group: None if group.stdev is None else f"{group.stdev:,.2f}",
    "p50 ms": lambda group: f"{value:,.2f}" if (value := group.latency("p50_ms")) else None,
    "p99 ms": lambda group: f"{value:,.2f}" if (value := group.latency("p99_ms")) else None,
    "runs": lambda group: str(group.repeats),
    "speed-up": lambda group: f"{group.speedup:.2f}" if group.speedup else None,
    "efficiency": lambda group: f"{group.efficiency:.0%}" if group.efficiency else None,
    "$/million": lambda group: dollars(price) if (price := group.dollars_per_million_images) else None,
    "note": lambda group: group.outcomes_without_rate,
}


class Overview(NamedTuple):
    common: str
    """What holds for every row."""
    header: list[str]
    rows: list[Sequence[str]]
    lists: dict[str, list[str]]
    """By title."""


def overview(groups: Sequence[RepeatGroup]) -> Overview:
    entries = [entry for group in groups for entry in group.entries]
    groups = [group for group in groups if group.first.source != "telemetry"]
    differing = varying(groups, SHAPE)
    names = [name for name in SHAPE if name in (*differing, "model", "devices")]
    if all(group.first.workers in (None, 1, group.first.devices) for group in groups) and "workers" in names:
        names.remove("workers" if any(group.first.workers != group.first.devices for group in groups) else "devices")
    columns = {HEADINGS.get(name, name): [_cell(group.first, name) for group in groups] for name in names}
    columns.update((title, [figure(group) or "" for group in groups]) for title, figure in FIGURES.items())
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    lists = {
        "Without a result": list(dict.fromkeys(_without_result(entries, names))),
        "Findings": [f"{_name(entry, names)}: {finding.message}" for entry in entries for finding in entry.findings],
        "GPU readings": [line for entry in entries if entry.source == "telemetry" for line in _readings(entry)],
    }
    common = label(groups[0].first, [name for name in SERIES if name not in names]) if groups else ""
    return Overview(common, list(columns), list(zip(*columns.values(), strict=True)), lists)


def _cell(entry: ReportEntry, name: str) -> str:
    if name == "model" and not entry.model:
        if entry.source != "job":
            return entry.path
        return "-" if entry.mode else str(entry.workload)  # Only what trains or infers is expected to have a model.
    return "" if name == "ps_type" and not entry.ps_type else field_text(entry, name)


def _name(entry: ReportEntry, names: Sequence[str]) -> str:
    return label(entry, names) if entry.source in ("job", "table") else entry.path


def _without_result(entries: Sequence[ReportEntry], names: Sequence[str]) -> Iterator[str]:
    for entry in entries:
        if failure := entry.failure:
            text = f"{_name(entry, names)}: {failure.message}"
            if entry.source == "job" and entry.path and not entry.path.endswith(".json"):
                text += f" ({entry.path})"
            if failure.lines and failure.kind != "bogus_result":
                text += f"\n  | {failure.lines[-1]}"
            yield text
        elif entry.status == "incomplete" and entry.source == "log":
            yield f"{entry.path}: It ends before a total, and shows no error."


def _readings(entry: ReportEntry) -> Iterator[str]:
    forms = {
        "peak_temperature": "up to {:g} °C",
        "utilisation": "{:.0f}% busy",
        "peak_memory_mib": "up to {:,.0f} MiB",
        "power_w": "{:.0f} W",
        "clock_mhz": "{:.0f} MHz",
    }
    for gpu in entry.gpus:
        known = [entry.system, *(form.format(gpu[name]) for name, form in forms.items() if name in gpu)]
        yield f"{entry.path}, GPU {gpu['number']}: {', '.join(filter(None, known))}"
