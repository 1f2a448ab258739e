"""Refuse a sweep's settings where they would have no effect."""

from launcher.errors import Problems, SettingsError
from launcher.settings.declaration import names_in
from launcher.settings.groups import SweepSettings
from launcher.settings.sources import sweep_variables

SWEEP_SETTINGS = names_in(SweepSettings)
FOR_ONE_JOB = {
    "max_cost": " For one job, use --max_hours with --max_hourly_cost.",
    "dry_run": " For one job, use `plan`.",
}


def refuse_sweep_variables() -> None:
    """Refuse a sweep's variables, for a command that starts nodes and is not a sweep."""
    problems = Problems()
    for name, given in sweep_variables().items():
        advice = FOR_ONE_JOB.get(name, "")
        problems.append(SettingsError(f"{given.origin} is only for `sweep`. Unset it for this command.{advice}"))
    problems.raise_all()
