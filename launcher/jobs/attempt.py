"""One attempt: start the tasks in order, watch them until the judge has a verdict, and stop them all."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from launcher.concurrency import Interrupted, in_parallel, try_all
from launcher.errors import JobCancelled, JobFailed, LauncherError, NodeError, Problems, TakenOver
from launcher.events import Alert, Output, Phase
from launcher.jobs.follower import Follower
from launcher.jobs.judge import SETTLE_SECONDS, Timeouts, Verdict, judge
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.stalls import HANGS, StallWatch
from launcher.planning.plans import Plan
from launcher.remote.job_folder import Environment, JobFolder
from launcher.remote.lease import Lease
from launcher.remote.shell import full_disk_advice
from launcher.state.job_record import JobRecord
from launcher.state.result import TaskResult
from launcher.types import Failure, Task
from launcher.workloads.logs import LogLevel, LogReader, TailReader

TICK_SECONDS = 0.05
SECONDS_PER_TASK = 0.001
"""Judging many tasks takes longer, so it is done less often."""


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

    def __post_init__(self) -> None:
        self._stopping = False
        self._has_warned_of_sockets = False
        self._drained_nodes: set[str] = set()
        self._all_followers = [self._create_follower(task) for task in self.tasks]
        self.followers = [follower for follower in self._all_followers if follower.task.kind != "sidecar"]
        """Those of the tasks that are judged. A sidecar is only started, followed and stopped."""
        self._stalls = StallWatch(self.plan, self.record, self.number, self.followers)

    def _create_follower(self, task: Task) -> Follower:
        def show(output: Output, level: LogLevel) -> None:
            # What a task says about being stopped is in its log, but is no news.
            if self._stopping or task.kind == "sidecar" or level == "noise":
                return
            if task is self.tasks[0] or level != "normal":
                self.plan.report(output)

        reader = TailReader(task.name) if task.kind == "sidecar" else self.policy.reader(task.name)
        log = self.record.log_path(self.number, task.name)
        return Follower(task, self.number, self.leases[task.node].folder, log, reader, show)

    def take_over(self) -> None:
        """Follow the tasks that another launcher started."""
        for follower in self._all_followers:
            follower.begin()

    def fetch_rest(self, folder: JobFolder) -> None:
        """Fetch what is left of the logs after a loss. A restarted node has their end, and a replacement nothing."""
        if all(task.state != "running" for task in fetch_logs(self.record, folder).values()):
            self._drained_nodes.add(folder.shell.node.name)

    def task_results(self, *, is_over: bool) -> list[TaskResult]:
        def is_fetched(follower: Follower) -> bool:
            return follower.ended or follower.task.node in self._drained_nodes or (is_over and not follower.spawned)

        sidecars = [follower for follower in self._all_followers if follower.task.kind == "sidecar"]
        with_more_samples = {sidecar.task.node for sidecar in sidecars if not is_fetched(sidecar)}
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
            for follower in self._all_followers:
                follower.abandon()
        return {follower.task.name: follower.reader for follower in self.followers if follower.task.kind == "main"}

    def _watch(self, on_spawned: Callable[[], None], has_run_enough: Callable[[], bool]) -> None:
        verdict = self._judge(None)
        # A setup step is watched on its own, but at the same time as that of every other node.
        pause = max(len(self.followers), len(self.plan.provider_plan.slots)) * SECONDS_PER_TASK
        if self.policy.has_ranks:
            sampled = [follower.folder for follower in self._all_followers if follower.task.kind == "sidecar"]
            self._stalls.start(sampled=sampled, follows_pace=self.policy.stall_timeout is None)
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
            for follower in self._all_followers:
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
        def start(followers: list[Follower]) -> None:
            for follower in followers:  # In turns, so that they share the node's open shell.
                task, lease = follower.task, self.leases[follower.task.node]
                has_hook = self.policy.has_ranks and task.kind != "sidecar"
                script = self.policy.environment.task_script(task, lease.folder.shell, lease.path, has_hook=has_hook)
                lease.folder.start(lease.holder, self.number, task, script, self.policy.prefix)
                follower.begin(self.policy.prefix)

        ready = {follower.task.name for follower in self.followers if follower.ready}
        due: dict[str, list[Follower]] = {}
        for follower in self._all_followers:
            if not follower.spawned and ready.issuperset(follower.task.after):
                due.setdefault(follower.task.node, []).append(follower)
        in_parallel(start, due.values())

    def _stop(self) -> list[LauncherError]:
        """Stop all tasks and return the errors. If one node fails, the tasks of the others are still stopped."""
        self._stopping = True
        if not all(follower.ended for follower in self.followers):
            self.plan.report(Phase("Stopping tasks"))

        def stop(lease: Lease) -> None:
            try:
                lease.folder.stop(lease.holder)
                for follower in self._all_followers:
                    if follower.folder is lease.folder:
                        follower.join()
                lease.folder.confirm_lease(lease.holder)
            except Interrupted:
                raise NodeError(f"{lease.folder.shell.node.name} is unreachable, so its tasks may still run.") from None

        problems = Problems()
        try_all(stop, self.leases.values(), problems)
        return problems

    def _full_disks(self) -> str | None:
        """Return what to tell the user about the nodes whose disks were full while their tasks ran."""
        nodes = dict.fromkeys(follower.folder.shell.node for follower in self.followers if follower.disk_was_full)
        return full_disk_advice(list(nodes)) if nodes else None

    def _report_errors(self, errors: list[LauncherError]) -> None:
        for message in dict.fromkeys(str(error) for error in errors if not isinstance(error, JobCancelled)):
            self.plan.report(Alert(message))
