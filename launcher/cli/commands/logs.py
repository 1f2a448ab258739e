from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command


def add_flags(parser: Parser) -> None:
    parser.add_run_flags()
    parser.add_argument("--task", help="such as ps/0 (default: the task with the result)")
    parser.add_switch("follow", "go on until the job ends")


@command("logs RUN [FLAGS]", "print a log of a run's latest job", add_flags)
def logs(arguments: Arguments, console: Console) -> None:
    from launcher.api.logs import logs as read_lines

    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    lines = read_lines(arguments.required_run(), options.task, arguments.settings, report, follow=options.follow)
    if console.as_json:
        console.result(list(lines), None)
    else:
        console.lines(lines, flush=options.follow)
