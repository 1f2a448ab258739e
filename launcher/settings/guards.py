"""Refuse a limit on spending that would have no effect."""

import os
from dataclasses import fields

from launcher.errors import Problems, SettingsError
from launcher.settings.groups import FIELDS, LimitSettings, Settings, SweepSettings
from launcher.settings.sources import did_you_mean, sweep_variables

SWEEP_SETTINGS = tuple(declared.name for declared in fields(SweepSettings))
FOR_ONE_JOB = {
    "max_cost": " For one job, use --max_hours with --max_hourly_cost.",
    "dry_run": " For one job, use `plan`.",
}


def check_limits(settings: Settings) -> None:
    """Refuse the limits that the provider cannot enforce, and variables that look like a limit but are none."""
    limits, provider, problems = settings.limits, settings.run.provider, Problems()
    if limits.max_hourly_cost is not None and provider != "ec2":
        problems.append(
            SettingsError(f"--max_hourly_cost cannot be checked: --provider={provider} has no prices. Leave it out.")
        )
    if provider in ("local", "hosts"):
        for name in ("max_hours", "idle_minutes"):
            if getattr(limits, name) not in (0, getattr(LimitSettings, name)):
                why = f"--provider={provider} never powers a machine off"
                problems.append(SettingsError(f"--{name} cannot be enforced: {why}. Leave it out, or give --{name}=0."))
    known = [f"LAUNCHER_{name.upper()}" for name in FIELDS]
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
    place = ", or at the top of the sweep's file" if name in ("runs", "max_cost") else ""
    return f"{name} is only for `sweep`: give it as --{name}{place}.{FOR_ONE_JOB.get(name, '')}"
