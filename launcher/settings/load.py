"""Merge and validate settings: keywords or flags beat the environment, which beats the file."""

import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from launcher.errors import SettingsError
from launcher.settings import guards, sources
from launcher.settings.file import from_file
from launcher.settings.groups import (
    CLIENT_PYTHON,
    DECLARATIONS,
    FIELDS,
    LOCATING,
    TRITON_IMAGE,
    BatchSize,
    Settings,
    names_a_file,
)
from launcher.settings.owner import default_owner, with_default_owner
from launcher.settings.sources import Given
from launcher.types import is_s3

Group = TypeVar("Group")
Layer = Mapping[str, Given]


def load_settings(keywords: Mapping[str, Any], *, below: Layer | None = None, above: Layer | None = None) -> Settings:
    """`keywords` may name a YAML file under `config`. Every wrong value is reported at once.

    A sweep adds a layer just `below` the environment and one `above` it, where None takes a value away.
    """
    settings = with_defaults(_validate(_merge(keywords, below, above)))
    if below is None:
        guards.refuse_sweep_variables()
    guards.check_limits(settings)
    return settings


def load_group(group: type[Group], given: Layer) -> Group:
    """One that is no part of a launch's settings."""
    return group(**_validate(given))


def comparable(name: str, given: Given) -> Any:
    """The same for `2` and `"2"`."""
    return None if given.value is None else _validate({name: given})[name]


def locating_values(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What a command about an existing run needs. A mistake in any other setting must not block a teardown."""
    return some_values(keywords, (*LOCATING, "key_name"))


def some_values(keywords: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return _validate({name: given for name, given in _merge(keywords).items() if name in names})


def stored_values(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Settings that came back from JSON. A later release may have stored some that this one does not know."""
    known = {name: Given(value, origin) for name, value in values.items() if name in DECLARATIONS and value is not None}
    return with_default_owner(_validate(known))


def _merge(keywords: Mapping[str, Any], below: Layer | None = None, above: Layer | None = None) -> dict[str, Given]:
    keywords = dict(keywords)
    config = keywords.pop("config", None) or os.environ.get("LAUNCHER_CONFIG")
    given: dict[str, Given] = {}
    for layer in (
        from_file(config) if config else {},
        below or {},
        sources.from_environment(),
        above or {},
        sources.from_keywords(keywords),
    ):
        given = {name: each for name, each in given.items() if name not in layer}
        given.update(
            _with_implied(_with_workload_args({name: each for name, each in layer.items() if each.value is not None}))
        )
    return given


def with_defaults(values: Mapping[str, Any]) -> Settings:
    values = {**_derived_defaults(values), **values}
    groups: dict[str, Any] = {}
    for group in fields(Settings):
        members = {name: value for name, value in values.items() if DECLARATIONS[name].group is group}
        groups[group.name] = group.type(**members)  # type: ignore[operator]
    return Settings(**groups)


def _with_workload_args(layer: dict[str, Given]) -> dict[str, Given]:
    if "workload_args" not in layer:
        return layer
    words = _validate({"workload_args": layer["workload_args"]})["workload_args"]
    lifted, rest = sources.from_workload_args(words)
    return {**layer, **lifted, "workload_args": Given(rest, "")}


def _with_implied(layer: dict[str, Given]) -> dict[str, Given]:
    """In the layer that implies them, so that they beat a provider or workload from a weaker one."""
    implied = {"provider": "hosts"} if "hosts" in layer else {}
    if "url" in layer:
        implied.setdefault("provider", "local")
    if layer.keys() & {"url", "model_repository"}:
        implied["workload"] = "triton"
    elif "command" in layer:
        implied["workload"] = "command"
    elif "model" in layer and names_a_file(str(layer["model"].value)):
        implied["workload"] = "cnn"
    return {**{name: Given(value, "") for name, value in implied.items()}, **layer}


def _validate(given: Mapping[str, Given]) -> dict[str, Any]:
    import pydantic

    values, problems = {}, []
    for name, (value, origin) in given.items():
        value = sources.as_text(value)
        try:
            raw = sources.as_list(name, value) if isinstance(FIELDS[name].default, tuple) else value
            values[name] = _validator(name).validate_python(raw)
        except ValueError as error:
            reason = str(error)
            if isinstance(error, pydantic.ValidationError):
                detail = error.errors()[0]
                reason = detail["msg"].replace("Input should", "it should")
                if detail["type"] == "string_pattern_mismatch":
                    reason = "use up to 64 letters, digits, '-', '_' and '.', starting with a letter or digit"
            shown = "that" if FIELDS[name].metadata["secret"] else repr(value)
            problems.append(f"{name} cannot be {shown}{f' ({origin})' if origin else ''}: {reason}.")
    if problems:
        raise SettingsError("\n".join(problems))
    return values


@cache
def _validator(name: str) -> Any:
    import pydantic

    declared = FIELDS[name]
    limits = dict(declared.metadata["limits"])
    if declared.type in (float, float | None):
        limits["allow_inf_nan"] = False
    elif declared.type in (str, str | None):
        limits["min_length"] = 1
    annotation: Any = Annotated[declared.type, pydantic.Field(**limits)]
    if declared.type is BatchSize:  # Its limits are for the number alone.
        annotation = Annotated[int, pydantic.Field(**limits)] | Literal["auto"]
    return pydantic.TypeAdapter(annotation)


def _derived_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {"owner": default_owner(values)}
    if values.get("provider") == "hosts":
        defaults.update(ssh_user="", ssh_port=0)  # Left to the host's entry and to ssh_config.
    if values.get("provider") == "local":
        if values.get("workload") not in ("command", "triton"):
            defaults["device"] = "cpu"
        if "benchmarks_dir" not in values:
            defaults["workload"] = "cnn"
        if "activate" not in values:
            defaults["python"] = sys.executable
    if values.get("workload") == "command":
        defaults["stall_timeout"] = None
    if values.get("workload") == "triton":
        defaults = {**_inference_defaults(values), **defaults}
    return defaults


def _inference_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {} if "activate" in values else {"python": CLIENT_PYTHON}
    if is_s3(values.get("images")):  # They are staged as training data is.
        defaults["data_dir"] = values["images"]
    if values.get("provider") == "kubernetes":  # The pod is the container.
        defaults.update({"image": TRITON_IMAGE} | ({} if "url" in values else {"server_command": "tritonserver"}))
    return defaults
