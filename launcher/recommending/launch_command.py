"""The command that launches the real training on a shape."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from launcher.errors import command_hint
from launcher.planning.load import comparable, schema
from launcher.recommending.shapes import Shape
from launcher.settings.masking import Variables, mask
from launcher.settings.recommend import LISTED
from launcher.settings.sources import Given

ONLY_FOR_TRIALS = ("max_hours", "quiet")


def launch_command(shape: Shape, keywords: Mapping[str, Any], env: Variables) -> str:
    """Return the user's own flags with the shape's. What came from a file or a variable will come from there again."""
    values: dict[str, Any] = {"worker_type": shape.worker_type, "num_workers": shape.num_workers}
    if shape.num_ps or "num_ps" in keywords:
        values |= {"num_ps": shape.num_ps, "ps_type": shape.ps_type}
    words = [f"--config={keywords['config']}"] if "config" in keywords else []
    for name, value in keywords.items():
        if name not in (*LISTED, *ONLY_FOR_TRIALS, "config") and schema()[name].flag:
            values[name] = comparable(name, Given(value, ""))
    for name, value in values.items():
        words += _flags(name, value, env)
    if arguments := comparable("workload_args", Given(keywords.get("workload_args"), "")):
        words += ["--", *(mask(argument, env) for argument in arguments)]
    return command_hint(*words)


def _flags(name: str, value: Any, env: Variables) -> Iterator[str]:
    for item in value if isinstance(value, tuple) else [value]:
        if name == "env" and (mask(item[1], env) != item[1] or os.environ.get(item[0]) == item[1]):
            yield f"--env={item[0]}"  # It passes on the variable, so that no secret is shown.
        elif isinstance(item, bool):
            yield f"--{name}" if item else f"--{name}=false"
        elif isinstance(item, tuple):
            yield f"--{name}={mask('='.join(item), env)}"
        elif item is not None:
            yield f"--{name}={mask(str(item), env).removesuffix('.0' if isinstance(item, float) else '')}"
