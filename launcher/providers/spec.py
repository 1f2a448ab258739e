"""What a provider tells the registry: all that the rest of the launcher may know without loading it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.settings.declaration import names_in
from launcher.settings.owner import user_name
from launcher.types import Node, NodeKind


@dataclass(frozen=True, kw_only=True)
class ProviderSpec:
    name: str
    """The value of --provider."""
    provider: str
    """Its Provider class, as `module:Class`. It is imported only when chosen, because cloud libraries load slowly."""
    title: str = ""
    """Its name in messages, if that is not `--provider=NAME`."""
    settings: tuple[type, ...] = ()
    """The groups that it honours. With any other provider they are ignored, with a note."""
    defaults: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda values: {}
    default_owner: Callable[[], str] = user_name
    implies: Callable[[Mapping[str, Any]], dict[str, str]] = lambda values: {}
    """Given the values from one source, returns the `provider` if they choose this one."""
    located_by: tuple[str, ...] = ()
    """Its settings that lead to an existing run."""
    region_settings: tuple[str, ...] = ()
    """Those among them whose values, joined with slashes, are the `region` of a node or a result."""
    regions: Callable[[Mapping[str, Any]], list[str]] = lambda values: []
    """Given the values that lead to an account, returns the regions that it can use."""
    usable_settings: Callable[[Mapping[str, Any]], dict[str, Any]] = dict
    """Given a location's saved settings, returns them without those that would act as another person."""
    caller_identity: Callable[[Mapping[str, Any]], str | None] = lambda values: None
    """Given the values that lead to an account, returns who the user is there, if that is known."""
    alternatives: Mapping[str, Callable[[Node], str | None]] = field(default_factory=dict)
    """Its settings for which a launch may list several values. The last one changes first.

    Given a node of an existing run, each function returns the value to which that commits the run, if any.
    """
    node_kind: NodeKind = "machine"
    has_prices: bool = False
    proposed_types: tuple[str, ...] = ()
    """Without `worker_type`, `recommend` compares the first few of these that pass their checks."""
    powers_off: bool = False
    """Whether its nodes can end themselves, for `idle_minutes` and `max_hours`."""

    def __str__(self) -> str:
        return self.title or f"--provider={self.name}"

    def has_setting(self, name: str) -> bool:
        return name in names_in(*self.settings)
