"""One attempt: start the tasks in order, watch them until the judge has a verdict, and stop them all."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import JobCancelled, JobFailed, LauncherError, NodeError, TakenOver
from launcher.events import Alert, Output, Phase
from launcher.jobs.follower import Follower
from launcher.jobs.judge import SETTLE_SECONDS, Timeouts, Verdict, judge
from launcher.planning.plans import Plan, task_environment
from launcher.remote.job_folder import Environment
from launcher.remote.lease import Lease
from launcher.remote.shell import full_disk_advice
from launcher.state.job_record import JobRecord
from launcher.state.logs import start_log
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
    stall_timeout: float | None

    @classmethod
    def of_workload(cls, plan: Plan) -> "TaskPolicy":
        return cls("Running", plan.workload.reader, task_environment(plan), plan.settings.job.stall_timeout)


class Attempt:
    """One run of a set of tasks on leased nodes."""

    def __init__(
        self,
        number: int,
        plan: Plan,
        policy: TaskPolicy,
        tasks: Sequence[Task],
        leases: Mapping[str, Lease],
        record: JobRecord,
    ) -> None:
        self.number = number
        self._policy = policy
        self._timeouts = Timeouts(plan.settings.job.start_timeout, policy.stall_timeout)
        self._leases = leases
        self._report = plan.report
        self._interrupt = plan.interrupt
        self._stopping = False
        self._all_followers = [
            Follower(
                task,
                number,
                leases[task.node].folder,
                record.log_path(number, task.name),
                TailReader(task.name) if task.kind == "sidecar" else policy.reader(task.name),
                self._display(task, in_full=task is tasks[0]),
            )
            for task in tasks
        ]
        self.followers = [follower for follower in self._all_followers if follower.task.kind != "sidecar"]
        """Those of the tasks that are judged. A sidecar is only started, followed and stopped."""

    def create_logs(self) -> None:
        """Create the local logs, so that they can be read before their tasks start."""
        for follower in self._all_followers:
            start_log(follower.path)

    def take_over(self) -> None:
        """Follow the tasks that another launcher started."""
        self.create_logs()
        for follower in self._all_followers:
            follower.take_over()

    def run(
        self, prefix: Sequence[str], on_spawned: Callable[[], None], keeps_running: Callable[[BaseException], bool]
    ) -> dict[str, LogReader]:
        """Return the readers of the main tasks once all have succeeded, or raise.

        `prefix` is the command that enters the tasks' network. The tasks are stopped and their logs fetched in the
        end, except after an error for which `keeps_running` is true.
        """
        self.create_logs()
        try:
            self._catch_up()  # No task of another launcher is judged before all that has happened is known.
            self._watch(prefix, on_spawned)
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
                self._report(Alert(full))
        finally:
            for follower in self._all_followers:
                follower.abandon()
        return {follower.task.name: follower.reader for follower in self.followers if follower.task.kind == "main"}

    def _watch(self, prefix: Sequence[str], on_spawned: Callable[[], None]) -> None:
        verdict = self._judge(None)
        while verdict.state != "succeeded":
            self._raise_own_errors()
            if verdict.failure:
                raise JobFailed(verdict.failure)
            if verdict.state != "failing":
                self._start_due_tasks(prefix)
                if all(follower.spawned for follower in self.followers):
                    on_spawned()
                self._report(self._phase(verdict))
            self._interrupt.sleep(max(TICK_SECONDS, len(self.followers) * SECONDS_PER_TASK))
            verdict = self._judge(verdict)
        # Nothing shows that a service without a port has begun to run, so a very short job gives it a moment.
        portless = [follower for follower in self.followers if not follower.task.port]
        while time.monotonic() - verdict.began < SETTLE_SECONDS and not all(follower.ended for follower in portless):
            time.sleep(TICK_SECONDS)

    def _judge(self, previous: Verdict | None) -> Verdict:
        def judge_now() -> Verdict:
            for follower in self._all_followers:
                follower.read_backlog()
            tasks = [follower.observe() for follower in self.followers]
            return judge(tasks, self._timeouts, time.monotonic(), previous)

        verdict = judge_now()
        if verdict.state == "timed_out":
            # Silence counts only once it is certain that it is the tasks' and not the network's.
            self._raise_own_errors()
            self._catch_up()
            return judge_now()
        return verdict

    def _raise_own_errors(self) -> None:
        """Raise what ends the attempt whatever its tasks do: Ctrl-C, a lost lease, or a bug in a follower."""
        self._interrupt.check()
        for lease in self._leases.values():
            if lease.error:
                raise lease.error
        for follower in self.followers:
            if follower.error and not isinstance(follower.error, LauncherError):
                raise follower.error

    def _catch_up(self) -> None:
        spawned = [follower for follower in self.followers if follower.spawned]
        in_parallel(lambda follower: follower.catch_up(self._interrupt.sleep), spawned, fail_fast=self._interrupt)

    def _phase(self, verdict: Verdict) -> Phase:
        if verdict.state == "running":
            return Phase(self._policy.phase)
        up = sum(
            follower.reader.started if follower.task.kind == "main" else follower.ready for follower in self.followers
        )
        return Phase("Starting tasks", up, len(self.followers))

    def _start_due_tasks(self, prefix: Sequence[str]) -> None:
        def start(followers: list[Follower]) -> None:
            for follower in followers:  # In turns, so that they share the node's open shell.
                task, lease = follower.task, self._leases[follower.task.node]
                script = self._policy.environment.script(f"exec {shlex.join(task.argv)}", task.env)
                lease.folder.start(lease.holder, self.number, task, script, prefix)
                follower.begin(prefix)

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
            self._report(Phase("Stopping tasks"))

        def stop(lease: Lease) -> LauncherError | None:
            try:
                lease.folder.stop(lease.holder)
                for follower in self._all_followers:
                    if follower.folder is lease.folder:
                        follower.join()
                lease.folder.confirm_lease(lease.holder)
            except Interrupted:
                return NodeError(f"{lease.folder.shell.node.name} is unreachable, so its tasks may still run.")
            except LauncherError as error:
                return error
            return None

        return [error for error in in_parallel(stop, self._leases.values()) if error]

    def _full_disks(self) -> str | None:
        """Return what to tell the user about the nodes whose disks were full while their tasks ran."""
        nodes = {
            follower.task.node: follower.folder.shell.node for follower in self.followers if follower.disk_was_full
        }
        return full_disk_advice(list(nodes.values())) if nodes else None

    def _report_errors(self, errors: list[LauncherError]) -> None:
        for message in dict.fromkeys(str(error) for error in errors if not isinstance(error, JobCancelled)):
            self._report(Alert(message))

    def _display(self, task: Task, *, in_full: bool) -> Callable[[str, LogLevel], None]:
        def show(line: str, level: LogLevel) -> None:
            # What a task says about being stopped is in its log, but is no news.
            if self._stopping or task.kind == "sidecar" or level == "noise":
                return
            if in_full or level != "normal":
                self._report(Output(task.name, line))

        return show
