"""`launcher attach`."""

from launcher.cli.console import Console
from launcher.cli.existing_runs import add_run_flags, required_run
from launcher.cli.parser import Arguments, Command


def attach(arguments: Arguments, console: Console) -> None:
    from launcher.api.attach import find_attachment
    from launcher.cli.signals import run_job

    job = find_attachment(required_run(arguments), arguments.settings, console.progress(quiet=arguments.quiet))
    run_job(job, console, ends_job=False)


COMMAND = Command(
    "attach", "RUN [FLAGS]", "follow a run's job, taking over if its launcher has gone", add_run_flags, attach
)
