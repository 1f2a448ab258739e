"""A job from its plan to its record: nodes, preparation, attempts, and `down`."""

import shlex
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, NamedTuple, Protocol

import tenacity

from launcher.concurrency import Interrupt, Interrupted, in_parallel
from launcher.errors import (
    CloudError,
    JobCancelled,
    JobFailed,
    LauncherError,
    NodeUnfit,
    RunBusy,
    SpotInterruption,
    TakenOver,
)
from launcher.events import Alert, Note
from launcher.jobs.analysis import sampler_tasks
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.checkpoints.sharing import CheckpointSync
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal, recorded_error
from launcher.jobs.prepare.preparer import Preparer
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.retries import attempt_limit, is_retryable
from launcher.jobs.transfer.collector import Collector
from launcher.jobs.transfer.downloads import wanted_downloads
from launcher.jobs.transfer.s3_sync import Storage
from launcher.jobs.transfer.unfetched import mark_unfetched
from launcher.planning.plans import Plan
from launcher.providers.base import TaskNetwork
from launcher.remote.job_folder import JobFolder
from launcher.state.job_record import JobRecord
from launcher.state.output import deliver
from launcher.state.result import JobResult, TaskResult
from launcher.types import Failure, Node, Rates, Task
from launcher.workloads.base import NodeFacts, Placement

MOST_LOGS_LISTED = 32
PUBLISH_SECONDS = 5
WATCHER_SECONDS = 20
FREE_OF_CHARGE = (SpotInterruption.kind, "oom")
"""Retries after these have limits of their own, and do not count toward `max_attempts`."""


class Supervision(Protocol):
    """A job being seen through: by this process, by one in the background, or by attaching to it."""

    interrupt: Interrupt

    @property
    def record(self) -> JobRecord: ...

    @property
    def result(self) -> JobResult: ...

    def created(self) -> list[Node]:
        """The nodes that it has added to the run."""

    def run(self) -> JobResult:
        """The result, unless the job failed. Then it raises Interrupted, or an error that carries the result."""

    def cancel(self) -> None: ...


class Takeover(NamedTuple):
    """A job that another launcher began."""

    result: JobResult
    ended: datetime | None
    """When its work ended, if it has."""
    launch: Mapping[str, Any] | None
    why_no_retry: str | None


class Supervisor:
    """Creating one locks the job's local record; `run` does everything else."""

    def __init__(self, plan: Plan, adoption: Takeover | None = None) -> None:
        self.interrupt = plan.interrupt
        self.tasks_run = threading.Event()
        self._plan = plan
        self._adoption = adoption
        self._fleet = Fleet(plan)
        self._journal = Journal(plan, adoption.result, adoption.ended, adoption.launch) if adoption else Journal(plan)
        self._report = plan.report
        self._cancelled = False
        self._attempt: Attempt | None = None
        self._facts: dict[str, NodeFacts] = {}
        self._remedy: str | None = None
        """What the workload has changed after the latest failure."""
        self._lock = self.record.lock()

    @property
    def record(self) -> JobRecord:
        return self._journal.record

    @property
    def result(self) -> JobResult:
        return self._journal.result

    def created(self) -> list[Node]:
        return self._fleet.created

    def cancel(self) -> None:
        self._cancelled = True
        self.interrupt.set()

    def run(self) -> JobResult:
        collector = Collector(self._plan, self._fleet, self._journal)
        with self._lock:
            with closing(self._fleet), self._minding_cancels():
                error = self._run_to_conclusion()
                is_ours = self.result.status != "running" and not isinstance(error, RunBusy)
                error = self._carry_out(self._journal.update, error)
                if is_ours:
                    error = self._carry_out(lambda: collector.collect(is_adopted=bool(self._adoption)), error)
            is_useless = isinstance(error, NodeUnfit) and not (self._plan.reused or self._plan.provider_plan.spare)
            wants_down = self._plan.settings.job.down or is_useless
            if wants_down and self._fleet.was_up and is_ours and not self.result.missing_downloads:
                error = self._carry_out(self._down, error)
            error = self._carry_out(self._count_billing, error)
            if is_ours:
                error = self._carry_out(self._deliver, error)
        if isinstance(error, LauncherError):
            error.result = self.result
        if error:
            raise error
        return self.result

    def _carry_out(self, step: Callable[[], None], error: Exception | None) -> Exception | None:
        """Do a step whatever has failed before, and return the error to raise at the end."""
        try:
            step()
        except LauncherError as later:
            # Nodes that were meant to end and did not matter more than why the job failed.
            if isinstance(error, LauncherError) and str(error) != str(later):
                self._report(Alert(str(error)))
            return later
        return error

    def _run_to_conclusion(self) -> Exception | None:
        if self.result.status != "running":  # Adopted for what is left to do.
            self._fleet.nodes, self._fleet.was_up = self._plan.reused, True
            return recorded_error(self.result)
        outcome: Rates | Exception
        try:
            outcome = self._run_job()
        except Exception as raised:
            outcome = JobCancelled() if self._cancelled and isinstance(raised, Interrupted) else raised
        if not (isinstance(outcome, Exception) and self._lets_go(outcome)):
            self._conclude(outcome)
        return outcome if isinstance(outcome, Exception) else None

    def _lets_go(self, error: BaseException) -> bool:
        """Whether the job goes on without this supervisor. Ctrl-C only ends a job that was launched here."""
        leaving = isinstance(error, RunBusy) or (isinstance(error, Interrupted) and not self._cancelled)
        return leaving if self._adoption else isinstance(error, TakenOver) and bool(self._attempt)

    def _run_job(self) -> Rates:
        self._report(Note(f"Job {self.record.job}, {self._plan.workload.summary}"))
        self._journal.update()
        if self._adoption:
            self._fleet.adopt(self.record.job)
        else:
            self.record.write_launch(self._journal.launch or {})
        backing_off = tenacity.wait_exponential(max=30)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_worth_retrying),
            wait=lambda state: 0 if self._remedy else backing_off(state),
            sleep=self.interrupt.sleep,
            before_sleep=self._announce_retry,
        )
        with self._plan.provider.task_network(self._plan.provider_plan) as network:
            return retrying(self._try, network)

    def _try(self, network: TaskNetwork) -> Rates:
        try:
            self._attempt = (
                self._adopt_attempt() if self._adoption and not self._attempt else self._next_attempt(network)
            )
            rates = self._plan.workload.rates(self._attempt.run(network.prefix, self.tasks_run.set, self._lets_go))
            if isinstance(rates, Failure):
                raise JobFailed(rates)
            if rates.warning:
                self._report(Alert(rates.warning))
            return rates
        except LauncherError as error:
            if isinstance(error, JobCancelled | RunBusy):
                raise
            # A node on its way down kills its tasks first, so only the provider can tell the two apart.
            losses = []
            with suppress(CloudError):
                if losses := self._fleet.drop_lost():
                    self._journal.note_survivors(self._fleet.nodes)
                losses += self._fleet.diagnose() if isinstance(error, JobFailed) else []
            if losses:
                raise min(losses, key=lambda loss: loss.failure.precedence) from error
            raise

    def _adopt_attempt(self) -> Attempt:
        tasks = [Task(name=slot.name, node=slot.node, argv=(), kind=slot.kind) for slot in self._plan.workload.slots]
        attempt = self._attempt_of(self.result.attempts, tasks, None)
        attempt.adopt()
        self._list_logs(attempt)
        return attempt

    def _next_attempt(self, network: TaskNetwork) -> Attempt:
        plan, fleet, slots = self._plan, self._fleet, self._plan.workload.slots
        with closing(Preparer(plan, fleet, self.record, len(self.result.retried) + 1)) as preparer:
            if len(fleet.nodes) < len(plan.nodes):
                fleet.bring_up(self.record.job, preparer.begin)
                self._journal.note_nodes(fleet.nodes)
                if self._attempt:  # A node that was restarted has the end of the last attempt's logs.
                    fleet.each(lambda lease: fetch_logs(self.record, lease.folder), list(fleet.leases.values()))
            if any(node.id not in self._facts for node in fleet.nodes):
                # All of them, so that a new node never has newer uploads than the others.
                self._facts = preparer.prepare()
        facts = {node.name: self._facts[node.id] for node in fleet.nodes}
        plan.workload.fit(list(facts.values()))
        checkpoints = CheckpointSync(plan, network, self.record, fleet, facts, self.result.attempts + 1)
        checkpoints.restore()
        ports = network.ports(len(slots))
        placements = [
            Placement(slot=slot, node=facts[slot.node], port=port, confined=network.confines_servers)
            for slot, port in zip(slots, ports, strict=True)
        ]
        self._attempt = self._attempt_of(self.result.attempts + 1, plan.workload.tasks(placements), facts)
        versions = dict(facts[slots[0].node].versions)
        self._journal.update(
            attempts=self._attempt.number,
            tasks=self._task_results(over=False),
            settings=dict(plan.workload.settings),
            versions=versions,
            hardware={name: dict(each.hardware) for name, each in facts.items()},
            pending_downloads=wanted_downloads(plan),
        )
        # The nodes get the record too: the job is theirs, whatever becomes of this computer.
        self._publish(fail_fast=self.interrupt)
        leases = list(fleet.leases.values())
        fleet.each(lambda lease: mark_unfetched(lease.folder), leases)
        sidecars = checkpoints.start_sidecars(ports)
        Storage(plan, self.record).start_s3_sync(self._attempt.number, leases, sidecars)
        self._list_logs(self._attempt)
        return self._attempt

    def _publish(self, **patience: Any) -> None:
        document = self._journal.published()
        in_parallel(lambda lease: lease.folder.publish(document), list(self._fleet.leases.values()), **patience)

    def _attempt_of(self, number: int, tasks: Sequence[Task], facts: Mapping[str, NodeFacts] | None) -> Attempt:
        tasks = [*tasks, *sampler_tasks(self._plan, number, facts)]
        return Attempt(number, self._plan, TaskPolicy.of_workload(self._plan), tasks, self._fleet.leases, self.record)

    def _list_logs(self, attempt: Attempt) -> None:
        logs = [f"  tail -f {shlex.quote(str(each.path))}" for each in attempt.followers]
        if len(logs) > MOST_LOGS_LISTED:
            logs[1:-1] = [f"  ... and {len(logs) - 2} more like these"]
        last = attempt_limit(self._plan.settings.job) + _count(self.result.retried, *FREE_OF_CHARGE)
        self._report(Note("\n".join([f"Attempt {attempt.number} of {last}. Logs:", *logs])))

    def _is_worth_retrying(self, error: BaseException) -> bool:
        if not isinstance(error, LauncherError) or isinstance(error, JobCancelled):
            return False
        job, failures = self._plan.settings.job, [*self.result.retried, error.failure]
        self._remedy = self._plan.workload.avoid(error.failure)
        has_attempts = len(failures) - _count(failures, *FREE_OF_CHARGE) < attempt_limit(job)
        if not (self._remedy or (is_retryable(error.failure, job) and has_attempts)):
            return False
        why_not = self._adoption and self._adoption.why_no_retry
        if _count(failures, SpotInterruption.kind) > job.max_interruptions:
            why_not = f"That is more than --max_interruptions={job.max_interruptions}. Raise it, or leave out --spot."
        if why_not:
            self._report(Alert(f"The job is not retried. {why_not}"))
        return not why_not

    def _announce_retry(self, state: tenacity.RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        assert isinstance(error, LauncherError)
        self._journal.update(retried=[*self.result.retried, error.failure])
        what = f"Attempt {len(self.result.retried)}"
        self._report(Alert(f"{what} failed: {error}\n{self._remedy or f'Retrying in {state.upcoming_sleep:g} s.'}"))

    def _task_results(self, *, over: bool) -> list[TaskResult]:
        assert self._attempt
        return [
            TaskResult(
                name=each.task.name,
                node=each.task.node,
                exit_code=each.exit_code,
                images_per_sec=None,
                log=str(each.path),
                log_complete=each.ended or (over and not each.spawned),
            )
            for each in self._attempt.followers
        ]

    def _conclude(self, outcome: Rates | Exception) -> None:
        journal, leases = self._journal, self._fleet.leases
        if self._attempt:
            journal.result = replace(self.result, tasks=self._task_results(over=True))
        journal.conclude(outcome)
        # On a node that is out of reach, the job may have done better than it seems from here. Who attaches will see.
        in_doubt = any(not task.log_complete and task.node in leases for task in self.result.tasks)
        if self.result.tasks and not (in_doubt and self.result.status == "failed"):
            with suppress(LauncherError, Interrupted, TimeoutError):
                self._publish(timeout=PUBLISH_SECONDS + len(leases) / 10)
                watchable = [lease.folder for lease in leases.values()] if self._plan.settings.job.down else []
                in_parallel(JobFolder.await_watcher, watchable, timeout=WATCHER_SECONDS)

    @contextmanager
    def _minding_cancels(self) -> Iterator[None]:
        """Also while the job waits for nodes."""

        def watch() -> None:
            while not done.wait(0.2):
                errors = [lease.error for lease in list(self._fleet.leases.values())]
                if self.record.is_cancel_requested() or any(isinstance(each, JobCancelled) for each in errors):
                    self.cancel()

        done = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _deliver(self) -> None:
        self.record.check_lock()
        deliver(self.record, self.result)

    def _down(self) -> None:
        self.record.check_lock()
        self._fleet.end_run(self.record.job)

    def _count_billing(self) -> None:
        self._journal.update(billing_nodes=self._fleet.count_billing())


def _count(failures: Sequence[Failure], *kinds: str) -> int:
    return sum(failure.kind in kinds for failure in failures)
