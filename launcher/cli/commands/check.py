from launcher.cli.commands.launch import settings_in_reading_order
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.planning.load import check_names

HELP = {
    "num_workers": "number of workers (default: all of the run's, all of --hosts, or else 1)",
    "num_ps": "number of parameter servers' nodes (default: all of the run's, or else 0)",
    "down": "terminate the run after the check, whatever it finds",
}


def add_flags(parser: Parser) -> None:
    used = check_names()
    parser.add_argument("named_run", nargs="?", metavar="RUN", help="the same as --run")
    parser.add_settings([declared.name for declared in settings_in_reading_order() if declared.name in used], help=HELP)


@command("check [RUN] [SETTINGS]", "test a cluster's devices, disks and links, and name the bad nodes", add_flags)
def check(arguments: Arguments, console: Console) -> None:
    from launcher.api.check import load_check
    from launcher.api.detach import supervise
    from launcher.cli.signals import run_job

    choices = load_check(arguments.with_run_of_job(must_be_latest=False).settings)
    run_job(supervise(choices, console.progress(quiet=choices[0].job.quiet)), console)
