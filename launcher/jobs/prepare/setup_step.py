"""One step of getting the nodes ready."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from launcher.bundled import recipe_of
from launcher.jobs.transfer.s3_sync import setup_step_name
from launcher.remote.job_folder import Environment
from launcher.remote.lease import Lease
from launcher.types import Task, short_digest
from launcher.workloads.base import shell_argv


class SetupStep(NamedTuple):
    """A shell command that gets nodes ready. It runs as a task, so it outlives connections and leaves a log."""

    name: str
    phase: str
    command: Callable[[Lease], str | None]
    """Returns None for a node that needs nothing."""
    environment: Environment
    steps: Sequence[str] = ()
    """Commands to run in place of `command`, each in a shell of its own. `command` then only identifies them."""
    failure_kind: str = "setup_failed"
    advice: str = ""
    once_for: str | None = None
    """If given, a node skips a command that has succeeded there together with this text."""
    undoes: Sequence[str] = ()
    """The steps that a node must do again after this one."""
    variables: Callable[[str], Mapping[str, str]] = lambda node: {}
    """Given a node's name, returns the variables of its task."""

    def due_task(self, lease: Lease) -> Task | None:
        """Return the step's task on that node, unless the node needs nothing or has done it before."""
        shell, command = lease.folder.shell, self.command(lease)
        if not command:
            return None
        argv = shell_argv(self.steps or command, lease.path, str(shell.node.private_address))
        if self.once_for is not None:
            digest = short_digest(repr([recipe_of(command), self.once_for]), 16)
            mark = f"{lease.path}/../../{self.name}-{digest}"
            if shell.check("look for an earlier setup", f"[ ! -f {shlex.quote(mark)} ] || echo done"):
                return None
            undone = " ".join(f'"${{0%/*}}"/{name}-*' for name in self.undoes)
            argv = ("sh", "-c", f'rm -f {undone}; "$@" && : >"$0"', mark, *argv)
        node = shell.node.name
        return Task(name=setup_step_name(self.name, node), node=node, argv=argv, kind="main", env=self.variables(node))
