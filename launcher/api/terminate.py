"""Terminate by run, by key name, or by both."""

import os
from collections.abc import Mapping
from typing import Any

from launcher.api.runs import search
from launcher.display.progress import Progress
from launcher.display.summaries import list_nodes
from launcher.errors import SettingsError
from launcher.events import Alert, Listener
from launcher.jobs.cancellation import close_records
from launcher.jobs.rescue import rescue_output
from launcher.jobs.termination import Scope, end_nodes
from launcher.planning.load import locating_values
from launcher.providers.base import Provider
from launcher.types import Node


class Teardown:
    """Creating one finds the nodes; `carry_out` ends them."""

    def __init__(
        self,
        keywords: Mapping[str, Any],
        report: Listener,
        *,
        all_owners: bool,
        include_untagged: bool,
        force: bool = False,
    ) -> None:
        values = locating_values(keywords)
        run, key_name = values.get("run"), keywords.get("key_name")
        if not (run or key_name):
            key_name = os.environ.get("LIMIT_TO_KEY") or values.get("key_name")
        if not (run or key_name):
            raise SettingsError("Say what to terminate: give --run or --key_name, or set LIMIT_TO_KEY or KEY_NAME.")
        self.found = search(keywords, report, run=run, key_name=key_name)
        self._force = force
        self._all_owners = all_owners
        self._include_untagged = include_untagged
        self._report = report
        self._chosen = {
            node.id: place.provider for place in self.found.places for node in self._choose(place.provider, place.nodes)
        }
        self.nodes = [node for node in self.found.nodes if node.id in self._chosen]
        spared = [node for node in self.found.nodes if node.id not in self._chosen]
        if untagged := [node for node in spared if not node.run]:
            why = "Spared, because the launcher did not start them (--include_untagged ends them too)"
            report(Alert(f"{why}:\n{list_nodes(untagged)}"))
        if foreign := [node for node in spared if node.run]:
            why = "Spared, because they have another owner (--owner or --all_owners ends them)"
            report(Alert(f"{why}:\n{list_nodes(foreign)}"))

    def carry_out(self) -> list[Node]:
        """Does all that it can before it raises."""
        ended = []
        for place in self.found.places:
            with self.found.problems.noted():
                ended += self._end(
                    [node for node in self.nodes if self._chosen[node.id] is place.provider], place.provider
                )
        self.found.raise_errors()
        return ended

    def _choose(self, provider: Provider, nodes: list[Node]) -> list[Node]:
        owner = provider.owner
        return [
            node for node in nodes if (self._all_owners or node.owner == owner if node.run else self._include_untagged)
        ]

    def _end(self, nodes: list[Node], provider: Provider) -> list[Node]:
        wanted, key_name = self.found.run, self.found.key_name
        runs = list(filter(None, {None if key_name else wanted, *(node.run for node in nodes)}))
        rescued = [node for node in nodes if not node.run]
        for run in runs:
            rescued += rescue_output(
                provider, self._report, run, [node for node in nodes if node.run == run], force=self._force
            )

        def late_nodes() -> list[Node]:
            listed = self._choose(provider, provider.nodes(run=wanted, key_name=key_name))
            return [node for node in listed if node.run and node.id not in self._chosen]

        scope = Scope(wanted, key_name, None if self._all_owners else provider.owner)
        ended = end_nodes(provider, self._report, rescued, more=late_nodes, scope=scope, force=self._force)
        for run in runs:
            close_records(provider, run, ended_nodes={node.id for node in ended})
        return ended


def terminate(
    *,
    run: str | None = None,
    key_name: str | None = None,
    all_owners: bool = False,
    include_untagged: bool = False,
    dry_run: bool = False,
    force: bool = False,
    **settings: Any,
) -> list[Node]:
    """End the nodes of a run, of a key pair, or of both at once, without asking. Returns them.

    With neither, the key comes from LIMIT_TO_KEY or KEY_NAME. Raises CloudError if any node lives on.
    Output is downloaded first, and a node whose output cannot be is kept, unless `force` is given.
    """
    keywords = {**settings, "run": run, "key_name": key_name}
    report = Progress(quiet=locating_values(keywords).get("quiet", False))
    teardown = Teardown(keywords, report, all_owners=all_owners, include_untagged=include_untagged, force=force)
    if dry_run:
        teardown.found.raise_errors()
        return teardown.nodes
    return teardown.carry_out()
