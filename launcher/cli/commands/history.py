from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import SettingsError


def add_flags(parser: Parser) -> None:
    parser.add_argument("name", nargs="?", metavar="RUN", help="a run's name or a job's id (default: all runs)")
    parser.add_argument("--run", help="the same as RUN")
    parser.add_argument("--since", metavar="DATE", help="such as 2026-12-24, yesterday, 12h or 7d")


@command("history [RUN] [FLAGS]", "list past jobs, and what they and their runs cost", add_flags)
def history(arguments: Arguments, console: Console) -> None:
    from launcher.api.history import history as read_history

    options = arguments.options
    if options.name and options.run not in (None, options.name):
        raise SettingsError(f"The run is given twice, as {options.name} and as {options.run}. Give it once.")
    found = read_history(options.name or options.run, since=options.since)
    console.result(found.to_dict(), None if console.as_json else str(found))
