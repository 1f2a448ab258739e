"""Terminate by run, by key name, or by both."""

import os
from collections.abc import Mapping
from typing import Any

from launcher.core import Node
from launcher.errors import LauncherError, SettingsError, command_hint
from launcher.events import Alert, Listener, Note
from launcher.jobs.ending import Scope, end_nodes
from launcher.jobs.salvage import cancel_run, nodes_with_missing_output, open_shells, request_cancel
from launcher.providers.base import Provider
from launcher.records.job_record import JobRecord
from launcher.reports.progress import Progress
from launcher.reports.summaries import list_nodes
from launcher.runs import survey
from launcher.settings.load import locating_values
from launcher.waiting import in_parallel

COURTESY_SECONDS = 3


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
        self.found = survey(keywords, report, run=run, key_name=key_name)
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
        for name in sorted({node.run for node in self.nodes if node.run and node.asleep}):
            if _has_missing_output(name, [node for node in self.nodes if node.asleep]):
                hint = command_hint("attach", name)
                report(
                    Alert(f"Stopped nodes of run {name} hold output that was never fetched. To fetch it first: {hint}")
                )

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
        owner = provider.run.owner
        return [
            node for node in nodes if (self._all_owners or node.owner == owner if node.run else self._include_untagged)
        ]

    def _end(self, nodes: list[Node], provider: Provider) -> list[Node]:
        wanted, key_name = self.found.run, self.found.key_name
        for run in filter(None, {None if key_name else wanted, *(node.run for node in nodes)}):
            try:
                self._cancel_job(run, [node for node in nodes if node.run == run], provider)
            except Exception as error:  # Not even a bug in that may keep nodes billing.
                self._report(Alert(f"The last output of run {run} could not be fetched. {error}"))

        def late_nodes() -> list[Node]:
            listed = self._choose(provider, provider.nodes(run=wanted, key_name=key_name))
            return [node for node in listed if node.run and node.id not in self._chosen]

        scope = Scope(wanted, key_name, None if self._all_owners else provider.run.owner)
        return end_nodes(provider, nodes, more=late_nodes, scope=scope)

    def _cancel_job(self, run: str, nodes: list[Node], provider: Provider) -> None:
        """So that its supervisor learns that this is meant, and all its output gets home."""
        requested = request_cancel(provider, run)
        at_stake = _has_missing_output(run, nodes)
        try:
            with open_shells(provider, nodes) as shells:
                if not at_stake:  # Only another computer can have a job there, and this one may have no way in.
                    in_parallel(lambda shell: shell.connect(), shells, timeout=COURTESY_SECONDS)
                for job in cancel_run(run, shells, requested):
                    self._report(Note(f"Cancelled job {job}."))
        except (LauncherError, TimeoutError):
            if at_stake:
                raise


def _has_missing_output(run: str, nodes: list[Node]) -> bool:
    return any(nodes_with_missing_output(result) & {node.id for node in nodes} for _, result in JobRecord.history(run))


def terminate(
    *,
    run: str | None = None,
    key_name: str | None = None,
    all_owners: bool = False,
    include_untagged: bool = False,
    dry_run: bool = False,
    **settings: Any,
) -> list[Node]:
    """End the nodes of a run, of a key pair, or of both at once, without asking. Returns them.

    With neither, the key comes from LIMIT_TO_KEY or KEY_NAME. Raises CloudError if any node lives on.
    """
    keywords = {**settings, "run": run, "key_name": key_name}
    report = Progress(quiet=locating_values(keywords).get("quiet", False))
    teardown = Teardown(keywords, report, all_owners=all_owners, include_untagged=include_untagged)
    if dry_run:
        teardown.found.raise_errors()
        return teardown.nodes
    return teardown.carry_out()
