"""A job's folder on one node, through job_folder.sh. Tasks there outlive any connection."""

import gzip
import json
import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from launcher.concurrency import in_parallel
from launcher.errors import JobCancelled, NodeError, NodeLost, TakenOver, command_hint
from launcher.remote import files
from launcher.remote.container import Container
from launcher.remote.shell import Completed, Shell, Sink, Stream, despite_drops
from launcher.types import Node, Task, short_digest

RECORD, OUTCOME = "job.json", "outcome.json"
Spared = Literal["nothing", "work", "any"]
"""What keeps a node from being leased, besides another lease: an earlier job's live main task, or any earlier job."""


@dataclass(frozen=True)
class Environment:
    """Where a node's tasks start, and how its Python is found; see environment.sh."""

    python: str | None
    activate: str | None
    folder: str = "."
    secrets: Sequence[tuple[str, str]] = field(default=(), repr=False)
    may_be_missing: bool = False
    """Whether to go on without the environment, for a script that may be the one to create it."""
    container: Container | None = None
    """The image of some or all tasks, which has a Python of its own."""

    def script(self, command: str, variables: Mapping[str, str]) -> str:
        """Return a script that runs `command`, which may use $job_python, in this environment on the node itself."""
        given = {
            "python": self.python or "",
            "activate": self.activate or "",
            "folder": self.folder,
            "may_be_missing": "yes" if self.may_be_missing else "",
            "has_secrets": "yes" if self.secrets else "",
        }
        lines = [f"job_{name}={shlex.quote(value)}" for name, value in given.items()]
        lines.append(files.script("environment.sh"))
        lines += [f"export {name}={shlex.quote(value)}" for name, value in [*self.secrets, *variables.items()]]
        return "\n".join([*lines, command]) + "\n"

    def task_script(self, task: Task, shell: Shell, job_path: str, *, has_hook: bool = False) -> str:
        """Return the script that runs the task, in its container if it has one. See payload/site_hook.py."""
        command = f"exec {shlex.join(task.argv)}"
        if has_hook:
            hook = shlex.quote(f"{job_path}/hook")
            path = f'if [ -n "${{PYTHONPATH:-}}" ]; then PYTHONPATH={hook}:$PYTHONPATH; else PYTHONPATH={hook}/.; fi'
            command = f"{path}\nexport PYTHONPATH\n{command}"
        environment = replace(self, secrets=(*self.secrets, *task.secrets.items()))
        if not (self.container and task.name in self.container.tasks):
            return environment.script(command, task.env)
        # An engine would mix up the order of the two streams.
        script = environment.container_script(f"exec 2>&1\n{command}", task.env, shell, job_path)
        return f'rm -f "$0" # It may have secrets.\n{script}'

    def container_script(self, command: str, variables: Mapping[str, str], shell: Shell, job_path: str) -> str:
        """Return a script that runs `command` in this environment in a container."""
        assert self.container
        inside = replace(self, python=self.container.python, activate=self.container.activate)
        inner = inside.script(f'export CUDA_VISIBLE_DEVICES="$job_gpus"\n{command}', variables)
        gpus = {**dict(self.secrets), **variables}.get("CUDA_VISIBLE_DEVICES")
        return self.container.script(shell, job_path, inner, gpus)


class TaskState(NamedTuple):
    state: str
    """running, stopped, vanished, or the exit code."""
    log_size: int
    last_active: int
    """A Unix time, by the node's clock."""


class TaskStatus(NamedTuple):
    state: str
    """waiting, running, stopped, vanished, unstarted, or the exit code."""
    disk_was_full: bool
    log_is_cut: bool
    """Whether the full disk cost the log some lines."""


class TaskStart(NamedTuple):
    """A task as a node needs it."""

    task: Task
    script: str
    enter: Sequence[str] = ()
    """A command prefix that leads into the task's network."""
    waits: bool = False
    """Whether it is a sidecar that starts only at `wake`. Its script lies on the disk, so it must have no secrets."""

    def shell_call(self, attempt: int) -> str:
        """Return the call of tasks.sh that starts it, or leaves it waiting."""
        task = self.task
        mark = "aside" if task.kind == "sidecar" else task.kind  # The name of this file is a stored format.
        details = [_key(attempt, task.name), mark, str(task.port or ""), task.progress or "", self.script]
        return shlex.join(["write_task", *details] if self.waits else ["start_task", *details, " ".join(self.enter)])


class Opening:
    """What each node stores before the tasks of an attempt start: the job's record, and some empty files."""

    def __init__(self, record: str, marks: Sequence[str]) -> None:
        text = f"record={shlex.quote(record)} marks={shlex.quote(' '.join(marks))}\n"
        self.request = gzip.compress(os.fsencode(text))


@cache
def control_script() -> str:
    return "".join(map(files.script, ["disk.sh", "processes.sh", "tasks.sh", "job_folder.sh"]))


@cache
def _control_digest() -> str:
    return short_digest(control_script(), 8)


def node_folder(node: Node) -> str:
    """Return the node's folder. It is named by id, so that a machine booted from this one's disk inherits no jobs."""
    return f".launcher-node/v1/{node.id}"


class JobFolder:
    def __init__(self, shell: Shell, job: str) -> None:
        self.shell = shell
        self.job = job
        self.path = f"{node_folder(shell.node)}/jobs/{job}"
        # Named by content, so that two releases of the launcher can share a node.
        self._control = f"{node_folder(shell.node)}/control-{_control_digest()}.sh"

    def open_lease(self, holder: str, spared: Spared, programs: bytes) -> Stream:
        """Ask for the lease. With it, the job's folder gets the files in `programs`, a gzipped tar archive."""
        stream = self.shell.stream(self._command("hold", holder, spared, str(len(programs)), first=True))
        stream.write(programs)
        return stream

    def check_lease_state(self, answer: str) -> None:
        """Raise unless the node says that the job is ours to run."""
        if answer == "cancelled":
            raise JobCancelled
        if answer != "held":
            raise TakenOver(
                f"Another launcher took over {self.shell.node.name} while this one was out of touch.\n"
                f"For the rest of the logs and the result: {command_hint('attach', str(self.shell.node.run))}"
            )

    def run(self, script: str) -> Completed:
        """Run a script to its end. It travels as input, never on a command line."""
        return despite_drops(lambda: self.shell.run(self._command("run"), script.encode()))

    def start(self, holder: str, attempt: int, tasks: Sequence[TaskStart], opening: Opening | None = None) -> None:
        """Start detached tasks, all in one round trip."""
        folders = " ".join(_key(attempt, start.task.name) for start in tasks)
        steps = " &&\n".join([*(start.shell_call(attempt) for start in tasks), ":"])
        request = gzip.compress(os.fsencode(f"folders={shlex.quote(folders)}\nstart_tasks() {{ {steps}; }}"))
        names = [start.task.name for start in tasks if start.task.kind != "sidecar"]
        doing = f"start {', '.join(names) or 'the job'}"
        # gzip reads on from one compressed part to the next, so that all nodes can share the first.
        request = (opening.request if opening else b"") + request
        answer = self.shell.check(doing, self._command("start", holder), request)
        self.check_lease_state(answer.decode().strip())

    def wake(self, attempt: int, enter: Sequence[str]) -> None:
        """Start the sidecars that wait, in the network that `enter` leads into, unless the job has been stopped."""
        self.shell.check("start the sidecars", self._command("wake", f"attempt-{attempt}", enter=enter))

    def await_port(self, attempt: int, task: Task, enter: Sequence[str]) -> bool:
        """Return whether the task's port answered before the task ended."""
        address = (str(self.shell.node.private_address), str(task.port))
        command = self._command("await_port", _key(attempt, task.name), *address, enter=enter)
        return despite_drops(lambda: self.shell.run(command), tries=None).exit_code == 0

    def follow_log(self, attempt: int, task: str, offset: int) -> Stream:
        """Stream the log from `offset` on, until about when the task ends. `read_rest` has the last bytes."""
        return self.shell.stream(self._command("follow", _key(attempt, task), str(offset)))

    def read_rest(self, attempt: int, task: str, offset: int, sink: Sink) -> TaskStatus:
        """Pass on the log from `offset`, and return the task's status from just before."""
        done = self.shell.run(self._command("rest", _key(attempt, task), str(offset)), sink=sink)
        if done.exit_code:
            self.shell.connect()  # A node that is gone is the better explanation.
            raise self.shell.failed(f"read the log of {task}", done.exit_code, done.stderr)
        disk, state = done.stderr.split()[-2:]
        return TaskStatus(state, disk_was_full=disk != "fine", log_is_cut=disk == "cut")

    def tasks(self) -> dict[tuple[int, str], TaskState]:
        """Return the tasks that were started here, by attempt and name."""
        listing = self._check("list the tasks", "tasks", first=True)
        # Matched strictly, because these names become local paths.
        rows = re.findall(r"(?m)^attempt-(\d+)/(\w+/\d+) (\w+) +(\d+) (\d+)$", listing)
        return {(int(number), name): TaskState(state, int(size), int(at)) for number, name, state, size, at in rows}

    def describe(self) -> tuple[str, str]:
        """Return the job's RECORD and OUTCOME, each empty if it is missing. A job without a name means the latest."""
        record, _, outcome = self._check("read the job's record", "describe", first=True).partition("\n")
        return record, outcome.strip()

    def dump_stacks(self, verb: str, attempt: int, *arguments: str) -> Any:
        """Return the answer of payload/dump_stacks.py."""
        words = [self.path, verb, f"{self.path}/attempt-{attempt}", *arguments]
        command = shlex.join(["sh", "-c", files.script("dump_stacks.sh"), "sh", *words])
        done = despite_drops(lambda: self.shell.run(command))
        with suppress(ValueError):
            return json.loads(done.stdout)
        raise NodeError(done.stderr.strip().rpartition("\n")[2] or f"its node answered with code {done.exit_code}")

    def publish(self, name: str, compressed: bytes) -> None:
        """Replace RECORD or OUTCOME."""
        self.shell.check("write the job's record", self._command("publish", name), compressed)

    def watch(self) -> bool:
        """Return whether the job is supervised. If so, its supervisor's `await_watcher` waits a while for `unwatch`."""
        return bool(self._check("check the lease", "watch"))

    def unwatch(self) -> None:
        self._check("stop watching", "unwatch")

    def await_watcher(self) -> None:
        self._check("wait for whoever watches", "await_watcher")

    def stop(self, *holder: str) -> str:
        """End every process of the job, and return the holder's lease state. If it is superseded, raise instead."""
        if (state := self._check("stop the job", "stop", *holder)) == "superseded":
            self.check_lease_state(state)
        return state

    def await_release(self) -> None:
        self._check("wait for the job's supervisor", "await_release")

    def cancel_current(self) -> "JobFolder | None":
        """Mark whichever job runs on the node, so that no supervisor starts it again; return its folder."""
        job = self._check("cancel the job", "cancel", first=True)
        return JobFolder(self.shell, job) if job else None

    def _check(self, doing: str, verb: str, *arguments: str, first: bool = False) -> str:
        return self.shell.check(doing, self._command(verb, *arguments, first=first)).decode().strip()

    def _command(self, verb: str, *arguments: str, enter: Sequence[str] = (), first: bool = False) -> str:
        """Return the command for a verb. One that may be the `first` on its node installs the script."""
        words = [*enter, "sh", self._control, verb, self.job, *arguments]
        if first:
            words = ["sh", "-c", files.script("install.sh"), self._control, control_script(), *words]
        return shlex.join(["exec", *words])


def cancel_jobs(shells: Sequence[Shell]) -> set[str]:
    """End whatever runs on the nodes, and return the jobs' names. If one node fails, the others are still cleared."""
    marked: list[JobFolder] = []

    def mark(shell: Shell) -> None:
        if folder := JobFolder(shell, "").cancel_current():
            marked.append(folder)

    def unless_lost(step: Callable[[JobFolder], object], folder: JobFolder) -> None:
        with suppress(NodeLost):  # Once it has seen the mark, the job's supervisor may carry out `down`.
            step(folder)

    try:
        # All marks come first, so that a supervisor never takes a stopped task for a failure to retry.
        in_parallel(mark, shells)
    finally:
        in_parallel(partial(unless_lost, JobFolder.stop), marked)
    in_parallel(partial(unless_lost, JobFolder.await_release), marked)
    return {folder.job for folder in marked}


def _key(attempt: int, task: str) -> str:
    return f"attempt-{attempt}/{task}"
