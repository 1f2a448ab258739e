"""The one way that nodes are ended: by a rollback, `down`, a sweep, a replacement, a Cluster and `terminate`."""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from launcher.concurrency import in_parallel
from launcher.errors import CloudError, LauncherError, Problems, StorageError, command_hint
from launcher.events import Alert, Listener, Note
from launcher.jobs.cancellation import cancel_run, request_cancel
from launcher.jobs.locations import retire_location
from launcher.jobs.recovery import open_shells, wake_nodes
from launcher.jobs.spend import describe_total, ledger_of
from launcher.jobs.transfer.downloads import shown
from launcher.jobs.transfer.unfetched import marked_jobs, nodes_with_misnamed_output, nodes_with_missing_output
from launcher.providers.base import Provider
from launcher.providers.shared_home import is_location_in_use
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import Node, plural

ANSWER_SECONDS = 20
CONNECT_SECONDS = 60
BOOT_SECONDS = 600
"""How long a stopped node gets to start, and then to answer. A large instance takes minutes."""
BRIEF_CONNECT_SECONDS = 3
"""How long a node is waited for when no output depends on it."""


class Scope(NamedTuple):
    """The runs whose leftovers are removed. None matches any value."""

    run: str | None
    key_name: str | None
    owner: str | None


class Reason(NamedTuple):
    """Why a node is kept."""

    text: str
    misnamed_by: JobResult | None = None
    """The job whose download was not found."""


class NodesKept(StorageError):
    """Some nodes were not ended, because they may hold the only copy of some output."""


def reasons_to_keep(provider: Provider, nodes: Sequence[Node]) -> dict[Node, Reason]:
    """Return the nodes that may hold the only copy of some output, each with the reason. No such node may end."""
    reasons: dict[Node, Reason] = {}
    unknown = []
    for run in filter(None, {node.run for node in nodes}):
        history = [result for _, result in JobRecord.history(run)]
        by_id = {node.id: node for node in nodes if node.run == run and not node.ended}
        for result in history:
            for node_id in nodes_with_misnamed_output(result, history) & by_id.keys():
                paths = ", ".join(map(shown, result.missing_downloads))
                text = f"job {result.job} left nothing at {paths}, so it may have another name"
                reasons[by_id[node_id]] = Reason(text, misnamed_by=result)
        for node, job in _unfetched_output(history, by_id.values()).items():
            if job:
                reasons[node] = Reason(f"the output of job {job} is not all downloaded")
            elif node not in reasons:
                unknown.append(node)
    answers = in_parallel(lambda node: _ask(provider, node), unknown)
    reasons.update((node, Reason(answer)) for node, answer in zip(unknown, answers, strict=True) if answer)
    gone = _terminated_since(provider, list(reasons))
    return {node: reason for node, reason in reasons.items() if node.id not in gone}


def _unfetched_output(history: Sequence[JobResult], nodes: Iterable[Node]) -> dict[Node, str | None]:
    """Return the nodes that may have output to fetch, each with its job, or None if that has no record here."""
    known = {None, *(result.job for result in history)}
    jobs = {node_id: result.job for result in history for node_id in nodes_with_missing_output(result)}
    return {node: jobs.get(node.id) for node in nodes if node.id in jobs or node.job not in known}


def _terminated_since(provider: Provider, nodes: Sequence[Node]) -> set[str]:
    """Return the ids of those that have gone with their disks. A listing alone may lack a node that is new."""
    with suppress(LauncherError):
        if nodes and (losses := provider.losses(nodes)):
            listed = [node for run in {node.run for node in nodes} for node in provider.nodes(run=run)]
            return losses.keys() - {node.id for node in listed if not node.ended}
    return set()


def _ask(provider: Provider, node: Node) -> str | None:
    """Return why a node must be kept whose job this computer has no record of."""
    if node.state == "running":
        with suppress(LauncherError, TimeoutError), closing(provider.shell(node)) as shell:
            (jobs,) = in_parallel(marked_jobs, [shell], timeout=ANSWER_SECONDS)
            return f"the output of job {jobs[-1]} is not all downloaded" if jobs else None
    return f"it cannot be asked whether the output of job {node.job} was downloaded"


def rescue_output(provider: Provider, report: Listener, run: str, nodes: Sequence[Node], *, force: bool) -> list[Node]:
    """Cancel the job of nodes that are about to end, download what only they have, and return them as they then are.

    It raises nothing: `end_nodes` keeps those that it could not clear. If forced, it only marks the job as cancelled.
    """
    by_id = {node.id: node for node in nodes}
    try:
        requested = request_cancel(provider, report, run)
        if force:
            # The mark keeps a supervisor on another computer from taking the end for a loss, and replacing the nodes.
            with suppress(LauncherError, TimeoutError), open_shells(provider, nodes) as shells:
                in_parallel(lambda shell: JobFolder(shell, "").cancel_current(), shells, timeout=BRIEF_CONNECT_SECONDS)
            return list(nodes)
        at_risk = _unfetched_output([result for _, result in JobRecord.history(run)], nodes)
        stopped = [node for node in at_risk if node.asleep]
        try:
            woken = wake_nodes(provider, report, stopped, "to download output. --force skips this.")
            by_id.update((node.id, node) for node in woken)
        except LauncherError as error:
            report(Alert(str(error)))
        with open_shells(provider, list(by_id.values())) as shells:
            seconds = BOOT_SECONDS if stopped else CONNECT_SECONDS
            answering = _connect(shells, report, run, seconds if at_risk else None)
            for job in cancel_run(provider, report, run, answering, requested):
                report(Note(f"Cancelled job {job}."))
    except Exception as error:  # Not even a bug in this may keep the other nodes billing.
        report(Alert(f"The last output of run {run} could not be fetched. {error}"))
    return list(by_id.values())


def _connect(shells: Sequence[Shell], report: Listener, run: str, seconds: float | None) -> list[Shell]:
    """Return the shells that connect in time. Without `seconds`, no output depends on them."""
    answering: list[Shell] = []

    def connect(shell: Shell) -> None:
        shell.connect()
        answering.append(shell)

    try:
        in_parallel(connect, shells, timeout=seconds or BRIEF_CONNECT_SECONDS)
    except (LauncherError, TimeoutError) as error:
        if seconds:
            report(Alert(str(error) or f"A node of run {run} did not answer within {seconds} s."))
    return list(answering)  # A copy, because a late one may still connect.


def end_nodes(
    provider: Provider,
    report: Listener,
    nodes: Sequence[Node],
    *,
    more: Callable[[], list[Node]] = list,
    scope: Scope | None = None,
    force: bool = False,
) -> list[Node]:
    """End `nodes`, then all that `more` lists, remove the leftovers of runs that have none left, and return them.

    Unless forced, it keeps those that hold the only copy of some output, and raises NodesKept. It does all that it
    can before it raises. Without a `scope` it tidies the provider's own run, and gives way to another launch of it.
    """
    run, key_name, owner = scope or (provider.run, None, provider.owner)
    problems = Problems()
    handled: dict[str, Node] = {}
    kept: dict[Node, Reason] = {}
    while True:
        handled.update((node.id, node) for node in nodes)
        if not force:
            kept.update(reasons_to_keep(provider, nodes))
        with problems.noted():
            _release(provider, [node for node in nodes if node not in kept])
        with problems.noted():
            for removed in provider.remove_leftovers(run=run, key_name=key_name, owner=owner, spare_launches=not scope):
                report(Note(f"Removed {removed}."))
        nodes = []
        # Listed last: a failed listing must not save the known nodes, and very new ones show up late.
        with problems.noted():
            nodes = [node for node in more() if node.id not in handled]
        if not nodes:
            break
    if kept:
        problems.append(NodesKept(_explain(kept, ended=0 if problems else len(handled) - len(kept))))
    problems.raise_all(CloudError)
    for name in filter(None, {run, *(node.run for node in handled.values())}):
        if not is_location_in_use(provider, name):
            retire_location(provider, name)
            if ledger := ledger_of(provider, name):
                ledger.close()
    return [node.terminated() for node in handled.values()]


def end_for_replacement(provider: Provider, nodes: Sequence[Node]) -> None:
    """End nodes of a run that goes on, or none if one must be kept. Their replacements need the run's leftovers."""
    if kept := reasons_to_keep(provider, nodes):
        raise NodesKept(_explain(kept, ended=0))
    _release(provider, nodes)


def _release(provider: Provider, nodes: Sequence[Node]) -> None:
    requested = time.time()  # Billing stops then, although a node may take minutes to shut down.
    provider.release(nodes)
    for run in filter(None, {node.run for node in nodes}):
        if ledger := ledger_of(provider, run):
            ledger.note_ended([node for node in nodes if node.run == run], requested)


def end_run(provider: Provider, report: Listener, known: Sequence[Node], *, force: bool = False) -> list[Node]:
    """End all nodes of the provider's run."""
    return end_nodes(provider, report, known, more=provider.own_nodes, force=force)


def describe_ending(provider: Provider, ended: Sequence[Node]) -> str:
    """Say how many nodes of the provider's run were ended, and what the run has cost."""
    return f"Terminated {plural(len(ended), 'node')}. {describe_total(provider, provider.run) or ''}".rstrip()


def how_to_find_output(result: JobResult) -> str:
    """Return advice for a job whose download was not found."""
    workers = sum(node["name"].startswith("worker/") for node in result.nodes)
    size = f"--num_workers={workers} --num_ps={len(result.nodes) - workers}"
    return (
        f"Look for it with {command_hint('ssh', str(result.run))}. To fetch it, launch again on the same nodes "
        f"(--run={result.run} {size}) with --command=true and the right --download."
    )


def _explain(kept: dict[Node, Reason], ended: int) -> str:
    were = "was kept, because it" if len(kept) == 1 else "were kept, because they"
    lines = [f"Terminated {plural(ended, 'node')}."] if ended else []
    lines.append(f"{plural(len(kept), 'node')} {were} may hold the only copy of some output:")
    lines += [f"  {node.name} ({node.id}, {node.state}): {reason.text}" for node, reason in kept.items()]
    for run in sorted({str(node.run) for node in kept}):
        jobs = [reason.misnamed_by for node, reason in kept.items() if node.run == run]
        lines += dict.fromkeys(how_to_find_output(job) for job in jobs if job)
        if None in jobs:
            lines.append(f"To fetch it, starting stopped nodes if need be: {command_hint('attach', run)}")
        lines.append(f"To give it up and end the nodes: {command_hint('terminate', f'--run={run}', '--force')}")
    return "\n".join(lines)
