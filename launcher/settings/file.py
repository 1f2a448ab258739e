"""The settings file: a YAML mapping, read so that every mistake can name its line."""

import os
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.groups import DECLARATIONS, Pairs
from launcher.settings.sources import Given, did_you_mean

MOST_KIB = 64
DEEPEST_NESTING = 8


def from_file(path: str | os.PathLike[str]) -> dict[str, Given]:
    """Scalars stay text until their setting's type is known, so `run: 010` is "010"."""
    root = _compose(path)
    if root is None or root.tag.endswith(":null"):
        return {}
    if root.id != "mapping":
        raise SettingsError(f"{_origin(path, root.start_mark)}: the file must hold lines such as `num_workers: 8`.")
    given = {}
    lines: dict[str, int] = {}
    for key, node in root.value:
        origin = _origin(path, key.start_mark)
        name = key.value.lstrip("-").replace("-", "_") if key.id == "scalar" else "like this"
        if name not in DECLARATIONS:
            raise SettingsError(f"{origin}: there is no setting {name}.{did_you_mean(name, DECLARATIONS)}")
        if name in lines:
            raise SettingsError(f"{origin}: {name} is given twice, first in line {lines[name]}.")
        lines[name] = key.start_mark.line + 1
        if not node.tag.endswith(":null"):
            given[name] = Given(_value(name, node, origin), origin)
    return given


def _value(name: str, node: Any, origin: str) -> Any:
    def text(item: Any) -> str:
        if item.id != "scalar":
            raise SettingsError(f"{origin}: {name} must be a plain value or a list of them.")
        return str(item.value)

    if node.id == "mapping" and DECLARATIONS[name].field.type is Pairs:
        pairs = {text(key): text(item) for key, item in node.value}
        if len(pairs) < len(node.value):
            raise SettingsError(f"{origin}: a key of {name} is given twice.")
        return pairs
    return [text(item) for item in node.value] if node.id == "sequence" else text(node)


def _compose(path: str | os.PathLike[str]) -> Any:
    import yaml

    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_KIB * 1024 + 1)
    except OSError as error:
        raise SettingsError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    if len(content) > MOST_KIB * 1024:
        raise SettingsError(f"{path} is larger than {MOST_KIB} KiB, the limit for a settings file.")
    try:
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > DEEPEST_NESTING:
                raise SettingsError(f"{_origin(path, event.start_mark)}: nested deeper than {DEEPEST_NESTING} levels.")
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise SettingsError(f"{path}, line {line}: {error.reason}. Save the file as UTF-8 text.") from error
    except yaml.MarkedYAMLError as error:
        began = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
        raise SettingsError(f"{_origin(path, error.problem_mark)}: not valid YAML: {error.problem}{began}.") from error


def _origin(path: str | os.PathLike[str], mark: Any) -> str:
    return f"{path}, line {mark.line + 1}"
