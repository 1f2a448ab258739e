"""Find a job on its nodes, bring its record and logs home, and plan what is left to do for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import NodeReclaimed, Problems
from launcher.events import Alert, Listener, Phase
from launcher.jobs.journal import advance, read_job
from launcher.jobs.recovery import conclude, fetch_job, fetch_missing_logs, open_shells
from launcher.jobs.supervisor import Takeover
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import stored_values, with_defaults
from launcher.planning.plans import Plan, recorded_workload
from launcher.planning.transfers import HOME, Download, Transfers, parse_upload
from launcher.providers.base import Provider, ProviderPlan
from launcher.providers.registry import create_provider
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.masking import masked_names
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import Node, is_s3, plural
from launcher.workloads.registry import create_workload


@dataclass(frozen=True)
class FoundJob:
    record: JobRecord
    result: JobResult
    launch: Mapping[str, Any] | None
    """The settings that its nodes keep. The first release kept none."""
    nodes: list[Node]
    """Those of its nodes that still exist, now running."""
    why_stopped: str | None
    """Why some had been stopped, if that was meant."""


def find_job(provider: Provider, report: Listener, interrupt: Interrupt, nodes: Sequence[Node]) -> FoundJob | None:
    """The latest job that began an attempt on these nodes. Stopped nodes of that job are started again."""
    by_id = {node.id: node for node in nodes}
    reasons: list[str] = []

    def wake(wanted: Sequence[Node]) -> list[Node]:
        if asleep := [node for node in wanted if node.asleep]:
            losses = provider.losses(asleep).values()
            reasons.extend(str(loss).splitlines()[0] for loss in losses if not isinstance(loss, NodeReclaimed))
        by_id.update((node.id, node) for node in _wake(provider, report, wanted))
        return [by_id[node.id] for node in wanted]

    # A job's name starts with its time. Only the nodes of the latest are asked, or started.
    latest = max(_time_of(node.job) for node in nodes)
    its_ids = [node.id for node in nodes if _time_of(node.job) == latest]
    found: dict[str, tuple[JobResult, Mapping[str, Any] | None] | None] = {}
    while unasked := [by_id[each] for each in its_ids if each not in found]:  # A node's tag may be out of date.
        with open_shells(provider, wake(unasked)) as shells:
            report(Phase("Looking for the job"))
            answers = in_parallel(read_job, shells, fail_fast=interrupt)
        found.update(zip((node.id for node in unasked), answers, strict=True))
        if not any(found.values()):
            return None
        result, launch = max(filter(None, found.values()), key=lambda each: advance(each[0]))
        its_ids = [node["id"] for node in result.nodes if node["id"] in by_id]
    its_nodes = [by_id[each] for each in its_ids]
    return FoundJob(
        JobRecord.named(provider.run, str(result.job)), result, launch, its_nodes, next(iter(reasons), None)
    )


def is_outdated(published: JobResult, shell: Shell) -> bool:
    """Whether a supervisor has published more since, as it does just before it leaves."""
    found = read_job(shell)
    return bool(found and advance(found[0]) > advance(published))


def is_leased(folder: JobFolder) -> bool:
    """Return whether a launcher holds the node's lease for this job, without asking it to wait for this one."""
    is_held = folder.watch()
    folder.unwatch()
    latest = read_job(folder.shell)
    return bool(is_held and latest and latest[0].job == folder.job)


class Fetched(NamedTuple):
    result: JobResult
    last_active: datetime
    is_supervised: bool
    """Another launcher holds the lease, as it does until it has fetched the results."""
    had_ended: bool
    """By this computer's record, although the result says `running`."""


def fetch(record: JobRecord, published: JobResult, shells: Sequence[Shell]) -> Fetched:
    """Bring the local logs and record up to date with a record from the nodes. The caller holds the record's lock."""
    own = record.read()
    own = own if own and own.status != "running" and own.attempts >= published.attempts else None
    if own:  # The nodes do not know what this computer has downloaded, and some may have ended since.
        published = replace(
            published,
            downloads=own.downloads,
            pending_downloads=own.pending_downloads,
            missing_downloads=own.missing_downloads,
        )
    result, last_active = fetch_job(record, published, shells)
    is_supervised = any(JobFolder(shell, record.job).watch() for shell in shells[:1])
    unfinished = {task.node for task in result.tasks if not task.log_complete}
    still_running = any(shell.node.name in unfinished for shell in shells)
    if result.status == "running" and not is_supervised:
        if not still_running and (concluded := conclude(result, last_active)).status == "succeeded":
            result = concluded
        elif own and not (still_running and own.status == "failed"):
            result = replace(own, tasks=result.tasks, billing_nodes=None)
    # A task was out of reach when the job ended, or it vanished, and then its helpers on any node still wait for it.
    if result.status != "running" and not is_supervised and any(task.exit_code is None for task in result.tasks):
        in_parallel(JobFolder.stop, [JobFolder(shell, record.job) for shell in shells])
        result, _ = fetch_job(record, result, shells)
    record.write(result)
    return Fetched(result, last_active, is_supervised, had_ended=bool(own))


def fetch_earlier_jobs(provider: Provider, report: Listener, nodes: Sequence[Node], latest: str) -> None:
    """Those whose output a later job left on nodes that it did not use."""
    run = provider.run
    earlier = [result for record, result in JobRecord.history(run) if record.job != latest]
    ids = {each for result in earlier for each in nodes_with_missing_output(result)}
    with open_shells(provider, _wake(provider, report, [node for node in nodes if node.id in ids])) as shells:
        fetch_missing_logs(provider, run, shells, sparing=latest)


def plan_takeover(
    job: FoundJob, fetched: Fetched, locating: Mapping[str, Any], report: Listener, interrupt: Interrupt
) -> tuple[Plan, Takeover]:
    """`locating` are this computer's settings for reaching the run."""
    result, own_copy = fetched.result, job.record.read_launch()
    launch = own_copy or job.launch or {}
    workload_settings = {name: (job.launch or {}).get(name, value) for name, value in result.settings.items()}
    values = stored_values({**launch, **workload_settings, "workload": result.workload}, f"job {result.job}")
    settings = with_defaults({**values, **locating})
    uploads, missing = [], Problems()
    for text in settings.job.upload if own_copy else ():  # A node must not be able to ask for this computer's files.
        with missing.noted():
            uploads.append(parse_upload(text)._replace(is_data=text in launch.get("data_uploads", ())))
    downloads = [Download(text.partition(":")[0], None) for text in settings.job.download]
    why_no_retry = "Its launcher had given it up." if fetched.had_ended else job.why_stopped
    if not launch:
        why_no_retry = "The release that launched it did not keep its settings."
    elif launch.get("env_names"):
        why_no_retry = "The values that it was given with --env are not kept."
    elif masked := masked_names(values):
        why_no_retry = f"The credentials in its {' and '.join(masked)} are not kept. Launch it again."
    elif len(uploads) < len(settings.job.upload) or (
        settings.job.resume and not (own_copy or is_s3(settings.job.resume))
    ):
        why_no_retry = "Its uploads are not on this computer."
    transfers = Transfers(workdir=str(launch.get("workdir", HOME)), uploads=uploads, downloads=downloads)

    began = datetime.fromisoformat(str(result.started))
    provider = create_provider(settings, report, interrupt, began)
    workload = recorded_workload(result)
    if workload_settings != result.settings:  # An earlier release kept the credentials, so the job can be retried.
        workload = create_workload(settings, settings.task.num_gpus or 0)
    present = {node.id: node for node in job.nodes}
    nodes = [
        present.get(each["id"]) or _ended_node(each, settings.run.provider, provider, began) for each in result.nodes
    ]
    mains = {slot.name for slot in workload.slots if slot.kind == "main"}
    is_over = len(present) < len(nodes) or all(task.log_complete for task in result.tasks if task.name in mains)
    ended = min(fetched.last_active, datetime.now(timezone.utc)) if is_over else None
    plan = Plan(
        settings,
        provider,
        workload,
        transfers,
        ProviderPlan(slots=workload.slots, reused=nodes),
        began,
        report,
        interrupt,
    )
    return plan, Takeover(result, ended, launch or None, why_no_retry)


def _wake(provider: Provider, report: Listener, nodes: Sequence[Node]) -> list[Node]:
    if asleep := sum(node.asleep for node in nodes):
        report(Alert(f"Starting {plural(asleep, 'stopped node')} to fetch logs."))
    return provider.wake(nodes)


def _ended_node(described: Mapping[str, Any], name: str, provider: Provider, launched: datetime) -> Node:
    known = {key: described[key] for key in ("id", "name", "type")}
    return Node(**known, provider=name, run=provider.run, owner=provider.owner, state="terminated", launched=launched)


def _time_of(job: str | None) -> str:
    return (job or "").rpartition("-")[0]
