import gc
from typing import TYPE_CHECKING

from launcher.cli.commands import launch
from launcher.cli.console import Console
from launcher.cli.parser import Arguments, Parser, command
from launcher.display.text import printable, table
from launcher.errors import command_hint
from launcher.settings.declaration import schema_of
from launcher.settings.groups import SweepSettings
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.sweeps.runner import Sweep


def add_flags(parser: Parser) -> None:
    parser.add_argument("file", metavar="FILE", help="a YAML matrix, or a config_*.sh of Lambda's scripts")
    for declared in schema_of([SweepSettings]).values():
        parser.add_setting(declared)
    launch.add_flags(parser)


@command(f"sweep FILE {launch.USAGE}", "run a matrix of jobs on reused nodes, or what is missing of it", add_flags)
def sweep(arguments: Arguments, console: Console) -> int:
    from launcher.sweeps.runner import plan_sweep

    gc.disable()  # Thousands of cells are many objects to walk through, and no garbage.
    try:
        work = plan_sweep(arguments.options.file, arguments.settings, console.progress(quiet=arguments.quiet))
    finally:
        gc.freeze()
        gc.enable()
    if work.options.dry_run:
        documents = [result.to_dict() for result in work.results] if console.as_json else None
        console.result(documents, _list_cells(work))
        return 0
    return _run(work, console)


def _run(work: "Sweep", console: Console) -> int:
    from launcher.cli.signals import run_interruptibly
    from launcher.reporting.report import report
    from launcher.state.result import JobResult

    def result_so_far() -> JobResult:
        return JobResult(status="running", run=work.current_run)

    try:
        run_interruptibly(work.run, work.interrupt, result_so_far, console, "Stopping, and ending the sweep's nodes.")
    finally:
        console.result([result.to_dict() for result in work.results], str(report(work.results)))
        _say_what_is_left(work, console)
    return 0 if all(result.status in ("succeeded", "skipped") for result in work.results) else 1


def _list_cells(work: "Sweep") -> str:
    from launcher.display.summaries import describe_outcome

    rows = [["CELL", "RUN", "NODES", "GPUS", "AN HOUR", "STATE"]]
    for cell, result in zip(work.cells, work.results, strict=True):
        price = dollars(cell.planned.hourly_cost) if cell.planned.hourly_cost else "-"
        state = "to run" if work.is_missing(cell) else describe_outcome(result)
        rows.append([str(cell), cell.run, str(len(cell.nodes)), str(cell.planned.gpus), price, state])
    missing = sum(map(work.is_missing, work.cells))
    verdict = f"All checks passed. Nothing was changed. Would run {missing} of {plural(len(work.cells), 'cell')}."
    verdict += work.why_stale
    return printable(f"{table(rows)}\n{verdict}")


def _say_what_is_left(work: "Sweep", console: Console) -> None:
    from launcher.sweeps.runner import is_settled

    if work.record.total_cost:
        console.say_last(f"The sweep's instances cost {dollars(work.record.total_cost)}.")
    if left := sum(not is_settled(result) for result in work.results):
        stopped = f"Stopped at {work.why_stopped}, with" if work.why_stopped else "Stopped with"
        how = "With a higher limit, the" if work.why_stopped else "The"
        console.say_last(f"{stopped} {plural(left, 'cell')} to go. {how} same command runs what is missing.")
    if any(result.status == "failed" and is_settled(result) for result in work.results):
        console.say_last("To run the failed cells again, add --retry_failed.")
    if any(result.job for result in work.results):
        console.say_last(f"For charts: {command_hint('report', str(work.record.folder), '--html=report.html')}")
