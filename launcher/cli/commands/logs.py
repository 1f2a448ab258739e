"""`launcher logs`."""

from launcher.cli.console import Console
from launcher.cli.existing_runs import add_run_flags, required_run
from launcher.cli.parser import Arguments, Command, Parser


def add_flags(parser: Parser) -> None:
    add_run_flags(parser)
    parser.add_argument("--task", help="such as ps/0 (default: the task with the result)")
    parser.add_switch("follow", "go on until the job ends")


def logs(arguments: Arguments, console: Console) -> None:
    from launcher.api.logs import logs as read_lines

    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    lines = read_lines(required_run(arguments), options.task, arguments.settings, report, follow=options.follow)
    if console.as_json:
        console.result(list(lines), None)
    else:
        console.lines(lines, flush=options.follow)


COMMAND = Command("logs", "RUN [FLAGS]", "print a log of a run's latest job", add_flags, logs)
