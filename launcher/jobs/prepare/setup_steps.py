"""Shell commands that get nodes ready. They run as tasks, so they outlive connections and leave logs."""

import hashlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from launcher.concurrency import in_parallel
from launcher.events import Note
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.transfer.s3_sync import setup_step_name
from launcher.planning.plans import Plan
from launcher.remote.job_folder import Environment
from launcher.remote.lease import Lease
from launcher.state.job_record import JobRecord
from launcher.types import Failure, Task
from launcher.workloads.base import shell_argv
from launcher.workloads.logs import TailReader, describe_exit


@dataclass(frozen=True, kw_only=True)
class SetupStep:
    name: str
    phase: str
    command: Callable[[Lease], str | None]
    """Returns None for a node that needs nothing."""
    steps: Sequence[str] = ()
    """Commands to run in place of `command`, each in a shell of its own. `command` then only identifies them."""
    environment: Environment
    failure_kind: str = "setup_failed"
    advice: str = ""
    once_for: str | None = None
    """If given, a node skips a command that has succeeded there together with this text."""
    undoes: Sequence[str] = ()
    """The steps that a node must do again after this one."""


class SetupStepLog(TailReader):
    def __init__(self, task: str, kind: str, advice: str) -> None:
        super().__init__(task)
        self._kind = kind
        self._advice = advice

    def explain_exit(self, exit_code: int | None) -> Failure:
        message = f"{self.task} {describe_exit(exit_code)}. {self._advice}"
        return Failure(self._kind, self.task, message, self.last_lines)


def run_setup_step(step: SetupStep, plan: Plan, record: JobRecord, attempt: int, leases: Sequence[Lease]) -> None:
    def due_task(lease: Lease) -> Task | None:
        shell, command = lease.folder.shell, commands[lease]
        argv = shell_argv(step.steps or command, lease.path, str(shell.node.private_address))
        if step.once_for is not None:
            digest = hashlib.sha256(repr([command, step.once_for]).encode()).hexdigest()[:16]
            mark = f"{lease.path}/../../{step.name}-{digest}"
            if shell.check("look for an earlier setup", f"[ ! -f {shlex.quote(mark)} ] || echo done"):
                return None
            undone = " ".join(f'"${{0%/*}}"/{name}-*' for name in step.undoes)
            argv = ("sh", "-c", f'rm -f {undone}; "$@" && : >"$0"', mark, *argv)
        return Task(name=setup_step_name(step.name, shell.node.name), node=shell.node.name, argv=argv, kind="main")

    commands = {lease: command for lease in leases if (command := step.command(lease))}
    by_node = {lease.folder.shell.node.name: lease for lease in leases}
    by_machine: dict[str | None, list[Task]] = {}
    for task in filter(None, in_parallel(due_task, commands, fail_fast=plan.interrupt)):
        by_machine.setdefault(by_node[task.node].folder.shell.node.private_address, []).append(task)

    def reader(task: str) -> SetupStepLog:
        return SetupStepLog(task, step.failure_kind, f"{step.advice} Its log: {record.log_path(attempt, task)}".strip())

    if by_machine:
        plan.report(Note(f"Logs of the {step.name} step: {record.folder}/attempt-{attempt}/{step.name}_*"))
    # Nodes on one machine take turns, as they may install into the same place.
    for wave in zip_longest(*by_machine.values()):
        tasks = list(filter(None, wave))
        policy = TaskPolicy(step.phase, reader, step.environment, stall_timeout=None)
        own = {task.node: by_node[task.node] for task in tasks}
        Attempt(attempt, plan, policy, tasks, own, record).run((), lambda: None, lambda _: False)
