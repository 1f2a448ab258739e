"""Repeats taken together, and how they scale. Only like is compared with like."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from launcher.reporting.entries import Entry

WORK = ("workload", "model", "batch_size", "precision", "mode", "data", "distortions", "options")
MACHINE = ("system", "tensorflow", "revision")
EXCHANGE = ("variable_update", "ps_type")
SIZE = ("devices", "workers", "ps")
SERIES = (*WORK, *MACHINE, *EXCHANGE)
MEASURES = ("repeats", "mean", "stdev", "speedup", "efficiency", "dollars_per_million_images")


def key_of(entry: Entry, names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(
        json.dumps(entry.options, sort_keys=True) if name == "options" else getattr(entry, name) for name in names
    )


@dataclass
class Group:
    """Repeats of one measurement."""

    entries: list[Entry]
    first: Entry
    """It stands for all."""
    base: "Group | None" = None
    """The smallest of its series."""

    @cached_property
    def rates(self) -> list[float]:
        # Each worker of a cluster prints the whole cluster's total, and that is no repeat.
        measured = [each for each in self.entries if each.images_per_sec]
        lowest = min((each.task_index or 0 for each in measured), default=0)
        return [each.images_per_sec for each in measured if each.images_per_sec and (each.task_index or 0) == lowest]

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
        prices = [each.hourly_cost for each in self.entries if each.hourly_cost and each.images_per_sec]
        return fmean(prices) / 3600 / self.mean * 1e6 if prices and self.mean else None

    def latency(self, name: str) -> float | None:
        """The mean of the repeats' percentile, such as `p99_ms`."""
        known = [value for each in self.entries if (value := getattr(each, name))]
        return fmean(known) if known else None

    @property
    def trouble(self) -> str:
        """What became of the entries that have no rate."""
        whys = Counter(
            f"failed ({each.failure.kind})" if each.status == "failed" and each.failure else each.status
            for each in self.entries
            if not each.images_per_sec
        )
        words = {"succeeded": "gave no rate", "planned": "not run"}
        return ", ".join(f"{count} " * (len(self.entries) > 1) + words.get(why, why) for why, count in whys.items())


def group_entries(entries: Sequence[Entry]) -> list[Group]:
    """Series by series, each from small to large."""
    machines: dict[tuple[Any, ...], dict[tuple[Any, ...], None]] = defaultdict(dict)
    for entry in (each for each in entries if each.images_per_sec):
        machines[key_of(entry, WORK)][key_of(entry, MACHINE)] = None
    groups: dict[tuple[Any, ...], Group] = {}
    for entry in entries:
        like = entry if entry.images_per_sec else _placed(entry, machines.get(key_of(entry, WORK), {}))
        # Without a banner, nothing shows that two logs measure the same.
        key = key_of(like, (*SERIES, *SIZE, *["path"] * (not (like.model or like.options))))
        groups.setdefault(key, Group([], like)).entries.append(entry)
    series, singles = defaultdict(list), defaultdict(list)
    for group in sorted(groups.values(), key=lambda each: [size or 0 for size in key_of(each.first, SIZE)]):
        series[key_of(group.first, SERIES)].append(group)
        if group.mean and group.first.devices == 1 and not group.first.ps:
            singles[key_of(group.first, (*WORK, *MACHINE))].append(group)
    for members in series.values():
        measured = [each for each in members if each.mean and each.first.devices]
        # One process on one device exchanges nothing, so it is the base for any way of exchanging.
        if measured and measured[0].first.devices != 1:
            measured = singles[key_of(measured[0].first, (*WORK, *MACHINE))][:1] + measured
        if len({each.first.devices for each in measured}) > 1:
            for group in (*members, measured[0]):
                group.base = measured[0]
    in_order = sorted(series.values(), key=lambda members: _order(members[0].first))
    return [group for members in in_order for group in members]


def _placed(entry: Entry, machines: Iterable[tuple[Any, ...]]) -> Entry:
    """A run that failed early may not say what it ran on. It joins the repeats that fit what it does say."""
    own = key_of(entry, MACHINE)
    fitting = [each for each in machines if all(mine in (None, theirs) for mine, theirs in zip(own, each, strict=True))]
    return replace(entry, **dict(zip(MACHINE, fitting[0], strict=True))) if len(fitting) == 1 else entry


def _order(entry: Entry) -> list[str]:
    return [str(value or "").zfill(9 * isinstance(value, int)) for value in key_of(entry, (*WORK, *MACHINE, "devices"))]


def varying(groups: Sequence[Group], names: Iterable[str]) -> list[str]:
    return [name for name in names if len({key_of(each.first, [name]) for each in groups}) > 1]


def shown(entry: Entry, name: str) -> str:
    value = getattr(entry, name)
    if name == "options":
        return " ".join(key if each is True else f"{key}={each}" for key, each in value.items())
    return "?" if value is None else {True: "yes", False: "no"}[value] if isinstance(value, bool) else str(value)


def label(entry: Entry, names: Iterable[str]) -> str:
    forms = {"batch_size": "batch {}", "tensorflow": "TensorFlow {}", "data": "{} data", "distortions": "distortions"}
    forms.update(revision="revision {}", devices="devices: {}", workers="workers: {}", ps="ps: {}", ps_type="ps on {}")
    return ", ".join(forms.get(name, "{}").format(shown(entry, name)) for name in names if getattr(entry, name))
