"""The settings that only `recommend` has."""

from dataclasses import dataclass

from launcher.settings.declaration import setting
from launcher.settings.groups import MAX_NODES

LISTED = ("worker_type", "num_workers", "ps_type", "num_ps")
"""These settings of a launch may be lists here. Each combination of their values is a shape."""
FROM_SWEEPS = ("max_cost", "dry_run", "retry_failed", "fresh")
"""It shares these with a sweep."""


@dataclass(frozen=True)
class RecommendSettings:
    """The recommendation"""

    work: float | None = setting(
        None, "how much there is to train, in the throughput's unit, such as 20e9 tokens", "compare by a million", gt=0
    )
    deadline_hours: float | None = setting(None, "consider only clusters that finish the work in this time", gt=0)
    max_trial_workers: int | None = setting(
        None, "never try more workers than this, and predict larger clusters", "no limit", ge=1, le=MAX_NODES
    )
