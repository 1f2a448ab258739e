from dataclasses import asdict

from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command


@command("stacks RUN [FLAGS]", "show where every rank of a run's job is now", Parser.add_run_flags)
def stacks(arguments: Arguments, console: Console) -> None:
    from launcher.api.stacks import take_stacks
    from launcher.display.text import printable

    arguments = arguments.with_run_of_job().without_bad_config(console, needs_saved_location=True)
    taken = take_stacks(arguments.required_run(), arguments.settings, console.progress(quiet=arguments.quiet))
    console.result(asdict(taken), printable(str(taken)))
