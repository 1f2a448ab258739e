"""The command that launches the real training on a shape."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from launcher.errors import command_hint
from launcher.planning.load import comparable, schema
from launcher.recommending.shapes import Shape
from launcher.settings.masking import Variables, mask, mask_settings, names_with_secrets
from launcher.settings.recommend import LISTED
from launcher.settings.sources import Given

ONLY_FOR_TRIALS = ("max_hours", "quiet")


class LaunchCommand(NamedTuple):
    text: str
    advice: list[str]
    """What to do before it is pasted."""


def launch_command(shape: Shape, keywords: Mapping[str, Any], env: Variables, *, has_ps: bool) -> LaunchCommand:
    """Return the user's own flags with the shape's. What came from a file or a variable will come from there again."""
    values: dict[str, Any] = {"worker_type": shape.worker_type, "num_workers": shape.num_workers}
    if has_ps:
        values |= {"num_ps": shape.num_ps, "ps_type": shape.ps_type}
    for name, value in keywords.items():
        if name == "config":
            values[name] = str(value)
        elif name == "workload_args" or (schema()[name].flag and name not in (*LISTED, *ONLY_FOR_TRIALS)):
            values[name] = comparable(name, Given(value, ""))

    advice, variables = [], values.pop("env", ())
    hidden = [name for name, value in variables if mask(value, env) != value]
    if unset := [name for name, value in variables if name in hidden and os.environ.get(name) != value]:
        advice.append(f"First export {', '.join(unset)}. A value that may be a secret is not shown.")
    if masked := names_with_secrets(values, env):
        advice.append(f"Put back the secrets that are masked in {', '.join(masked)}.")
    if keywords.get("max_hours"):
        advice.append("It lacks your --max_hours, which limited the search.")
    values = mask_settings(values, env)
    values["env"] = tuple(name if name in hidden else (name, value) for name, value in variables)
    arguments = values.pop("workload_args", ())
    flags = [flag for name, value in values.items() for flag in _flags(name, value)]
    return LaunchCommand(command_hint(*flags, *(["--", *arguments] if arguments else [])), advice)


def _flags(name: str, value: Any) -> Iterator[str]:
    for item in value if isinstance(value, tuple) else [value]:
        if isinstance(item, bool):
            yield f"--{name}" if item else f"--{name}=false"
        elif isinstance(item, tuple):
            yield f"--{name}={'='.join(item)}"
        elif isinstance(item, float):
            yield f"--{name}={item:.15g}"
        elif item is not None:
            yield f"--{name}={item}"
