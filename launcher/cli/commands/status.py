"""`launcher status`."""

from dataclasses import asdict

from launcher.cli.console import Console
from launcher.cli.existing_runs import add_run_flags, without_bad_config
from launcher.cli.parser import Arguments, Command, Parser


def add_flags(parser: Parser) -> None:
    add_run_flags(parser)
    parser.add_switch("all_regions", "look in every region of the account")


def status(arguments: Arguments, console: Console) -> None:
    from launcher.api.runs import run_statuses, search
    from launcher.display.summaries import summarise_run

    arguments = without_bad_config(arguments, console, needs_saved_location=False)
    run = arguments.settings["run"]
    report = console.progress(quiet=arguments.quiet)
    found = search(arguments.settings, report, run=run, all_regions=arguments.options.all_regions)
    statuses = run_statuses(found)
    if console.as_json or not statuses:  # Text can show a part of the answer. JSON and "no runs" cannot.
        found.raise_errors()
    nothing = f"There is no run {run} {found.where}." if run else f"There are no runs {found.where}."
    console.result(list(map(asdict, statuses)), "\n\n".join(map(summarise_run, statuses)) or nothing)
    found.raise_errors()


COMMAND = Command("status", "[RUN] [FLAGS]", "list runs, their nodes and their latest job", add_flags, status)
