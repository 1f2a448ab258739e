"""The places that settings come from, each read into raw values that remember their origin."""

import difflib
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.settings.groups import DECLARATIONS, Pairs, SweepSettings


class Given(NamedTuple):
    value: Any
    origin: str


def did_you_mean(word: str, candidates: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {prefix}{close[0]}?" if close else ""


def from_keywords(keywords: Mapping[str, Any]) -> dict[str, Given]:
    for name in keywords.keys() - DECLARATIONS.keys():
        raise SettingsError(f"There is no setting {name}.{did_you_mean(name, DECLARATIONS)}")
    return {name: Given(value, "") for name, value in keywords.items() if value is not None}


def from_environment() -> dict[str, Given]:
    return {
        name: Given(os.environ[variable], f"${variable}")
        for name, declaration in DECLARATIONS.items()
        for variable in reversed(declaration.variables)
        if os.environ.get(variable)
    }


def sweep_variables() -> dict[str, Given]:
    """Read the sweep's own settings from the environment. As in its file, `repeats` is another name for `runs`."""
    names = {"LAUNCHER_REPEATS": "runs"}
    names.update((f"LAUNCHER_{declared.name.upper()}", declared.name) for declared in fields(SweepSettings))
    return {
        name: Given(os.environ[variable], f"${variable}")
        for variable, name in names.items()
        if os.environ.get(variable)
    }


def as_text(value: Any) -> Any:
    """If it is a path."""
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def as_list(name: str, value: Any) -> Any:
    """A list setting's items. One string is a command line for `workload_args`. Inference's may have commas.

    A ValueError says what is wrong with the value, and never quotes it.
    """
    if DECLARATIONS[name].group.name == "infer":
        items = value if isinstance(value, list | tuple) else [value]
        return [part.strip() for each in items for part in str(each).split(",") if part.strip()]
    if isinstance(value, str):
        value = shlex.split(value) if name == "workload_args" else [value]
    if DECLARATIONS[name].field.type is not Pairs:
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


def from_workload_args(words: Iterable[str]) -> tuple[dict[str, Given], tuple[str, ...]]:
    """Take the benchmark flags that are also settings out of `words`, so that plan and record know them."""
    ours = {name: d.field for name, d in DECLARATIONS.items() if d.group.name == "benchmark"}
    switches = {name for name, declared in ours.items() if declared.type is bool} | {"use_fp16"}
    given, rest = {}, []
    remaining = iter(words)
    for word in remaining:
        name, has_value, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or (name not in ours and name.removeprefix("no") not in switches):
            rest.append(word)
            continue
        if name.removeprefix("no") in switches and not has_value:
            name, value = name.removeprefix("no"), str(name in switches)
        elif not has_value:
            value = next(remaining, "")
        if name == "use_fp16":
            name, value = "precision", "fp16" if value.lower() in ("true", "t", "1") else "fp32"
        given[name] = Given(value.lower() if name == "device" else value, "after --")
    return given, tuple(rest)
