"""The one way that nodes are ended: by a rollback, by `down`, by a Cluster and by `terminate`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from launcher.core import Node
from launcher.errors import CloudError, Problems
from launcher.events import Note
from launcher.providers.base import Provider
from launcher.records.places import forget_place


class Scope(NamedTuple):
    """Whose leftovers go. None is any."""

    run: str | None
    key_name: str | None
    owner: str | None


def end_nodes(
    provider: Provider, nodes: Sequence[Node], *, more: Callable[[], list[Node]] = list, scope: Scope | None = None
) -> list[Node]:
    """End `nodes`, then all that `more` lists, and remove the leftovers of runs that have none left.

    Does all that it can before it raises. Without a `scope` it tidies the provider's own run, and gives way to
    another launch of it. Returns the nodes.
    """
    run, key_name, owner = scope or (provider.run.run, None, provider.run.owner)
    problems = Problems()
    handled: dict[str, Node] = {}
    while True:
        handled.update((node.id, node) for node in nodes)
        with problems.noted():
            provider.release(nodes)
        with problems.noted():
            for removed in provider.tidy(run=run, key_name=key_name, owner=owner, spare_launches=not scope):
                provider.report(Note(f"Removed {removed}."))
        nodes = []
        # Listed last: a failed listing must not save the known nodes, and very new ones show up late.
        with problems.noted():
            nodes = [node for node in more() if node.id not in handled]
        if not nodes:
            break
    problems.raise_all(CloudError)
    for name in filter(None, {run, *(node.run for node in handled.values())}):
        if not any(node.owner == provider.run.owner for node in provider.nodes(run=name)):
            forget_place(name, provider.place())
    return [node.terminated() for node in handled.values()]


def end_run(provider: Provider, known: Sequence[Node]) -> list[Node]:
    """End all nodes of the provider's run."""
    return end_nodes(provider, known, more=provider.own_nodes)
