"""`attach`: watch a run's job for as long as another launcher supervises it, and take over when none does."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

from launcher.api import runs
from launcher.concurrency import Interrupt, poll
from launcher.errors import (
    CloudError,
    LauncherError,
    NodeError,
    NodeLost,
    Problems,
    RunBusy,
    SettingsError,
    command_hint,
)
from launcher.events import Alert, Listener, Note, Output, Phase
from launcher.jobs import takeover
from launcher.jobs.journal import read_job, recorded_error
from launcher.jobs.recovery import conclude, open_shells
from launcher.jobs.supervisor import Supervisor
from launcher.jobs.transfer.downloads import fetch_downloads
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import locating_names, locating_values
from launcher.planning.plans import recorded_workload
from launcher.providers.shared_home import own_jobs
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.locations import save_location
from launcher.state.logs import LONGEST_LINE, LineSplitter
from launcher.state.result import JobResult
from launcher.types import Node

WATCH_SECONDS = 1
SHOWN_BYTES = 1500
"""Of what the job printed before."""


class Attachment:
    """A Supervision. Creating one finds the job. An interrupt leaves the job running."""

    record: JobRecord

    def __init__(
        self, run: str, keywords: Mapping[str, Any], report: Listener, interrupt: Interrupt | None = None
    ) -> None:
        self.interrupt = interrupt or Interrupt()
        self._run = run
        self._keywords = keywords
        self._report = report
        self._supervisor: Supervisor | None = None
        self._billing: int | None = None
        self._find()
        self._tail = _Tail(self.record, report)

    @property
    def result(self) -> JobResult:
        if self._supervisor:
            return self._supervisor.result
        result = self.record.read() or self._found_result
        return result if self._billing is None else replace(result, billing_nodes=self._billing)

    def created(self) -> list[Node]:
        return self._supervisor.created() if self._supervisor else []

    def run(self) -> JobResult:
        job = self.record.job
        while self._watch():
            self._find(job)
        if self._supervisor:
            try:
                return self._supervisor.run()
            except RunBusy as refusal:
                if type(refusal) is not RunBusy:
                    raise
            # An attach on another computer got the lease first.
            self._supervisor = None
            self.interrupt.sleep(WATCH_SECONDS)
            self._find(job)
            return self.run()
        if error := recorded_error(self.result):
            raise error
        return self.result

    def cancel(self) -> None:
        if self.result.status == "running":
            runs.cancel(self._run, self._keywords, self._report)

    def _find(self, wanted: str | None = None) -> None:
        """Set the record and, unless that says all, the job as its nodes have it.

        Another launcher on this computer may take up the job meanwhile, so the search is repeated if a record changes.
        """
        while True:
            history = self._history(wanted)
            try:
                self._find_among(history, wanted)
            except LauncherError:
                if self._history(wanted) == history:
                    raise
            else:
                self._seen = {record.job: result for record, result in history}
                return

    def _history(self, wanted: str | None) -> list[tuple[JobRecord, JobResult]]:
        jobs = own_jobs(JobRecord.history(self._run), locating_values(self._keywords))
        return [(record, result) for record, result in jobs if wanted in (None, record.job) and self._is_meant(result)]

    def _find_among(self, history: list[tuple[JobRecord, JobResult]], wanted: str | None) -> None:
        self._remote: tuple[runs.NodesAt, takeover.FoundJob] | None = None
        if supervised := next((job for job in history if job[0].is_supervised()), None):
            self.record, self._found_result = supervised
            return
        found = runs.search(self._keywords, self._report, run=self._run, interrupt=self.interrupt)
        place = _choose_place(found, next((result for _, result in history if result.nodes), None))
        nodes = place.own_nodes if place else []
        local = _latest_on(nodes, history)
        is_settled = bool(local and _is_settled(local[1], nodes, wanted))
        if not is_settled:
            found.problems.raise_all()
        if (
            place
            and not is_settled
            and (job := takeover.find_job(place.provider, self._report, self.interrupt, nodes))
            and wanted in (None, job.record.job)
        ):
            self._remote, self.record, self._found_result = (place, job), job.record, job.result
            save_location(self._run, place.provider.location())
        elif local:
            self.record, self._found_result = local
            if local[1].status == "running":
                with suppress(RunBusy), self.record.lock():  # Whoever has the lock is watched instead.
                    if self.record.read() == local[1]:
                        self._give_up(has_nodes=bool(nodes))
        elif nodes:
            end = command_hint("terminate", f"--run={self._run}")
            raise SettingsError(
                f"No job has begun on the nodes of run {self._run}. To end them, and any billing: {end}"
            )
        else:
            raise SettingsError(
                f"You have no run {self._run} {found.where}. To list the runs: {command_hint('status')}"
            )
        if place:
            try:
                takeover.fetch_earlier_jobs(place.provider, self._report, nodes, self.record.job)
            except LauncherError as error:
                self._report(Alert(f"The last output of an earlier job could not be fetched. {error}"))
        if not (self._remote or found.problems):
            self._billing = sum(node.bills for node in place.provider.own_nodes()) if place else 0

    def _is_meant(self, result: JobResult) -> bool:
        asked = {name: self._keywords.get(name) for name in ("provider", "region", "owner")}
        asked["owner"] = asked["owner"] and asked["owner"].partition("@aws:")[0]
        pairs = ((value, getattr(result, name)) for name, value in asked.items())
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    def _give_up(self, *, has_nodes: bool) -> None:
        result = self._found_result
        concluded = conclude(result, datetime.fromisoformat(str(result.started))) if result.tasks else result
        if concluded.status == "succeeded":
            self.record.write(concluded)
            return
        error: LauncherError = NodeLost(
            f"The nodes of job {result.job} have ended, and its result did not reach this computer. "
            f"What was fetched of its logs is in {self.record.folder}."
        )
        if not result.tasks:
            error = CloudError(
                f"The launcher of job {result.job} left before any task began. Launch it again.\n"
                f"If its setup still keeps the run busy, wait for that or end it: {command_hint('cancel', self._run)}"
            )
        elif has_nodes:
            error = CloudError(f"A later job has taken the nodes of job {result.job}.")
        self.record.write(replace(result, status="failed", failure=error.failure))

    def _watch(self) -> bool:
        """Return False once the job has ended or is ours, and True if it has to be looked for again."""
        if self.record.is_supervised():
            return self._watch_local()
        if not self._remote:
            return self.result.status == "running"
        try:
            return self._watch_remote(*self._remote)
        except RunBusy:  # Another attach on this computer has just taken the lock.
            return True

    def _watch_local(self) -> bool:
        self._report(Phase(f"Watching job {self.record.job}, which another launcher on this computer supervises"))
        poll(self._show_local, math.inf, self.interrupt, pause=0.2)
        if not self.record.is_suspended():
            return self.result.status == "running"
        if not self.result.tasks:
            raise RunBusy(
                f"The launcher of job {self.record.job} was suspended before any task began. Resume it with fg or "
                f"kill -CONT {self.record.supervisor_pid()}, or end the job: {command_hint('cancel', self._run)}"
            )
        self._report(Note(f"The launcher of job {self.record.job} is suspended, so this one takes the job over."))
        self.record.revoke_lock()
        return True

    def _watch_remote(self, place: runs.NodesAt, job: takeover.FoundJob) -> bool:
        with self.record.lock(), open_shells(place.provider, job.nodes) as shells:
            if self.record.read() != self._seen.get(self.record.job):
                return True
            fetched = takeover.fetch(self.record, job.result, shells)
            self._tail.show(fetched.result)
            if fetched.is_supervised:
                return self._watch_lease_holder(shells, had_ended=fetched.result.status != "running")
            if any(takeover.is_outdated(job.result, shell) for shell in shells[:1]):
                return True
            locating = {name: value for name, value in place.values.items() if name in locating_names()}
            plan, adopted = takeover.plan_takeover(job, fetched, locating, self._report, self.interrupt)
            stored = self.record.read()
        supervisor = Supervisor(plan, adopted)
        if self.record.read() != stored:  # The lock was free for a moment.
            supervisor.record.unlock()
            return True
        self._supervisor = supervisor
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
            if published and (published[0].job, published[0].status) == (self.record.job, "running"):
                return True  # The holder has gone without concluding the job, so its `down` is still to do.
        return self.result.status == "running"

    def _fetch_results(self, shells: list[Shell]) -> None:
        """Its supervisor fetches them too, so they are not lost if this fails."""
        problems = Problems()
        self.record.write(fetch_downloads(self.record, self.result, shells, problems))
        for problem in problems:
            self._report(Alert(str(problem)))

    def _show_local(self) -> bool:
        """Return whether its supervisor has gone or is suspended."""
        is_over = not self.record.is_supervised() or self.record.is_suspended()
        self._tail.show(self.result)
        return is_over

    def _show_remote(self, shells: list[Shell]) -> bool:
        """Whether there is nothing more to learn this way."""
        found = read_job(shells[0])
        if not found or found[0].job != self.record.job:
            return True
        fetched = takeover.fetch(self.record, found[0], shells)
        self._tail.show(fetched.result)
        return not fetched.is_supervised or fetched.result.status != "running"


class _Tail:
    """Shows the first task's local log as it grows."""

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
                self._attempt, self._offset = result.attempts, log.tell()
                self._splitter, self._reader = LineSplitter(), recorded_workload(result).reader(task)
            log.seek(self._offset)
            while data := log.read(LONGEST_LINE):
                self._offset += len(data)
                for line in self._splitter.feed(data):
                    if self._reader.feed(line) != "noise":
                        self._report(Output(task, line))


def _choose_place(found: runs.Search, latest: JobResult | None) -> runs.NodesAt | None:
    places = {frozenset(node.id for node in place.own_nodes): place for place in found.places if place.own_nodes}
    for ids, place in places.items():
        if len(places) == 1 or (latest and ids & {node["id"] for node in latest.nodes}):
            return place
    if places:
        raise SettingsError(f"There is a run {found.run} {found.where}. Choose one with --provider or --region.")
    return None


def _latest_on(nodes: list[Node], history: list[tuple[JobRecord, JobResult]]) -> tuple[JobRecord, JobResult] | None:
    """This computer's latest job on these nodes. If there are none, preferably one that had any."""
    if not nodes:
        return max(history, key=lambda job: bool(job[1].nodes), default=None)
    marks = {mark for node in nodes for mark in (node.id, node.job)}
    return next((job for job in history if marks & {job[0].job, *(each["id"] for each in job[1].nodes)}), None)


def _is_settled(result: JobResult, nodes: list[Node], wanted: str | None) -> bool:
    """Whether the nodes have nothing to add to this computer's record, so that none need be started."""
    if not nodes:
        return result.status != "running"
    has_later_job = not wanted and any((node.job or "") > str(result.job) for node in nodes)
    if not result.tasks:
        return not has_later_job
    is_complete = not nodes_with_missing_output(result) & {node.id for node in nodes}
    return result.status != "running" and result.billing_nodes is not None and is_complete and not has_later_job
