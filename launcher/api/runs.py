"""Commands about runs that exist: find them, and show their status and logs or cancel their job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from launcher.api.result import Result
from launcher.concurrency import Interrupt, in_parallel
from launcher.display.progress import Progress
from launcher.errors import CloudError, LauncherError, Problems, SettingsError, command_hint
from launcher.events import Alert, Listener
from launcher.jobs.cancellation import cancel_run, request_cancel
from launcher.jobs.recovery import fetch_missing_logs, open_shells
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import locating_values, stored_values, with_defaults
from launcher.providers.base import UNREACHABLE, NotSetUp, Provider
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.providers.shared_home import own_jobs, stored_launch, without_foreign_profile
from launcher.settings.groups import RunSettings
from launcher.state.home import launcher_home
from launcher.state.job_record import JobRecord
from launcher.state.locations import saved_locations
from launcher.state.logs import find_task, read_attempt, read_log, setup_step_logs
from launcher.state.result import RunStatus
from launcher.types import Node, hourly_cost, split_name

REACH_SECONDS = 20
"""These nodes have booted long ago, so SSH gets less time than in a launch."""


class NodesAt(NamedTuple):
    provider: Provider
    values: dict[str, Any]
    """The settings that lead there."""
    nodes: list[Node]

    @property
    def own_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.owner == self.provider.owner]


@dataclass
class Search:
    """The nodes that match, in every place where they may be. Trouble in one place hides no other."""

    run: str | None
    key_name: str | None
    places: list[NodesAt] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)

    @property
    def nodes(self) -> list[Node]:
        unique = {node.id: node for place in self.places for node in place.nodes}
        return sorted(unique.values(), key=lambda node: (*_run_of(node), *_rank(node)))

    @property
    def where(self) -> str:
        names = list(dict.fromkeys(place.provider.location().description for place in self.places))
        return " or ".join(names) if len(names) < 5 else f"in any of the {len(names)} places searched"

    def raise_errors(self) -> None:
        self.problems.raise_all(CloudError)


def search(
    keywords: Mapping[str, Any],
    report: Listener,
    *,
    run: str | None,
    key_name: str | None = None,
    all_regions: bool = False,
    interrupt: Interrupt | None = None,
) -> Search:
    """Look where the run was launched from this computer; failing that, where the settings point.

    A caller with an `interrupt` of its own is willing to wait for nodes that boot.
    """
    values = {**({} if interrupt else {"start_timeout": REACH_SECONDS}), **locating_values(keywords)}
    explicit = {name: values[name] for name, value in keywords.items() if value is not None and name in values}
    default = PROVIDERS[RunSettings.provider]
    for spec in PROVIDERS.values():
        if spec is not default and any(explicit.get(name) for name in spec.located_by):
            explicit.setdefault("provider", spec.name)
    selecting = ["provider", *(name for spec in PROVIDERS.values() for name in spec.region_settings)]
    unreadable = Problems()
    places = saved_locations(run, unreadable, lambda saved: stored_values(saved, "where the run was launched"))
    if unreadable:
        advice = "Nodes in a place that is not searched need --region, --profile, --context or --hosts."
        report(Alert("\n".join([*map(str, unreadable), advice])))
        places += _places_of_jobs(run)
    places = [place for place in places if all(explicit.get(name) in (None, place.get(name)) for name in selecting)]
    if not run:  # A saved owner is good for its own run alone.
        places = [{name: value for name, value in place.items() if name != "owner"} for place in places]
    guesses: list[dict[str, Any]]
    if key_name:
        guesses = [{"provider": spec.name} for spec in PROVIDERS.values() if spec.has_setting("key_name")]
    else:
        guesses = [{}, *({"provider": spec.name} for spec in PROVIDERS.values() if spec.node_kind == "this computer")]
    result = Search(run, key_name)
    candidates: dict[tuple[Any, ...], NodesAt] = {}

    def consider(settings: dict[str, Any], *, is_guess: bool = False) -> None:
        spec = PROVIDERS[settings.get("provider", default.name)]
        provider = create_provider(with_defaults(settings), report, interrupt or Interrupt())
        try:
            if spec.has_setting("key_name") or not key_name:
                location = provider.location()
                candidates.setdefault((*location.key.values(), *location.route), NodesAt(provider, settings, []))
        except LauncherError as error:
            # Someone who works only locally need not have an account, but a run that is unknown here may be there.
            if (
                isinstance(error, NotSetUp)
                and is_guess
                and not ("provider" in values or (run and not _ran_elsewhere(run, spec.name)))
            ):
                report(Alert(f"{spec} was not searched. {str(error).splitlines()[0]}"))
            else:
                result.problems.append(error)

    def look(place: NodesAt) -> NodesAt | LauncherError:
        try:
            return place._replace(nodes=place.provider.nodes(run=run, key_name=key_name))
        except CloudError as error:
            return (
                CloudError(f"{place.provider.location().description.capitalize()}: {error}")
                if len(candidates) > 2
                else error
            )
        except LauncherError as error:
            return error

    for place in places if run and places and not (all_regions or unreadable) else [*places, *guesses]:
        consider({**values, **without_foreign_profile(place), **explicit}, is_guess=not place and not all_regions)
    if all_regions:
        accounts = {
            (found.values.get("provider", default.name), found.values.get("profile")): found
            for found in candidates.values()
        }
        for account in accounts.values():
            with result.problems.noted():
                for region in account.provider.regions():
                    consider({**account.values, "region": region})
    for found in in_parallel(look, candidates.values()):
        if isinstance(found, NodesAt):
            result.places.append(found)
        else:
            result.problems.append(found)
    return result


def run_statuses(found: Search) -> list[RunStatus]:
    """Adds to the survey's problems if leftovers cannot be listed."""
    statuses = {key: _run_status(list(nodes)) for key, nodes in groupby(found.nodes, _run_of)}

    def add_leftovers(provider: Provider) -> None:
        location = provider.location()
        name, region = location.settings["provider"], location.region
        with found.problems.noted():
            for run, owner, description in provider.leftovers(found.run):
                empty = RunStatus(
                    run=run, owner=owner, provider=name, region=region, nodes=[], job=None, supervised=False
                )
                status = statuses.setdefault((run, name, region or "", owner or ""), empty)
                if not status.nodes and description not in status.leftovers:
                    status.leftovers.append(description)

    in_parallel(add_leftovers, [place.provider for place in found.places])
    return [statuses[key] for key in sorted(statuses)]


def status(run: str | None = None, *, all_regions: bool = False, **settings: Any) -> list[RunStatus]:
    """The runs that have nodes or leftovers, or just the one named. Other owners' runs are listed too."""
    found = search({**settings, "run": run}, Progress(quiet=True), run=run, all_regions=all_regions)
    statuses = run_statuses(found)
    found.raise_errors()
    return statuses


def cancel(run: str, keywords: Mapping[str, Any], report: Listener) -> set[str]:
    """End the run's job and keep its nodes. Returns the names of the jobs ended."""
    found = search(keywords, report, run=run)
    jobs: set[str] = set()
    for place in found.places:
        requested = request_cancel(place.provider, report, run)
        # A job that is still waiting for its nodes needs no word through them.
        has_begun = any(result.tasks for record, result in JobRecord.history(run) if record.job in requested)
        with open_shells(place.provider, place.own_nodes if has_begun or not requested else []) as shells:
            jobs |= cancel_run(place.provider, report, run, shells, requested)
        if missed := ", ".join(node.name for node in place.own_nodes if node.state == UNREACHABLE):
            again = command_hint("cancel", run)
            found.problems.append(CloudError(f"Tasks may still run on {missed}, out of reach. Repeat later: {again}"))
    found.raise_errors()
    if not (jobs or any(place.own_nodes for place in found.places)):
        raise SettingsError(f"You have no run {run} {found.where}. To list the runs: {command_hint('status')}")
    return jobs


def logs(run: str, task: str | None, keywords: Mapping[str, Any], report: Listener, *, follow: bool) -> Iterator[str]:
    """The lines of a task of the run's latest job."""
    provider = keywords.get("provider")
    history = JobRecord.history(run, strict=True)
    if len({stored_launch(record).get("identity") for record, _ in history} - {None}) > 1:  # It takes a call to AWS.
        history = list(own_jobs(history, locating_values(keywords)))
    jobs = (job for job in history if provider in (None, job[1].provider))
    # A job that was refused has no logs, but one that is starting will have.
    record, result = next(
        (job for job in jobs if job[1].tasks or setup_step_logs(job[0]) or (follow and job[0].is_supervised())),
        (None, None),
    )
    if not (record and result):
        raise SettingsError(
            f"This computer has no logs of a run {run}. To list the runs: {command_hint('status')}\n"
            f"To fetch those of a job that another computer launched: {command_hint('attach', run)}"
        )
    chores = setup_step_logs(record)
    if task in chores or (chores and not (task or result.tasks or (follow and record.is_supervised()))):
        name = task or list(chores)[-1]
        yield from read_attempt(record, chores[name], name)
        return
    if nodes_with_missing_output(result) and not record.is_supervised():
        try:
            found = search({**keywords, "provider": result.provider}, report, run=run)
            for place in found.places:
                with open_shells(place.provider, place.own_nodes) as shells:
                    fetch_missing_logs(place.provider, run, shells)
            found.raise_errors()
        except LauncherError as error:
            report(Alert(str(error)))
    yield from read_log(record, task, follow=follow)
    shown = find_task(record.read() or result, task)
    if shown and not shown.log_complete and not record.is_supervised():
        report(
            Alert(f"There may be more: {shown.name} runs on without a launcher, or its node is out of reach or gone.")
        )


def _run_status(nodes: list[Node]) -> RunStatus:
    first, ids = nodes[0], {node.id for node in nodes}
    jobs = (job for job in JobRecord.history(str(first.run)) if any(each["id"] in ids for each in job[1].nodes))
    record, result = next(jobs, (None, None))
    return RunStatus(
        run=str(first.run),
        owner=first.owner,
        provider=first.provider,
        region=first.region,
        nodes=nodes,
        job=result and Result.of(result),
        supervised=bool(record and record.is_supervised() and not record.is_suspended()),
        hourly_cost=hourly_cost(nodes),
    )


def _places_of_jobs(run: str | None) -> list[dict[str, Any]]:
    """Return what the records of jobs tell of where they ran, to stand in for a place that cannot be read."""
    places = []
    for folder in launcher_home().glob(f"runs/{run or '*'}"):
        for record, result in JobRecord.history(folder.name):
            place = {"provider": result.provider}
            if spec := PROVIDERS.get(str(result.provider)):
                parts = (result.region or "").rsplit("/", len(spec.region_settings) - 1)
                place.update(zip(spec.region_settings, parts, strict=False))
                if "profile" in spec.located_by:
                    place["profile"] = stored_launch(record).get("s3_profile")
            place = {name: value for name, value in place.items() if value}
            if place not in places:
                places.append(place)
    return places


def _ran_elsewhere(run: str, provider: str) -> bool:
    return any(result.provider != provider for _, result in JobRecord.history(run))


def _run_of(node: Node) -> tuple[str, ...]:
    return tuple(part or "" for part in (node.run, node.provider, node.region, node.owner))


def _rank(node: Node) -> tuple[str, int]:
    return split_name(node.name) if node.run else (node.name, 0)
