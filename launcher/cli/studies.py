"""`sweep` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING

from launcher.cli.arguments import Arguments
from launcher.cli.launching import interruptible
from launcher.cli.output import Console
from launcher.concurrency import Background
from launcher.display.summaries import describe_outcome
from launcher.display.text import printable, table
from launcher.errors import SettingsError, command_hint
from launcher.state.result import JobResult
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.sweeps.runner import Sweep


def sweep(arguments: Arguments, console: Console) -> int:
    from launcher.reporting.report import report as make_report
    from launcher.sweeps.runner import Sweep, is_quiet

    listener = console.progress(quiet=is_quiet(arguments.settings))
    work = Sweep(arguments.options.file, arguments.settings, listener)
    if work.options.dry_run:
        console.result([each.to_dict() for each in work.results], _list_cells(work))
        return 0

    def so_far() -> JobResult:
        return JobResult(status="running", run=work.current_run)

    try:
        with interruptible(work.interrupt, so_far, console, listener, "Stopping, and ending the sweep's nodes."):
            Background(work.run, work.interrupt).wait()
    finally:
        console.result([each.to_dict() for each in work.results], str(make_report(work.results)))
        console.last_word = _last_word(work)
    return int(any(each.status not in ("succeeded", "skipped") for each in work.results))


def report(arguments: Arguments, console: Console) -> int:
    from launcher.reporting.report import report as make_report

    options = arguments.options
    for flag in ("csv", "html"):
        # In `report --csv a.log b.log`, the first log must not be taken for the output.
        if (name := getattr(options, flag)) and Path(name).exists() and Path(name).suffix != f".{flag}":
            raise SettingsError(f"--{flag} would overwrite {name}. Give it a file that ends in .{flag}")
    if options.csv == "-" and console.as_json:
        raise SettingsError("--json and --csv cannot both be printed. Give --csv a file.")
    chosen = {name: getattr(options, name) for name in ("baseline", "tolerance", "thermal_threshold", "k80")}
    made = make_report(*options.paths, **chosen)
    written = []
    for name, write in [(options.csv, made.write_csv), (options.html, made.write_html)]:
        if name not in (None, "-"):
            write(name)
            written.append(name)
    written += made.write_lambda_csv(options.lambda_csv) if options.lambda_csv else []
    written += made.write_png(options.png) if options.png else []
    text = None if console.as_json else made.to_csv().rstrip("\n") if options.csv == "-" else str(made)
    console.result(made.rows if console.as_json else None, text)
    words = [f"Wrote {', '.join(map(str, written))}"] * bool(written)
    if made.regressions:
        words.append(f"{plural(len(made.regressions), 'regression')} against the baseline.")
        words += made.regressions if console.as_json or options.csv == "-" else []
    console.last_word = "\n".join(words)
    return int(bool(made.regressions))


def _list_cells(work: "Sweep") -> str:
    rows = [["CELL", "RUN", "NODES", "GPUS", "AN HOUR", "STATE"]]
    for cell, result in zip(work.cells, work.results, strict=True):
        price = dollars(cell.unrun.hourly_cost) if cell.unrun.hourly_cost else "-"
        state = "to run" if work.is_missing(cell) else describe_outcome(result)
        rows.append([str(cell), cell.run, str(len(cell.nodes)), str(cell.unrun.gpus), price, state])
    missing = sum(map(work.is_missing, work.cells))
    verdict = f"All checks passed. Nothing was changed. Would run {missing} of {plural(len(work.cells), 'cell')}."
    return printable(f"{table(rows)}\n{verdict}")


def _last_word(work: "Sweep") -> str:
    from launcher.sweeps.runner import is_settled

    lines = [f"The sweep's instances cost {dollars(work.record.cost)}."] * bool(work.record.cost)
    if left := sum(not is_settled(each) for each in work.results):
        stopped = f"Stopped at {work.why_stopped}, with" if work.why_stopped else "Stopped with"
        how = "With a higher limit, the" if work.why_stopped else "The"
        lines.append(f"{stopped} {plural(left, 'cell')} to go. {how} same command runs what is missing.")
    if any(each.status == "failed" and is_settled(each) for each in work.results):
        lines.append("To run the failed cells again, add --retry_failed.")
    if any(each.job for each in work.results):
        lines.append(f"For charts: {command_hint('report', str(work.record.folder), '--html=report.html')}")
    return "\n".join(lines)
