"""`launcher cancel`."""

from launcher.cli.console import Console
from launcher.cli.existing_runs import add_run_flags, required_run, without_bad_config
from launcher.cli.parser import Arguments, Command
from launcher.errors import command_hint


def cancel(arguments: Arguments, console: Console) -> None:
    from launcher.api.cancel import cancel as cancel_jobs

    arguments = without_bad_config(arguments, console, needs_saved_location=True)
    run = required_run(arguments)
    jobs = sorted(cancel_jobs(run, arguments.settings, console.progress(quiet=arguments.quiet)))
    console.result(jobs, f"Cancelled job {', '.join(jobs)}." if jobs else f"Run {run} has no job to cancel.")
    terminate = command_hint("terminate", f"--run={run}")
    console.say_last(f"The nodes stay, unless the launch had --down. To end them: {terminate}")


COMMAND = Command("cancel", "RUN [FLAGS]", "end a run's job and keep its nodes", add_run_flags, cancel)
