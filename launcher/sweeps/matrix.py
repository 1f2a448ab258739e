"""What a sweep file asks for, and the YAML form of one."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Any

from launcher.errors import SettingsError
from launcher.planning.load import comparable, schema
from launcher.settings import file
from launcher.settings.sources import Given, Layer

NOT_GIVEN = Given(None, "")
OWN_KEYS = ("matrix", "cells", "exclude", "repeats", "runs", "max_cost")
MOST_CELLS = 10_000


@dataclass(kw_only=True)
class Matrix:
    """Its cells take one choice from each axis. A value of None stands for a setting that is not given."""

    common: dict[str, Given] = field(default_factory=dict)
    axes: list[list[Layer]] = field(default_factory=list)
    exclusions: list[tuple[str, dict[str, list[Given]]]] = field(default_factory=list)
    """Each with its position in the file."""
    options: dict[str, Given] = field(default_factory=dict)
    is_lambda_config: bool = False

    def cells(self, flags: Layer) -> Iterator[Layer]:
        """Yield each cell without what the flags set. A cell that they turn into an excluded one is left out too."""
        if (count := prod(map(len, self.axes))) > MOST_CELLS:
            raise SettingsError(f"The sweep has {count:,} cells, and at most {MOST_CELLS:,} are allowed.")
        unused = dict(self.exclusions)
        for choices in product(*self.axes):
            cell = {name: given for choice in choices for name, given in choice.items()}
            written, meant = {**self.common, **cell}, {**self.common, **cell, **flags}
            unused = {at: rule for at, rule in unused.items() if not (_matches(written, rule) or _matches(meant, rule))}
            if not any(_matches(meant, rule) for _, rule in self.exclusions):
                yield {name: given for name, given in cell.items() if name not in flags}
        if unused:  # It is probably a typo, which would run the very cells that were meant to be excluded.
            raise SettingsError(f"{next(iter(unused))}: this exclusion matches no cell.")


def _matches(cell: Layer, rule: Mapping[str, Sequence[Given]]) -> bool:
    return all(
        comparable(name, cell.get(name, NOT_GIVEN)) in [comparable(name, given) for given in wanted]
        for name, wanted in rule.items()
    )


def read_matrix(source: str | os.PathLike[str] | Mapping[str, Any]) -> Matrix:
    path, content = "the sweep", None
    if isinstance(source, Mapping):
        content = json.dumps(source, default=_plain, indent=1, ensure_ascii=False).encode()
    else:
        path = os.fspath(source)
    matrix = Matrix()
    axes: dict[str, list[Layer]] = {}

    def items(node: Any, what: str) -> list[Any]:
        if node.id != "sequence" or not node.value:
            raise SettingsError(f"{file.origin_of(path, node.start_mark)}: {what} must be a list with something in it.")
        return list(node.value)

    def choices(name: str, node: Any, origin: str) -> list[Given]:
        values = items(node, name) if node.id == "sequence" else [node]
        return [file.given(schema()[name], value, origin) for value in values]

    def add_axis(name: str, node: Any, origin: str) -> None:
        if name in axes:
            raise SettingsError(f"{origin}: {name} has two lists of values.")
        axes[name] = [{name: given} for given in choices(name, node, origin)]

    for name, node, origin in file.entries(schema(), path, file.compose(path, content), OWN_KEYS):
        if name == "matrix":
            for entry in file.entries(schema(), path, node):
                add_axis(*entry)
        elif name == "cells":
            rows = (file.entries(schema(), path, item) for item in items(node, name))
            axes[name] = [{key: file.given(schema()[key], value, at) for key, value, at in row} for row in rows]
        elif name == "exclude":
            for item in items(node, name):
                rule = {entry[0]: choices(*entry) for entry in file.entries(schema(), path, item)}
                position = f"{file.origin_of(path, item.start_mark)}, column {item.start_mark.column + 1}"
                matrix.exclusions.append((position, rule))
        elif name in OWN_KEYS:
            matrix.options[name] = Given(node.value if node.id == "scalar" else "a list", origin)
        elif node.id == "sequence" and not schema()[name].is_list:
            add_axis(name, node, origin)
        else:
            matrix.common[name] = file.given(schema()[name], node, origin)
    if twice := [name for cell in axes.get("cells", []) for name in cell if name in axes]:
        raise SettingsError(f"{path}: {twice[0]} is both in the matrix and in a cell. Give it in one of them.")
    if not (axes or matrix.common or matrix.options):
        raise SettingsError(f"{path} is empty. A sweep needs lines such as `num_workers: [1, 2, 4]`.")
    matrix.axes = list(axes.values())
    return matrix


def _plain(value: Any) -> Any:
    """Convert a path, a range or a NumPy array from Python code to what JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, range | set) else str(value)
