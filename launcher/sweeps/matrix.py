"""Read a sweep's file, which is YAML or a `config_*.sh` of Lambda's scripts."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.planning.load import schema, some_values
from launcher.settings import file
from launcher.settings.sources import Given, Layer
from launcher.settings.validation import Validator
from launcher.sweeps import lambda_config

SweepSource = file.FilePath | Mapping[str, Any]
NOT_GIVEN = Given(None, "")
OWN_KEYS = ("matrix", "cells", "exclude", "repeats", "runs", "max_cost")
MOST_CELLS = 10_000
PARAMETER = "params."
"""In a matrix, this stands before the name of each of a command's parameters, which are axes of their own."""


@dataclass(kw_only=True)
class Matrix:
    """Its cells take one choice from each axis. A value of None stands for a setting that is not given."""

    common: dict[str, Given] = field(default_factory=dict)
    axes: list[list[Layer]] = field(default_factory=list)
    exclusions: list[tuple[str, dict[str, list[Given]]]] = field(default_factory=list)
    """Each with its position in the file."""
    options: dict[str, Given] = field(default_factory=dict)
    is_lambda_config: bool = False
    files: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._validate = Validator(schema())

    def cells(self, flags: Layer) -> Iterator[Layer]:
        """Yield each cell without what the flags set. A cell that they turn into an excluded one is left out too."""
        if (count := prod(map(len, self.axes))) > MOST_CELLS:
            raise SettingsError(f"The sweep has {count:,} cells, and at most {MOST_CELLS:,} are allowed.")
        rules = dict(self.exclusions)

        @cache
        def wanted(at: str, name: str) -> set[Any]:
            return {self.value_of(name, given) for given in rules[at][name]}

        def matches(cell: Layer, at: str) -> bool:
            return all(self.value_of(name, cell.get(name, NOT_GIVEN)) in wanted(at, name) for name in rules[at])

        unused, names = list(rules), {name for rule in rules.values() for name in rule}
        verdicts: dict[tuple[int, ...], bool] = {}  # Cells with the same choices for these names fare the same.
        for choices in product(*self.axes):
            cell = {name: given for choice in choices for name, given in choice.items()}
            chosen = tuple(id(cell.get(name)) for name in names)
            if chosen not in verdicts:
                written, meant = {**self.common, **cell}, {**self.common, **cell, **flags}
                unused = [at for at in unused if not (matches(written, at) or matches(meant, at))]
                verdicts[chosen] = any(matches(meant, at) for at in rules)
            if not verdicts[chosen]:
                yield {name: given for name, given in cell.items() if name not in flags}
        if unused:  # It is probably a typo, which would run the very cells that were meant to be excluded.
            raise SettingsError(f"{unused[0]}: this exclusion matches no cell.")

    def value_of(self, name: str, given: Given) -> Any:
        """Return the typed value of a setting, or the text of a parameter."""
        is_typed = given.value is not None and not name.startswith(PARAMETER)
        return self._validate({name: given})[name] if is_typed else given.value


def read_matrix(source: SweepSource, keywords: dict[str, Any]) -> tuple[Matrix, str]:
    """Return the matrix and its file's name. A config of Lambda's takes `data_dir` out of the keywords."""
    if isinstance(source, Mapping):
        content = json.dumps(source, default=_plain, indent=1, ensure_ascii=False).encode()
        return _read_yaml("the sweep", content), "sweep"
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib raises for an unknown user)
    # Lambda's scripts are given it without its ending.
    path = next((Path(name) for name in (path, f"{path}.sh", f"{path}.SH") if Path(name).is_file()), path)
    if path.suffix.lower() != ".sh":
        return replace(_read_yaml(path), files=(str(path),)), path.stem
    data_dir = some_values(keywords, ["data_dir"]).get("data_dir")
    keywords.pop("data_dir", None)  # It is for the real data alone.
    axes = lambda_config.read_axes(path, data_dir)
    common, options = dict(lambda_config.COMMON), {"repeats": Given(lambda_config.REPEATS, "")}
    return Matrix(common=common, axes=axes, options=options, is_lambda_config=True, files=(str(path),)), path.stem


def _read_yaml(path: file.FilePath, content: bytes | None = None) -> Matrix:
    matrix = Matrix()
    axes: dict[str, list[Layer]] = {}

    def items(node: Any, what: str) -> list[Any]:
        if node.id != "sequence" or not node.value:
            raise SettingsError(f"{file.origin_of(path, node.start_mark)}: {what} must be a list with something in it.")
        return list(node.value)

    def entries(mapping: Any, more_keys: Sequence[str] = ()) -> Iterator[tuple[str, Any, str]]:
        for name, node, origin in file.entries(schema(), path, mapping, more_keys):
            yield from _parameters(path, node, origin) if name == "params" else [(name, node, origin)]

    def given(name: str, node: Any, origin: str) -> Given:
        if name.startswith(PARAMETER) and node.id != "scalar":
            raise SettingsError(f"{origin}: each value of {name} must be plain. To pass brackets, put it in quotes.")
        return file.given(schema()["params" if name.startswith(PARAMETER) else name], node, origin)

    def choices(name: str, node: Any, origin: str) -> list[Given]:
        values = items(node, name) if node.id == "sequence" else [node]
        return [given(name, value, origin) for value in values]

    def add_axis(name: str, node: Any, origin: str) -> None:
        if name in axes:
            raise SettingsError(f"{origin}: {name} has two lists of values.")
        axes[name] = [{name: choice} for choice in choices(name, node, origin)]

    for name, node, origin in entries(file.compose(path, content), OWN_KEYS):
        if name == "matrix":
            for entry in entries(node):
                add_axis(*entry)
        elif name == "cells":
            rows = map(entries, items(node, name))
            axes[name] = [{key: given(key, value, at) for key, value, at in row} for row in rows]
        elif name == "exclude":
            for item in items(node, name):
                rule = {entry[0]: choices(*entry) for entry in entries(item)}
                position = f"{file.origin_of(path, item.start_mark)}, column {item.start_mark.column + 1}"
                matrix.exclusions.append((position, rule))
        elif name in OWN_KEYS:
            matrix.options[name] = Given(node.value if node.id == "scalar" else "a list", origin)
        elif node.id == "sequence" and (name.startswith(PARAMETER) or not schema()[name].is_list):
            add_axis(name, node, origin)
        else:
            matrix.common[name] = given(name, node, origin)
    if twice := [name for cell in axes.get("cells", []) for name in cell if name in axes]:
        raise SettingsError(f"{path}: {twice[0]} is both in the matrix and in a cell. Give it in one of them.")
    if not (axes or matrix.common or matrix.options):
        raise SettingsError(f"{path} is empty. A sweep needs lines such as `num_workers: [1, 2, 4]`.")
    matrix.axes = list(axes.values())
    return matrix


def _parameters(path: file.FilePath, mapping: Any, origin: str) -> Iterator[tuple[str, Any, str]]:
    if mapping.id != "mapping" or any(key.id != "scalar" for key, _ in mapping.value):
        raise SettingsError(f"{origin}: params must give each name its values, as in `params: {{bs: [8, 32]}}`.")
    if len({key.value for key, _ in mapping.value}) < len(mapping.value):
        raise SettingsError(f"{origin}: a key of params is given twice.")
    for key, node in mapping.value:
        yield PARAMETER + key.value, node, file.origin_of(path, key.start_mark)


def _plain(value: Any) -> Any:
    """Convert a path, a range or a NumPy array from Python code to what JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range | set) else str(value)
