from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command


@command("attach RUN [FLAGS]", "follow a run's job, taking over if its launcher has gone", Parser.add_run_flags)
def attach(arguments: Arguments, console: Console) -> None:
    from launcher.api.attach import find_attachment
    from launcher.cli.signals import run_job

    arguments = arguments.with_run_of_job()
    job = find_attachment(arguments.required_run(), arguments.settings, console.progress(quiet=arguments.quiet))
    run_job(job, console, ends_job=False)
