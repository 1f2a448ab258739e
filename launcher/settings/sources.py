"""Read keywords and environment variables into raw values that remember their origin."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.settings.declaration import Schema, names_in
from launcher.settings.groups import SweepSettings


class Given(NamedTuple):
    value: Any
    origin: str


Layer = Mapping[str, Given]


def did_you_mean(word: str, candidates: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def from_keywords(schema: Schema, keywords: Mapping[str, Any]) -> dict[str, Given]:
    if unknown := [name for name in keywords if name not in schema]:
        raise SettingsError(f"There is no setting {unknown[0]}.{did_you_mean(unknown[0], schema)}")
    return {name: Given(value, "") for name, value in keywords.items() if value is not None}


def from_environment(schema: Schema) -> dict[str, Given]:
    """Read the settings from the environment. LAUNCHER_<NAME> beats a setting's own variable, such as AMI."""
    return _read_variables(schema, {declared.env: name for name, declared in schema.items() if declared.env})


def sweep_variables() -> dict[str, Given]:
    """Read the sweep's own settings from the environment. As in its file, `repeats` is another name for `runs`."""
    return _read_variables(names_in(SweepSettings), {"LAUNCHER_REPEATS": "runs"})


def variable_for(name: str) -> str:
    return f"LAUNCHER_{name.upper()}"


def _read_variables(names: Iterable[str], aliases: Mapping[str, str]) -> dict[str, Given]:
    variables = {**aliases, **{variable_for(name): name for name in names}}
    return {name: Given(os.environ[key], f"${key}") for key, name in variables.items() if os.environ.get(key)}
