"""A job from its plan to its record: nodes, preparation, attempts, and `down`."""

import shlex
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Protocol

from launcher.concurrency import Interrupt, Interrupted, in_parallel
from launcher.errors import CloudError, JobCancelled, JobFailed, LauncherError, NodeUnfit, RunBusy, TakenOver
from launcher.events import Alert, Note
from launcher.jobs.analysis import sampler_tasks
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.capacity import CapacitySearch
from launcher.jobs.checkpoints.sharing import CheckpointSync
from launcher.jobs.cluster_check import BadNodes, check_nodes, with_unreachable_node
from launcher.jobs.conclusion import recorded_error
from launcher.jobs.fleet import Fleet
from launcher.jobs.gpu_faults import GpuFault, with_gpu_evidence
from launcher.jobs.journal import Journal
from launcher.jobs.prepare.preparer import Preparer
from launcher.jobs.replacement import Replacement
from launcher.jobs.retries import attempt_limit, backoff_seconds, earns_retry, too_many_interruptions
from launcher.jobs.transfer.collector import collect_output
from launcher.jobs.transfer.downloads import wanted_downloads
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.staging import has_lost_data
from launcher.jobs.transfer.unfetched import BEGAN, UNFETCHED
from launcher.jobs.trial import TrialWatch
from launcher.jobs.volumes import mount_volumes
from launcher.planning.candidates import Shortlist
from launcher.planning.plans import Plan, task_environment
from launcher.providers.base import TaskNetwork
from launcher.remote.job_folder import Opening
from launcher.state.job_record import JobRecord
from launcher.state.output import deliver
from launcher.state.result import JobResult
from launcher.types import Failure, Node, Rates, Task
from launcher.workloads.base import NodeFacts, Placement

MOST_LOGS_LISTED = 32
WATCHER_SECONDS = 20
ResultListener = Callable[[JobResult], None]


class Supervision(Protocol):
    """A job that is followed to its end: by this process, by one in the background, or by attaching to it."""

    interrupt: Interrupt

    @property
    def record(self) -> JobRecord: ...

    @property
    def result(self) -> JobResult: ...

    def created(self) -> list[Node]:
        """Return the nodes that it has added to the run."""

    def run(self, before_down: ResultListener | None = None) -> JobResult:
        """Return the result. If the job fails, raise Interrupted, or an error that carries the result.

        If this process ends the run's nodes, `before_down` gets the result first.
        """

    def cancel(self) -> None: ...


def create_supervisor(plan: Plan, shortlist: Shortlist | None = None) -> "Supervisor":
    """Give a new job its name and its locked record, and return its supervisor."""
    journal = Journal.of_new_job(plan)
    journal.record.lock()
    return Supervisor(plan, journal, shortlist)


class Supervisor:
    """The Supervision that does the work. It is given a locked record, which `run` unlocks at its end."""

    def __init__(
        self,
        plan: Plan,
        journal: Journal,
        shortlist: Shortlist | None = None,
        *,
        is_takeover: bool = False,
        why_no_retry: str = "",
    ) -> None:
        self.interrupt = plan.interrupt
        self.record = journal.record
        self.tasks_run = threading.Event()
        self._shortlist = shortlist
        self._journal = journal
        self._is_takeover = is_takeover
        self._why_no_retry = why_no_retry
        self._fleet = Fleet(plan)
        self._cancelled = False
        self._attempt: Attempt | None = None
        self._facts: dict[str, NodeFacts] = {}
        self._replacement = Replacement(self._fleet, journal, why_no_retry)
        self._error: Exception | None = None

    @property
    def result(self) -> JobResult:
        return self._journal.result

    @property
    def _plan(self) -> Plan:
        """The plan of the candidate that is being tried, or that was taken."""
        return self._fleet.plan

    def created(self) -> list[Node]:
        return self._fleet.created

    def cancel(self) -> None:
        self._cancelled = True
        self.interrupt.set()

    def run(self, before_down: ResultListener | None = None) -> JobResult:
        fleet, journal = self._fleet, self._journal
        try:
            with closing(fleet):
                threading.Thread(target=self._watch_for_cancel, daemon=True).start()
                self._run_to_conclusion()
                plan = self._plan
                is_ours = self.result.status != "running" and not isinstance(self._error, RunBusy)
                with self._deferring_error():
                    journal.update()
                if is_ours:
                    with self._deferring_error():
                        collect_output(plan, fleet, journal, took_over=self._is_takeover)
            is_useless = isinstance(self._error, NodeUnfit) and not (plan.reused or plan.provider_plan.spare)
            wants_down = plan.settings.job.down or is_useless
            if wants_down and fleet.was_up and is_ours and not self.result.missing_downloads:
                if before_down:
                    before_down(self.result)
                with self._deferring_error():
                    self.record.check_lock()
                    fleet.end_run(self.record.job)
            with self._deferring_error():
                journal.update(billing_nodes=fleet.count_billing())
            if is_ours:
                with self._deferring_error():
                    self.record.check_lock()
                    deliver(self.record, self.result)
        finally:
            self.record.unlock()
        if isinstance(self._error, LauncherError):
            self._error.result = self.result
        if self._error:
            raise self._error
        return self.result

    @contextmanager
    def _deferring_error(self) -> Iterator[None]:
        """Keep the block's error for the end of `run`, so that the later steps are still done."""
        try:
            yield
        except LauncherError as later:
            # Nodes that were meant to end and did not matter more than why the job failed.
            if isinstance(self._error, LauncherError) and str(self._error) != str(later):
                self._plan.report(Alert(str(self._error)))
            self._error = later

    def _run_to_conclusion(self) -> None:
        """Run and conclude the job. An error that ends it is kept for the end of `run`."""
        if self.result.status != "running":  # It was taken over only for its downloads and its `down`.
            self._fleet.use(self._plan.reused)
            self._error = recorded_error(self.result)
            return
        try:
            rates = self._run_job()
        except Exception as error:
            self._error = JobCancelled() if self._cancelled and isinstance(error, Interrupted) else error
            if not self._leaves_job_running(self._error):
                self._conclude(self._error)
        else:
            self._conclude(rates)

    def _leaves_job_running(self, error: BaseException) -> bool:
        """Return whether the job goes on without this supervisor. Ctrl-C only ends a job that was launched here."""
        if self._is_takeover:
            return isinstance(error, RunBusy) or (isinstance(error, Interrupted) and not self._cancelled)
        return isinstance(error, TakenOver) and bool(self._attempt)

    def _run_job(self) -> Rates:
        self._plan.report(Note(f"Job {self.record.job}, {self._plan.summary}"))
        self._journal.update()
        if self._is_takeover:
            self._fleet.take_over(self.record.job)
        else:
            self.record.write_launch(self._journal.launch)
        if self._shortlist:
            return CapacitySearch(self._shortlist, self._fleet, self._journal.note_candidate).run(self._run_attempts)
        return self._run_attempts()

    def _run_attempts(self) -> Rates:
        with self._plan.provider.task_network(self._plan.provider_plan) as network:
            while True:
                try:
                    return self._run_attempt(network)
                except BadNodes as bad:
                    followers = self._attempt.followers if self._attempt else []
                    used = {follower.folder.shell.node.id for follower in followers}
                    self._replacement.after_check(bad, network, used)
                except GpuFault as fault:
                    self._replacement.after_gpu_fault(fault, network)
                except LauncherError as error:
                    if not self._prepare_retry(error):
                        raise

    def _prepare_retry(self, error: LauncherError) -> bool:
        """Return whether there is to be another attempt. If so, first change the workload's settings or wait."""
        job = self._plan.settings.job
        failures = [*self.result.retried, error.failure]
        if isinstance(error, JobCancelled):
            return False
        remedy = self._plan.workload.remedy(error.failure)
        if not (remedy or earns_retry(failures, job)):
            return False
        if why_not := too_many_interruptions(failures, job) or self._why_no_retry:
            self._plan.report(Alert(f"The job is not retried. {why_not}"))
            return False
        if remedy:
            self._plan.workload.apply_remedy(error.failure)
        if self.result.nodes:  # Until there are nodes, there is no price to count at.
            self._journal.begin("boot" if len(self._fleet.nodes) < len(self._plan.nodes) else "setup")
        self._journal.update(retried=failures)
        backoff = 0 if remedy else backoff_seconds(failures)
        next_step = remedy or (f"Retrying in {backoff} s." if backoff else "Retrying now.")
        self._plan.report(Alert(f"Attempt {len(failures)} failed: {error}\n{next_step}", repeats=True))
        self.interrupt.sleep(backoff)
        return True

    def _run_attempt(self, network: TaskNetwork) -> Rates:
        have_tasks_begun = False
        try:
            is_under_way = self._is_takeover and not self._attempt
            self._attempt = self._take_over_attempt(network) if is_under_way else self._next_attempt(network)
            have_tasks_begun = True
            self._list_logs(self._attempt)
            rates = self._follow(self._attempt)
            if isinstance(rates, Failure):
                raise JobFailed(rates)
            if rates.warning:
                self._plan.report(Alert(rates.warning))
            return rates
        except (JobCancelled, RunBusy):
            raise
        except LauncherError as error:
            # A node on its way down kills its tasks first, so only the provider can tell the two apart.
            losses = []
            with suppress(CloudError):
                if losses := self._fleet.drop_lost():
                    self._journal.note_survivors(self._fleet.nodes)
                if isinstance(error, JobFailed):
                    losses += self._fleet.diagnose()
            if losses:
                raise min(losses, key=lambda loss: loss.failure.precedence) from error
            if not have_tasks_begun or error.failure.kind == "bad_node":
                raise
            period = self._journal.activity_period()
            raise with_gpu_evidence(error, self._fleet, self.result.hardware, period) from error.__cause__

    def _follow(self, attempt: Attempt) -> Rates | Failure:
        run = partial(attempt.run, self.tasks_run.set, self._leaves_job_running)
        if not self._plan.is_trial:
            return self._plan.workload.rates(run())
        trial = TrialWatch(self._plan, attempt.followers, saw_launch=not self._is_takeover)
        return trial.rates(run(trial.is_over))

    def _take_over_attempt(self, network: TaskNetwork) -> Attempt:
        tasks = [Task(name=slot.name, node=slot.node, argv=(), kind=slot.kind) for slot in self._plan.workload.slots]
        attempt = self._attempt_of(self.result.attempts, tasks, network, facts={})
        attempt.take_over()
        return attempt

    def _next_attempt(self, network: TaskNetwork) -> Attempt:
        plan, fleet, slots = self._plan, self._fleet, self._plan.workload.slots
        with closing(Preparer(plan, fleet, self.record, len(self.result.retried) + 1)) as preparer:
            if len(fleet.nodes) < len(plan.nodes):
                fleet.bring_up(self.record.job, preparer.begin, preparer.abandon)
                self._journal.note_nodes(fleet.nodes)
                if self._attempt:
                    fleet.run_parallel(self._attempt.fetch_rest, [lease.folder for lease in fleet.leases.values()])
            if were_prepared := all(node.id in self._facts for node in fleet.nodes):
                mount_volumes(plan, fleet.running_shells())
            if not were_prepared or has_lost_data(fleet, self._facts):
                # All of them, so that a new node never has newer uploads than the others.
                self._facts = preparer.prepare(partial(check_nodes, fleet, self._journal, network))
                self._journal.update(inputs=preparer.inputs)
        facts = {node.name: self._facts[node.id] for node in fleet.nodes}
        plan.workload.fit(list(facts.values()))
        s3 = S3Sync(plan, self.record)
        checkpoints = CheckpointSync(plan, network, s3, fleet, facts, self.result.attempts + 1)
        checkpoints.restore(self._replacement.rescued)
        ports = network.ports(len(slots))
        placements = [
            Placement(slot=slot, node=facts[slot.node], port=port, confined=network.confines_servers)
            for slot, port in zip(slots, ports, strict=True)
        ]
        attempt = self._attempt_of(self.result.attempts + 1, plan.workload.tasks(placements), network, facts)
        self._attempt, self._replacement.rescued = attempt, None
        self._journal.note_redone(checkpoints.age)
        self._journal.begin("training")
        self._journal.update(
            attempts=attempt.number,
            tasks=attempt.task_results(is_over=False),
            settings=dict(plan.workload.settings),
            versions=dict(facts[slots[0].node].versions),
            hardware={name: dict(node.hardware) for name, node in facts.items()},
            pending_downloads=wanted_downloads(plan),
        )
        # The nodes get the record too: the job is theirs, whatever becomes of this computer.
        attempt.opening = Opening(self._journal.published(), marks=(BEGAN, UNFETCHED))
        copiers = checkpoints.sidecars(ports)
        attempt.copiers = [*copiers, *s3.sidecars(attempt.number, fleet.running_shells(), copiers)]
        return attempt

    def _attempt_of(self, number: int, tasks: list[Task], network: TaskNetwork, facts: dict[str, NodeFacts]) -> Attempt:
        plan, stall_timeout = self._plan, self._plan.settings.job.stall_timeout
        policy = TaskPolicy("Running", plan.workload.reader, task_environment(plan), stall_timeout, network.prefix)
        tasks = [*tasks, *sampler_tasks(plan, number, facts)]
        return Attempt(number, plan, policy, tasks, self._fleet.leases, self.record)

    def _list_logs(self, attempt: Attempt) -> None:
        logs = [f"  tail -f {shlex.quote(str(follower.path))}" for follower in attempt.followers]
        if len(logs) > MOST_LOGS_LISTED:
            logs[1:-1] = [f"  ... and {len(logs) - 2} more like these"]
        last = attempt_limit(self._plan.settings.job, self.result.retried)
        self._plan.report(Note("\n".join([f"Attempt {attempt.number} of {last}. Logs:", *logs])))

    def _conclude(self, ending: Rates | Exception) -> None:
        leases = self._fleet.leases
        self._journal.conclude(ending, self._attempt.task_results(is_over=True) if self._attempt else self.result.tasks)
        self._journal.result = with_unreachable_node(self.result, self._plan)
        # On an unreachable node the job may have succeeded, so no failure is published. An attach will find out.
        in_doubt = any(not task.log_complete and task.node in leases for task in self.result.tasks)
        if self.result.tasks and not (in_doubt and self.result.status == "failed"):
            in_order = [leases[node.name] for node in self._fleet.nodes if node.name in leases]
            with suppress(LauncherError, Interrupted, TimeoutError):
                self._journal.publish_end([lease.folder for lease in in_order])
                if self._plan.settings.job.down:  # An attach elsewhere gets the time to fetch the results.
                    in_parallel(lambda lease: lease.folder.await_watcher(), leases.values(), timeout=WATCHER_SECONDS)

    def _watch_for_cancel(self) -> None:
        """Cancel the job when the user asks, also while it waits for nodes."""
        while not self._fleet.closed.wait(0.2):
            errors = [lease.error for lease in list(self._fleet.leases.values())]
            if self.record.is_cancel_requested() or any(isinstance(error, JobCancelled) for error in errors):
                self.cancel()
