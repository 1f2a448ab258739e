"""Refuse a limit on spending that would have no effect."""

import os

from launcher.errors import Problems, SettingsError
from launcher.settings.declaration import Schema, names_in
from launcher.settings.groups import SweepSettings
from launcher.settings.sources import did_you_mean, sweep_variables, variable_for

SWEEP_SETTINGS = names_in(SweepSettings)
FOR_ONE_JOB = {
    "max_cost": " For one job, use --max_hours with --max_hourly_cost.",
    "dry_run": " For one job, use `plan`.",
}


def refuse_misspelt_limits(schema: Schema) -> None:
    """Refuse the variables that look like a limit but are none."""
    problems = Problems()
    known = [variable_for(name) for name in (*schema, *SWEEP_SETTINGS)]
    for variable, value in os.environ.items():
        if value and variable.startswith(("LAUNCHER_MAX_", "LAUNCHER_IDLE_")) and variable not in known:
            problems.append(SettingsError(f"${variable} is no setting.{did_you_mean(variable, known, '$')}"))
    problems.raise_all()


def refuse_sweep_variables() -> None:
    """Refuse a sweep's variables, for a command that starts nodes and is not a sweep."""
    problems = Problems()
    for name, given in sweep_variables().items():
        advice = FOR_ONE_JOB.get(name, "")
        problems.append(SettingsError(f"{given.origin} is only for `sweep`. Unset it for this command.{advice}"))
    problems.raise_all()


def misplaced_sweep_setting(name: str) -> str:
    """Say where a sweep's setting belongs that was found among those of a job."""
    in_file = ", or at the top of the sweep's file" if name in ("runs", "max_cost") else ""
    return f"{name} is only for `sweep`: give it as --{name}{in_file}.{FOR_ONE_JOB.get(name, '')}"
