"""`--baseline`: a gate that passes only what is shown to be no worse than before."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from launcher.errors import SettingsError
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import EXCHANGE, SHAPE, SIZE, WORK, RepeatGroup, key_of, label, same_shapes
from launcher.reporting.table import shared_depth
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
    now, before = _by_key(
        [same_shapes([entry for entry in side if entry.source != "telemetry"]) for side in (entries, earlier)]
    )
    changes = []
    for key in now:
        new = _without_jobs_of(now[key], before.get(key, []))
        old = _without_jobs_of(before.get(key, []), new)
        changes += [_against_versions(group, old, tolerance) for group in new]
    gone = (next((group for group in before[key] if group.mean), None) for key in before.keys() - now.keys())
    missing = sorted(map(_name, filter(None, gone)))
    if all(change.verdict == "unmatched" for change in changes):
        here = [_name(groups[0]) for groups in now.values()]
        examples = f" Here is, for example: {here[0]}. The baseline has: {missing[0]}." if here and missing else ""
        raise SettingsError(
            f"The baseline has no rate for the same work on the same cluster, so nothing can be compared.{examples}"
        )
    return [*changes, *(Change("missing", f"{name}: missing, although the baseline has it") for name in missing)]


def _by_key(sides: Sequence[Sequence[RepeatGroup]]) -> list[Keyed]:
    """Put together the versions of one measurement. A log that does not say what ran is known by its file's name."""
    names = [name for name in (*WORK, *EXCHANGE, *SIZE) if name != "variables"]
    if any(len({group.first.system for group in side} - {None}) > 1 for side in sides):
        names.append("system")  # Otherwise it is one machine against another, or against itself under a new name.
    firsts = [[group.first for group in side] for side in sides]
    # Release 0.1.0 did not record the variables.
    unrecorded = {key_of(job, names) for job in chain(*firsts) if job.source == "job" and job.variables is None}
    files = _file_keys([{Path(entry.path) for entry in side if not entry.is_identified} for side in firsts])
    are_alone = all(len(side) == 1 for side in sides)
    keyed: list[Keyed] = [{} for _ in sides]
    for side, file_keys, by_key in zip(sides, files, keyed, strict=True):
        runs_in_file: Counter[Path] = Counter()
        for group in side:
            path, key = Path(group.first.path), key_of(group.first, names)
            if not group.first.is_identified:
                runs_in_file[path] += 1
                key = () if are_alone else (file_keys[path], runs_in_file[path])
            elif key not in unrecorded:
                key += key_of(group.first, ["variables"])
            by_key.setdefault(key, []).append(group)
    return keyed


def _file_keys(sides: Sequence[set[Path]]) -> list[dict[Path, object]]:
    """Name each file by as much of its path's end as tells the files of one name apart, on both sides alike."""
    lengths: Counter[str] = Counter()
    for length in range(1, 1 + max((len(path.parts) for path in chain(*sides)), default=0)):
        for side in sides:
            endings = Counter(path.parts[-length:] for path in side)
            for ending in (ending for ending, count in endings.items() if count > 1):
                lengths[ending[-1]] = length
    named = [{path: path.parts[-1 - lengths[path.name] :] for path in side} for side in sides]
    shared = set.intersection(*(set(names.values()) for names in named))
    keys: list[dict[Path, object]] = []
    for names in named:
        # An ending may reach into the side's own folder, whose name is of no account.
        depth = shared_depth(names)
        keys.append({path: end if end in shared else "/".join(path.parts[depth:]) for path, end in names.items()})
    return keys


def _without_jobs_of(groups: list[RepeatGroup], others: Sequence[RepeatGroup]) -> list[RepeatGroup]:
    """Leave out the jobs that the other side has too, which would dilute a change, unless no other is left."""
    theirs = {entry.job for group in others for entry in group.entries} - {None}
    return same_shapes([entry for group in groups for entry in group.entries if entry.job not in theirs]) or groups


def _against_versions(group: RepeatGroup, versions: Sequence[RepeatGroup], tolerance: float | None) -> Change:
    """Compare with the baseline's group of the same version, or else with its latest, unless another disagrees."""
    measured = [other for other in versions if other.mean] or versions
    same = [other for other in measured if key_of(other.first, SHAPE) == key_of(group.first, SHAPE)]
    by_age = sorted(same or measured, key=lambda other: max(entry.started or "" for entry in other.entries))
    *older, latest = [_change(group, other, tolerance) for other in by_age] or [_change(group, None, tolerance)]
    if not latest.fails and (worse := next((change for change in older if change.verdict == "regression"), None)):
        why = f"The baseline has {len(by_age)} versions of this, and it passes against the latest. Keep only one."
        return Change("inconclusive", f"{worse.message}, which is inconclusive. {why}")
    return latest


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
