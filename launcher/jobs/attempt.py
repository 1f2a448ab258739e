"""One attempt: start the tasks in order, watch them, judge, and stop them all."""

import math
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import JobCancelled, JobFailed, LauncherError, NodeError, TakenOver
from launcher.events import Alert, Output, Phase
from launcher.jobs.follower import Follower
from launcher.planning.plans import Plan, task_environment
from launcher.remote.job_folder import Environment
from launcher.remote.lease import Lease
from launcher.remote.shell import full_disk_advice
from launcher.state.job_record import JobRecord
from launcher.types import Failure, Task
from launcher.workloads.base import LogLevel, LogReader
from launcher.workloads.command.log import CommandLog

TICK_SECONDS = 0.05
SECONDS_PER_TASK = 0.001
"""A look at many tasks takes longer, so it is taken less often."""
SETTLE_SECONDS = 1
"""One failure sets off others. This is the time for the first one's cause to arrive."""
PEER_SECONDS, FAILING_PEER_SECONDS = 5, 40
"""A command's lost peer gets this long to exit with an error of its own, and longer once it has printed one.

torchrun takes up to 30 s to stop its other ranks.
"""
MOST_TASKS_QUOTED = 16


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
        self._start_timeout = plan.settings.job.start_timeout
        self._leases = leases
        self._report = plan.report
        self._interrupt = plan.interrupt
        self._stopping = False
        self._everyone = [
            Follower(
                task,
                number,
                leases[task.node].folder,
                record.log_path(number, task.name),
                CommandLog(task.name) if task.kind == "sidecar" else policy.reader(task.name),
                self._display(task, in_full=task is tasks[0]),
            )
            for task in tasks
        ]
        self.followers = [each for each in self._everyone if each.task.kind != "sidecar"]
        """Those that are judged. An aside is only started, followed and stopped."""
        self._mains = [each for each in self.followers if each.task.kind == "main"]

    def adopt(self) -> None:
        """Take up tasks that another launcher started."""
        for follower in self._everyone:
            follower.adopt()

    def run(
        self, enter: Sequence[str], on_spawned: Callable[[], None], lets_go: Callable[[BaseException], bool]
    ) -> dict[str, LogReader]:
        """Returns the main tasks' readers, or raises. Unless it `lets_go`, it stops them and fetches all logs."""
        try:
            self._catch_up()  # No adopted task is judged before all that has happened is known.
            self._watch(enter, on_spawned)
        except BaseException as error:
            troubles = [] if lets_go(error) else [each for each in self._stop() if str(each) != str(error)]
            # A cancel or a lost node looks like a dead task at first, and is the better explanation.
            if troubles and isinstance(error, JobFailed):
                raise min(troubles, key=lambda each: not isinstance(each, JobCancelled | TakenOver)) from None
            self._report_troubles(troubles)
            if isinstance(error, JobFailed) and not isinstance(error, JobCancelled) and (full := self._full_disks()):
                message = f"{error.failure.message}\n{full}"
                raise JobFailed(Failure("storage_error", error.failure.task, message, error.failure.lines)) from None
            raise
        else:
            self._report_troubles(self._stop())
            if full := self._full_disks():
                self._report(Alert(full))
        finally:
            for follower in self._everyone:
                follower.abandon()
        return {each.task.name: each.reader for each in self._mains}

    def _watch(self, enter: Sequence[str], on_spawned: Callable[[], None]) -> None:
        stall_timeout = self._policy.stall_timeout or math.inf
        began = progressed = time.monotonic()
        progress = 0
        while not all(each.succeeded for each in self._mains):
            self._interrupt.check()
            for follower in self._everyone:
                follower.read_backlog()
            if self._failure():
                self._await_cause()
                if failure := self._failure():
                    raise JobFailed(failure)
            self._start_due_tasks(enter)
            if all(each.spawned for each in self.followers):
                on_spawned()
            started = all(each.reader.started or each.ended for each in self._mains)
            since, limit = (progressed, stall_timeout) if started else (began, self._start_timeout)
            if overdue := time.monotonic() - since > limit:
                # Silence counts only once it is certain that it is the tasks' and not the network's.
                self._catch_up()
            if (latest := sum(each.progress + each.ended for each in self.followers)) != progress:
                progress, progressed = latest, time.monotonic()
            elif overdue:
                raise JobFailed(self._failure() or self._explain_silence(limit))
            self._report(self._phase(started))
            self._interrupt.sleep(max(TICK_SECONDS, len(self.followers) * SECONDS_PER_TASK))
        # Nothing shows that a service without a port has come to run, so a very short job gives it a moment.
        unseen = [each for each in self.followers if not each.task.port]
        while time.monotonic() - began < SETTLE_SECONDS and not all(each.ended for each in unseen):
            time.sleep(TICK_SECONDS)

    def _await_cause(self) -> None:
        """Wait for the failure behind the first one seen, which decides whether the job is retried."""
        began = time.monotonic()
        self._interrupt.sleep(SETTLE_SECONDS)
        while (failure := self._failure()) and failure.kind == "retryable_endpoint_failure":
            readers = [follower.reader for follower in self._mains if not follower.ended]
            commands = [reader for reader in readers if isinstance(reader, CommandLog)]
            limit = FAILING_PEER_SECONDS if any(reader.errors.own for reader in commands) else PEER_SECONDS
            if not commands or time.monotonic() - began > limit:
                return
            self._interrupt.sleep(TICK_SECONDS)
            for follower in self._everyone:
                follower.read_backlog()

    def _catch_up(self) -> None:
        spawned = [each for each in self.followers if each.spawned]
        in_parallel(lambda each: each.catch_up(self._interrupt.sleep), spawned, fail_fast=self._interrupt)

    def _phase(self, started: bool) -> Phase:
        if started:
            return Phase(self._policy.phase)
        up = sum(each.reader.started if each.task.kind == "main" else each.ready for each in self.followers)
        return Phase("Starting tasks", up, len(self.followers))

    def _start_due_tasks(self, enter: Sequence[str]) -> None:
        def start(followers: list[Follower]) -> None:
            for follower in followers:  # In turns, so that they share the node's open shell.
                task, lease = follower.task, self._leases[follower.task.node]
                script = self._policy.environment.script(f"exec {shlex.join(task.argv)}", task.env)
                lease.folder.start(lease.holder, self.number, task, script, enter)
                follower.begin(enter)

        ready = {each.task.name for each in self.followers if each.ready}
        due: dict[str, list[Follower]] = {}
        for each in self._everyone:
            if not each.spawned and ready.issuperset(each.task.after):
                due.setdefault(each.task.node, []).append(each)
        in_parallel(start, due.values())

    def _failure(self) -> Failure | None:
        for lease in self._leases.values():
            if lease.error:
                raise lease.error
        if all(each.succeeded for each in self._mains):
            return None
        failures = [failure for each in self.followers if (failure := each.failure())]
        return min(failures, key=lambda failure: failure.precedence, default=None)

    def _explain_silence(self, seconds: float) -> Failure:
        if late := next((each for each in self.followers if each.task.port and not each.ready), None):
            name = late.task.name
            message = f"{name} did not open its port within {seconds:g} s. If it is just slow, raise --start_timeout."
            return Failure("hang_waiting_for_peer", name, message, late.reader.last_lines)
        silent = sorted((each for each in self._mains if not each.ended), key=lambda each: each.reader.started)
        failure = min((each.reader.explain_silence(seconds) for each in silent), key=lambda each: each.precedence)
        others = [each for each in self.followers if each.task.name != failure.task][:MOST_TASKS_QUOTED]
        last_words = (f"{each.task.name}: {line}" for each in others for line in each.reader.last_lines[-1:])
        return replace(failure, lines=(*failure.lines, *last_words))

    def _stop(self) -> list[LauncherError]:
        """Returns what went wrong on the way, so that no node's trouble keeps the others running."""
        self._stopping = True
        if not all(each.ended for each in self.followers):
            self._report(Phase("Stopping tasks"))

        def stop(lease: Lease) -> LauncherError | None:
            try:
                lease.folder.stop(lease.holder)
                for follower in self._everyone:
                    if follower.folder is lease.folder:
                        follower.join()
                lease.folder.confirm_lease(lease.holder)
            except Interrupted:
                return NodeError(f"{lease.folder.shell.node.name} is out of reach, so its tasks may still run.")
            except LauncherError as error:
                return error
            return None

        return [error for error in in_parallel(stop, self._leases.values()) if error]

    def _full_disks(self) -> str | None:
        """What to tell the user about the nodes whose disks were full while their tasks ran."""
        nodes = {
            follower.task.node: follower.folder.shell.node for follower in self.followers if follower.disk_was_full
        }
        return full_disk_advice(list(nodes.values())) if nodes else None

    def _report_troubles(self, troubles: list[LauncherError]) -> None:
        for message in dict.fromkeys(str(error) for error in troubles if not isinstance(error, JobCancelled)):
            self._report(Alert(message))

    def _display(self, task: Task, *, in_full: bool) -> Callable[[str, LogLevel], None]:
        def show(line: str, level: LogLevel) -> None:
            # What a task says about being stopped is in its log, but is no news.
            if not (self._stopping or task.kind == "sidecar" or level == "noise") and (in_full or level != "normal"):
                self._report(Output(task.name, line))

        return show
