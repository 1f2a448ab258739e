"""Group the repeats of a measurement, and work out how they scale. Only like is compared with like."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from launcher.reporting.entries import ReportEntry
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.spec import ResultView

WORK = ("workload", "model", "batch_size", "precision", "mode", "data", "distortions", "options")
MACHINE = ("system", "tensorflow", "revision")
EXCHANGE = ("variable_update", "ps_type")
SIZE = ("devices", "workers", "ps")
SERIES = (*WORK, *MACHINE, *EXCHANGE)
SHAPE = (*SERIES, *SIZE)
LABELS = {
    "batch_size": "batch {}",
    "tensorflow": "TensorFlow {}",
    "data": "{} data",
    "distortions": "distortions",
    "revision": "revision {}",
    "ps_type": "ps on {}",
    **{name: name + ": {}" for name in SIZE},
}
MEASURES = ("repeats", "mean", "stdev", "speedup", "efficiency", "dollars_per_million_images")


def key_of(entry: ReportEntry, names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(
        json.dumps(entry.options, sort_keys=True) if name == "options" else getattr(entry, name) for name in names
    )


@dataclass(eq=False)
class RepeatGroup:
    """The entries that repeat one measurement."""

    entries: list[ReportEntry]
    first: ReportEntry
    """It stands for all."""
    base: "RepeatGroup | None" = None
    """The smallest of its series."""

    @cached_property
    def rates(self) -> list[float]:
        # Each worker of a cluster prints the whole cluster's total, and that is no repeat.
        measured = [(entry.task_index or 0, entry.images_per_sec) for entry in self.entries if entry.images_per_sec]
        lowest = min((index for index, _ in measured), default=0)
        return [rate for index, rate in measured if index == lowest]

    @property
    def repeats(self) -> int:
        return len(self.rates)

    @cached_property
    def mean(self) -> float | None:
        return fmean(self.rates) if self.rates else None

    @cached_property
    def stdev(self) -> float | None:
        return stdev(self.rates) if self.repeats > 1 else None

    @property
    def speedup(self) -> float | None:
        return self.mean / self.base.mean if self.mean and self.base and self.base.mean else None

    @property
    def efficiency(self) -> float | None:
        if not (self.speedup and self.base and self.first.devices and self.base.first.devices):
            return None
        return self.speedup * self.base.first.devices / self.first.devices

    @cached_property
    def dollars_per_million_images(self) -> float | None:
        prices = [entry.hourly_cost for entry in self.entries if entry.hourly_cost and entry.images_per_sec]
        return fmean(prices) / 3600 / self.mean * 1e6 if prices and self.mean else None

    @cached_property
    def measures(self) -> dict[str, float | None]:
        values = {name: getattr(self, name) for name in MEASURES}
        return {name: value and round(value, 6) for name, value in values.items()}

    def latency(self, name: str) -> float | None:
        """Return the mean of the repeats' percentile, such as `p99_ms`."""
        known = [value for entry in self.entries if (value := getattr(entry, name))]
        return fmean(known) if known else None

    @property
    def outcomes_without_rate(self) -> str:
        words = {"succeeded": "gave no rate", "planned": "not run"}
        outcomes: Counter[str] = Counter()
        for entry in self.entries:
            if entry.status == "failed" and entry.failure:
                outcomes[f"failed ({entry.failure.kind})"] += 1
            elif not entry.images_per_sec:
                outcomes[words.get(entry.status, entry.status)] += 1
        return ", ".join(f"{count} {text}" if len(self.entries) > 1 else text for text, count in outcomes.items())


def partition(groups: Iterable[RepeatGroup], names: Sequence[str]) -> dict[tuple[Any, ...], list[RepeatGroup]]:
    """Put together the groups that agree in the named fields, in their order."""
    parts = defaultdict(list)
    for group in groups:
        parts[key_of(group.first, names)].append(group)
    return parts


def group_entries(entries: Sequence[ReportEntry]) -> list[RepeatGroup]:
    """Return the groups series by series, from small to large."""
    machines = defaultdict(set)
    for entry in entries:
        if entry.images_per_sec:
            machines[key_of(entry, WORK)].add(key_of(entry, MACHINE))
    groups: dict[tuple[Any, ...], RepeatGroup] = {}
    for entry in entries:
        like = entry if entry.images_per_sec else _on_likely_machine(entry, machines[key_of(entry, WORK)])
        # Without a banner, nothing shows that two logs measure the same.
        key = key_of(like, SHAPE if like.model or like.options else (*SHAPE, "path"))
        groups.setdefault(key, RepeatGroup([], like)).entries.append(entry)
    by_size = sorted(groups.values(), key=lambda group: [size or 0 for size in key_of(group.first, SIZE)])
    on_one_device = (group for group in by_size if group.mean and group.first.devices == 1 and not group.first.ps)
    series, singles = partition(by_size, SERIES), partition(on_one_device, (*WORK, *MACHINE))
    for members in series.values():
        measured = [group for group in members if group.mean and group.first.devices]
        # One process on one device exchanges nothing, so it is the base for any way of exchanging.
        if measured and measured[0].first.devices != 1:
            measured = singles.get(key_of(measured[0].first, (*WORK, *MACHINE)), [])[:1] + measured
        if len({group.first.devices for group in measured}) > 1:
            for group in (*members, measured[0]):
                group.base = measured[0]
    in_order = sorted(series.values(), key=lambda members: _order(members[0].first))
    return [group for members in in_order for group in members]


def _on_likely_machine(entry: ReportEntry, machines: Iterable[tuple[Any, ...]]) -> ReportEntry:
    """Fill in what a run that failed early does not say about its machine, if only one of `machines` fits."""
    own = key_of(entry, MACHINE)
    fitting = [key for key in machines if all(mine in (None, theirs) for mine, theirs in zip(own, key, strict=True))]
    return replace(entry, **dict(zip(MACHINE, fitting[0], strict=True))) if len(fitting) == 1 else entry


def _order(entry: ReportEntry) -> list[str]:
    values = key_of(entry, (*WORK, *MACHINE, "devices"))
    return [str(value or "").zfill(9) if isinstance(value, int) else str(value or "") for value in values]


def varying(groups: Sequence[RepeatGroup], names: Iterable[str]) -> list[str]:
    return [name for name in names if len({key_of(group.first, [name]) for group in groups}) > 1]


def columns_of(groups: Sequence[RepeatGroup]) -> list[str]:
    """Return the fields that a table of these groups shows."""
    differing = varying(groups, SHAPE)
    names = [name for name in SHAPE if name in (*differing, "model", "devices")]
    if all(group.first.workers in (None, 1, group.first.devices) for group in groups) and "workers" in names:
        names.remove("workers" if any(group.first.workers != group.first.devices for group in groups) else "devices")
    return names


def rate_name_of(groups: Iterable[RepeatGroup]) -> str:
    """Return what the workloads of these groups call their rate."""
    specs = (WORKLOADS.get(str(group.first.workload)) for group in groups if group.mean)
    return " or ".join(sorted({(spec.view if spec else ResultView).rate_name for spec in specs})) or "images/sec"


def _field_text(entry: ReportEntry, name: str) -> str:
    value = getattr(entry, name)
    if name == "options":
        return " ".join(key if option is True else f"{key}={option}" for key, option in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "?" if value is None else str(value)


def cell_text(entry: ReportEntry, name: str) -> str:
    if name == "model" and not entry.model:
        if entry.source != "job":
            return entry.path
        return "-" if entry.mode else str(entry.workload)  # Only what trains or infers is expected to have a model.
    return "" if name == "ps_type" and not entry.ps_type else _field_text(entry, name)


def label(entry: ReportEntry, names: Iterable[str]) -> str:
    return ", ".join(LABELS.get(name, "{}").format(_field_text(entry, name)) for name in names if getattr(entry, name))
