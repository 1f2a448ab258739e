"""The places that settings come from, each read into raw values that remember their origin."""

import difflib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.settings.declaration import Declaration, Pairs, Schema, names_in
from launcher.settings.groups import SweepSettings


class Given(NamedTuple):
    value: Any
    origin: str


Layer = Mapping[str, Given]


def did_you_mean(word: str, candidates: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def from_keywords(schema: Schema, keywords: Mapping[str, Any]) -> dict[str, Given]:
    for name in keywords.keys() - schema.keys():
        raise SettingsError(f"There is no setting {name}.{did_you_mean(name, schema)}")
    return {name: Given(value, "") for name, value in keywords.items() if value is not None}


def from_environment(schema: Schema) -> dict[str, Given]:
    return {
        name: Given(os.environ[variable], f"${variable}")
        for name, declaration in schema.items()
        for variable in reversed(declaration.variables)
        if os.environ.get(variable)
    }


def sweep_variables() -> dict[str, Given]:
    """Read the sweep's own settings from the environment. As in its file, `repeats` is another name for `runs`."""
    names = {"LAUNCHER_REPEATS": "runs"}
    names.update((f"LAUNCHER_{name.upper()}", name) for name in names_in(SweepSettings))
    return {
        name: Given(os.environ[variable], f"${variable}")
        for variable, name in names.items()
        if os.environ.get(variable)
    }


def as_text(value: Any) -> Any:
    """If it is a path."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(declaration: Declaration, value: Any) -> Any:
    """A list setting's items. One string is a command line for `workload_args`.

    A ValueError says what is wrong with the value, and never quotes it.
    """
    name = declaration.name
    if declaration.commas:
        items = value if isinstance(value, list | tuple) else [value]
        return [part.strip() for each in items for part in str(each).split(",") if part.strip()]
    if isinstance(value, str):
        value = shlex.split(value) if name == "workload_args" else [value]
    if declaration.type is not Pairs:
        return list(map(as_text, value)) if isinstance(value, list | tuple) else value
    if isinstance(value, Mapping):
        value = [(key, str(item)) for key, item in value.items()]
    if not isinstance(value, list | tuple):
        return value
    return list(map(_as_variable, value)) if name == "env" else [pair for each in value for pair in _as_pairs(each)]


def _as_variable(item: Any) -> Any:
    parts = item.split("=", 1) if isinstance(item, str) else item
    name = parts[0] if isinstance(parts, list | tuple) and parts else None
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)):
        raise ValueError("write NAME=VALUE or NAME, where NAME has letters, digits and '_'")
    if len(parts) > 1:
        return parts
    if name not in os.environ:
        shown = name if re.fullmatch(r"[A-Z_]+", name) else "a NAME"  # Anything else may be a pasted secret.
        raise ValueError(f"{shown} has no value and is not set here. Export it, or write NAME=VALUE")
    return name, os.environ[name]


def _as_pairs(item: Any) -> list[Any]:
    if not isinstance(item, str):
        return [item]
    # A comma parts two pairs only where a key follows it.
    pairs = [each.split("=", 1) for each in re.split(r",(?=[^,=]+=)", item)]
    if not all(len(pair) == 2 and pair[0] for pair in pairs):
        raise ValueError("write KEY=VALUE")
    return pairs
