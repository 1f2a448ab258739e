from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import command_hint


@command("cancel RUN [FLAGS]", "end a run's job and keep its nodes", Parser.add_run_flags)
def cancel(arguments: Arguments, console: Console) -> None:
    from launcher.api.cancel import cancel as cancel_jobs

    arguments = arguments.with_run_of_job().without_bad_config(console, needs_saved_location=True)
    run = arguments.required_run()
    jobs = sorted(cancel_jobs(run, arguments.settings, console.progress(quiet=arguments.quiet)))
    console.result(jobs, f"Cancelled job {', '.join(jobs)}." if jobs else f"Run {run} has no job to cancel.")
    terminate = command_hint("terminate", f"--run={run}")
    console.say_last(f"The nodes stay, unless the launch had --down. To end them: {terminate}")
