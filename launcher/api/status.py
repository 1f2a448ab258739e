"""`status`: the runs that exist, each with its nodes and its latest job."""

import os
from dataclasses import dataclass, field
from itertools import groupby

from typing_extensions import Unpack

from launcher.api.keywords import LocatingKeywords, show_keywords
from launcher.api.result import Result
from launcher.api.search import Listing, Search, run_key, search
from launcher.concurrency import in_parallel
from launcher.display.progress import Progress
from launcher.display.summaries import describe_outcome, list_nodes
from launcher.display.text import printable
from launcher.errors import command_hint
from launcher.providers.registry import PROVIDERS
from launcher.state.job_record import JobRecord
from launcher.types import Node, dollars, hourly_cost, plural


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    """One run in one location."""

    run: str
    owner: str | None
    provider: str
    region: str | None
    nodes: list[Node]
    job: Result | None = None
    """The latest job that this computer started on these nodes."""
    supervised: bool = False
    """Whether a launcher on this computer is following that job now."""
    hourly_cost: float | None = None
    leftovers: list[str] = field(default_factory=list)
    """What is left of a run that has no nodes."""


@show_keywords
def status(
    run: str | None = None, *, all_regions: bool = False, **settings: Unpack[LocatingKeywords]
) -> list[RunStatus]:
    """Return the runs that have nodes or leftovers, or just the one named. Other owners' runs are listed too."""
    found = search({**settings, "run": run}, Progress(quiet=True), run=run, all_regions=all_regions)
    statuses = run_statuses(found)
    found.raise_errors()
    return statuses


def run_statuses(found: Search) -> list[RunStatus]:
    """Return the status of each run that was found. If leftovers cannot be listed, add to the search's problems."""
    statuses = {key: _status_of(list(nodes)) for key, nodes in groupby(found.nodes, run_key)}

    def add_leftovers(listing: Listing) -> None:
        location = listing.provider.location()
        provider, region = location.settings["provider"], location.region
        with found.problems.noted():
            for run, owner, description in listing.provider.leftovers(found.run):
                empty = RunStatus(run=run, owner=owner, provider=provider, region=region, nodes=[])
                status = statuses.setdefault((run, provider, region or "", owner or ""), empty)
                if not status.nodes and description not in status.leftovers:
                    status.leftovers.append(description)

    in_parallel(add_leftovers, found.listings)
    return [statuses[key] for key in sorted(statuses)]


def _status_of(nodes: list[Node]) -> RunStatus:
    first = nodes[0]
    ids = {node.id for node in nodes}
    jobs = (job for job in JobRecord.history(str(first.run)) if any(node["id"] in ids for node in job[1].nodes))
    record, result = next(jobs, (None, None))
    return RunStatus(
        run=str(first.run),
        owner=first.owner,
        provider=first.provider,
        region=first.region,
        nodes=nodes,
        job=Result.of(result) if result else None,
        supervised=bool(record and record.is_supervised() and not record.is_suspended()),
        hourly_cost=hourly_cost(nodes),
    )


def summarise_status(status: RunStatus) -> str:
    location = f"{status.provider} {status.region or ''}".strip()
    cost = f", {dollars(status.hourly_cost)} an hour" if status.hourly_cost else ""
    lines = [f"Run {status.run} ({location}, owner {status.owner}): {plural(len(status.nodes), 'node')}{cost}"]
    if job := _describe_job(status):
        lines.append(f"  {job}")
    if status.nodes:
        lines.append(list_nodes(status.nodes, with_run=False))
    region = [f"--region={status.region}"] if "region" in PROVIDERS[status.provider].located_by else []
    terminate = command_hint("terminate", f"--run={status.run}", *region)
    if stopped := sum(node.asleep for node in status.nodes):
        lines.append(f"  The disks of {plural(stopped, 'stopped node')} still bill. To end the run: {terminate}")
    if status.leftovers:
        lines.append(f"  Left over, at no cost: {', '.join(status.leftovers)}. To remove: {terminate}")
    return printable("\n".join(lines))


def _describe_job(status: RunStatus) -> str | None:
    attach = command_hint("attach", status.run)
    job = status.job
    on_nodes = max((node.job or "" for node in status.nodes), default="")
    is_known_here = os.access(JobRecord.named(status.run, on_nodes).folder, os.F_OK)
    if on_nodes and not is_known_here and not (job and str(job.job) > on_nodes):
        return f"Job {on_nodes}: launched from another computer. For its logs and result: {attach}"
    if not job:
        return None
    state: str = job.status
    if job.status == "running" and not status.supervised:
        why = "is suspended" if JobRecord.named(status.run, str(job.job)).is_suspended() else "has gone"
        state = f"its launcher {why}, so nothing here is fetching its logs or retrying it. To go on: {attach}"
    elif job.images_per_sec:
        state += f", {describe_outcome(job)}"
    elif job.failure:
        state += f" ({job.failure.kind})"
    return f"Job {job.job}: {state}"
