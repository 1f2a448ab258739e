"""Load the settings of all registered providers and workloads. Keywords beat the environment, which beats the file."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from launcher.errors import Problems, SettingsError
from launcher.providers.registry import PROVIDERS
from launcher.providers.spec import ProviderSpec
from launcher.settings.declaration import Schema, names_in, schema_of
from launcher.settings.file import from_file
from launcher.settings.groups import (
    COMMON_GROUPS,
    AccessSettings,
    AwsSettings,
    ContainerSettings,
    LimitSettings,
    RunSettings,
    Settings,
)
from launcher.settings.guards import SWEEP_SETTINGS, refuse_sweep_variables
from launcher.settings.owner import user_name
from launcher.settings.recommend import RecommendSettings
from launcher.settings.sources import Given, Layer, did_you_mean, from_environment, from_keywords, variable_for
from launcher.settings.validation import Validator, validate
from launcher.workloads.registry import WORKLOADS, default_workload


def schema() -> Schema:
    """Return every setting of a launch, by name."""
    return _schema(_groups(), tuple(PROVIDERS), tuple(WORKLOADS))


def locating_names() -> tuple[str, ...]:
    """Return the settings that lead to the nodes of an existing run."""
    located_by = (name for provider in PROVIDERS.values() for name in provider.located_by)
    return ("run", "provider", "owner", *located_by, *names_in(AccessSettings), "quiet")


def check_names() -> tuple[str, ...]:
    """Return the settings of a check: those of the cluster and its environment, and none of the job to run there."""
    of_providers = (group for provider in PROVIDERS.values() for group in provider.settings)
    of_job = ("down", "detach", "upload", "setup", "env", "python", "activate", "start_timeout", "quiet")
    cluster = names_in(RunSettings, AwsSettings, ContainerSettings, LimitSettings, *of_providers)
    return tuple(dict.fromkeys([*cluster, *of_job, "device", "num_gpus"]))


def load_settings(keywords: Mapping[str, Any]) -> Settings:
    """Merge and check the settings. `keywords` may name a YAML file under `config`."""
    values = validate(schema(), _merge(keywords))
    refuse_sweep_variables()
    return _completed(values, keywords)


class CellLoader:
    """Loads the settings of a sweep's cells. What they have in common is read and checked only once.

    The `common` layer lies just below the environment, and a cell's own above it. There, None takes a value away.
    """

    def __init__(self, keywords: Mapping[str, Any], common: Layer, files: Sequence[str]) -> None:
        self._weaker = _stacked(_from_config(keywords), common, from_environment(schema()))
        self._flags = _stacked(_from_flags(keywords))
        self._files = (*_config_files(keywords), *files)
        self._validate = Validator(schema())
        self._may_list = {name for name, declared in schema().items() if declared.alternatives}
        self._default_owner = cache(lambda provider: PROVIDERS[provider].default_owner())
        self._checked_limits: set[tuple[str, LimitSettings]] = set()
        self._latest: dict[tuple[str, ...], tuple[dict[str, Any], Settings]] = {}
        """By the names that a cell has values for: the values and the settings of the last such cell."""

    def load(self, layer: Layer, params: Mapping[str, str]) -> Settings:
        """Return a cell's settings, with `params` added to the setting of that name."""
        values = self._validate({**_on_top(self._weaker, layer), **self._flags})
        if any(type(values.get(name)) is tuple for name in self._may_list):
            values = _without_lists(
                values, "To run a cell for each, write `{name}: [{items}]` in the sweep's own file."
            )
        values = {"owner": self._default_owner(_provider_of(values).name), **_defaults(values), **values}
        values["params"] = tuple(sorted({**dict(values.get("params", ())), **params}.items()))
        settings = self._build(values)
        if (limits := (settings.run.provider, settings.limits)) not in self._checked_limits:
            check_limits(settings)
            self._checked_limits.add(limits)
        return settings

    def _build(self, values: dict[str, Any]) -> Settings:
        """Neighbouring cells differ in little, so they share the groups that are the same."""
        node_kind = _provider_of(values).node_kind
        names = (node_kind, *values)
        if names in self._latest:
            earlier, settings = self._latest[names]
            settings = settings.replace(**{name: value for name, value in values.items() if value != earlier[name]})
        else:
            settings = replace(Settings.build(_groups(), values, node_kind), files=self._files)
        self._latest[names] = values, settings
        return settings


def load_choices(keywords: Mapping[str, Any]) -> list[Settings]:
    """Load a launch's settings once for each combination of the types and regions that they list, in order."""
    values = validate(schema(), _merge(keywords))
    refuse_sweep_variables()
    return [_completed(choice, keywords) for choice in choices_in(values)]


def choices_in(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return checked values once for each candidate that their provider would try, in order."""
    return combinations(values, _provider_of(values).alternatives)


def combinations(values: Mapping[str, Any], names: Collection[str]) -> list[dict[str, Any]]:
    """Return the values once for each way to choose one item from each of the named settings that lists several."""
    lists = {name: values[name] for name in names if name in listing_several(values)}
    return [{**values, **dict(zip(lists, chosen, strict=True))} for chosen in product(*lists.values())]


def listing_several(values: Mapping[str, Any]) -> list[str]:
    """Return the names of the checked values that are lists of alternatives."""
    return [name for name, declared in schema().items() if declared.alternatives and type(values.get(name)) is tuple]


def comparable(name: str, given: Given) -> Any:
    """Return the typed value, which is the same for `2` and `"2"`."""
    return None if given.value is None else validate(schema(), {name: given})[name]


def locating_values(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a command about an existing run needs. A mistake in any other setting must not block a teardown."""
    return some_values(keywords, (*locating_names(), "key_name"))


def some_values(keywords: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return validate(schema(), raw_values(keywords, names))


def raw_values(keywords: Mapping[str, Any], names: Collection[str]) -> Layer:
    """Return these settings as their strongest source gives them, unchecked."""
    return {name: given for name, given in _merge(keywords).items() if name in names}


def stored_values(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Check settings that came back from JSON. A later release may have stored some that this one does not know."""
    known = {name: Given(value, origin) for name, value in values.items() if name in schema() and value is not None}
    stored = validate(schema(), known)
    # The user name was the default owner. Taken as a given one, it would match the nodes of others with that name.
    if stored.get("owner") == user_name():
        stored["owner"] = _provider_of(stored).default_owner()
    return stored


def with_defaults(values: Mapping[str, Any]) -> Settings:
    """Add the workload's and the provider's defaults to checked values. Settings never hold a list of alternatives."""
    values = _without_lists(values)
    provider = _provider_of(values)
    return Settings.build(
        _groups(), {"owner": provider.default_owner(), **_defaults(values), **values}, provider.node_kind
    )


def check_limits(settings: Settings) -> None:
    """Refuse the limits on spending that the provider cannot enforce, and variables that only look like a limit."""
    limits, provider, problems = settings.limits, PROVIDERS[settings.run.provider], Problems()
    if limits.max_hourly_cost is not None and not provider.has_prices:
        why = f"--provider={provider.name} has no prices"
        problems.append(SettingsError(f"--max_hourly_cost cannot be checked: {why}. Leave it out."))
    for name in ("max_hours", "idle_minutes"):
        if not provider.powers_off and getattr(limits, name) not in (0, getattr(LimitSettings, name)):
            why = f"--provider={provider.name} never powers a machine off"
            problems.append(SettingsError(f"--{name} cannot be enforced: {why}. Leave it out, or give --{name}=0."))
    known = [variable_for(name) for name in (*schema(), *SWEEP_SETTINGS, *names_in(RecommendSettings))]
    for variable, value in os.environ.items():
        if value and variable.startswith(("LAUNCHER_MAX_", "LAUNCHER_IDLE_")) and variable not in known:
            problems.append(SettingsError(f"${variable} is no setting.{did_you_mean(variable, known, '$')}"))
    problems.raise_all()


def _completed(values: Mapping[str, Any], keywords: Mapping[str, Any]) -> Settings:
    settings = with_defaults(values)
    check_limits(settings)
    return replace(settings, files=_config_files(keywords))


def _defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    provider = _provider_of(values)
    workload = WORKLOADS[values.get("workload") or default_workload(values, provider.node_kind)]
    return {"workload": workload.name} | workload.defaults(values, provider.node_kind) | provider.defaults(values)


def _without_lists(values: Mapping[str, Any], more_advice: str = "") -> dict[str, Any]:
    """Refuse the lists of alternatives. Those of another provider are only noted as ignored, and keep their first."""
    problems = Problems()
    for name in listing_several(values):
        if name in _provider_of(values).alternatives:
            items = ", ".join(values[name])
            advice = f"Give one, as in --{name}={values[name][0]}. {more_advice.format(name=name, items=items)}"
            problems.append(SettingsError(f"{name} lists {items}, but only a launch tries several.\n{advice.strip()}"))
    problems.raise_all()
    return combinations(values, listing_several(values))[0]


def _provider_of(values: Mapping[str, Any]) -> ProviderSpec:
    return PROVIDERS[values.get("provider", RunSettings.provider)]


def _groups() -> tuple[type, ...]:
    registered = [spec.settings for registry in (PROVIDERS, WORKLOADS) for spec in registry.values()]
    return tuple(dict.fromkeys(group for groups in (COMMON_GROUPS, *registered) for group in groups))


@cache
def _schema(groups: tuple[type, ...], providers: tuple[str, ...], workloads: tuple[str, ...]) -> Schema:
    return schema_of(groups, {"provider": providers, "workload": workloads})


def _config_file(keywords: Mapping[str, Any]) -> str | None:
    return keywords.get("config") or os.environ.get("LAUNCHER_CONFIG")


def _config_files(keywords: Mapping[str, Any]) -> tuple[str, ...]:
    config = _config_file(keywords)
    return (os.path.expanduser(config),) if config else ()  # noqa: PTH111


def _from_config(keywords: Mapping[str, Any]) -> Layer:
    config = _config_file(keywords)
    return from_file(schema(), config) if config else {}


def _from_flags(keywords: Mapping[str, Any]) -> Layer:
    return from_keywords(schema(), {name: value for name, value in keywords.items() if name != "config"})


def _merge(keywords: Mapping[str, Any]) -> Layer:
    return _stacked(_from_config(keywords), from_environment(schema()), _from_flags(keywords))


def _stacked(*weakest_first: Layer) -> Layer:
    merged: Layer = {}
    for layer in weakest_first:
        merged = _on_top(merged, layer)
    return merged


def _on_top(weaker: Layer, layer: Layer) -> Layer:
    present = {name: given for name, given in layer.items() if given.value is not None}
    kept = {name: given for name, given in weaker.items() if name not in layer}
    return {**kept, **_with_implied(_with_workload_args(present))} if present else kept


def _with_workload_args(layer: dict[str, Given]) -> dict[str, Given]:
    """Take the settings out of what follows `--`."""
    for workload in WORKLOADS.values():
        if workload.settings_in_args and "workload_args" in layer:
            found, rest = workload.settings_in_args(comparable("workload_args", layer["workload_args"]))
            layer = {**layer, **found, "workload_args": Given(rest, "")}
    return layer


def _with_implied(layer: dict[str, Given]) -> dict[str, Given]:
    """Add the provider or workload that the layer implies, so that it beats one from a weaker layer."""
    values = {name: given.value for name, given in layer.items()}
    implied: dict[str, str] = {}
    for registry in (WORKLOADS, PROVIDERS):
        for spec in registry.values():
            implied |= spec.implies(values)
    return {**{name: Given(value, "") for name, value in implied.items()}, **layer}
