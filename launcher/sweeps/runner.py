"""`sweep`: run the cells that have no result yet, one after another."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from typing_extensions import Unpack

from launcher.api.attach import find_attachment
from launcher.api.cancel import cancel
from launcher.api.keywords import SweepKeywords, show_keywords
from launcher.api.result import Result
from launcher.concurrency import Background, Interrupt, Interrupted, repeating
from launcher.display.progress import Progress
from launcher.display.summaries import describe_outcome
from launcher.display.text import duration
from launcher.errors import CloudError, JobCancelled, LauncherError, Problems, RunBusy, StorageError, command_hint
from launcher.events import Alert, Event, Listener, Note, Phase
from launcher.jobs.supervisor import create_supervisor
from launcher.jobs.termination import NodesKept
from launcher.jobs.transfer.downloads import shown
from launcher.planning.load import locating_names, locating_values
from launcher.planning.plans import Plan, make_plan
from launcher.providers.registry import PROVIDERS
from launcher.settings.groups import Settings
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.state.sweep_record import SweepRecord
from launcher.sweeps.cells import Cell, Expansion, expand, sweep_rules
from launcher.sweeps.matrix import SweepSource
from launcher.sweeps.nodes import SweepNodes
from launcher.sweeps.preflight import checked_cells, skipped, unknown_price
from launcher.types import FAILURE_KINDS, dollars, plural


@dataclass
class Relay:
    """Passes on a job's phases under a heading, and each warning once. The job's logs have the rest."""

    listener: Listener
    _alerts: set[str] = field(default_factory=set)

    def __call__(self, event: Event, heading: str = "") -> None:
        if isinstance(event, Phase):
            self.listener(replace(event, title=f"{heading}: {event.title}") if heading else event)
        elif isinstance(event, Alert) and (event.repeats or event.text not in self._alerts):
            self._alerts.add(event.text)
            self.listener(event)


def plan_sweep(source: SweepSource, keywords: Mapping[str, Any], report: Listener) -> "Sweep":
    """Check every cell, with its provider too, and return the sweep. This changes nothing."""
    expansion, relay, interrupt = expand(source, keywords), Relay(report), Interrupt()
    return Sweep(expansion, checked_cells(expansion, relay, interrupt), relay, interrupt)


class Sweep:
    """The checked cells of a sweep, with the results that they have so far. `recommend` extends it."""

    def __init__(self, expansion: Expansion, cells: list[Cell], relay: Relay, interrupt: Interrupt) -> None:
        self.name = expansion.name
        self.options = expansion.options
        self.interrupt = interrupt
        self.current_run = cells[0].run
        self.why_stopped: str | None = None
        """The limit that ended the sweep early, if one did."""
        self._env_digests = expansion.env_digests
        self._relay = relay
        self._listener = relay.listener
        self._began = time.monotonic()
        self._busy_run: str | None = None
        """Another job is using its nodes."""
        self._left_output_behind = False
        """Then no further cell runs, for it could overwrite that output on the nodes."""
        self._runs: dict[str, Settings] = {}
        self._use_cells(cells)

    @property
    def results(self) -> list[JobResult]:
        return list(self._results.values())

    @property
    def why_stale(self) -> str:
        """A sentence on the cells that have a result and run again, or nothing."""
        return f" The uploads or the setup have changed for {plural(self._stale, 'cell')}." if self._stale else ""

    def is_missing(self, cell: Cell) -> bool:
        result = self._results[cell.key]
        has_failed = result.status == "failed" or self._why_incomplete(result) is not None
        return not is_settled(result) or (self.options.retry_failed and has_failed)

    def run(self) -> None:
        """Run the missing cells. Whatever happens, the sweep ends its nodes."""
        with self.record.lock():
            self._open_record()
            self._begin()
            try:
                # Two threads, so that a cloud that does not answer cannot delay a limit.
                with repeating(5, self._count_nodes), repeating(0.2, self._check_limits):
                    self._resume()
                    while self._waiting and not self._left_output_behind:
                        self._run_next()
                self.record.is_finished = self._is_finished()
            except Interrupted:
                if not self.why_stopped:
                    raise
            finally:
                self._end()
        self._check_output()

    def run_unless_dry(self) -> None:
        """Do the same for a caller in Python, whose Ctrl-C stops it in good order."""
        try:
            if not self.options.dry_run:
                Background(self.run, self.interrupt).wait()
        except Interrupted:  # Not by Ctrl-C, which is a KeyboardInterrupt here.
            raise JobCancelled from None
        except LauncherError as error:
            error.result = error.result and Result.of(error.result)
            raise

    def _use_cells(self, cells: list[Cell]) -> None:
        self.cells = cells
        self._runs |= {cell.run: cell.settings for cell in cells}
        self._open_record()

    def _open_record(self) -> None:
        self.record = SweepRecord.named(self.name)
        self._settle_earlier_cost()
        self.record.cells = {cell.key: cell.values for cell in self.cells}
        self.record.env_digests = self._env_digests
        self._nodes = SweepNodes(self.record, self._runs, self._listener)
        self._results = {}
        self._stale = 0
        results = self.record.results_so_far()
        for cell in self.cells:
            stored = results.get(cell.key)
            if stored and stored.job and _is_stale(stored, cell):
                stored, self._stale = None, self._stale + 1
            is_kept = stored and stored.status != "planned" and not (self.options.fresh and stored.status != "running")
            self._results[cell.key] = stored if stored and is_kept and cell.nodes else cell.planned

    def _settle_earlier_cost(self) -> None:
        """Let `max_cost` count from nothing again, unless this command resumes an unfinished sweep."""
        if self.record.is_finished or self.options.fresh:
            self.record.earlier_cost, self.record.cost = self.record.total_cost, 0

    def _due_cells(self) -> list[Cell]:
        return [cell for cell in self.cells if self.is_missing(cell)]

    def _is_finished(self) -> bool:
        return all(map(is_settled, self.results))

    def _begin(self) -> None:
        record = self.record
        record.is_finished = False
        self._nodes.forget_other_runs()
        for key, result in self._results.items():
            if not result.job:
                record.write_outcome(key, result)
        record.write()
        self._waiting = self._due_cells()
        self._announce()

    def _announce(self) -> None:
        missing = len(self._waiting)
        again = self.why_stale if missing else " --fresh measures them again."
        self._listener(Note(f"Sweep {self.name}: {plural(len(self.cells), 'cell')}, {missing} to run.{again}"))

    def _resume(self) -> None:
        """Deal with the job and the nodes that a killed launcher may have left."""
        for run in list(self.record.runs):
            self.current_run = run
            self._nodes.count(run)
            record = JobRecord.named(run, str(self.record.latest_job))
            if (latest := record.read()) and latest.status == "running":
                self._take_over(record, has_tasks=bool(latest.tasks))
            self._release(run)
        self._waiting.sort(key=lambda cell: cell.run not in self.record.runs)

    def _take_over(self, record: JobRecord, *, has_tasks: bool) -> None:
        """Follow a running job to its end, or cancel it if no cell wants it any more."""
        cells = [cell for cell in self._waiting if self._results[cell.key].job == record.job and not self.options.fresh]
        values = self._runs[record.run].values()
        keywords = {name: values[name] for name in locating_names() if values[name]}
        report = partial(self._relay, heading=f"Taking up job {record.job}")
        try:
            if cells and has_tasks:
                attachment = find_attachment(record.run, keywords, report, self.interrupt)
                if attachment.record.job == record.job:
                    attachment.run()
        except LauncherError as error:
            if (result := record.read()) and result.status == "succeeded":
                self._note_missing_output(result, error)
        finally:
            if getattr(record.read(), "status", None) == "running":
                with suppress(LauncherError):  # If its tasks live on, the next launch says so.
                    cancel(record.run, keywords, report)
        for cell in cells:
            result = self._results[cell.key] = self.record.outcome(cell.key)[1] or cell.planned
            if result.status == "succeeded":  # A failure may be the interruption's doing.
                self._conclude(cell, result)

    def _run_next(self) -> None:
        cell = self._waiting[0]
        self._check_limits((cell.planned.hourly_cost or 0) * self._expected_seconds([cell]) / 3600)
        self.interrupt.check()
        self.current_run = cell.run
        report = partial(self._relay, heading=self._progress_line(self._name(cell), under_way=1))
        supervisor = None
        try:
            self._nodes.enter(cell.run)
            plan = make_plan(self._settings_for(cell), report, self.interrupt)
            if self.options.max_cost and not _has_prices(plan):
                raise unknown_price(plan.settings.run.provider)
            supervisor = create_supervisor(self._job_plan(plan, cell))
            self._store(cell, supervisor.result)
            self.record.latest_job = supervisor.record.job
            self._nodes.save()
            result = supervisor.run()
        except (Interrupted, JobCancelled, RunBusy) as error:
            self._store(cell, supervisor.result if supervisor and supervisor.result.attempts else cell.planned)
            if isinstance(error, RunBusy):
                self._busy_run = cell.run
                raise
            raise Interrupted from error
        except LauncherError as error:
            result = supervisor.result if supervisor else replace(cell.planned, status="failed", failure=error.failure)
            if result.status == "succeeded":
                self._note_missing_output(result, error)
        if result.failure and (reason := sweep_rules(cell.settings).skip_reason_after(result.failure)):
            result = skipped(result, reason)
        self._conclude(cell, result)
        self._release(cell.run)

    def _note_missing_output(self, result: JobResult, error: LauncherError) -> None:
        if not result.missing_downloads or result.pending_downloads or error.parts:  # Else the last error has it.
            self._listener(Alert(str(error)))
        self._left_output_behind = True
        if not result.pending_downloads:  # Those are in the job's own record until someone has fetched them.
            self.record.missing_output[str(result.job)] = str(error)
            self._nodes.save()

    def _why_incomplete(self, result: JobResult, *, with_hint: bool = True) -> str | None:
        """Say what is missing of the output of a job that succeeded."""
        if result.status == "succeeded" and result.pending_downloads:
            nodes, attach = ", ".join(result.pending_downloads), command_hint("attach", str(result.run))
            return f"The downloads of {nodes} were not all fetched. To try again: {attach}"
        if result.missing_downloads and not with_hint:
            return f"This cell wrote nothing to download at {', '.join(map(shown, result.missing_downloads))}."
        return self.record.missing_output.get(str(result.job))

    def _check_output(self, *, with_hint: bool = True) -> None:
        """Raise if a cell has its result but not all of its output, also if an earlier command ran it."""
        reasons = {str(cell): self._why_incomplete(self._results[cell.key], with_hint=with_hint) for cell in self.cells}
        if lines := [f"{cell}: {reason}" for cell, reason in reasons.items() if reason]:
            summary = f"Output is missing for {plural(len(lines), 'cell')} that succeeded."
            raise StorageError("\n".join([summary, *lines, "--retry_failed runs such cells again."]))

    def _settings_for(self, cell: Cell) -> Settings:
        settings = cell.settings
        # The first success decides, so that repeats and sizes can be compared.
        comparable = (self._results[other.key] for other in self.cells if other.kind == cell.kind)
        if earlier := next((result for result in comparable if result.throughput), None):
            settings = sweep_rules(settings).carry_over(settings, earlier)
        if hours := settings.limits.max_hours:
            settings = settings.replace(max_hours=max(hours - self._hours(), 1e-3))
        return settings.replace(down=False)

    def _job_plan(self, plan: Plan, cell: Cell) -> Plan:
        return replace(plan, cell=cell.values)

    def _store(self, cell: Cell, result: JobResult) -> None:
        self._results[cell.key] = result
        self.record.write_outcome(cell.key, result)

    def _conclude(self, cell: Cell, result: JobResult) -> None:
        self._store(cell, result)
        self._waiting.remove(cell)
        line = self._progress_line(f"{self._name(cell)}: {describe_outcome(result)}")
        self._listener(Alert(f"{line}\n{result.failure}") if result.status == "failed" else Note(line))

    def _release(self, run: str) -> None:
        try:
            self._nodes.release(run, {name for cell in self._waiting if cell.run == run for name in cell.nodes})
        except NodesKept:
            pass  # The end of the sweep names them.
        except CloudError as error:  # It is tried again after the next cell, and at the end.
            self._relay(Alert(str(error)))

    def _end(self) -> None:
        problems = Problems()
        for run in [name for name in self.record.runs if name != self._busy_run]:
            with problems.noted():
                try:
                    self._nodes.release(run, ())
                except NodesKept:
                    raise
                except LauncherError as error:
                    hint = command_hint("terminate", f"--run={run}")
                    raise CloudError(f"Nodes of run {run} may still bill. {error}\nTo end them: {hint}") from error
        with problems.noted():
            self._nodes.save()
        if problems:  # They would hide this. NodesKept has said what to do about a download that was not found.
            with problems.noted():
                self._check_output(with_hint=not any(isinstance(problem, NodesKept) for problem in problems))
        problems.raise_all()

    def _count_nodes(self) -> None:
        if (run := self.current_run) in self.record.runs and PROVIDERS[self._runs[run].run.provider].has_prices:
            with suppress(LauncherError):
                nodes = self._nodes.count(run)
                if self.options.max_cost and any(node.bills and node.hourly_cost is None for node in nodes):
                    self._stop_at(f"--max_cost={self.options.max_cost:g}, because the price of a node is not known")

    def _check_limits(self, upcoming_cost: float = 0) -> None:
        """Stop at `max_cost` or `max_hours`, which hold for the sweep as a whole."""
        max_cost, max_hours = self.options.max_cost, self._runs[self.current_run].limits.max_hours
        if max_cost and self._nodes.spent + upcoming_cost >= max_cost:
            self._stop_at(f"--max_cost={max_cost:g}")
        elif max_hours and self._hours() >= max_hours:
            self._stop_at(f"--max_hours={max_hours:g}")

    def _stop_at(self, limit: str) -> None:
        self.why_stopped = limit
        self.interrupt.set()

    def _hours(self) -> float:
        return (time.monotonic() - self._began) / 3600

    def _expected_seconds(self, cells: Sequence[Cell]) -> float:
        """Expect each cell to take as long as the latest job of its kind did, or else as the median job."""
        done = [(cell.kind, self._results[cell.key]) for cell in self.cells]
        times = [(kind, result.seconds) for kind, result in done if result.seconds and result.status == "succeeded"]
        latest = dict(times)
        usual = median(seconds for _, seconds in times) if times else 0
        return sum(latest.get(cell.kind, usual) for cell in cells)

    def _name(self, cell: Cell) -> str:
        return str(cell)

    def _progress_line(self, text: str, under_way: int = 0) -> str:
        estimates = []
        if seconds := self._expected_seconds(self._waiting):
            estimates.append(f"about {duration(seconds)} left")
        if spent := self._nodes.spent:
            estimates.append(f"{dollars(spent)} so far")
        line = f"[{len(self.cells) - len(self._waiting) + under_way}/{len(self.cells)}] {text}"
        return f"{line} ({', '.join(estimates)})" if estimates else line


def _is_stale(stored: JobResult, cell: Cell) -> bool:
    """Return whether the cell's files have changed since it ran. Release 0.1.0 did not record them."""
    before, now = stored.inputs, cell.planned.inputs or {}
    if before is None:
        return "uploads" in now
    return (before.get("uploads"), before.get("setup")) != (now.get("uploads"), now.get("setup"))


def _has_prices(plan: Plan) -> bool:
    """Return whether the nodes' cost can be counted. A node that exists has the price that it was created with."""
    in_use = [*plan.reused, *(node for node in plan.provider_plan.spare if node.bills)]
    return plan.hourly_cost is not None and all(node.hourly_cost is not None for node in in_use)


def is_settled(result: JobResult) -> bool:
    """Return whether the cell need not run again. A failure of the cloud or a node says nothing about the cell."""
    if result.status == "failed" and result.failure and result.failure.kind in FAILURE_KINDS:
        return FAILURE_KINDS[result.failure.kind].exit_code == 1
    return result.status in ("succeeded", "skipped", "failed")


def progress_for(keywords: Mapping[str, Any]) -> Progress:
    quiet = locating_values({name: keywords.get(name) for name in ("quiet", "config")}).get("quiet")
    return Progress(quiet=bool(quiet))


@show_keywords
def sweep(file: SweepSource, **settings: Unpack[SweepKeywords]) -> list[Result]:
    """Run what is missing of a sweep, and return a Result for each cell. `file` may also be its content, as a dict."""
    progress = progress_for(settings)
    work = plan_sweep(file, settings, progress)
    work.run_unless_dry()
    if work.why_stopped:
        progress(Alert(f"The sweep stopped at {work.why_stopped}."))
    return list(map(Result.of, work.results))
