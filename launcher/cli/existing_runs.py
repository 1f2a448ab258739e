"""What the commands about runs that exist have in common."""

import os

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser
from launcher.errors import Problems, SettingsError, command_hint
from launcher.planning.load import locating_names, locating_values


def add_run_flags(parser: Parser, positional: str = "named_run") -> None:
    """Add RUN, and the settings that lead to its nodes. `parse` takes a `named_run` as --run."""
    parser.add_argument(positional, nargs="?", metavar="RUN", help="the same as --run")
    help = {"run": "name of the run", "provider": "look only there (default: wherever the run was launched)"}
    parser.add_settings(locating_names(), "Settings", help)


def required_run(arguments: Arguments) -> str:
    run: str | None = locating_values(arguments.settings).get("run")
    if run is None:
        raise SettingsError(f"Name the run, as in: {command_hint(arguments.command.name, 'default')}")
    return run


def without_bad_config(arguments: Arguments, console: Console, *, needs_saved_location: bool) -> Arguments:
    """Leave out a settings file that cannot be used, unless the command could then end another run than was meant."""
    from launcher.state.locations import saved_locations

    try:
        locating_values(arguments.settings)
    except SettingsError as error:
        arguments = arguments.with_settings(config=os.devnull)
        run = locating_values(arguments.settings).get("run")  # This raises if the mistake is not the file's.
        if needs_saved_location and not (run and len(saved_locations(run, Problems())) == 1):
            raise SettingsError(
                f"{error}\nTo go on without the file, add --config={os.devnull}, --run, and any --region or --profile."
            ) from error
        console.say(f"{error}\nGoing on without that file.")
    return arguments
