"""Read a sweep's file, which is YAML or a `config_*.sh` of Lambda's scripts. The latter is parsed, and never run."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.planning.load import comparable, schema, some_values
from launcher.reporting.bare_logs import read_text
from launcher.settings import file
from launcher.settings.sources import Given, Layer, did_you_mean

SweepSource = file.FilePath | Mapping[str, Any]
NOT_GIVEN = Given(None, "")
OWN_KEYS = ("matrix", "cells", "exclude", "repeats", "runs", "max_cost")
MOST_CELLS = 10_000
LAMBDA_KEYS = {
    "RUN_MODE": ("train", "inference"),
    "PRECISION": ("fp32", "fp16"),
    "DATA_MODE": ("syn", "real"),
    "VARIABLE_UPDATE": ("replicated", "parameter_server", "independent"),
    "MODELS": (),
}
"""In the order of Lambda's loops. A key that is missing has its first choice."""
ASSIGNMENT = re.compile(
    r"""(?m)^([ \t]*)(?:export +)?(\w+)([ \t]*\+?)=("[^"]*"|'[^']*'|\([^)]*\)|[^\s;]*)(?=([^\n]*))"""
)
LAMBDA_DATA_DIR = "~/imagenet_mini"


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


def read_matrix(source: SweepSource, keywords: dict[str, Any]) -> tuple[Matrix, str]:
    """Return the matrix and its file's name. A config of Lambda's takes `data_dir` out of the keywords."""
    if isinstance(source, Mapping):
        content = json.dumps(source, default=_plain, indent=1, ensure_ascii=False).encode()
        return _read_yaml("the sweep", content), "sweep"
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (pathlib raises for an unknown user)
    if not path.is_file() and Path(f"{path}.sh").is_file():  # Lambda's scripts are given it without its ending.
        path = Path(f"{path}.sh")
    if path.suffix != ".sh":
        return _read_yaml(path), path.stem
    data_dir = some_values(keywords, ["data_dir"]).get("data_dir")
    keywords.pop("data_dir", None)  # It is for the real data alone.
    return _read_lambda_config(path, data_dir or LAMBDA_DATA_DIR), path.stem


def _read_yaml(path: file.FilePath, content: bytes | None = None) -> Matrix:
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


def _read_lambda_config(path: Path, data_dir: str) -> Matrix:
    values = _assignments(path)
    common = {"num_batches": Given(100, ""), "batch_size": Given("auto", ""), "num_ps": Given(0, "")}
    if not values.get("MODELS"):
        raise SettingsError(f'{path} names no model. It needs a line such as MODELS="resnet50 vgg16".')
    axes = []
    for key, choices in LAMBDA_KEYS.items():
        given = values.get(key) or [Given(choices[0], "")]
        for word, origin in given:
            if choices and word not in choices:
                hint = did_you_mean(word.lower(), choices) or f" Its values: {', '.join(choices)}."
                raise SettingsError(f"{origin}: {key} cannot be {word!r}.{hint}")
        axes.append([cell for value in given for cell in _lambda_cells(key, value, data_dir)])
    return Matrix(common=common, axes=axes, options={"repeats": Given(3, "")}, is_lambda_config=True)


def _assignments(path: Path) -> dict[str, list[Given]]:
    """Return the words that the file assigns to each of Lambda's keys."""
    try:
        text = read_text(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from error
    values: dict[str, list[Given]] = {}
    for found in ASSIGNMENT.finditer(text):
        indent, key, adds, value, rest = found.groups()
        origin = f"{path}, line {text.count(chr(10), 0, found.start()) + 1}"
        not_run = f"{origin}: the file is not run, so {key}"
        if key.startswith("TF_"):
            raise SettingsError(f"{not_run} would not reach the benchmark. Take it out, and pass --env={key}=VALUE.")
        if key not in LAMBDA_KEYS:
            if hint := difflib.get_close_matches(key.upper(), LAMBDA_KEYS, n=1, cutoff=0.85):
                raise SettingsError(f"{origin}: there is no key {key}. Did you mean {hint[0]}?")
            continue
        is_plain = not (re.search("[$`]", value) or (indent and key in values)) and re.fullmatch(r"[\s;]*(#.*)?", rest)
        if not (is_plain and adds in ("", "+")):
            raise SettingsError(f'{not_run} must be set once, to plain words: {key}="a b"')
        words = [Given(word, origin) for word in value.replace("\\\n", "").strip("\"'()").split()]
        values[key] = values.get(key, []) + words if adds else words
    return values


def _lambda_cells(key: str, given: Given, data_dir: str) -> list[Layer]:
    if key == "DATA_MODE":
        choices = [(None, False)] if given.value == "syn" else [(data_dir, True), (data_dir, False)]
        return [{"data_dir": Given(folder, ""), "distortions": Given(distorts, "")} for folder, distorts in choices]
    if key == "RUN_MODE":
        return [{"forward_only": Given(given.value == "inference", "")}]
    return [{"model" if key == "MODELS" else key.lower(): given}]
