"""The sentences with which a report's page opens."""

from collections.abc import Iterator, Sequence
from datetime import date, datetime

from launcher.reporting.baseline import Change
from launcher.reporting.groups import RepeatGroup, by_unit
from launcher.reporting.losses import SMALLEST_GAP
from launcher.reporting.table import Table
from launcher.types import counted, dollars, plural, rate_text


def conclusion(groups: Sequence[RepeatGroup], table: Table, changes: Sequence[Change]) -> Iterator[str]:
    """Yield the baseline's verdict, and for each unit the fastest row, the cheapest, and how the largest scales."""
    if failures := sum(change.fails for change in changes):
        yield f"{failures} of {plural(len(changes), 'comparison')} with the baseline failed."
    elif changes:
        yield "Nothing is worse than in the baseline."
    if not (units := by_unit(groups)):
        yield "No run gave a rate."
    for members in units.values():
        measured = [group for group in members if group.mean]
        comparable = [group for group in measured if not group.is_ambiguous] or measured
        fastest = max(comparable, key=lambda group: group.mean or 0)
        first = fastest.measured
        rate = f"{rate_text(fastest.mean or 0)} {first.rate_name if first.unit else 'units/s'}"
        if fastest.is_ambiguous:
            rate += ", of ambiguous scope"
        yield f"{'Fastest' if len(measured) > 1 else 'Measured'}: {rate} ({table.name(fastest)})."
        if priced := [group for group in measured if group.dollars_per_million]:
            cheapest = min(priced, key=lambda group: group.dollars_per_million or 0)
            price = f"{dollars(cheapest.dollars_per_million or 0)} per million {counted(first.unit)}"
            yield f"{'Cheapest' if len(priced) > 1 else 'Price'}: {price} ({table.name(cheapest)})."
        if scaled := [group for group in measured if group.efficiency and group.base is not group]:
            largest = max(scaled, key=lambda group: (group.first.devices or 0, group.efficiency or 0))
            yield f"Best scaling efficiency at the largest size: {largest.efficiency:.0%} ({table.name(largest)})."
            if largest.losses and largest.losses.gap >= SMALLEST_GAP:
                yield f"The rest is lost: {largest.losses.split}. {largest.losses.advice}"


def dateline(groups: Sequence[RepeatGroup], cost_between_jobs: float) -> str:
    """Return when the report was made, and when its jobs ran and what they cost."""
    entries = [entry for group in groups for entry in group.entries]
    days = sorted({datetime.fromisoformat(entry.started).astimezone().date() for entry in entries if entry.started})
    sentences = [f"Made on {date.today()}."]
    if days:
        sentences.append(
            f"The jobs ran on {days[0]}." if len(days) == 1 else f"The jobs ran from {days[0]} to {days[-1]}."
        )
    sentences.append(f"{sum(bool(entry.rate) for entry in entries)} of {plural(len(entries), 'run')} gave a rate.")
    if cost := cost_between_jobs + sum(entry.cost or 0 for entry in entries):
        sentences.append(f"The instances cost {dollars(cost)}{'' if cost_between_jobs else ' while the jobs ran'}.")
    if not any(entry.findings for entry in entries) and not any(group.scaling_findings for group in groups):
        sentences.append("No findings.")
    return " ".join(sentences)
