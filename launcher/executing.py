"""A user's command on a run's nodes, outside any job."""

import shlex
from dataclasses import dataclass

from launcher.core import split_name
from launcher.errors import CloudError
from launcher.jobs.salvage import open_shells
from launcher.providers.base import Provider
from launcher.waiting import in_parallel

IN_USE = "sh -c 'while kill -0 $1; do sleep 1; done' launcher-user-'command' $$ >/dev/null 2>&1 &"
"""A process for the idle switch to see while a command runs. The quotes keep the name off the shell's own line."""


@dataclass(frozen=True)
class CommandOutput:
    node: str
    exit_code: int
    output: str
    """Standard output and standard error together."""


def run_everywhere(provider: Provider, command: str) -> list[CommandOutput]:
    nodes = sorted(provider.own_nodes(), key=lambda node: split_name(node.name))
    with open_shells(provider, nodes) as shells:
        if not shells:
            raise CloudError(f"Run {provider.run.run} has no running nodes {provider.where}. Call up() first.")
        # In a subshell, so that death by a signal comes back as an exit code.
        script = f"{IN_USE} exec 2>&1; (eval {shlex.quote(command)}); exit $?"
        done = in_parallel(lambda shell: shell.run(script), shells)
    return [
        CommandOutput(shell.node.name, each.exit_code, each.stdout.decode(errors="replace"))
        for shell, each in zip(shells, done, strict=True)
    ]
