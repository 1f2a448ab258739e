"""What the recommended shape would cost on spot instances, interruptions included."""

import math
from typing import NamedTuple

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError
from launcher.planning.plans import make_plan
from launcher.recommending.search import Estimate
from launcher.settings.groups import Settings

HOURS_BETWEEN_INTERRUPTIONS = 48
"""For each node. AWS publishes no such figure for a zone and a day, so this is an assumption."""
CHECKPOINT_MINUTES = 30


class SpotOutlook(NamedTuple):
    hourly_cost: float
    saving: float
    """Against the estimate's own cost, if nothing is interrupted."""
    interruptions: float
    lost_hours: float

    @property
    def lost_cost(self) -> float:
        return self.lost_hours * self.hourly_cost


def spot_outlook(best: Estimate, settings: Settings) -> SpotOutlook | str:
    """Return the outlook at today's spot price, or why the shape cannot be had on spot."""
    try:
        price = make_plan(settings.replace(spot=True), lambda event: None, Interrupt()).hourly_cost
    except LauncherError as error:
        return str((error.parts or [error])[0]).splitlines()[0]
    return at_price(best, price) if price else "Its price is not known."


def at_price(best: Estimate, hourly_cost: float) -> SpotOutlook:
    """An interruption of any node loses the work since the last checkpoint, and then another start-up."""
    hours, per_hour = best.hours.value, best.shape.nodes / HOURS_BETWEEN_INTERRUPTIONS
    between_saves = per_hour * min(CHECKPOINT_MINUTES / 60, hours)
    # Daly's formula, which allows for interruptions during the work that is being redone.
    total = hours * math.exp(per_hour * best.startup_seconds / 3600) * math.expm1(between_saves) / between_saves
    saving = ((best.shape.hourly_cost or 0) - hourly_cost) * hours
    return SpotOutlook(hourly_cost, saving, total * per_hour, total - hours)
