from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.settings.groups import RunSettings


def add_flags(parser: Parser) -> None:
    parser.add_run_flags()
    parser.add_argument("--task", help="such as ps/0, or all (default: the task with the result)")
    parser.add_argument("--all", dest="task", action="store_const", const="all", help="the same as --task=all")
    parser.add_argument("--attempt", type=int, metavar="NUMBER", help="which attempt, from 1 (default: the latest)")
    parser.add_switch("follow", "go on until the job ends")


@command("logs [RUN|JOB] [FLAGS]", "print the logs of a job, by default the latest of the run `default`", add_flags)
def logs(arguments: Arguments, console: Console) -> None:
    from launcher.api.logs import logs as read_lines

    options = arguments.options
    report = console.progress(quiet=arguments.quiet)
    name = arguments.value("run") or RunSettings.run
    lines = read_lines(name, options.task, options.attempt, arguments.settings, report, follow=options.follow)
    if console.as_json:
        console.result([str(output) for output in lines if not output.is_unfinished], None)
    else:
        console.log(lines, flush=options.follow)
