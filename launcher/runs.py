"""Commands about runs that exist: find them, and show their status and logs or cancel their job."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from launcher.core import Node, split_name
from launcher.errors import CloudError, LauncherError, RunBusy, SettingsError, command_hint
from launcher.events import Alert, Listener
from launcher.jobs.salvage import cancel_run, fetch_missing_logs, nodes_with_missing_output, open_shells
from launcher.providers.base import NotSetUp, Provider
from launcher.providers.choose import choose_provider
from launcher.records.job_record import JobRecord
from launcher.records.logs import find_task, read_log
from launcher.records.places import IDENTITY, saved_places
from launcher.records.result import RunStatus
from launcher.remote.shell import Shell
from launcher.reports.progress import Progress
from launcher.settings.load import locating_values, with_defaults
from launcher.waiting import Interrupt

REACH_SECONDS = 20
"""These nodes have booted long ago, so SSH gets less time than in a launch."""


@dataclass
class Survey:
    """The nodes that match, in every place where they may be. Trouble in one place hides no other."""

    run: str | None
    key_name: str | None
    report: Listener
    found: list[tuple[Provider, list[Node]]] = field(default_factory=list)
    errors: list[LauncherError] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        unique = {node.id: node for _, nodes in self.found for node in nodes}
        return sorted(unique.values(), key=lambda node: (*_run_of(node), *_rank(node)))

    @property
    def where(self) -> str:
        return " or ".join(dict.fromkeys(provider.where for provider, _ in self.found))

    def raise_errors(self) -> None:
        if len(self.errors) > 1:
            raise CloudError("\n".join(dict.fromkeys(map(str, self.errors))))
        if self.errors:
            raise self.errors[0]


def survey(keywords: Mapping[str, Any], report: Listener, *, run: str | None, key_name: str | None = None) -> Survey:
    """Look where the run was launched from this computer; failing that, where the settings point."""
    values = {"start_timeout": REACH_SECONDS, **locating_values(keywords)}
    explicit = {name: values[name] for name, value in keywords.items() if value is not None and name in values}
    places = [
        place
        for place in saved_places(run)
        if all(explicit.get(name) in (None, place.get(name)) for name in ("provider", "region"))
    ]
    if not run:  # A saved owner is good for its own run alone.
        places = [{name: value for name, value in place.items() if name != "owner"} for place in places]
    guesses: list[dict[str, Any]] = [{"provider": "ec2"}] if key_name else [{}, {"provider": "local"}]
    result = Survey(run, key_name, report)
    seen = set()
    for place in places if run and places else [*places, *guesses]:
        saved = {name: value for name, value in place.items() if value is not None}
        provider = choose_provider(with_defaults({**values, **saved, **explicit}), report, Interrupt())
        try:
            identity = tuple(provider.place().get(name) for name in IDENTITY)
            if identity not in seen and not (key_name and provider.name == "local"):
                seen.add(identity)
                result.found.append((provider, provider.nodes(run=run, key_name=key_name)))
        except LauncherError as error:
            # Someone who works only locally need not have an account, but a run that is unknown here may be there.
            if isinstance(error, NotSetUp) and not (place or "provider" in values or (run and not _ran_locally(run))):
                report(Alert(f"EC2 was not searched. {str(error).splitlines()[0]}"))
            else:
                result.errors.append(error)
    return result


def run_statuses(found: Survey) -> list[RunStatus]:
    statuses = []
    for _, group in groupby(found.nodes, _run_of):
        nodes = list(group)
        first = nodes[0]
        ids = {node.id for node in nodes}
        jobs = (job for job in JobRecord.history(str(first.run)) if any(each["id"] in ids for each in job[1].nodes))
        record, result = next(jobs, (None, None))
        statuses.append(
            RunStatus(
                run=str(first.run),
                owner=first.owner,
                provider=first.provider,
                region=first.region,
                nodes=nodes,
                job=result,
                supervised=bool(record and record.is_supervised()),
            )
        )
    return statuses


def status(run: str | None = None, **settings: Any) -> list[RunStatus]:
    """The runs that have nodes, or just the one named. Other owners' runs are listed too."""
    found = survey({**settings, "run": run}, Progress(quiet=True), run=run)
    found.raise_errors()
    return run_statuses(found)


def cancel(run: str, keywords: Mapping[str, Any], report: Listener) -> set[str]:
    """End the run's job and keep its nodes. Returns the names of the jobs ended."""
    found = survey(keywords, report, run=run)
    jobs: set[str] = set()
    if not _visit_own_nodes(found, lambda shells: jobs.update(cancel_run(run, shells))):
        raise SettingsError(f"You have no run {run} {found.where}. To list the runs: {command_hint('status')}")
    for record, result in JobRecord.history(run)[:1]:
        if not jobs and not result.tasks and record.is_supervised():
            raise RunBusy(f"Job {record.job} is still waiting for its nodes. Interrupt its launcher, or try again.")
    return jobs


def logs(run: str, task: str | None, keywords: Mapping[str, Any], report: Listener, *, follow: bool) -> Iterator[str]:
    """The lines of a task of the run's latest job."""
    provider = keywords.get("provider")
    jobs = (job for job in JobRecord.history(run, strict=True) if provider in (None, job[1].provider))
    # A job that was refused has no logs, but one that is starting will have.
    record, result = next((job for job in jobs if job[1].tasks or (follow and job[0].is_supervised())), (None, None))
    if not (record and result):
        raise SettingsError(f"This computer has no logs of a run {run}. To list the runs: {command_hint('status')}")
    if nodes_with_missing_output(result) and not record.is_supervised():
        try:
            found = survey({**keywords, "provider": result.provider}, report, run=run)
            _visit_own_nodes(found, lambda shells: fetch_missing_logs(run, shells))
        except LauncherError as error:
            report(Alert(str(error)))
    yield from read_log(record, task, follow=follow)
    shown = find_task(record.read() or result, task)
    if shown and not shown.log_complete and not record.is_supervised():
        report(
            Alert(f"There may be more: {shown.name} runs on without a launcher, or its node is out of reach or gone.")
        )


def _visit_own_nodes(found: Survey, work: Callable[[list[Shell]], None]) -> bool:
    """Whether there were any."""
    owned = [(provider, [n for n in nodes if n.owner == provider.run.owner]) for provider, nodes in found.found]
    for provider, nodes in owned:
        with open_shells(provider, nodes) as shells:
            work(shells)
    found.raise_errors()
    return any(nodes for _, nodes in owned)


def _ran_locally(run: str) -> bool:
    return any(result.provider == "local" for _, result in JobRecord.history(run))


def _run_of(node: Node) -> tuple[str, ...]:
    return tuple(part or "" for part in (node.run, node.provider, node.region, node.owner))


def _rank(node: Node) -> tuple[str, int]:
    return split_name(node.name) if node.run else (node.name, 0)
