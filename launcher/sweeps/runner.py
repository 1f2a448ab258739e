"""`sweep`: run the cells that have no result yet, one after another."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import Any

from launcher.api import runs
from launcher.api.attach import Attachment
from launcher.api.result import Result
from launcher.concurrency import Background, Interrupt, Interrupted
from launcher.display.progress import Progress
from launcher.display.summaries import describe_outcome
from launcher.display.text import duration
from launcher.errors import CloudError, JobCancelled, LauncherError, Problems, RunBusy, StorageError, command_hint
from launcher.events import Alert, Event, Listener, Note, Phase
from launcher.jobs.supervisor import Supervisor
from launcher.jobs.termination import NodesKept
from launcher.planning.load import locating_names, locating_values
from launcher.planning.plans import Plan, make_plan
from launcher.providers.registry import PROVIDERS
from launcher.settings.groups import Settings
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.state.sweep_record import SweepRecord
from launcher.sweeps.budget import Budget
from launcher.sweeps.cells import Cell, SweepSource, expand
from launcher.sweeps.nodes import SweepNodes
from launcher.sweeps.preflight import checked_cells, skipped, unknown_price
from launcher.types import FAILURE_KINDS, dollars, plural
from launcher.workloads.benchmark.settings import BenchmarkSettings


class Sweep:
    """Creating one checks every cell, and changes nothing."""

    def __init__(self, source: SweepSource, keywords: Mapping[str, Any], report: Listener) -> None:
        self.interrupt = Interrupt()
        self._listener = report
        self._alerts: set[str] = set()
        self._heading = ""
        self._busy_run: str | None = None
        """Another job is using its nodes."""
        self._left_output_behind = False
        """Then no further cell runs, for it could overwrite that output on the nodes."""
        expansion = expand(source, keywords)
        self.name, self.options = expansion.name, expansion.options
        self.cells = checked_cells(expansion, self._relay, self.interrupt)
        self._runs = {cell.run: cell.settings for cell in self.cells}
        self.current_run = self.cells[0].run
        self._open_record()
        self._limits = Budget(
            self.options.max_cost, lambda: self._estate.spent, lambda: self._runs[self.current_run], self.interrupt
        )

    @property
    def results(self) -> list[JobResult]:
        return list(self._results.values())

    @property
    def why_stopped(self) -> str | None:
        """The limit that ended it early."""
        return self._limits.reached

    def is_missing(self, cell: Cell) -> bool:
        result = self._results[cell.key]
        has_failed = result.status == "failed" or self._why_incomplete(result) is not None
        return not is_settled(result) or (self.options.retry_failed and has_failed)

    def run(self) -> None:
        """Run the missing cells. Whatever happens, the sweep ends its nodes."""
        with self.record.lock():
            self._open_record()
            self._begin()
            self._waiting = [cell for cell in self.cells if self.is_missing(cell)]
            try:
                with self._limits.minded(self._count_nodes):
                    self._take_up()
                    while self._waiting and not self._left_output_behind:
                        self._run_next()
                self.record.is_finished = all(map(is_settled, self.results))
            except Interrupted:
                if not self.why_stopped:
                    raise
            finally:
                self._end()
        self._check_output()

    def _open_record(self) -> None:
        self.record = SweepRecord.named(self.name)
        self.record.cells = {cell.key: cell.values for cell in self.cells}
        self._estate = SweepNodes(self.record, self._runs, self._listener)
        self._results = {}
        for cell in self.cells:
            stored = self.record.outcome(cell.key)[1]
            is_kept = stored and stored.status != "planned" and not (self.options.fresh and stored.status != "running")
            self._results[cell.key] = stored if stored and is_kept and cell.nodes else cell.unrun

    def _begin(self) -> None:
        record = self.record
        if record.is_finished or self.options.fresh:
            record.cost = 0
        record.is_finished = False
        self._estate.forget_other_runs()
        for key, result in self._results.items():
            if not result.job:
                record.write_outcome(key, result)
        record.write()
        missing = sum(map(self.is_missing, self.cells))
        again = " --fresh measures them again." * (not missing)
        self._listener(Note(f"Sweep {self.name}: {plural(len(self.cells), 'cell')}, {missing} to run.{again}"))

    def _take_up(self) -> None:
        """After a launcher that was killed, a job may still run and nodes may still bill."""
        for run in list(self.record.runs):
            self.current_run = run
            self._estate.count(run)
            record = JobRecord.named(run, str(self.record.latest_job))
            if (latest := record.read()) and latest.status == "running":
                self._adopt(record, has_tasks=bool(latest.tasks))
            self._release(run)
        self._waiting.sort(key=lambda cell: cell.run not in self.record.runs)

    def _adopt(self, record: JobRecord, *, has_tasks: bool) -> None:
        """A job that no cell wants any more is cancelled."""
        cells = (
            [] if self.options.fresh else [each for each in self._waiting if self._results[each.key].job == record.job]
        )
        values = self._runs[record.run].values()
        keywords = {name: values[name] for name in locating_names() if values[name]}
        self._heading = f"Taking up job {record.job}"
        try:
            if cells and has_tasks:
                attachment = Attachment(record.run, keywords, self._relay, self.interrupt)
                if attachment.record.job == record.job:
                    attachment.run()
        except LauncherError as error:
            if (result := record.read()) and result.status == "succeeded":
                self._note_missing_output(result, error)
        finally:
            if getattr(record.read(), "status", None) == "running":
                with suppress(LauncherError):  # If its tasks live on, the next launch says so.
                    runs.cancel(record.run, keywords, self._relay)
        for cell in cells:
            # Only a success counts: a failure may be the interruption's doing.
            if self._reread(cell).status == "succeeded":
                self._conclude(cell, self._results[cell.key])

    def _reread(self, cell: Cell) -> JobResult:
        self._results[cell.key] = self.record.outcome(cell.key)[1] or cell.unrun
        return self._results[cell.key]

    def _run_next(self) -> None:
        cell = self._waiting[0]
        self._limits.check((cell.unrun.hourly_cost or 0) * self._expected_seconds([cell]) / 3600)
        self.interrupt.check()
        self._heading, self.current_run = f"{self._count(1)} {cell}{self._outlook()}", cell.run
        supervisor = None
        try:
            self._estate.enter(cell.run)
            plan = make_plan(self._settings_for(cell), self._relay, self.interrupt)
            if self.options.max_cost and not _has_prices(plan):
                raise unknown_price(plan.settings.run.provider)
            supervisor = Supervisor(replace(plan, cell=cell.values))
            self._store(cell, supervisor.result)
            self.record.latest_job = supervisor.record.job
            self._estate.save()
            result = supervisor.run()
        except (Interrupted, JobCancelled, RunBusy) as error:
            self._store(cell, supervisor.result if supervisor and supervisor.result.attempts else cell.unrun)
            if isinstance(error, RunBusy):
                self._busy_run = cell.run
                raise
            raise Interrupted from error
        except LauncherError as error:
            result = supervisor.result if supervisor else replace(cell.unrun, status="failed", failure=error.failure)
            if result.status == "succeeded":
                self._note_missing_output(result, error)
        if result.failure and any("Invalid model name" in line for line in result.failure.lines):
            result = skipped(result, f"The benchmark on the nodes lacks this model: {result.failure.lines[0]}")
        self._conclude(cell, result)
        self._release(cell.run)

    def _note_missing_output(self, result: JobResult, error: LauncherError) -> None:
        self._listener(Alert(str(error)))
        self._left_output_behind = True
        if not result.pending_downloads:  # Those are in the job's own record until someone has fetched them.
            self.record.missing_output[str(result.job)] = str(error)
            self._estate.save()

    def _why_incomplete(self, result: JobResult) -> str | None:
        """Say what is missing of the output of a job that succeeded."""
        if result.status == "succeeded" and result.pending_downloads:
            attach = command_hint("attach", str(result.run))
            return (
                f"The downloads of {', '.join(result.pending_downloads)} were not all fetched. To try again: {attach}"
            )
        return self.record.missing_output.get(str(result.job))

    def _check_output(self) -> None:
        """Raise if a cell has its result but not all of its output, also if an earlier command ran it."""
        reasons = {str(cell): self._why_incomplete(self._results[cell.key]) for cell in self.cells}
        if lines := [f"{cell}: {reason}" for cell, reason in reasons.items() if reason]:
            summary = f"Output is missing for {plural(len(lines), 'cell')} that succeeded."
            raise StorageError("\n".join([summary, *lines, "--retry_failed runs such cells again."]))

    def _settings_for(self, cell: Cell) -> Settings:
        settings = cell.settings
        benchmark, limits = settings.of(BenchmarkSettings), settings.limits
        # The first success decides, so that repeats and sizes can be compared.
        alike = (
            each
            for each in self.cells
            if each.kind == cell.kind and each.settings.of(BenchmarkSettings).batch_size == "auto"
        )
        found = (self._results[each.key] for each in alike)
        if benchmark.batch_size == "auto" and (earlier := next((each for each in found if each.images_per_sec), None)):
            settings = settings.replace(batch_size=earlier.settings["batch_size"], halve_on_oom=True)
        if limits.max_hours:
            settings = settings.replace(max_hours=max(limits.max_hours - self._limits.hours, 1e-3))
        return settings.replace(down=False)

    def _store(self, cell: Cell, result: JobResult) -> None:
        self._results[cell.key] = result
        self.record.write_outcome(cell.key, result)

    def _conclude(self, cell: Cell, result: JobResult) -> None:
        self._store(cell, result)
        self._waiting.remove(cell)
        line = f"{self._count(0)} {cell}: {describe_outcome(result)}{self._outlook()}"
        self._listener(Alert(f"{line}\n{result.failure}") if result.status == "failed" else Note(line))

    def _release(self, run: str) -> None:
        try:
            self._estate.release(run, {name for cell in self._waiting if cell.run == run for name in cell.nodes})
        except NodesKept:
            pass  # The end of the sweep names them.
        except CloudError as error:  # It is tried again after the next cell, and at the end.
            self._relay(Alert(str(error)))

    def _end(self) -> None:
        problems = Problems()
        for run in [each for each in self.record.runs if each != self._busy_run]:
            with problems.noted():
                try:
                    self._estate.release(run, ())
                except NodesKept:
                    raise
                except LauncherError as error:
                    hint = command_hint("terminate", f"--run={run}")
                    raise CloudError(f"Nodes of run {run} may still bill. {error}\nTo end them: {hint}") from error
        with problems.noted():
            self._estate.save()
        if problems:  # They would hide this.
            with problems.noted():
                self._check_output()
        problems.raise_all()

    def _count_nodes(self) -> None:
        if (run := self.current_run) in self.record.runs and PROVIDERS[self._runs[run].run.provider].has_prices:
            nodes = self._estate.count(run)
            if self.options.max_cost and any(node.bills and not node.hourly_cost for node in nodes):
                self._limits.stop(f"--max_cost={self.options.max_cost:g}, because the price of a node is not known")

    def _expected_seconds(self, cells: Sequence[Cell]) -> float:
        """Each takes as long as the latest job of its kind did, or else as the median job."""
        done = ((cell, self._results[cell.key]) for cell in self.cells)
        times = [
            (cell.kind, result.seconds) for cell, result in done if result.seconds and result.status == "succeeded"
        ]
        latest, usual = dict(times), median(seconds for _, seconds in times) if times else 0
        return sum(latest.get(cell.kind, usual) for cell in cells)

    def _count(self, under_way: int) -> str:
        return f"[{len(self.cells) - len(self._waiting) + under_way}/{len(self.cells)}]"

    def _outlook(self) -> str:
        seconds, spent = self._expected_seconds(self._waiting), self._estate.spent
        parts = [f"about {duration(seconds)} left"] * bool(seconds) + [f"{dollars(spent)} so far"] * bool(spent)
        return f" ({', '.join(parts)})" if parts else ""

    def _relay(self, event: Event) -> None:
        """Of a job's events: its phase, and each warning once. Its logs have the rest."""
        if isinstance(event, Phase):
            self._listener(replace(event, title=f"{self._heading}: {event.title}") if self._heading else event)
        elif isinstance(event, Alert) and (event.text not in self._alerts or event.text.startswith("Attempt")):
            self._alerts.add(event.text)
            self._listener(event)


def plan_sweep(source: SweepSource, keywords: Mapping[str, Any], report: Listener) -> Sweep:
    """Check every cell, with its provider too, and return the sweep. This changes nothing."""
    return Sweep(source, keywords, report)


def _has_prices(plan: Plan) -> bool:
    """Whether the cost of the plan's nodes can be counted. One that exists has the price that it was created with."""
    in_use = [*plan.reused, *(node for node in plan.provider_plan.spare if node.bills)]
    return plan.hourly_cost is not None and all(node.hourly_cost for node in in_use)


def is_settled(result: JobResult) -> bool:
    """Trouble with the cloud or a node says nothing about the cell."""
    if result.status == "failed" and result.failure and result.failure.kind in FAILURE_KINDS:
        return FAILURE_KINDS[result.failure.kind].exit_code == 1
    return result.status in ("succeeded", "skipped", "failed")


def is_quiet(keywords: Mapping[str, Any]) -> bool:
    return bool(locating_values({name: keywords.get(name) for name in ("quiet", "config")}).get("quiet"))


def sweep(file: SweepSource, **settings: Any) -> list[Result]:
    """Run what is missing of a sweep, and return a Result for each cell. `file` may also be its content, as a dict."""
    work = Sweep(file, settings, progress := Progress(quiet=is_quiet(settings)))
    if work.options.dry_run:
        return list(map(Result.of, work.results))
    try:
        Background(work.run, work.interrupt).wait()
    except Interrupted:  # Not by Ctrl-C, which is a KeyboardInterrupt here.
        raise JobCancelled from None
    if work.why_stopped:
        progress(Alert(f"The sweep stopped at {work.why_stopped}."))
    return list(map(Result.of, work.results))
