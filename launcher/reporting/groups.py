"""Group the repeats of a measurement, and work out how they scale. Only like is compared with like."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from launcher.reporting.entries import POOR_SCALING, ReportEntry
from launcher.reporting.losses import POOR_EFFICIENCY, Losses, split_gap
from launcher.telemetry.time_use import TimeUse
from launcher.types import SHARED_UNITS, Finding, counts_images, dollars_per_million
from launcher.workloads.rates import tidy

WORK = ("workload", "model", "batch_size", "precision", "mode", "data", "distortions", "options", "variables")
MACHINE = ("system", "tensorflow", "revision", "image", "setup", "uploads", "unit")
"""A run that fails early may not say these."""
COMMIT = ("commit", "dirty")
"""They keep repeats apart, but not a series: the digest of the uploads shows that its code is the same."""
MAPPINGS = ("options", "variables")
EXCHANGE = ("variable_update", "ps_type")
SIZE = ("devices", "workers", "ps", "efa_interfaces")
SERIES = (*WORK, *MACHINE, *EXCHANGE)
SHAPE = (*SERIES, *COMMIT, *SIZE)
LABELS = {
    "batch_size": "batch {}",
    "tensorflow": "TensorFlow {}",
    "data": "{} data",
    "distortions": "distortions",
    "revision": "revision {}",
    "ps_type": "ps on {}",
    "dirty": "uncommitted changes",
    **{name: name + " {}" for name in ("image", "setup", "uploads", "commit")},
    **{name: name + ": {}" for name in SIZE},
}
MEASURES = ("repeats", "mean", "stdev", "speedup", "efficiency", "dollars_per_million", "dollars_per_million_images")
WIDEST_REPEATS = 1.25
"""Logs that do not say their precision are repeats only if the fastest is at most this many times the slowest."""


def key_of(entry: ReportEntry, names: Iterable[str]) -> tuple[Any, ...]:
    values = ((name, getattr(entry, name)) for name in names)
    return tuple(json.dumps(value or {}, sort_keys=True) if name in MAPPINGS else value for name, value in values)


@dataclass(eq=False)
class RepeatGroup:
    """The entries that repeat one measurement."""

    entries: list[ReportEntry]
    first: ReportEntry
    """It stands for all."""
    base: "RepeatGroup | None" = None
    """The smallest of its series."""
    may_be_unlike: bool = False
    """Whether other logs have the same banner and a very different rate."""

    @cached_property
    def rates(self) -> list[float]:
        # Each worker of a cluster prints the whole cluster's total, and that is no repeat.
        measured = [(entry.task_index or 0, entry.rate) for entry in self.entries if entry.rate]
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

    @cached_property
    def measured(self) -> ReportEntry:
        """The first entry that has a rate, if any has."""
        return next((entry for entry in self.entries if entry.rate), self.first)

    @property
    def rate_name(self) -> str:
        return self.measured.rate_name

    @property
    def is_ambiguous(self) -> bool:
        return any(entry.metric_scope == "ambiguous" for entry in self.entries)

    @property
    def scales(self) -> bool:
        """Whether its rate is known to be one that grows with the cluster."""
        is_in_doubt = self.is_ambiguous or self.may_be_unlike or not self.first.is_identified
        return not is_in_doubt and self.first.unit not in SHARED_UNITS

    @property
    def speedup(self) -> float | None:
        return self.mean / self.base.mean if self.mean and self.base and self.base.mean else None

    @property
    def efficiency(self) -> float | None:
        if not (self.speedup and self.base and self.first.devices and self.base.first.devices):
            return None
        return self.speedup * self.base.first.devices / self.first.devices

    @cached_property
    def losses(self) -> Losses | None:
        """Where the gap between its efficiency and the ideal went. A base has none."""
        if not (self.efficiency and self.base) or self.base is self:
            return None
        is_synthetic = self.first.data == "synthetic"
        return split_gap(self.efficiency, self.time_uses, self.base.time_uses, is_synthetic=is_synthetic)

    @property
    def time_uses(self) -> list[TimeUse]:
        return [entry.time_use for entry in self.entries if entry.rate and entry.time_use]

    @property
    def scaling_findings(self) -> list[Finding]:
        if not (self.losses and self.efficiency and self.efficiency < POOR_EFFICIENCY):
            return []
        return [Finding(POOR_SCALING, "", f"Its scaling efficiency is only {self.efficiency:.0%}.")]

    @cached_property
    def dollars_per_million(self) -> float | None:
        scope = "ambiguous" if self.is_ambiguous else None
        return dollars_per_million(self.mean_of("hourly_cost"), self.mean, self.first.unit, scope)

    @property
    def dollars_per_million_images(self) -> float | None:
        return self.dollars_per_million if counts_images(self.first.unit) else None

    @cached_property
    def measures(self) -> dict[str, float | None]:
        values = {name: getattr(self, name) for name in MEASURES}
        if not self.measured.throughput:
            values["mean"] = None  # It would pass for the cluster's.
        return {name: tidy(value) if isinstance(value, float) else value for name, value in values.items()}

    def mean_of(self, name: str) -> float | None:
        """Return the mean of a field, such as `p99_ms`, over the repeats that have a rate."""
        known = [value for entry in self.entries if entry.rate and (value := getattr(entry, name))]
        return fmean(known) if known else None

    @property
    def outcomes_without_rate(self) -> str:
        words = {"succeeded": "gave no rate", "planned": "not run"}
        outcomes: Counter[str] = Counter()
        for entry in self.entries:
            if entry.status == "failed" and entry.failure:
                outcomes[f"failed ({entry.failure.kind})"] += 1
            elif not entry.rate:
                outcomes[words.get(entry.status, entry.status)] += 1
        return ", ".join(f"{count} {text}" if len(self.entries) > 1 else text for text, count in outcomes.items())


def partition(groups: Iterable[RepeatGroup], names: Sequence[str]) -> dict[tuple[Any, ...], list[RepeatGroup]]:
    """Put together the groups that agree in the named fields, in their order."""
    parts = defaultdict(list)
    for group in groups:
        parts[key_of(group.first, names)].append(group)
    return parts


def same_shapes(entries: Sequence[ReportEntry]) -> list[RepeatGroup]:
    """Put together the entries that agree in all that they say about what ran, and where."""
    machines = defaultdict(set)
    for entry in entries:
        if entry.rate:
            machines[key_of(entry, WORK)].add(key_of(entry, MACHINE))
    groups: dict[object, RepeatGroup] = {}
    for entry in entries:
        like = entry if entry.rate else _on_likely_machine(entry, machines[key_of(entry, WORK)])
        key = key_of(like, SHAPE) if like.is_identified else id(entry)
        groups.setdefault(key, RepeatGroup([], like)).entries.append(entry)
    return list(groups.values())


def group_entries(entries: Sequence[ReportEntry]) -> list[RepeatGroup]:
    """Return the groups of repeats series by series, from small to large."""
    groups = [part for group in same_shapes(entries) for part in _split_if_unlike(group)]
    by_size = sorted(groups, key=lambda group: [size or 0 for size in key_of(group.first, SIZE)])
    comparable = {group for group in by_size if group.mean and group.first.devices and group.scales}
    on_one_device = (
        group for group in by_size if group in comparable and group.first.devices == 1 and not group.first.ps
    )
    series, singles = partition(by_size, SERIES), partition(on_one_device, (*WORK, *MACHINE))
    for members in series.values():
        measured = [group for group in members if group in comparable]
        # One process on one device exchanges nothing, so it is the base for any way of exchanging.
        if measured and measured[0].first.devices != 1:
            measured = singles.get(key_of(measured[0].first, (*WORK, *MACHINE)), [])[:1] + measured
        if len({group.first.devices for group in measured}) > 1:
            for group in measured:
                group.base = measured[0]
    in_order = sorted(series.values(), key=lambda members: _order(members[0].first))
    return [group for members in in_order for group in members]


def _split_if_unlike(group: RepeatGroup) -> list[RepeatGroup]:
    """Give each log a group of its own if their rates suggest a setting that no banner shows, such as fp16."""
    is_in_doubt = group.first.source == "log" and not group.first.precision
    if not (is_in_doubt and group.rates and max(group.rates) > WIDEST_REPEATS * min(group.rates)):
        return [group]
    return [RepeatGroup([entry], entry, may_be_unlike=True) for entry in group.entries]


def _on_likely_machine(entry: ReportEntry, machines: Iterable[tuple[Any, ...]]) -> ReportEntry:
    """Fill in what a run that failed early does not say about its machine, if only one of `machines` fits."""
    own = key_of(entry, MACHINE)
    fitting = [key for key in machines if all(mine in (None, theirs) for mine, theirs in zip(own, key, strict=True))]
    return replace(entry, **dict(zip(MACHINE, fitting[0], strict=True))) if len(fitting) == 1 else entry


def _order(entry: ReportEntry) -> list[str]:
    values = key_of(entry, (*WORK, *MACHINE, "devices"))
    return [re.sub(r"(?<![\d.])\d+", lambda number: number[0].zfill(9), str(value or "")) for value in values]


def varying(groups: Sequence[RepeatGroup], names: Iterable[str]) -> list[str]:
    return [name for name in names if len({key_of(group.first, [name]) for group in groups}) > 1]


def by_unit(groups: Sequence[RepeatGroup]) -> dict[str, list[RepeatGroup]]:
    """Return the groups by the name of their rate. Those without a rate go with the first name."""
    units: dict[str, list[RepeatGroup]] = {group.rate_name: [] for group in groups if group.mean}
    for group in groups if units else ():
        units[group.rate_name if group.mean else next(iter(units))].append(group)
    return units


def field_text(entry: ReportEntry, name: str) -> str:
    value = getattr(entry, name)
    if name in MAPPINGS:
        return " ".join(key if option is True else f"{key}={option}" for key, option in (value or {}).items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if name in ("uploads", "setup", "commit") and value:
        return str(value)[:7]
    return "?" if value is None else str(value)


def label(entry: ReportEntry, names: Iterable[str]) -> str:
    return ", ".join(LABELS.get(name, "{}").format(field_text(entry, name)) for name in names if getattr(entry, name))
