"""The settings file: a YAML mapping, read so that every mistake can name its line."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.declaration import Declaration, Pairs, Schema
from launcher.settings.guards import FOR_ONE_JOB, SWEEP_SETTINGS
from launcher.settings.sources import Given, did_you_mean

FilePath = str | os.PathLike[str]
MAX_KIB = 64
LIMITS = ("max_", "idle_")


def from_file(schema: Schema, path: FilePath) -> dict[str, Given]:
    values = {name: given(schema[name], node, origin) for name, node, origin in entries(schema, path, compose(path))}
    return {name: found for name, found in values.items() if found.value is not None}


def entries(
    schema: Schema, path: FilePath, mapping: Any, more_keys: Collection[str] = ()
) -> Iterator[tuple[str, Any, str]]:
    """Yield the name, node and origin of each setting in a YAML mapping."""
    if mapping is None or mapping.tag.endswith(":null"):
        return
    if mapping.id != "mapping":
        raise SettingsError(f"{origin_of(path, mapping.start_mark)}: this must hold lines such as `num_workers: 8`.")
    lines: dict[str, int] = {}
    for key, node in mapping.value:
        origin = origin_of(path, key.start_mark)
        name = key.value.lstrip("-").replace("-", "_") if key.id == "scalar" else "like this"
        if name in SWEEP_SETTINGS and name not in more_keys:
            in_file = ", or at the top of the sweep's file" if name in ("runs", "max_cost") else ""
            advice = f"give it as --{name}{in_file}.{FOR_ONE_JOB.get(name, '')}"
            raise SettingsError(f"{origin}: {name} is only for `sweep`: {advice}")
        if name not in schema and name not in more_keys:
            raise SettingsError(f"{origin}: there is no setting {name}.{did_you_mean(name, [*schema, *more_keys])}")
        if name in lines:
            raise SettingsError(f"{origin}: {name} is given twice, first in line {lines[name]}.")
        lines[name] = key.start_mark.line + 1
        yield name, node, origin


def given(declaration: Declaration, node: Any, origin: str) -> Given:
    """Return a node's raw value. Scalars stay text until their setting's type is known, so `run: 010` is "010"."""

    def text(item: Any) -> str:
        if item.id != "scalar":
            raise SettingsError(f"{origin}: {declaration.name} must be a plain value or a list of them.")
        return str(item.value)

    if node.tag.endswith(":null"):
        if not node.value and declaration.name.startswith(LIMITS):
            raise SettingsError(
                f"{origin}: {declaration.name} is blank, which may mean no limit or a forgotten one. "
                "Give it a number, or take the line out."
            )
        return Given(None, origin)
    if node.id == "mapping" and declaration.type is Pairs:
        if blank := [key for key, item in node.value if item.tag.endswith(":null") and not item.value]:
            advice = "Put a value that starts with # in quotes, and write '' for an empty one."
            raise SettingsError(f"{origin}: {text(blank[0])} in {declaration.name} has no value. {advice}")
        pairs = {text(key): text(item) for key, item in node.value}
        if len(pairs) < len(node.value):
            raise SettingsError(f"{origin}: a key of {declaration.name} is given twice.")
        return Given(pairs, origin)
    return Given([text(item) for item in node.value] if node.id == "sequence" else text(node), origin)


def compose(path: FilePath, content: bytes | None = None) -> Any:
    """Return the root node of the file, or of the content that stands for it."""
    from launcher.settings.yaml_syntax import compose_nodes  # PyYAML loads slowly, and --help does not need it.

    try:
        if content is None:
            with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
                content = file.read(MAX_KIB * 1024 + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    if len(content) > MAX_KIB * 1024:
        raise SettingsError(f"{path} is larger than {MAX_KIB} KiB, the limit for a settings file.")
    return compose_nodes(path, content)


def origin_of(path: FilePath, mark: Any) -> str:
    return f"{path}, line {mark.line + 1}"
