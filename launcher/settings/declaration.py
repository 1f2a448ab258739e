"""How a setting is declared. Its flag, variable, YAML key, keyword, help and reference all come from that."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

Pairs = tuple[tuple[str, str], ...]
"""Given as KEY=VALUE, or as a mapping."""


def setting(default: Any, help: str, default_text: str = "", **options: Any) -> Any:
    """Declare a setting, as a field of a frozen dataclass whose docstring is its heading in --help.

    `default_text` describes a default that other code chooses. The `options` are those of `Declaration`, and
    pydantic's constraints such as `ge`.
    """
    limits = {name: value for name, value in options.items() if name not in names_in(Declaration)}
    own = {name: value for name, value in options.items() if name not in limits}
    metadata = {"purpose": help, "default_text": default_text, "limits": limits, **own}
    return field(default=default, metadata=metadata, repr=not options.get("secret"))


@dataclass(frozen=True, eq=False)
class Declaration:
    """A setting as `setting` declared it, with its name, type and group."""

    name: str
    type: Any
    default: Any
    group: Any
    purpose: str
    default_text: str
    limits: Mapping[str, Any]
    env: str | None = None  # A variable that is read besides LAUNCHER_<NAME>.
    common: bool = False  # It comes first in --help.
    flag: bool = True
    secret: bool = False  # It is never shown or stored.
    commas: bool = False  # Its items may be comma-separated.
    alternatives: bool = False  # It may list several values, of which a launch takes one.
    path: Literal["script", "data", "on_node"] | None = None
    """A `script` may name a local file, which is then read. `data` is local, in S3 or on the node."""

    @property
    def heading(self) -> str:
        return str(self.group.__doc__)

    @property
    def choices(self) -> tuple[str, ...]:
        literals = [option for option in (self.type, *get_args(self.type)) if get_origin(option) is Literal]
        return get_args(literals[0]) if literals else ()

    @property
    def help(self) -> str:
        """Return the declared text, with the choices, the default and its own variable."""
        details = []
        if len(self.choices) > 1:
            details.append(f"one of: {', '.join(self.choices)}")
        if default := self.default_text or self.default:
            details.append(f"default: {'true' if default is True else default}")
        if self.env:
            details.append(f"variable: ${self.env}")
        return f"{self.purpose} ({'; '.join(details)})" if details else self.purpose

    @property
    def is_switch(self) -> bool:
        """Whether it is only ever true or false, so that its bare flag means true."""
        return self.type in (bool, bool | None)

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)


Schema = Mapping[str, Declaration]
"""Settings by name."""


def schema_of(groups: Iterable[Any], choices: Mapping[str, Sequence[str]] = {}) -> Schema:
    """Return the settings of these groups. One that a group inherits belongs to the first group that has it."""
    schema: dict[str, Declaration] = {}
    for group in groups:
        for declared in fields(group):
            name = declared.name
            annotation = Literal[tuple(choices[name])] if name in choices else declared.type
            schema.setdefault(name, Declaration(name, annotation, declared.default, group, **declared.metadata))
    return schema


def names_in(*groups: Any) -> tuple[str, ...]:
    return tuple(declared.name for group in groups for declared in fields(group))


def changed_settings(group: Any) -> list[str]:
    """Return the names in a group whose value is not the default."""
    return [name for name, value in vars(group).items() if value != getattr(type(group), name)]
