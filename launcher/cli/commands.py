"""The commands that supervise no job."""

import os
import sys
from dataclasses import asdict
from pathlib import Path

from launcher.api import runs
from launcher.api.terminate import Teardown
from launcher.cli.arguments import Arguments
from launcher.cli.output import Console
from launcher.concurrency import Interrupt
from launcher.display.summaries import list_nodes, summarise_plan, summarise_run
from launcher.display.text import printable
from launcher.errors import INTERRUPTED_EXIT_CODE, JobFailed, Problems, SettingsError, command_hint
from launcher.events import Listener
from launcher.jobs.prepare.patching import patch_sources
from launcher.planning.load import load_settings, locating_values
from launcher.planning.plans import make_plan
from launcher.state.locations import saved_locations
from launcher.types import Failure, plural
from launcher.workloads.tf_cnn_benchmarks.workload import ENTRY_POINT, SUBFOLDER, source_patch


def plan(arguments: Arguments, console: Console) -> None:
    settings = load_settings(arguments.settings)
    made = make_plan(settings, console.progress(quiet=settings.job.quiet), Interrupt())
    console.result(made.to_dict(), summarise_plan(made))


def status(arguments: Arguments, console: Console) -> None:
    arguments = _despite_bad_config(arguments, console, needs_saved_place=False)
    run = arguments.settings["run"]
    found = runs.search(
        arguments.settings, progress(arguments, console), run=run, all_regions=arguments.options.all_regions
    )
    statuses = runs.run_statuses(found)
    if found.problems and (console.as_json or not statuses):
        found.raise_errors()
    nothing = f"There {f'is no run {run}' if run else 'are no runs'} {found.where}."
    console.result([asdict(each) for each in statuses], "\n\n".join(map(summarise_run, statuses)) or nothing)
    found.raise_errors()


def logs(arguments: Arguments, console: Console) -> None:
    options = arguments.options
    report = progress(arguments, console)
    lines = runs.logs(named_run(arguments), options.task, arguments.settings, report, follow=options.follow)
    if console.as_json:
        console.result(list(lines), None)
    else:
        console.lines(lines, flush=options.follow)


def cancel(arguments: Arguments, console: Console) -> None:
    arguments = _despite_bad_config(arguments, console, needs_saved_place=True)
    run = named_run(arguments)
    jobs = sorted(runs.cancel(run, arguments.settings, progress(arguments, console)))
    outcome = f"Cancelled job {', '.join(jobs)}." if jobs else f"Run {run} has no job to cancel."
    console.result(jobs, outcome)
    console.last_word = (
        f"The nodes stay, unless the launch had --down. To end them: {command_hint('terminate', f'--run={run}')}"
    )


def terminate(arguments: Arguments, console: Console) -> None:
    arguments = _despite_bad_config(arguments, console, needs_saved_place=True)
    options = arguments.options
    teardown = Teardown(
        arguments.settings,
        progress(arguments, console),
        all_owners=options.all_owners,
        include_untagged=options.include_untagged,
        force=options.force,
    )
    found, nodes = teardown.found, teardown.nodes
    wanted = " and ".join(filter(None, [found.run and f"run {found.run}", found.key_name and f"key {found.key_name}"]))
    count = plural(len(nodes), "node")
    nothing = f"There are no nodes to terminate for {wanted} {found.where}."
    if options.dry_run:
        found.raise_errors()
        console.result(
            [asdict(node) for node in nodes],
            f"Would terminate {count}:\n{list_nodes(nodes)}" if nodes else nothing,
        )
        return
    if nodes:
        console.say(f"To terminate, for {wanted}:\n{list_nodes(nodes)}")
        if not (options.yes or console.confirm(f"Terminate {count}?")):
            console.result([], "Nothing was terminated.")
            sys.exit(INTERRUPTED_EXIT_CODE)
    ended = teardown.carry_out()
    done = f"Terminated {plural(len(ended), 'node')} {found.where}."
    console.result([asdict(node) for node in ended], done if ended else nothing)


def patch(arguments: Arguments, console: Console) -> None:
    from launcher.providers.local.provider import this_computer

    given = Path(arguments.options.folder).expanduser()
    folder = next((each for each in (given / SUBFOLDER, given) if (each / ENTRY_POINT).is_file()), None)
    if folder is None:
        raise SettingsError(f"{given} is no checkout of tensorflow/benchmarks: it has no {SUBFOLDER}/{ENTRY_POINT}.")
    outcome = patch_sources(this_computer(Path.cwd()), source_patch(str(folder.resolve()), "Check DIR."))
    console.result(asdict(outcome), printable(f"{folder}: {outcome}"))
    if outcome.skipped:
        raise JobFailed(Failure("py3_error", None, "Some files were left as they are. Mend their syntax by hand."))


def progress(arguments: Arguments, console: Console) -> Listener:
    return console.progress(quiet=locating_values(arguments.settings).get("quiet", False))


def _despite_bad_config(arguments: Arguments, console: Console, *, needs_saved_place: bool) -> Arguments:
    """Leave out a settings file that cannot be used, unless the command could then end another run than was meant."""
    without_file = arguments._replace(settings={**arguments.settings, "config": os.devnull})
    try:
        locating_values(arguments.settings)
    except SettingsError as error:
        run = locating_values(without_file.settings).get("run")  # This raises if the mistake is not the file's.
        if needs_saved_place and not (run and len(saved_locations(run, Problems())) == 1):
            raise SettingsError(
                f"{error}\nTo go on without the file, add --config={os.devnull}, --run, and any --region or --profile."
            ) from error
        console.say(f"{error}\nGoing on without that file.")
        return without_file
    return arguments


def named_run(arguments: Arguments) -> str:
    run: str | None = locating_values(arguments.settings).get("run")
    if run is None:
        raise SettingsError(f"Name the run, as in: {command_hint(arguments.command, 'default')}")
    return run
