"""Run setup steps as tasks, each node's on its own."""

import threading
from collections.abc import Callable
from dataclasses import replace

from launcher.events import Event, Note, Phase
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.prepare.pipeline import Halt
from launcher.jobs.prepare.setup_step import SetupStep
from launcher.planning.plans import Plan
from launcher.remote.lease import Lease
from launcher.state.job_record import JobRecord
from launcher.types import Failure
from launcher.workloads.logs import LogLevel, TailReader, describe_exit


class StepTasks:
    """The tasks' logs go into the folder of `attempt`. Once `halt` is set, each task is stopped and none starts."""

    def __init__(self, plan: Plan, record: JobRecord, attempt: int, halt: Halt) -> None:
        def report(event: Event) -> None:
            if not isinstance(event, Phase):  # One node's phase is not the launch's.
                plan.report(event)

        self._plan = replace(plan, report=report, interrupt=halt)
        self._record = record
        self._attempt = attempt
        self._running = 0
        self._changed = threading.Condition()

    def run(self, step: SetupStep, lease: Lease, announce: Callable[[str], bool]) -> None:
        """Run the step if the node needs it. `announce` takes its phase, and returns whether this node is the first."""
        record, attempt = self._record, self._attempt
        if not (task := step.due_task(lease)):
            return
        if is_first := announce(step.phase):
            self._plan.report(Note(f"Logs of the {step.name} step: {record.folder}/attempt-{attempt}/{step.name}_*"))

        class StepLog(TailReader):
            def feed(self, line: str) -> LogLevel:
                level = super().feed(line)
                return level if is_first or level != "normal" else "noise"

            def explain_exit(self, exit_code: int | None) -> Failure:
                advice = f"{step.advice} Its log: {record.log_path(attempt, self.task)}".strip()
                message = f"{self.task} {describe_exit(exit_code)}. {advice}"
                return Failure(step.failure_kind, self.task, message, self.last_lines)

        policy = TaskPolicy(step.phase, StepLog, step.environment, has_ranks=False)
        with self._changed:
            self._plan.interrupt.check()
            self._running += 1
        try:
            Attempt(attempt, self._plan, policy, [task], {task.node: lease}, record).run(lambda: None, lambda _: False)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def stop(self, seconds: float | None = None) -> None:
        """Halt, and wait until the tasks have been stopped and their logs fetched."""
        with self._changed:
            self._plan.interrupt.set()
            self._changed.wait_for(lambda: not self._running, seconds)
