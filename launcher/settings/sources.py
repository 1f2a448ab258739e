"""The places that settings come from, each read into raw values that remember their origin."""

import difflib
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import SettingsError
from launcher.settings.groups import DECLARATIONS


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


def from_file(path: str | os.PathLike[str]) -> dict[str, Given]:
    """Read a YAML mapping. Scalars stay text until their setting's type is known, so `run: 010` is "010"."""
    import yaml

    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise SettingsError(f"{path} is not valid YAML: {error}") from error
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise SettingsError(f"{path} must hold lines such as `num_workers: 8`.")
    given: dict[str, Given] = {}
    for key, node in root.value if root else ():
        name = str(key.value).lstrip("-").replace("-", "_")
        origin = f"{path}, line {key.start_mark.line + 1}"
        is_list = isinstance(node, yaml.SequenceNode)
        if name not in DECLARATIONS:
            raise SettingsError(f"{origin}: there is no setting {name}.{did_you_mean(name, DECLARATIONS)}")
        if name in given:
            raise SettingsError(f"{origin}: {name} is given twice.")
        if not all(isinstance(item, yaml.ScalarNode) for item in (node.value if is_list else [node])):
            raise SettingsError(f"{origin}: {name} must be a plain value or a list of them.")
        if node.tag != "tag:yaml.org,2002:null":
            given[name] = Given([item.value for item in node.value] if is_list else node.value, origin)
    return given


def as_list(name: str, value: Any) -> Any:
    """One string where a list is due: a command line for `workload_args`, else a single item."""
    if not isinstance(value, str):
        return value
    try:
        return shlex.split(value) if name == "workload_args" else [value]
    except ValueError as error:
        raise SettingsError(f"{name}: {error}.") from error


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
