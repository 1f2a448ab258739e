"""`--baseline`: a gate that passes only what is shown to be no worse than before."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from launcher.errors import SettingsError
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import EXCHANGE, SHAPE, SIZE, WORK, RepeatGroup, key_of, label, same_shapes
from launcher.types import rate_text

STANDARD_ERRORS = 3
PERCENT_WITH_REPEATS, PERCENT_WITHOUT = 2, 5
MOST_HIDDEN = 0.1
"""Without a tolerance, a comparison is inconclusive if its noise could hide a drop of this share."""
LEAST_NOISE = 0.01
"""A smaller standard error makes no comparison inconclusive, whatever the tolerance."""
NAMED = ("model", "batch_size", "precision", "mode", "options", "variables", "system", "devices")
Keyed = dict[tuple[Any, ...], list[RepeatGroup]]


class Change(NamedTuple):
    verdict: Literal["regression", "missing", "inconclusive", "improvement", "same", "unmatched"]
    message: str

    @property
    def fails(self) -> bool:
        return self.verdict in ("regression", "missing", "inconclusive")


def compare(entries: Sequence[ReportEntry], earlier: Sequence[ReportEntry], tolerance: float | None) -> list[Change]:
    """Compare each group of repeats with the same work in the baseline. Versions may differ: people check those."""
    sides = [same_shapes([entry for entry in side if entry.source != "telemetry"]) for side in (entries, earlier)]
    names = [*WORK, *EXCHANGE, *SIZE]
    if any(len({group.first.system for group in side} - {None}) > 1 for side in sides):
        names.append("system")  # Otherwise it is one machine against another, or against itself under a new name.
    if any(entry.source == "job" and entry.variables is None for entry in (*entries, *earlier)):
        names.remove("variables")  # Release 0.1.0 did not record them.
    are_alone = all(len(side) == 1 for side in sides)
    now, before = (_by_key(side, names, is_alone=are_alone) for side in sides)
    changes = [_change(group, _match(group, before.get(key, [])), tolerance) for key in now for group in now[key]]
    if all(change.verdict == "unmatched" for change in changes):
        raise SettingsError(
            "The baseline has no result with the same workload, model, batch size, precision and cluster as any of "
            "these, so nothing can be compared."
        )
    for key in before.keys() - now.keys():
        if measured := next((group for group in before[key] if group.mean), None):
            changes.append(Change("missing", f"{_name(measured)}: missing, although the baseline has it"))
    return sorted(changes, key=lambda change: change.message if change.verdict == "missing" else "")


def _by_key(groups: Sequence[RepeatGroup], names: Sequence[str], *, is_alone: bool) -> Keyed:
    """Put together the versions of one measurement. A log that does not say what ran is known by its file's name."""
    unidentified = [Path(group.first.path) for group in groups if not group.first.is_identified]
    file_names = Counter(path.name for path in set(unidentified))
    runs_in_file: Counter[Path] = Counter()
    keyed: Keyed = {}
    for group in groups:
        path, key = Path(group.first.path), key_of(group.first, names)
        if not group.first.is_identified:
            runs_in_file[path] += 1
            name = path.parts[-1 if file_names[path.name] == 1 else -2 :]
            key = () if is_alone else (*name, runs_in_file[path])
        keyed.setdefault(key, []).append(group)
    return keyed


def _match(group: RepeatGroup, versions: Sequence[RepeatGroup]) -> RepeatGroup | None:
    """Return the baseline's group of the same version, or else its latest that has a rate."""

    def fit(other: RepeatGroup) -> tuple[bool, bool, str]:
        is_same = key_of(other.first, SHAPE) == key_of(group.first, SHAPE)
        return bool(other.mean), is_same, max(entry.started or "" for entry in other.entries)

    return max(versions, key=fit, default=None)


def _change(now: RepeatGroup, before: RepeatGroup | None, tolerance: float | None) -> Change:
    name = _name(now)
    # A run that fails early may match nothing, and must not pass for that reason.
    if _failure_share(now) > (_failure_share(before) if before else 0) or (before and before.mean and not now.mean):
        against = f", against {rate_text(before.mean)}" if before and before.mean else ""
        return Change("regression", f"{name}: {now.outcomes_without_rate}{against}")
    if not (before and before.mean and now.mean):
        return Change("unmatched", f"{name}: no rate in the baseline")
    if now.rate_name != before.rate_name and now.first.unit and before.first.unit:
        return Change("inconclusive", f"{name}: inconclusive: it is in {now.rate_name}, but was in {before.rate_name}")

    change = now.mean / before.mean - 1
    error = math.hypot(_standard_error(now), _standard_error(before)) / before.mean
    if tolerance is None:
        least = PERCENT_WITH_REPEATS if min(now.repeats, before.repeats) > 1 else PERCENT_WITHOUT
        # By the baseline's spread alone, because a drop must not hide in its own.
        noise = _standard_error(before) / before.mean * math.sqrt(1 + before.repeats / now.repeats)
        limit = max(least / 100, STANDARD_ERRORS * noise)
        is_too_noisy = change - 2 * error < -MOST_HIDDEN
    else:
        limit = tolerance / 100
        is_too_noisy = change - 2 * error < -limit and error > max(limit, LEAST_NOISE)
    message = f"{name}: {rate_text(now.mean)} against {rate_text(before.mean)}, {change:+.1%}"
    if round(change, 9) < -limit:
        return Change("regression", f"{message} where the limit is {limit:.1%}")
    if is_too_noisy:
        return Change("inconclusive", f"{message}, which is inconclusive with a noise of {error:.1%}. Add repeats.")
    return Change("improvement" if change > limit else "same", f"{message} where the limit is {limit:.1%}")


def _failure_share(group: RepeatGroup) -> float:
    return fmean(entry.status not in ("succeeded", "skipped", "planned") for entry in group.entries)


def _standard_error(group: RepeatGroup) -> float:
    """Return that of the group's mean: by its repeats, or for one run by its steps."""
    if group.stdev is None:
        return group.measured.uncertainty or 0
    return group.stdev / math.sqrt(group.repeats)


def _name(group: RepeatGroup) -> str:
    return label(group.first, NAMED) if group.first.is_identified else group.first.path
