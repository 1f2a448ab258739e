"""`Cluster`: a run's nodes, kept for several jobs."""

from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from typing_extensions import Unpack

from launcher.api.exec import CommandOutput, run_everywhere
from launcher.api.job import Job
from launcher.api.keywords import LaunchKeywords, show_keywords
from launcher.api.launch import plan, start_job
from launcher.api.search import progress_for
from launcher.concurrency import Background, Interrupt
from launcher.display.tables import cluster_tables
from launcher.errors import CloudError, SettingsError
from launcher.events import Listener, Note
from launcher.jobs.fleet import Fleet
from launcher.jobs.termination import end_nodes, end_run, rescue_output
from launcher.planning.load import locating_values, with_defaults
from launcher.providers.base import Provider
from launcher.providers.registry import create_provider
from launcher.types import Node, plural

IDENTIFYING = ("run", "owner", "provider", "region", "profile", "kubeconfig", "context", "namespace")
DISPLAYED = (*IDENTIFYING, "config", "num_workers", "num_ps", "worker_type", "ps_type", "spot")
"""Any other keyword may hold a secret, even a misspelt one."""


class Cluster:
    """A run's nodes, for several jobs. It takes the same keywords as `launch`; the constructor does nothing.

    As a context manager it brings the nodes up, and on exit ends its jobs and the nodes that it created.
    """

    @show_keywords
    def __init__(self, **settings: Unpack[LaunchKeywords]) -> None:
        self._settings: dict[str, Any] = dict(settings)
        self._fleets: list[Fleet] = []
        self._jobs: list[Job] = []

    def up(self) -> "Cluster":
        """Reuse or create the nodes, and return once all of them answer."""
        planned = plan(**self._settings)
        fleet = Fleet(planned)
        self._fleets.append(fleet)

        def bring_up() -> None:
            with closing(fleet):
                fleet.bring_up(None)

        Background(bring_up, planned.interrupt).wait()
        return self

    @show_keywords
    def start(self, **settings: Unpack[LaunchKeywords]) -> Job:
        """Check the settings, which add to the cluster's, then start a job without waiting for it."""
        if fixed := [name for name in IDENTIFYING if name in settings]:
            raise SettingsError(f"A job cannot change its cluster's {', '.join(fixed)}. Give that to Cluster().")
        job = start_job({**self._settings, **settings})
        self._jobs.append(job)
        return job

    def exec(self, command: str) -> list[CommandOutput]:
        """Run a shell command on every running node, and return what each printed."""
        return run_everywhere(self._provider(), command)

    def terminate(self, *, force: bool = False) -> list[Node]:
        """End this cluster's jobs and all the run's nodes, whoever created them, and return the nodes.

        Output is downloaded first, and a node whose output cannot be is kept, unless `force` is given.
        """
        return self._end(whole_run=True, force=force)

    def __enter__(self) -> "Cluster":
        try:
            return self.up()
        except KeyboardInterrupt:  # It may come just too late for the rollback.
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._end(whole_run=False)

    def __repr__(self) -> str:
        return f"Cluster({', '.join(f'{name}={value!r}' for name, value in self._displayed().items())})"

    def _repr_html_(self) -> str:
        results = [job._latest() for job in self._jobs]
        seen: list[Mapping[str, Any]] = [asdict(node) for fleet in self._fleets for node in fleet.nodes]
        seen += [node for result in results for node in result.nodes]
        return cluster_tables(self._displayed(), list({node["name"]: node for node in seen}.values()), results)

    def _displayed(self) -> dict[str, object]:
        return {name: self._settings[name] for name in DISPLAYED if name in self._settings}

    def _end(self, *, whole_run: bool, force: bool = False) -> list[Node]:
        for job in self._jobs:
            job.cancel()
        created = [node for fleet in self._fleets for node in fleet.created]
        created += [node for job in self._jobs for node in job._supervision.created()]
        ended = []
        if whole_run:
            provider = self._provider()
            with suppress(CloudError):  # The nodes that are known here can end without a listing.
                created = rescue_output(provider, self._report, provider.run, provider.own_nodes(), force=force)
            ended = end_run(provider, self._report, created, force=force)
        elif created:
            provider = self._provider()
            ended = end_nodes(provider, self._report, provider.successors(created))
        if ended:
            self._report(Note(f"Terminated {plural(len(ended), 'node')}."))
        self._fleets, self._jobs = [], []
        return ended

    @property
    def _report(self) -> Listener:
        return progress_for(self._settings)

    def _provider(self) -> Provider:
        settings = with_defaults(locating_values(self._settings))  # No other setting may block a teardown.
        return create_provider(settings, self._report, Interrupt())
