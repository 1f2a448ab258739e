"""What a command is made of: its flags, which for settings come from their declarations, and its handler."""

import argparse
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from launcher.cli.console import Console
from launcher.errors import SettingsError, command_hint
from launcher.planning.load import schema, some_values
from launcher.settings.declaration import Declaration


class Help(Exception):
    """The text to print in place of running a command. argparse would ignore that it cannot be written."""


class Parser(argparse.ArgumentParser):
    """A parser that raises where argparse would print and exit, and knows which of its flags are settings."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False, add_help=False)
        self.settings: dict[str, Declaration] = {}
        self.remainder: tuple[str, str] | None = None
        """The name under which it takes the words after `--`, and a sentence that says what goes there."""
        self._sections: dict[str, Any] = {}

    def section(self, title: str) -> Any:
        """Return the group of flags with this heading in --help."""
        if title not in self._sections:
            self._sections[title] = self.add_argument_group(title)
        return self._sections[title]

    def add_switch(self, name: str, help: str) -> None:
        self.add_argument(f"--{name}", action="store_true", help=help)

    def add_remainder(self, name: str, advice: str) -> None:
        self.remainder = (name, advice)

    def add_settings(self, names: Iterable[str], title: str = "", help: Mapping[str, str] = {}) -> None:
        """Add flags for these settings of a launch. Default title: the heading of each one's group."""
        declarations = schema()
        for name in names:
            self.add_setting(declarations[name], title, help.get(name, ""))

    def add_setting(self, declared: Declaration, title: str = "", help: str = "", aliases: Sequence[str] = ()) -> None:
        """Add the setting's flag, unless it is there already. Values stay text: the library checks them."""
        if declared.name in self.settings:
            return
        self.settings[declared.name] = declared
        if not declared.flag:
            return
        details: dict[str, Any] = {"metavar": declared.name.rpartition("_")[2].upper()}
        if declared.type is bool:
            details = {"nargs": "?", "metavar": "BOOL"}
        elif declared.default is False:
            details = {"nargs": "?", "const": "true", "metavar": "NAME"}
        elif declared.is_list:
            details["action"] = "append"
        help = (help or declared.help).replace("%", "%%")
        flag = self.section(title or declared.heading).add_argument(
            f"--{declared.name}", *aliases, help=help, **details
        )
        if choices := ("true", "false") if declared.type is bool else declared.choices:
            flag.completer = lambda **_: choices

    def flag_names(self) -> list[str]:
        return [action.dest for action in self._actions if action.option_strings]

    def print_help(self, file: object = None) -> NoReturn:
        raise Help(self.format_help())

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message}\nFor help: {command_hint(*self.prog.split()[1:], '--help')}")


class Arguments(NamedTuple):
    """A parsed command line."""

    command: "Command"
    parser: Parser
    settings: dict[str, Any]
    """Keywords for the library. None stands for a flag that was not given."""
    options: argparse.Namespace
    """All the flags and positional arguments."""

    @property
    def quiet(self) -> bool:
        keywords = {name: self.settings[name] for name in ("quiet", "config")}
        return bool(some_values(keywords, ["quiet"]).get("quiet"))

    def with_settings(self, **settings: Any) -> "Arguments":
        return self._replace(settings={**self.settings, **settings})

    def with_run(self, run: str | None) -> "Arguments":
        """Take a positional RUN, if there was one, as --run."""
        if run is None:
            return self
        if self.settings["run"] not in (None, run):
            self.parser.error(f"two runs are named: {run} and {self.settings['run']}")
        return self.with_settings(run=run)


class Command(NamedTuple):
    """A command has either a handler, which may return an exit code, or subcommands."""

    name: str
    usage: str
    """What follows its name."""
    summary: str
    add_flags: Callable[[Parser], None] | None = None
    handle: Callable[[Arguments, Console], int | None] | None = None
    subcommands: Sequence["Command"] = ()
