"""Turn the raw values of settings into their declared types."""

import os
import re
import shlex
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args

from launcher.errors import SettingsError
from launcher.settings.declaration import Declaration, Pairs, Schema
from launcher.settings.sources import Layer


def validate(schema: Schema, given: Layer) -> dict[str, Any]:
    """Return the typed values, or raise one error that names every wrong value."""
    values, problems = {}, []
    for name, (value, origin) in given.items():
        declared = schema[name]
        value = _path_as_text(value)
        try:
            values[name] = _alternatives(declared, value) if declared.alternatives else _typed(declared, value)
        except ValueError as error:
            shown = "that" if declared.secret else repr(value)
            where = f" ({origin})" if origin else ""
            problems.append(f"{name} cannot be {shown}{where}: {_explain(error)}.")
    if problems:
        raise SettingsError("\n".join(problems))
    return values


class Validator:
    """Validates the many layers of one sweep, and each distinct value only once."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._known: dict[tuple[str, str], Any] = {}

    def __call__(self, given: Layer) -> dict[str, Any]:
        try:
            return {name: self._known[name, repr(raw.value)] for name, raw in given.items()}
        except KeyError:
            values = validate(self._schema, given)
        self._known.update(((name, repr(raw.value)), values[name]) for name, raw in given.items())
        return values


def _typed(declared: Declaration, value: Any) -> Any:
    raw = _as_list(declared, value) if declared.is_list else value
    _check_spelling(declared, raw)
    return _validator(declared).validate_python(raw)


def _alternatives(declared: Declaration, value: Any) -> Any:
    """Return a tuple if the value lists several, with commas or as a list, and else the only one."""
    if value is None:
        return _typed(declared, value)
    items = [_typed(declared, item) or "" for item in (value if isinstance(value, list | tuple) else [value])]
    parts = tuple(dict.fromkeys(part.strip() for item in items for part in item.split(",")))
    if not (parts and all(parts)):
        raise ValueError("write one value, or several as in A,B")
    return parts if len(parts) > 1 else parts[0]


def _check_spelling(declared: Declaration, raw: Any) -> None:
    """Refuse a number whose meaning depends on the country. A fraction such as 1.006, a real price, is taken as one."""
    kinds = (declared.type, *get_args(declared.type))
    for text in raw if isinstance(raw, list) else [raw]:
        if not (isinstance(text, str) and (int in kinds or float in kinds)):
            continue
        decimals = "000" if float in kinds else r"\d{3}"
        if re.fullmatch(rf"\s*[1-9]\d{{0,2}}(,\d{{3}}|\.{decimals})+\s*", text):
            whole = re.sub(r"\D", "", text)
            raise ValueError(f"it is ambiguous, as it may be a decimal or mean {whole}. Write it without separators")
        if int in kinds and re.fullmatch(r"0\d\d", text):
            raise ValueError("it is ambiguous, as it may be the end of a number like 1,024. Write that as 1024")


@cache
def _validator(declared: Declaration) -> Any:
    from pydantic import Field, TypeAdapter  # It loads slowly, and --help does not need it.

    limits = dict(declared.limits)
    if declared.type in (float, float | None):
        limits["allow_inf_nan"] = False
    elif declared.type in (str, str | None):
        limits["min_length"] = 1
    annotation: Any = Annotated[declared.type, Field(**limits)]
    if declared.type == int | Literal["auto"] | None:  # Its limits are for the number alone.
        annotation = Annotated[int, Field(**limits)] | Literal["auto"]
    return TypeAdapter(annotation)


def _explain(error: ValueError) -> str:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    detail = error.errors()[0]
    if detail["type"] == "string_pattern_mismatch":
        return "use up to 64 letters, digits, '-', '_' and '.', starting with a letter or digit"
    if detail["type"] == "float_parsing":
        return "it should be a valid number, such as 0.5 or 20e9"
    return detail["msg"].replace("Input should", "it should")


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(declared: Declaration, value: Any) -> Any:
    """Return a list setting's items. A ValueError says what is wrong with the value, and never quotes it."""
    if declared.commas:
        items = value if isinstance(value, list | tuple) else [value]
        return [part.strip() for item in items for part in str(item).split(",") if part.strip()]
    if isinstance(value, str):
        value = shlex.split(value) if declared.name == "workload_args" else [value]
    elif isinstance(value, Mapping) and declared.type is Pairs:
        value = [(key, str(item)) for key, item in value.items()]
    if not isinstance(value, list | tuple):
        return value
    if declared.name == "env":
        return list(map(_as_variable, value))
    if declared.type is Pairs:
        return [pair for item in value for pair in _as_pairs(item)]
    return list(map(_path_as_text, value))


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
    # A comma separates two pairs only where a key follows it.
    pairs = [text.split("=", 1) for text in re.split(r",(?=[^,=]+=)", item)]
    if not all(len(pair) == 2 and pair[0] for pair in pairs):
        raise ValueError("write KEY=VALUE")
    return pairs
