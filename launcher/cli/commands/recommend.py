import shutil
import sys
from pathlib import Path

from launcher.cli.commands import launch
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.errors import LauncherError, RunBusy, SettingsError, import_extra
from launcher.planning.load import schema
from launcher.settings.declaration import schema_of
from launcher.settings.groups import SweepSettings
from launcher.settings.recommend import FROM_SWEEPS, LISTED, RecommendSettings
from launcher.types import dollars

HELP = {
    "worker_type": "comma-separated instance types to compare (default: a few GPU types that your quota allows)",
    "num_workers": "comma-separated numbers of workers to compare (default: 1,2,4,8)",
    "ps_type": "comma-separated instance types of the parameter servers to compare",
    "num_ps": "comma-separated numbers of parameter servers to compare",
    "run": "name of the run in the command to paste; the trials use NAME-recommend (default: they use recommend)",
    "max_cost": "the most that all trials may cost, in US dollars; required on EC2",
    "dry_run": "check everything, show the first trials with their price, and launch nothing",
    "retry_failed": "also run the trials that failed before",
    "fresh": "run new trials, even where earlier ones could be reused",
}


def add_flags(parser: Parser) -> None:
    own = schema_of([RecommendSettings])
    declarations = {**schema(), **own, **schema_of([SweepSettings])}
    heading = str(RecommendSettings.__doc__)
    for name in (*LISTED, *own, *FROM_SWEEPS, "run"):
        parser.add_setting(declarations[name], heading, HELP.get(name, ""))
    parser.section(heading).add_argument("--html", metavar="FILE", help="write the answer as a page, with its chart")
    launch.add_flags(parser)


@command(f"recommend {launch.USAGE}", "find the cheapest cluster for a training, by short trials", add_flags)
def recommend(arguments: Arguments, console: Console) -> int:
    from launcher.cli.signals import run_interruptibly
    from launcher.recommending.runner import plan_trials
    from launcher.state.result import JobResult

    if page := arguments.options.html:
        _check_page(page)
    trials = plan_trials(arguments.settings, console.progress(quiet=arguments.quiet))

    def result_so_far() -> JobResult:
        return JobResult(status="running", run=trials.current_run)

    stop: BaseException | None = None
    try:
        if not trials.options.dry_run:
            run_interruptibly(trials.run, trials.interrupt, result_so_far, console, "Stopping, and ending the nodes.")
    except RunBusy:
        raise
    except (KeyboardInterrupt, LauncherError) as error:  # The trials so far are paid for, so they are shown first.
        stop = error
    recommendation = trials.recommendation()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    console.result(recommendation.to_dict(), recommendation.to_text(width))
    if trials.record.cost:
        console.say_last(f"The trials of this search have cost {dollars(trials.record.cost)}.")
    if page and not stop:
        recommendation.write_html(page)
    if page:
        console.say_last(f"{page} was not written." if stop else f"Wrote {page}")
    if stop:
        raise stop
    return 0 if recommendation.best or trials.options.dry_run else 1


def _check_page(name: str) -> None:
    """Refuse a page that cannot be written, before any trial is paid for."""
    from launcher.planning.transfers import writable_path

    import_extra("matplotlib", "--html")
    path = writable_path(f"html={name}", name)
    if path.is_dir() or (path.exists() and Path(name).suffix != ".html"):
        raise SettingsError(f"--html would overwrite {name}. Give it a file that ends in .html")
