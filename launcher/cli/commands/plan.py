from launcher.cli.commands.launch import USAGE, add_flags
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, command
from launcher.planning.load import load_settings


@command(f"plan {USAGE}", "check a launch and show its nodes and price, changing nothing", add_flags)
def plan(arguments: Arguments, console: Console) -> None:
    from launcher.concurrency import Interrupt
    from launcher.display.summaries import summarise_plan
    from launcher.planning.plans import make_plan

    settings = load_settings(arguments.settings)
    planned = make_plan(settings, console.progress(quiet=settings.job.quiet), Interrupt())
    console.result(planned.to_dict(), summarise_plan(planned, details=arguments.options.debug))
