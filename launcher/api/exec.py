"""`exec` and `ssh`: a user's command on a run's nodes, outside any job."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from launcher.api.search import search
from launcher.concurrency import Interrupt, in_parallel, try_all
from launcher.errors import CloudError, Problems, SettingsError, command_hint
from launcher.events import Listener
from launcher.jobs.recovery import open_shells
from launcher.providers.base import Provider
from launcher.remote.user_command import UserCommand
from launcher.settings.sources import did_you_mean
from launcher.types import Node, split_name

Value = TypeVar("Value")
STOP_SECONDS = 10


@dataclass(frozen=True)
class CommandOutput:
    node: str
    exit_code: int
    output: str
    """Standard output and standard error together."""


def find_nodes(
    run: str, name: str | None, keywords: Mapping[str, Any], report: Listener
) -> tuple[Provider, list[Node]]:
    """Return the run's node of that name, or all its nodes, in whatever state."""
    found = search(keywords, report, run=run)
    if not (listing := found.choose_listing()):
        found.raise_errors()
        raise found.no_such_run()
    nodes = _by_name(listing.own_nodes)
    if name is not None and name not in nodes:
        raise SettingsError(
            f"Run {run} has no node {name}.{did_you_mean(name, nodes)} It has {', '.join(nodes)}.\n"
            f"A command goes after --, as in: {command_hint('ssh', run, '--', 'uptime')}"
        )
    return listing.provider, [node for node in nodes.values() if name in (None, node.name)]


def not_running(nodes: Sequence[Node]) -> CloudError | None:
    """Return the error to raise if some of these nodes take no commands."""
    if not (others := [node for node in nodes if node.state != "running"]):
        return None
    states = ", ".join(f"{node.name} is {node.state}" for node in others)
    run = str(others[0].run)
    advice = f"Try again when this shows it running: {command_hint('status', run)}"
    if any(node.asleep for node in others):
        advice = f"A launch with --run={run} starts stopped nodes again."
    return CloudError(f"Nothing can run there: {states}.\n{advice}")


def run_on(provider: Provider, nodes: Sequence[Node], command: str, run: Callable[[UserCommand], Value]) -> list[Value]:
    """Have `run` carry out the command on each running node. If one fails the others go on; Ctrl-C stops all."""
    problems = Problems()
    with open_shells(provider, nodes) as shells:
        commands = [UserCommand(shell, command) for shell in shells]
        try:
            outcomes = try_all(run, commands, problems, fail_fast=Interrupt())
        except BaseException:
            with suppress(TimeoutError):  # An unreachable node stops it once it notices the lost connection.
                in_parallel(UserCommand.stop, commands, timeout=STOP_SECONDS)
            raise
    problems.raise_all()
    return [outcome for outcome in outcomes if outcome is not None]


def capture(command: UserCommand, stdin: Iterable[bytes] = ()) -> CommandOutput:
    output = bytearray()
    exit_code = command.run(stdin, output.extend, None)
    return CommandOutput(command.shell.node.name, exit_code, output.decode(errors="replace"))


def run_everywhere(provider: Provider, command: str) -> list[CommandOutput]:
    if outputs := run_on(provider, list(_by_name(provider.own_nodes()).values()), command, capture):
        return outputs
    raise CloudError(f"Run {provider.run} has no running nodes {provider.location()}. Call up() first.")


def _by_name(nodes: Sequence[Node]) -> dict[str, Node]:
    """Return the nodes in order. A name that has moved to another machine means the newer node."""
    return {node.name: node for node in sorted(nodes, key=lambda node: (split_name(node.name), node.launched))}
