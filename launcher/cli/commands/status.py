from dataclasses import asdict

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command


def add_flags(parser: Parser) -> None:
    parser.add_run_flags()
    parser.add_switch("all_regions", "look in every region of the account")


@command("status [RUN] [FLAGS]", "list runs, their nodes and their latest job", add_flags)
def status(arguments: Arguments, console: Console) -> None:
    from launcher.api.search import search
    from launcher.api.status import describe_ended, run_statuses, summarise_status

    arguments = arguments.with_run_of_job(must_be_latest=False).without_bad_config(console, needs_saved_location=False)
    run = arguments.settings["run"]
    report = console.progress(quiet=arguments.quiet)
    found = search(arguments.settings, report, run=run, all_regions=arguments.options.all_regions)
    statuses = run_statuses(found)
    if console.as_json or not statuses:  # Text can show a part of the answer. JSON and "no runs" cannot.
        found.raise_errors()
    nothing = f"There is no run {run} {found.where}." if run else f"There are no runs {found.where}."
    parts = list(map(summarise_status, statuses))
    ended = None if found.problems or console.as_json else describe_ended(found, statuses)
    if not (parts or (run and ended)):
        parts.append(nothing)
    console.result(list(map(asdict, statuses)), "\n\n".join(filter(None, [*parts, ended])))
    found.raise_errors()
