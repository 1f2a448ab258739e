"""One attempt: start the tasks in order, watch them until the judge has a verdict, and stop them all."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from launcher.concurrency import Interrupted, in_parallel, try_all
from launcher.errors import JobCancelled, JobFailed, LauncherError, NodeError, Problems, TakenOver
from launcher.events import Alert, Output, Phase
from launcher.jobs.follower import Follower
from launcher.jobs.judge import SETTLE_SECONDS, Timeouts, Verdict, judge
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.sidecars import SidecarLog
from launcher.jobs.stalls import HANGS, StallWatch
from launcher.planning.plans import Plan
from launcher.remote.job_folder import Environment, JobFolder, Opening, TaskStart
from launcher.remote.lease import Lease
from launcher.remote.shell import full_disk_advice
from launcher.state.job_record import JobRecord
from launcher.state.result import TaskResult
from launcher.timers import call_later
from launcher.types import Failure, Task
from launcher.workloads.logs import LogLevel, LogReader

TICK_SECONDS = 0.05
SECONDS_PER_TASK = 0.001
"""Judging many tasks takes longer, so it is done less often."""
SIDECAR_DELAY_SECONDS = 1
"""A job that ends sooner starts no interpreter for its sidecars."""
OfTask = TypeVar("OfTask", bound=Follower | SidecarLog | TaskStart)


class TaskPolicy(NamedTuple):
    """How tasks are started and judged: the workload's, or those that get the nodes ready."""

    phase: str
    reader: Callable[[str], LogReader]
    environment: Environment
    stall_timeout: float | None = None
    prefix: Sequence[str] = ()
    """The command that enters the tasks' network."""
    counts_tasks: bool = False
    """Whether the phase shows how many tasks have ended."""
    has_ranks: bool = True
    """Whether these are the workload's tasks, whose stacks can be taken."""


@dataclass(eq=False)
class Attempt:
    """One run of a set of tasks on leased nodes."""

    number: int
    plan: Plan
    policy: TaskPolicy
    tasks: Sequence[Task]
    leases: Mapping[str, Lease]
    record: JobRecord
    opening: Opening | None = None
    """What every node stores before the workload's tasks start. Other attempts have none."""
    copiers: Sequence[TaskStart] = ()
    """The sidecars that copy output off the nodes. They are started and stopped, but not followed."""

    def __post_init__(self) -> None:
        self._stopping = False
        self._has_warned_of_sockets = False
        self._drained_nodes: set[str] = set()
        self._has_begun = False
        self._wake_at = math.inf
        self._sidecars = [self._create_sidecar_log(task) for task in self.tasks if task.kind == "sidecar"]
        self.followers = [self._create_follower(task) for task in self.tasks if task.kind != "sidecar"]
        """Those of the tasks that are judged. A sidecar is only started, followed and stopped."""
        self._stalls = StallWatch(self.plan, self.record, self.number, self.followers)

    def _create_follower(self, task: Task) -> Follower:
        def show(output: Output, level: LogLevel) -> None:
            # What a task says about being stopped is in its log, but is no news.
            if self._stopping or level == "noise":
                return
            if task is self.tasks[0] or level != "normal":
                self.plan.report(output)

        log = self.record.log_path(self.number, task.name)
        return Follower(task, self.number, self.leases[task.node].folder, log, self.policy.reader(task.name), show)

    def _create_sidecar_log(self, task: Task) -> SidecarLog:
        return SidecarLog(
            task, self.number, self.leases[task.node].folder, self.record.log_path(self.number, task.name)
        )

    @property
    def _logs(self) -> list[Follower | SidecarLog]:
        return [*self._sidecars, *self.followers]

    def take_over(self) -> None:
        """Follow the tasks that another launcher started."""
        for log in self._logs:
            log.begin()
        self._has_begun, self._wake_at = True, 0

    def fetch_rest(self, folder: JobFolder) -> None:
        """Fetch what is left of the logs after a loss. A restarted node has their end, and a replacement nothing."""
        if all(task.state != "running" for task in fetch_logs(self.record, folder).values()):
            self._drained_nodes.add(folder.shell.node.name)

    def task_results(self, *, is_over: bool) -> list[TaskResult]:
        def is_fetched(log: Follower | SidecarLog) -> bool:
            return log.ended or log.task.node in self._drained_nodes or (is_over and not log.spawned)

        with_more_samples = {sidecar.task.node for sidecar in self._sidecars if not is_fetched(sidecar)}
        return [
            TaskResult(
                name=follower.task.name,
                node=follower.task.node,
                exit_code=follower.exit_code,
                log=str(follower.path),
                log_complete=is_fetched(follower) and follower.task.node not in with_more_samples,
            )
            for follower in self.followers
        ]

    def run(
        self,
        on_spawned: Callable[[], None],
        keeps_running: Callable[[BaseException], bool],
        has_run_enough: Callable[[], bool] = lambda: False,
    ) -> dict[str, LogReader]:
        """Return the readers of the main tasks once all have succeeded or it `has_run_enough`, or raise.

        In the end the tasks are stopped and their logs fetched, unless `keeps_running` is true of the error.
        """
        try:
            self._catch_up()  # No task of another launcher is judged before all that has happened is known.
            with closing(self._stalls):
                self._watch(on_spawned, has_run_enough)
        except BaseException as error:
            stop_errors = []
            if not keeps_running(error):
                stop_errors = [other for other in self._stop() if str(other) != str(error)]
            # A cancel or a lost node looks like a dead task at first, and is the better explanation.
            if stop_errors and isinstance(error, JobFailed):
                raise min(stop_errors, key=lambda other: not isinstance(other, JobCancelled | TakenOver)) from None
            self._report_errors(stop_errors)
            if isinstance(error, JobFailed) and not isinstance(error, JobCancelled) and (full := self._full_disks()):
                message = f"{error.failure.message}\n{full}"
                raise JobFailed(Failure("storage_error", error.failure.task, message, error.failure.lines)) from None
            raise
        else:
            self._report_errors(self._stop())
            if full := self._full_disks():
                self.plan.report(Alert(full))
        finally:
            for log in self._logs:
                log.abandon()
        return {follower.task.name: follower.reader for follower in self.followers if follower.task.kind == "main"}

    def _watch(self, on_spawned: Callable[[], None], has_run_enough: Callable[[], bool]) -> None:
        verdict = self._judge(None)
        # A setup step is watched on its own, but at the same time as that of every other node.
        pause = max(len(self.followers), len(self.plan.provider_plan.slots)) * SECONDS_PER_TASK
        if self.policy.has_ranks and self.policy.stall_timeout is None:
            self._stalls.follow_pace()
        while verdict.state != "succeeded":
            self._raise_own_errors()
            self._warn_of_sockets()
            if verdict.failure:
                takes_stacks = self.policy.has_ranks and verdict.failure.kind in HANGS
                raise JobFailed(self._stalls.explain(verdict.failure) if takes_stacks else verdict.failure)
            if self._stalls.failure:
                raise JobFailed(self._stalls.failure)
            if verdict.state != "failing":
                if has_run_enough():
                    return
                self._start_due_tasks()
                self._wake_sidecars()
                if all(follower.spawned for follower in self.followers):
                    on_spawned()
                self.plan.report(self._phase(verdict))
            self.plan.interrupt.sleep(max(TICK_SECONDS, pause))
            verdict = self._judge(verdict)
        # Nothing shows that a service without a port has begun to run, so a very short job gives it a moment.
        portless = [follower for follower in self.followers if not follower.task.port]
        while time.monotonic() - verdict.began < SETTLE_SECONDS and not all(follower.ended for follower in portless):
            time.sleep(TICK_SECONDS)

    def _judge(self, previous: Verdict | None) -> Verdict:
        def judge_now() -> Verdict:
            for follower in self.followers:
                follower.read_backlog()
            return judge([follower.observe() for follower in self.followers], timeouts, time.monotonic(), previous)

        timeouts = Timeouts(self.plan.settings.job.start_timeout, self.policy.stall_timeout)
        verdict = judge_now()
        if verdict.state == "timed_out":
            # Silence counts only once it is certain that it is the tasks' and not the network's.
            self._raise_own_errors()
            self._catch_up()
            return judge_now()
        return verdict

    def _warn_of_sockets(self) -> None:
        """Say at once that NCCL does not use EFA, so that the user can stop paying for a slow job."""
        findings = (follower.fabric.finding for follower in self.followers)
        if not self._has_warned_of_sockets and (finding := next(filter(None, findings), None)):
            self._has_warned_of_sockets = True
            self.plan.report(Alert(finding.message))

    def _raise_own_errors(self) -> None:
        """Raise what ends the attempt whatever its tasks do: Ctrl-C, a lost lease, or a bug in a follower."""
        self.plan.interrupt.check()
        for lease in self.leases.values():
            if lease.error:
                raise lease.error
        for follower in self.followers:
            if follower.error and not isinstance(follower.error, LauncherError):
                raise follower.error

    def _catch_up(self) -> None:
        interrupt = self.plan.interrupt
        spawned = [follower for follower in self.followers if follower.spawned]
        in_parallel(lambda follower: follower.catch_up(interrupt.sleep), spawned, fail_fast=interrupt)

    def _phase(self, verdict: Verdict) -> Phase:
        if verdict.state == "running" and self.policy.counts_tasks:
            return Phase(self.policy.phase, sum(follower.ended for follower in self.followers), len(self.followers))
        if verdict.state == "running":
            return Phase(self.policy.phase)
        up = [
            follower.reader.started if follower.task.kind == "main" else follower.ready for follower in self.followers
        ]
        return Phase("Starting tasks", sum(up), len(up))

    def _start_due_tasks(self) -> None:
        """Start the tasks that need wait no longer. A node's first request also has the opening and the sidecars."""

        def start(node: str) -> None:
            lease, own_sidecars = self.leases[node], sidecars.get(node, [])
            starts = [self._task_start(log.task) for logs in (own_sidecars, due.get(node, [])) for log in logs]
            opening = self.opening if is_first else None
            lease.folder.start(lease.holder, self.number, [*copiers.get(node, []), *starts], opening)
            for sidecar in own_sidecars:
                sidecar.begin()
            for follower in due.get(node, []):
                follower.begin(self.policy.prefix)

        is_first, self._has_begun = not self._has_begun, True
        ready = {follower.task.name for follower in self.followers if follower.ready}
        due = _by_node(log for log in self.followers if not log.spawned and ready.issuperset(log.task.after))
        sidecars = _by_node(self._sidecars if is_first else [])
        copiers = _by_node(self.copiers if is_first else [])
        began = time.monotonic()
        in_parallel(start, self.leases if is_first and self.opening else {**due, **sidecars})
        if is_first and self.opening:
            # A cluster that is slow to start its tasks is as slow to say that they have ended.
            slowness = min(time.monotonic() - began, SIDECAR_DELAY_SECONDS)
            delay = min(SIDECAR_DELAY_SECONDS, self.plan.settings.telemetry.sample_seconds)
            self._wake_at = time.monotonic() + slowness + delay

    def _task_start(self, task: Task) -> TaskStart:
        lease, policy = self.leases[task.node], self.policy
        has_hook = policy.has_ranks and task.kind != "sidecar"
        script = policy.environment.task_script(task, lease.folder.shell, lease.path, has_hook=has_hook)
        waits = task.can_wait and not (policy.environment.secrets or task.secrets)
        return TaskStart(task, script, policy.prefix, waits)

    def _wake_sidecars(self) -> None:
        """Start the sidecars of a job that has lasted. A node that this does not reach starts its own later."""

        def wake(lease: Lease) -> None:
            try:
                lease.folder.wake(self.number, self.policy.prefix)
            except (LauncherError, Interrupted) as error:
                # The followers report a node that is out of reach, and the end of a job closes its connections.
                if type(error) is NodeError and not self._stopping:
                    self.plan.report(Alert(f"{error}\nIts telemetry and the copies of its checkpoints may be missing."))

        if time.monotonic() >= self._wake_at:
            self._wake_at = math.inf
            call_later(0, partial(in_parallel, wake, list(self.leases.values())))
            self._stalls.supply_samplers([sidecar.folder for sidecar in self._sidecars])

    def _stop(self) -> list[LauncherError]:
        """Stop all tasks and return the errors. If one node fails, the tasks of the others are still stopped."""
        self._stopping = True
        if not all(follower.ended for follower in self.followers):
            self.plan.report(Phase("Stopping tasks"))

        def stop(lease: Lease) -> None:
            try:
                lease_state = lease.folder.stop(lease.holder)
                for log in logs.get(lease.folder.shell.node.name, []):
                    log.join()
                lease.folder.check_lease_state(lease_state)
            except Interrupted:
                raise NodeError(f"{lease.folder.shell.node.name} is unreachable, so its tasks may still run.") from None

        problems, logs = Problems(), _by_node(self._logs)
        try_all(stop, self.leases.values(), problems)
        return problems

    def _full_disks(self) -> str | None:
        """Return what to tell the user about the nodes whose disks were full while their tasks ran."""
        nodes = dict.fromkeys(follower.folder.shell.node for follower in self.followers if follower.disk_was_full)
        return full_disk_advice(list(nodes)) if nodes else None

    def _report_errors(self, errors: list[LauncherError]) -> None:
        for message in dict.fromkeys(str(error) for error in errors if not isinstance(error, JobCancelled)):
            self.plan.report(Alert(message))


def _by_node(items: Iterable[OfTask]) -> dict[str, list[OfTask]]:
    grouped: dict[str, list[OfTask]] = {}
    for item in items:
        grouped.setdefault(item.task.node, []).append(item)
    return grouped
