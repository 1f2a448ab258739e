"""Find a job on its nodes, download its record and logs, and become its supervisor."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from typing import Any, NamedTuple

from launcher.concurrency import Interrupt, in_parallel
from launcher.errors import LauncherError, NodeReclaimed
from launcher.events import Listener, Phase
from launcher.jobs.conclusion import conclude, outcome_in_logs
from launcher.jobs.cost import metered
from launcher.jobs.journal import Journal, Published, latest_of, read_job, recency
from launcher.jobs.recovery import fetch_job, fetch_missing_logs, open_shells, wake_nodes
from launcher.jobs.supervisor import Supervisor
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.environments import node_slots
from launcher.planning.load import locating_names, stored_values, with_defaults
from launcher.planning.plans import Plan, recorded_workload
from launcher.planning.transfers import HOME, Download, Transfers, parse_upload
from launcher.planning.volume_paths import path_on_volume
from launcher.providers.base import Provider, ProviderPlan
from launcher.providers.registry import create_provider
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.masking import masked_names
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.types import Node, Rates, is_s3
from launcher.workloads.registry import create_workload


class FoundJob(NamedTuple):
    record: JobRecord
    result: JobResult
    launch: Mapping[str, Any]
    """The settings that its nodes keep."""
    nodes: list[Node]
    """Those of its nodes that still exist, now running."""
    why_stopped: str
    """Why some had been stopped, if that was meant."""


def find_job(provider: Provider, report: Listener, interrupt: Interrupt, nodes: Sequence[Node]) -> FoundJob | None:
    """Return the latest job that began an attempt on these nodes. Stopped nodes of that job are started again."""
    by_id = {node.id: node for node in nodes}
    reasons: list[str] = []
    # Only the nodes of the latest job are asked, or started.
    latest = max(node.job_time for node in nodes)
    ids = [node.id for node in nodes if node.job_time == latest]
    answers: dict[str, Published | None] = {}
    while unasked := [by_id[node_id] for node_id in ids if node_id not in answers]:  # A node's tag may be out of date.
        if stopped := [node for node in unasked if node.asleep]:
            losses = provider.losses(stopped).values()
            reasons += [str(loss).splitlines()[0] for loss in losses if not isinstance(loss, NodeReclaimed)]
        by_id.update((node.id, node) for node in wake_nodes(provider, report, unasked, "to fetch logs."))
        with open_shells(provider, [by_id[node.id] for node in unasked]) as shells:
            report(Phase("Looking for the job"))
            published = in_parallel(read_job, shells, fail_fast=interrupt)
        answers.update(zip((node.id for node in unasked), published, strict=True))
        if not any(answers.values()):
            return None
        result, launch, _ = latest_of(answers.values())
        ids = [node["id"] for node in result.nodes if node["id"] in by_id]
    record = JobRecord.named(provider.run, str(result.job))
    return FoundJob(record, result, launch, [by_id[node_id] for node_id in ids], reasons[0] if reasons else "")


def is_outdated(result: JobResult, shell: Shell) -> bool:
    """Return whether a supervisor has published more since, as it does just before it leaves."""
    latest = read_job(shell)
    return bool(latest and recency(latest.result) > recency(result))


def is_leased(folder: JobFolder) -> bool:
    """Return whether a launcher holds the node's lease for this job, without asking it to wait for this one."""
    is_held = folder.watch()
    folder.unwatch()
    latest = read_job(folder.shell)
    return bool(is_held and latest and latest.result.job == folder.job)


class Fetched(NamedTuple):
    result: JobResult
    last_active: datetime
    is_supervised: bool
    """Another launcher holds the lease, as it does until it has fetched the results."""
    had_ended: bool
    """This computer's record says that the job has ended, even if the result says `running`."""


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
    is_supervised = bool(shells) and JobFolder(shells[0], record.job).watch()
    unfinished = {task.node for task in result.tasks if not task.log_complete}
    still_running = any(shell.node.name in unfinished for shell in shells)
    if result.status == "running" and not is_supervised:
        if not still_running and isinstance(outcome := outcome_in_logs(record, result), Rates):
            result = conclude(record, metered(result, last_active), outcome)
        elif own and not (still_running and own.status == "failed"):
            result = replace(own, tasks=result.tasks, billing_nodes=None)
    # A task was out of reach when the job ended, or it vanished, and then its sidecars on any node still wait for it.
    if result.status != "running" and not is_supervised and any(task.exit_code is None for task in result.tasks):
        in_parallel(JobFolder.stop, [JobFolder(shell, record.job) for shell in shells])
        result, _ = fetch_job(record, result, shells)
    record.write(result)
    return Fetched(result, last_active, is_supervised, had_ended=bool(own))


def fetch_earlier_jobs(provider: Provider, report: Listener, nodes: Sequence[Node], latest: str) -> None:
    """Fetch the output that the jobs before `latest` left on nodes which it did not use."""
    earlier = [result for record, result in JobRecord.history(provider.run) if record.job != latest]
    ids = {node_id for result in earlier for node_id in nodes_with_missing_output(result)}
    running = wake_nodes(provider, report, [node for node in nodes if node.id in ids], "to fetch logs.")
    with open_shells(provider, running) as shells:
        fetch_missing_logs(provider, provider.run, shells, sparing=latest)


def take_over(
    job: FoundJob, fetched: Fetched, found_by: Mapping[str, Any], report: Listener, interrupt: Interrupt
) -> Supervisor:
    """Return a supervisor for the rest of the job. `found_by` are the settings by which this computer found it."""
    result = fetched.result
    local_launch = job.record.read_launch()
    launch = local_launch or job.launch
    workload_settings = {name: job.launch.get(name, value) for name, value in result.settings.items()}
    values = stored_values({**launch, **workload_settings, "workload": result.workload}, f"job {result.job}")
    settings = with_defaults(values | {name: found_by[name] for name in locating_names() if name in found_by})
    workload = recorded_workload(result)
    if workload_settings != result.settings:  # Release 0.1.0 published the credentials, so the job can be retried.
        workload = create_workload(settings, settings.task.num_gpus or 0)

    uploads = []
    if local_launch:  # A node must not be able to ask for this computer's files.
        for text in settings.job.upload:
            with suppress(LauncherError):
                uploads.append(parse_upload(text)._replace(is_data=text in launch.get("data_uploads", ())))
    downloads = [Download(text.partition(":")[0], None) for text in settings.job.download]
    transfers = Transfers(workdir=str(launch.get("workdir", HOME)), uploads=uploads, downloads=downloads)
    resume = settings.job.resume
    lacks_checkpoints = resume and not (local_launch or is_s3(resume) or path_on_volume(resume))

    why_no_retry = "Its launcher had given it up." if fetched.had_ended else job.why_stopped
    if launch.get("env_names"):
        why_no_retry = "The values that it was given with --env are not kept."
    elif masked := masked_names(values):
        why_no_retry = f"The credentials in its {' and '.join(masked)} are not kept. Launch it again."
    elif lacks_checkpoints or len(uploads) < len(settings.job.upload):
        why_no_retry = "Its uploads are not on this computer."

    began = datetime.fromisoformat(str(result.started))
    provider = create_provider(settings, report, interrupt, began)
    present = {node.id: node for node in job.nodes}
    ended_node = partial(Node, provider=settings.run.provider, run=provider.run, owner=provider.owner, launched=began)
    nodes = [
        present.get(node["id"]) or ended_node(id=node["id"], name=node["name"], type=node["type"], state="terminated")
        for node in result.nodes
    ]
    provider_plan = ProviderPlan(slots=node_slots(settings, workload, provider), reused=nodes)
    plan = Plan(settings, provider, workload, transfers, provider_plan, began, report, interrupt)
    plan = replace(plan, is_trial=bool(result.trial))

    mains = {slot.name for slot in workload.slots if slot.kind == "main"}
    is_over = len(present) < len(nodes) or all(task.log_complete for task in result.tasks if task.name in mains)
    ended = min(fetched.last_active, datetime.now(timezone.utc)) if is_over else None
    journal = Journal(plan, job.record, result, launch, ended)
    return Supervisor(plan, journal, is_takeover=True, why_no_retry=why_no_retry)
