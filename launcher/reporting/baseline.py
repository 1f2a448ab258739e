"""`--baseline`: which measurements have become worse by more than their noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

from launcher.errors import SettingsError
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import EXCHANGE, SIZE, WORK, RepeatGroup, group_entries, key_of, label

STANDARD_ERRORS = 3
MOST_NOISE = 0.3
PERCENT_WITH_REPEATS, PERCENT_WITHOUT = 2, 5
SAME = (*WORK, *EXCHANGE, *SIZE, "system")
NAMED = ("model", "batch_size", "precision", "mode", "options", "system", "devices")


class Change(NamedTuple):
    verdict: Literal["regression", "improvement", "same", "unmatched"]
    message: str


def compare(entries: Sequence[ReportEntry], earlier: Sequence[ReportEntry], tolerance: float | None) -> list[Change]:
    """Compare each group of repeats with the same work in the baseline."""
    now, before = _by_key(entries), _by_key(earlier)
    if all(len({group.first.system for group in side.values()} - {None}) <= 1 for side in (now, before)):
        # One machine against another, or against itself under a new name.
        now, before = _by_key(entries, system=None), _by_key(earlier, system=None)
    changes = [_change(group, before.get(key), tolerance) for key, group in now.items()]
    if all(change.verdict == "unmatched" for change in changes):
        raise SettingsError(
            "The baseline has no result with the same workload, model, batch size, precision and cluster as any of "
            "these, so nothing can be compared."
        )
    missing = (group for key, group in before.items() if key not in now and group.mean)
    return [*changes, *(Change("unmatched", f"{_name(group)}: only in the baseline") for group in missing)]


def _by_key(entries: Sequence[ReportEntry], **ignored: Any) -> dict[tuple[object, ...], RepeatGroup]:
    """Group the entries whatever their version of TensorFlow, since an upgrade is what people check."""
    runs = [entry for entry in entries if entry.source != "telemetry"]
    groups = group_entries([replace(entry, tensorflow=None, revision=None, **ignored) for entry in runs])
    unnamed = (*SAME, "path") if len(groups) > 1 else SAME  # Only their paths tell logs without a banner apart.
    return {key_of(group.first, SAME if group.first.model else unnamed): group for group in groups}


def _change(now: RepeatGroup, before: RepeatGroup | None, tolerance: float | None) -> Change:
    name = _name(now)
    # A run that fails early may match nothing, and must not pass for that reason.
    if _failure_share(now) > (_failure_share(before) if before else 0) or (before and before.mean and not now.mean):
        against = f", against {before.mean:,.2f}" if before and before.mean else ""
        return Change("regression", f"{name}: {now.outcomes_without_rate}{against}")
    if not (before and before.mean and now.mean):
        return Change("unmatched", f"{name}: no rate in the baseline")
    if tolerance is None:
        tolerance = PERCENT_WITH_REPEATS if min(now.repeats, before.repeats) > 1 else PERCENT_WITHOUT
    noise = max(min(STANDARD_ERRORS * _error(now, before) / before.mean, MOST_NOISE), tolerance / 100)
    change = now.mean / before.mean - 1
    message = f"{name}: {now.mean:,.2f} against {before.mean:,.2f}, {change:+.1%} where the noise is {noise:.1%}"
    if change < -noise:
        return Change("regression", message)
    return Change("improvement" if change > noise else "same", message)


def _failure_share(group: RepeatGroup) -> float:
    return fmean(entry.status not in ("succeeded", "skipped", "planned") for entry in group.entries)


def _error(now: RepeatGroup, before: RepeatGroup) -> float:
    """Return the standard error of the difference, by the baseline's spread: a drop must not hide in its own."""
    of_steps = max(entry.uncertainty or 0 for entry in (*now.entries, *before.entries))
    spread = next(value for value in (before.stdev, now.stdev, of_steps) if value is not None)
    return spread * math.sqrt(1 / now.repeats + 1 / before.repeats)


def _name(group: RepeatGroup) -> str:
    return label(group.first, NAMED) or group.first.path
