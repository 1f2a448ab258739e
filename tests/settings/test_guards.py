"""A limit on spending, or a sweep's setting, is honoured or refused by name."""

import pytest

import launcher
from launcher.planning.load import load_settings
from launcher.sweeps.cells import expand
from tests.helpers import cli

SWEEP_VARIABLES = {"runs": 2, "min_gpus": 1, "max_gpus": 2, "max_cost": 5, "dry_run": 1, "retry_failed": 1, "fresh": 1}


@pytest.mark.parametrize(("name", "value"), SWEEP_VARIABLES.items())
def test_a_sweeps_setting_counts_for_a_sweep_and_is_refused_for_a_launch(monkeypatch, tmp_path, name, value):
    (tmp_path / "settings.yaml").write_text(f"{name}: {value}\n")
    with pytest.raises(launcher.SettingsError, match=f"line 1: {name} is only for `sweep`"):
        launcher.launch(config=tmp_path / "settings.yaml")
    monkeypatch.setenv(f"LAUNCHER_{name.upper()}", str(value))
    assert getattr(expand({"num_ps": 0}, {}).options, name) == value
    with pytest.raises(launcher.SettingsError, match=f"LAUNCHER_{name.upper()} is only for `sweep`"):
        launcher.launch()


def test_a_flag_beats_the_variable_which_beats_the_file(monkeypatch):
    monkeypatch.setenv("LAUNCHER_MAX_COST", "5")
    monkeypatch.setenv("LAUNCHER_REPEATS", "4")
    options = expand({"max_cost": 9, "repeats": 2}, {}).options
    assert (options.max_cost, options.runs, expand({"max_cost": 9}, {"max_cost": 7}).options.max_cost) == (5, 4, 7)
    monkeypatch.setenv("LAUNCHER_MAX_COST", "$5")
    with pytest.raises(launcher.SettingsError, match=r"max_cost cannot be '\$5' \(\$LAUNCHER_MAX_COST\)"):
        expand({"num_ps": 0}, {})


def test_such_a_variable_stops_an_image_build_but_no_teardown(ec2, monkeypatch):
    monkeypatch.setenv("LAUNCHER_MAX_COST", "5")
    done = cli("ami", "build")
    assert (done.returncode, "LAUNCHER_MAX_COST" in done.stderr, ec2.calls("RunInstances")) == (2, True, [])
    assert launcher.terminate(run="default") == []


def test_a_misspelt_limit_is_refused(monkeypatch):
    monkeypatch.setenv("LAUNCHER_MAX_HOUR", "1")
    with pytest.raises(launcher.SettingsError, match=r"Did you mean \$LAUNCHER_MAX_HOURS"):
        launcher.launch()


@pytest.mark.parametrize(
    ("provider", "name"),
    [
        *((provider, "max_hourly_cost") for provider in ("local", "hosts", "kubernetes")),
        *((provider, name) for provider in ("local", "hosts") for name in ("max_hours", "idle_minutes")),
    ],
)
def test_a_limit_that_the_provider_cannot_enforce_is_refused(provider, name):
    with pytest.raises(launcher.SettingsError, match=f"--{name} cannot be .*--provider={provider}"):
        launcher.launch(provider=provider, **{name: 1})


def test_a_lifted_limit_suits_every_provider():
    assert load_settings({"provider": "local", "max_hours": 0, "idle_minutes": 0}).limits.max_hours == 0
