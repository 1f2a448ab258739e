"""What a workload tells the registry: all that the rest of the launcher may know without loading it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from launcher.settings.sources import Layer
from launcher.types import NodeKind


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec:
    name: str
    """The value of --workload."""
    workload: str
    """Its Workload class, as `module:Class`. It is imported only when chosen."""
    settings: tuple[type, ...] = ()
    """The groups that it reads."""
    defaults: Callable[[Mapping[str, Any], NodeKind], dict[str, Any]] = lambda values, node_kind: {}
    implies: Callable[[Mapping[str, Any]], dict[str, str]] = lambda values: {}
    """Given the values from one source, returns the `workload` if they choose this one. A later entry wins."""
    chosen_with: str = ""
    """How a user asks for it. If this is set, its first group of settings is refused for any other workload."""
    settings_in_args: Callable[[Iterable[str]], tuple[Layer, tuple[str, ...]]] | None = None
    """Splits what follows `--` into settings and the program's own flags."""
