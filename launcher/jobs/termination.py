"""The one way that nodes are ended: by a rollback, by `down`, by a sweep, by a Cluster and by `terminate`."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from launcher.concurrency import in_parallel
from launcher.errors import CloudError, LauncherError, Problems, StorageError, command_hint
from launcher.events import Listener, Note
from launcher.jobs.transfer.downloads import shown
from launcher.jobs.transfer.unfetched import marked_jobs, nodes_with_misnamed_output, nodes_with_missing_output
from launcher.providers.base import Provider
from launcher.providers.shared_home import is_location_in_use
from launcher.state.job_record import JobRecord
from launcher.state.locations import forget_location
from launcher.state.result import JobResult
from launcher.types import Node, plural

ANSWER_SECONDS = 20


class Scope(NamedTuple):
    """Whose leftovers go. None is any."""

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
    reasons, unknown = {}, []
    for run in filter(None, {node.run for node in nodes}):
        history = [result for _, result in JobRecord.history(run)]
        known = {None, *(result.job for result in history)}
        by_id = {node.id: node for node in nodes if node.run == run and not node.ended}
        for result in history:
            for node_id in nodes_with_misnamed_output(result, history) & by_id.keys():
                paths = ", ".join(map(shown, result.missing_downloads))
                text = f"job {result.job} left nothing at {paths}, so it may have another name"
                reasons[by_id[node_id]] = Reason(text, misnamed_by=result)
            for node_id in nodes_with_missing_output(result) & by_id.keys():
                reasons[by_id[node_id]] = Reason(f"the output of job {result.job} is not all downloaded")
        unknown += [node for node in by_id.values() if node.job not in known and node not in reasons]
    answers = in_parallel(lambda node: _ask(provider, node), unknown)
    reasons.update((node, Reason(answer)) for node, answer in zip(unknown, answers, strict=True) if answer)
    gone = _terminated_since(provider, list(reasons))
    return {node: reason for node, reason in reasons.items() if node.id not in gone}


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


def end_nodes(
    provider: Provider,
    report: Listener,
    nodes: Sequence[Node],
    *,
    more: Callable[[], list[Node]] = list,
    scope: Scope | None = None,
    force: bool = False,
) -> list[Node]:
    """End `nodes`, then all that `more` lists, and remove the leftovers of runs that have none left.

    Unless forced, it keeps those that hold the only copy of some output, and raises NodesKept. It does all that it
    can before it raises. Without a `scope` it tidies the provider's own run, and gives way to another launch of it.
    Returns the nodes.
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
            provider.release([node for node in nodes if node not in kept])
        with problems.noted():
            for removed in provider.tidy(run=run, key_name=key_name, owner=owner, spare_launches=not scope):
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
            forget_location(name, provider.location())
    return [node.terminated() for node in handled.values()]


def end_run(provider: Provider, report: Listener, known: Sequence[Node], *, force: bool = False) -> list[Node]:
    """End all nodes of the provider's run."""
    return end_nodes(provider, report, known, more=provider.own_nodes, force=force)


def how_to_find_output(result: JobResult) -> str:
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
