"""`--baseline`: which measurements have become worse by more than their noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Literal, NamedTuple

from launcher.errors import SettingsError
from launcher.reporting.entries import Entry
from launcher.reporting.groups import EXCHANGE, SIZE, WORK, Group, group_entries, key_of, label

STANDARD_ERRORS = 3
MOST_NOISE = 0.3
PERCENT_WITH_REPEATS, PERCENT_WITHOUT = 2, 5
SAME = (*WORK, *EXCHANGE, *SIZE, "system")
NAMED = ("model", "batch_size", "precision", "mode", "options", "system", "devices")


class Change(NamedTuple):
    verdict: Literal["regression", "improvement", "same", "unmatched"]
    message: str


def compare(entries: Sequence[Entry], earlier: Sequence[Entry], tolerance: float | None) -> list[Change]:
    """TensorFlow's version may differ: an upgrade is what people check."""
    sides = [_by_key(each) for each in (entries, earlier)]
    if all(len({group.first.system for group in side.values()} - {None}) <= 1 for side in sides):
        # One machine against another, or against itself under a new name.
        sides = [_by_key([replace(each, system=None) for each in side]) for side in (entries, earlier)]
    now, before = sides
    changes = [_change(group, before.get(key), tolerance) for key, group in now.items()]
    if all(each.verdict == "unmatched" for each in changes):
        raise SettingsError(
            "The baseline has no result with the same workload, model, batch size, precision and cluster as any of "
            "these, so nothing can be compared."
        )
    missing = (group for key, group in before.items() if key not in now and group.mean)
    return [*changes, *(Change("unmatched", f"{_name(each)}: only in the baseline") for each in missing)]


def _by_key(entries: Sequence[Entry]) -> dict[tuple[object, ...], Group]:
    groups = group_entries(
        [replace(each, tensorflow=None, revision=None) for each in entries if each.source != "telemetry"]
    )
    return {
        key_of(each.first, (*SAME, *["path"] * (not each.first.model and len(groups) > 1))): each for each in groups
    }


def _change(now: Group, before: Group | None, tolerance: float | None) -> Change:
    name = _name(now)
    # A run that fails early may match nothing, and must not pass for that reason.
    if _failing(now) > (_failing(before) if before else 0) or (before and before.mean and not now.mean):
        against = f", against {before.mean:,.2f}" if before and before.mean else ""
        return Change("regression", f"{name}: {now.trouble}{against}")
    if not (before and before.mean and now.mean):
        return Change("unmatched", f"{name}: no rate in the baseline")
    if tolerance is None:
        tolerance = PERCENT_WITH_REPEATS if min(now.repeats, before.repeats) > 1 else PERCENT_WITHOUT
    noise = max(min(STANDARD_ERRORS * _error(now, before) / before.mean, MOST_NOISE), tolerance / 100)
    change = now.mean / before.mean - 1
    message = f"{name}: {now.mean:,.2f} against {before.mean:,.2f}, {change:+.1%} where the noise is {noise:.1%}"
    return Change("regression" if change < -noise else "improvement" if change > noise else "same", message)


def _failing(group: Group) -> float:
    return fmean(each.status not in ("succeeded", "skipped", "planned") for each in group.entries)


def _error(now: Group, before: Group) -> float:
    """Of the difference. The baseline says how much runs vary: a drop must not hide in the spread that it causes."""
    of_steps = max(each.uncertainty or 0 for each in (*now.entries, *before.entries))
    spread = next(each for each in (before.stdev, now.stdev, of_steps) if each is not None)
    return spread * math.sqrt(1 / now.repeats + 1 / before.repeats)


def _name(group: Group) -> str:
    return label(group.first, NAMED) or group.first.path
