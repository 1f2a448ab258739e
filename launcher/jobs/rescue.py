"""Before nodes are ended on request: cancel their job, and download what exists only there."""

from collections.abc import Sequence
from contextlib import suppress

from launcher.concurrency import in_parallel
from launcher.errors import LauncherError
from launcher.events import Alert, Listener, Note
from launcher.jobs.cancellation import cancel_run, request_cancel
from launcher.jobs.recovery import open_shells
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.providers.base import Provider
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.types import Node, plural

COURTESY_SECONDS = 3
CONNECT_SECONDS = 60


def rescue_output(provider: Provider, report: Listener, run: str, nodes: Sequence[Node], *, force: bool) -> list[Node]:
    """Return the nodes as they are afterwards. It raises nothing: `end_nodes` keeps those that it could not clear.

    If forced, it only tells the job's supervisor that the end is meant.
    """
    by_id = {node.id: node for node in nodes}
    answering: list[Shell] = []

    def connect(shell: Shell) -> None:
        shell.connect()
        answering.append(shell)

    try:
        requested = request_cancel(provider, report, run)
        if force:
            _mark_cancelled(provider, nodes)
            return list(nodes)
        at_stake = _at_stake(run, nodes)
        by_id.update((node.id, node) for node in _wake(provider, report, [node for node in at_stake if node.asleep]))
        with open_shells(provider, list(by_id.values())) as shells:
            seconds = CONNECT_SECONDS if at_stake else COURTESY_SECONDS
            try:
                in_parallel(connect, shells, timeout=seconds)
            except (LauncherError, TimeoutError) as error:
                if at_stake:
                    report(Alert(str(error) or f"A node of run {run} did not answer within {seconds} s."))
            for job in cancel_run(provider, report, run, list(answering), requested):
                report(Note(f"Cancelled job {job}."))
    except Exception as error:  # Not even a bug in this may keep the other nodes billing.
        report(Alert(f"The last output of run {run} could not be fetched. {error}"))
    return list(by_id.values())


def _at_stake(run: str, nodes: Sequence[Node]) -> list[Node]:
    history = [result for _, result in JobRecord.history(run)]
    known = {None, *(result.job for result in history)}
    ids = {node_id for result in history for node_id in nodes_with_missing_output(result)}
    return [node for node in nodes if node.id in ids or node.job not in known]


def _wake(provider: Provider, report: Listener, nodes: Sequence[Node]) -> list[Node]:
    if not nodes:
        return []
    report(Alert(f"Starting {plural(len(nodes), 'stopped node')} to download output. --force skips this."))
    try:
        return provider.wake(nodes)
    except LauncherError as error:
        report(Alert(str(error)))
        return []


def _mark_cancelled(provider: Provider, nodes: Sequence[Node]) -> None:
    """A supervisor on another computer would otherwise take the end for a loss, and replace the nodes."""
    with suppress(LauncherError, TimeoutError), open_shells(provider, nodes) as shells:
        in_parallel(lambda shell: JobFolder(shell, "").cancel_current(), shells, timeout=COURTESY_SECONDS)
