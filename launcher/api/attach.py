"""`attach`: watch a run's job for as long as another launcher supervises it, and take over when none does."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from typing_extensions import Unpack

from launcher.api.cancel import cancel
from launcher.api.keywords import LocatingKeywords, show_keywords
from launcher.api.launch import Job
from launcher.api.search import Listing, progress_for, search
from launcher.concurrency import Interrupt, poll
from launcher.errors import LauncherError, NodeError, Problems, RunBusy, SettingsError, TakenOver, command_hint
from launcher.events import Alert, Listener, Note, Output, Phase
from launcher.jobs import takeover
from launcher.jobs.conclusion import conclude_abandoned, outcome_in_logs, recorded_error
from launcher.jobs.journal import read_job, read_whole_job
from launcher.jobs.recovery import open_shells
from launcher.jobs.supervisor import ResultListener, Supervisor
from launcher.jobs.transfer.downloads import fetch_downloads
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import combinations, locating_values
from launcher.planning.plans import recorded_workload
from launcher.providers.shared_home import own_jobs
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.owner import IDENTITY_SEPARATOR
from launcher.state.job_record import JobRecord, run_named
from launcher.state.lines import LONGEST_LINE, LineSplitter
from launcher.state.locations import save_location
from launcher.state.result import JobResult
from launcher.telemetry.fabric import FabricLog
from launcher.types import Failure, Node, Rates

WATCH_SECONDS = 1
SHOWN_BYTES = 1500
"""How much is shown of what the job printed before."""

History = list[tuple[JobRecord, JobResult]]


@show_keywords
def attach(run: str, **settings: Unpack[LocatingKeywords]) -> Job:
    """Return the run's latest job, from any computer. It is supervised from here if its launcher has gone."""
    run = run_named(run, must_be_latest=True)
    keywords = {**settings, "run": run}
    progress = progress_for(keywords)
    return Job(find_attachment(run, keywords, progress), progress)


def find_attachment(
    run: str, keywords: Mapping[str, Any], report: Listener, interrupt: Interrupt | None = None
) -> "Attachment":
    """Find the run's latest job, and return what will follow it to its end."""
    finder = _Finder(run, keywords, report, interrupt or Interrupt())
    return Attachment(finder, finder.find())


class _Target(NamedTuple):
    """The job to attach to."""

    record: JobRecord
    result: JobResult
    remote: tuple[Listing, takeover.FoundJob] | None = None
    """The job as its nodes have it, unless this computer's record says all."""
    stored: JobResult | None = None
    """What that record said during the search."""
    billing_nodes: int | None = None


@dataclass(frozen=True)
class _Finder:
    run: str
    keywords: Mapping[str, Any]
    report: Listener
    interrupt: Interrupt

    def find(self, job: str | None = None) -> _Target:
        """Return that job, or the latest. Search again if another launcher here changes a record meanwhile."""
        while True:
            history = self._history(job)
            try:
                return self._find_among(history, job)
            except LauncherError:
                if self._history(job) == history:
                    raise

    def _history(self, job: str | None) -> History:
        jobs = own_jobs(JobRecord.history(self.run), locating_values(self.keywords))
        return [(record, result) for record, result in jobs if job in (None, record.job) and self._is_meant(result)]

    def _is_meant(self, result: JobResult) -> bool:
        asked = {name: self.keywords.get(name) for name in ("provider", "region", "owner")}
        if asked["region"] and result.region in _regions_in(self.keywords):
            asked["region"] = result.region
        if asked["owner"]:
            asked["owner"] = asked["owner"].partition(IDENTITY_SEPARATOR)[0]
        return all(value is None or getattr(result, name) in (None, value) for name, value in asked.items())

    def _find_among(self, history: History, wanted: str | None) -> _Target:
        for record, result in history:
            if record.is_supervised():
                return _Target(record, result)
        found = search(self.keywords, self.report, run=self.run, interrupt=self.interrupt)
        listing = found.choose_listing(next((result for _, result in history if result.nodes), None))
        nodes = listing.own_nodes if listing else []
        local = _latest_on(nodes, history)
        job = None
        if not (local and _is_settled(local[1], nodes, wanted)):
            found.problems.raise_all()
            job = takeover.find_job(listing.provider, self.report, self.interrupt, nodes) if listing else None
        if listing and job and wanted in (None, job.record.job):
            save_location(self.run, listing.provider.location())
            target = _Target(job.record, job.result, (listing, job), dict(history).get(job.record))
        elif local:
            target = _Target(*local)
            if target.result.status == "running":
                with suppress(RunBusy):  # Whoever has the lock is watched instead.
                    conclude_abandoned(*local, _outcome_without_nodes(*local, has_nodes=bool(nodes)))
        elif nodes:
            end = command_hint("terminate", f"--run={self.run}")
            raise SettingsError(f"No job has begun on the nodes of run {self.run}. To end them, and any billing: {end}")
        else:
            raise found.no_such_run()
        if listing:
            try:
                takeover.fetch_earlier_jobs(listing.provider, self.report, nodes, target.record.job)
            except LauncherError as error:
                self.report(Alert(f"The last output of an earlier job could not be fetched. {error}"))
        if target.remote or found.problems:
            return target
        nodes = listing.provider.own_nodes() if listing else []  # Some may have been started since the search.
        return target._replace(billing_nodes=sum(node.bills for node in nodes))


def _regions_in(keywords: Mapping[str, Any]) -> list[str]:
    return [choice["region"] for choice in combinations(locating_values(keywords), ["region"])]


class Attachment:
    """A Supervision of a job that another launcher began. An interrupt leaves the job running."""

    def __init__(self, finder: _Finder, target: _Target) -> None:
        self.interrupt = finder.interrupt
        self._finder = finder
        self._target = target
        self._report = finder.report
        self._supervisor: Supervisor | None = None
        self._tail = _Tail(target.record, finder.report)

    @property
    def record(self) -> JobRecord:
        return self._target.record

    @property
    def result(self) -> JobResult:
        if self._supervisor:
            return self._supervisor.result
        result = self.record.read() or self._target.result
        billing_nodes = self._target.billing_nodes
        return result if billing_nodes is None else replace(result, billing_nodes=billing_nodes)

    def created(self) -> list[Node]:
        return self._supervisor.created() if self._supervisor else []

    def run(self, before_down: ResultListener | None = None) -> JobResult:
        while self._watch():
            self._target = self._finder.find(self.record.job)
        if not self._supervisor:
            if error := recorded_error(self.result):
                raise error
            return self.result
        try:
            return self._supervisor.run(before_down)
        except TakenOver:
            raise
        except RunBusy:  # An attach on another computer got the lease first.
            self._supervisor = None
        self.interrupt.sleep(WATCH_SECONDS)
        self._target = self._finder.find(self.record.job)
        return self.run(before_down)

    def cancel(self) -> None:
        if self.result.status == "running":
            cancel(self.record.run, self._finder.keywords, self._report)

    def _watch(self) -> bool:
        """Return False once the job has ended or is ours, and True if it has to be looked for again."""
        if self.record.is_supervised():
            return self._watch_local()
        if not self._target.remote:
            return self.result.status == "running"
        try:
            return self._watch_remote(*self._target.remote)
        except RunBusy:  # Another attach on this computer has just taken the lock.
            return True

    def _watch_local(self) -> bool:
        self._report(Phase(f"Watching job {self.record.job}, which another launcher on this computer supervises"))
        poll(self._show_local, math.inf, self.interrupt, pause=0.2)
        if not self.record.is_suspended():
            return self.result.status == "running"
        if not self.result.tasks:
            hint = command_hint("cancel", self.record.run)
            raise RunBusy(
                f"The launcher of job {self.record.job} was suspended before any task began. Resume it with fg or "
                f"kill -CONT {self.record.supervisor_pid()}, or end the job: {hint}"
            )
        self._report(Note(f"The launcher of job {self.record.job} is suspended, so this one takes the job over."))
        self.record.revoke_lock()
        return True

    def _watch_remote(self, listing: Listing, job: takeover.FoundJob) -> bool:
        with ExitStack() as lock, open_shells(listing.provider, job.nodes) as shells:
            lock.enter_context(job.record.lock())
            if job.record.read() != self._target.stored:
                return True
            fetched = takeover.fetch(job.record, job.result, shells)
            self._tail.show(fetched.result)
            if fetched.is_supervised:
                return self._watch_lease_holder(shells, had_ended=fetched.result.status != "running")
            if shells and takeover.is_outdated(job.result, shells[0]):
                return True
            self._supervisor = takeover.take_over(job, fetched, listing.values, self._report, self.interrupt)
            lock.pop_all()  # The supervisor releases it.
        return False

    def _watch_lease_holder(self, shells: list[Shell], *, had_ended: bool) -> bool:
        self._report(Note("Another launcher supervises the job. If it has gone, this one takes over within a minute."))
        self._report(Phase(f"Watching job {self.record.job}"))
        with suppress(NodeError):  # The other may be replacing the node, or carrying out `down`.
            poll(lambda: self._show_remote(shells), math.inf, self.interrupt, pause=WATCH_SECONDS)
            self._fetch_results(shells)
            folder = JobFolder(shells[0], self.record.job)
            folder.unwatch()
            if had_ended:  # The holder is fetching the results. If it has gone, the rest is left to this launcher.
                poll(lambda: not takeover.is_leased(folder), math.inf, self.interrupt, pause=WATCH_SECONDS)
                return True
            published = read_job(shells[0])
            if published and (published.result.job, published.result.status) == (self.record.job, "running"):
                return True  # The holder has gone without concluding the job, so its `down` is still to do.
        return self.result.status == "running"

    def _fetch_results(self, shells: list[Shell]) -> None:
        """Download the job's files. Its supervisor does so too, so they are not lost if this fails."""
        problems = Problems()
        self.record.write(fetch_downloads(self.record, self.result, shells, problems))
        for problem in problems:
            self._report(Alert(str(problem)))

    def _show_local(self) -> bool:
        """Show the new output, and return whether the supervisor has gone or is suspended."""
        is_over = not self.record.is_supervised() or self.record.is_suspended()
        self._tail.show(self.result)
        return is_over

    def _show_remote(self, shells: list[Shell]) -> bool:
        """Show the new output, and return whether there is nothing more to learn this way."""
        published = read_whole_job(shells[0], shells)
        if not published or published.result.job != self.record.job:
            return True
        fetched = takeover.fetch(self.record, published.result, shells)
        self._tail.show(fetched.result)
        return not fetched.is_supervised or fetched.result.status != "running"


class _Tail:
    """The first task's local log, shown as it grows."""

    def __init__(self, record: JobRecord, report: Listener) -> None:
        self._record = record
        self._report = report
        self._attempt = 0

    def show(self, result: JobResult) -> None:
        if not result.tasks:
            return
        task = result.tasks[0].name
        with suppress(OSError), self._record.log_path(result.attempts, task).open("rb") as log:
            if self._attempt != result.attempts:
                if not self._attempt and log.seek(max(log.seek(0, 2) - SHOWN_BYTES, 0)):
                    log.readline(SHOWN_BYTES)
                self._attempt = result.attempts
                self._offset = log.tell()
                self._splitter = LineSplitter()
                self._reader = recorded_workload(result).reader(task)
                self._fabric = FabricLog(task)
            if not self._fabric.finding and (fallback := self._fabric.read(log)):
                self._report(Alert(fallback.message))
            log.seek(self._offset)
            while data := log.read(LONGEST_LINE):
                self._offset += len(data)
                for line in self._splitter.feed(data):
                    if self._reader.feed(line) != "noise":
                        self._report(Output(task, line))
            if bar := self._splitter.bar:
                self._report(Output(task, bar, is_unfinished=True))


def _outcome_without_nodes(record: JobRecord, result: JobResult, *, has_nodes: bool) -> Rates | Failure:
    """Return how a job ended that no node has any more. It may have succeeded, by the logs that are here."""
    if not result.tasks:
        why = f"The launcher of job {result.job} left before any task began. Launch it again."
        advice = f"If its setup still keeps the run busy, wait for that or end it: {command_hint('cancel', record.run)}"
        return Failure("cloud_error", None, f"{why}\n{advice}")
    if isinstance(outcome := outcome_in_logs(record, result), Rates):
        return outcome
    if has_nodes:
        return Failure("cloud_error", None, f"A later job has taken the nodes of job {result.job}.")
    why = f"The nodes of job {result.job} have ended, and its result did not reach this computer."
    return Failure("node_lost", None, f"{why} What was fetched of its logs is in {record.folder}.")


def _latest_on(nodes: list[Node], history: History) -> tuple[JobRecord, JobResult] | None:
    """Return this computer's latest job on these nodes. If there are none, prefer a job that had some."""
    if not nodes:
        return max(history, key=lambda job: bool(job[1].nodes), default=None)
    marks = {mark for node in nodes for mark in (node.id, node.job)}
    return next((job for job in history if marks & {job[0].job, *(node["id"] for node in job[1].nodes)}), None)


def _is_settled(result: JobResult, nodes: list[Node], wanted: str | None) -> bool:
    """Return whether the nodes have nothing to add to this computer's record, so that none need be started."""
    if not nodes:
        return result.status != "running"
    has_later_job = not wanted and any((node.job or "") > str(result.job) for node in nodes)
    if not result.tasks:
        return not has_later_job
    is_complete = not nodes_with_missing_output(result) & {node.id for node in nodes}
    return result.status != "running" and result.billing_nodes is not None and is_complete and not has_later_job
