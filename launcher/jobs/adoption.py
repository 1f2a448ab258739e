"""Find a job on its nodes, bring its record and logs home, and plan what is left to do for it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any

from launcher.core import Node, plural
from launcher.errors import NodeError, NodeReclaimed, Problems
from launcher.events import Alert, Phase
from launcher.jobs.salvage import fetch_job, open_shells
from launcher.jobs.supervisor import Adoption
from launcher.planning.plans import Plan, parse_upload, recorded_workload
from launcher.providers.base import Offer, Provider
from launcher.providers.choose import choose_provider
from launcher.records.home import check_format
from launcher.records.job_record import JobRecord
from launcher.records.logs import start_log
from launcher.records.result import Result, parse_result
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.load import stored_values, with_defaults
from launcher.waiting import in_parallel


@dataclass(frozen=True)
class FoundJob:
    record: JobRecord
    result: Result
    launch: Mapping[str, Any] | None
    """The settings that its nodes keep. The first release kept none."""
    nodes: list[Node]
    """Those of its nodes that still exist, now running."""
    why_stopped: str | None
    """Why some had been stopped, if that was meant."""


def find_job(provider: Provider, nodes: Sequence[Node]) -> FoundJob | None:
    """The latest job that began an attempt on these nodes. Stopped nodes of that job are started again."""
    by_id = {node.id: node for node in nodes}
    reasons: list[str] = []

    def wake(wanted: Sequence[Node]) -> list[Node]:
        if asleep := [node for node in wanted if node.asleep]:
            provider.report(Alert(f"Starting {plural(len(asleep), 'stopped node')} to fetch the job's logs."))
            losses = provider.losses(asleep).values()
            reasons.extend(str(loss).splitlines()[0] for loss in losses if not isinstance(loss, NodeReclaimed))
        by_id.update((node.id, node) for node in provider.wake(wanted))
        return [by_id[node.id] for node in wanted]

    # A job's name starts with its time. Only the nodes of the latest are asked, or started.
    latest = max(_time_of(node.job) for node in nodes)
    with open_shells(provider, wake([node for node in nodes if _time_of(node.job) == latest])) as shells:
        provider.report(Phase("Looking for the job"))
        found = list(filter(None, in_parallel(read_job, shells, impatient=provider.interrupt)))
    if not found:
        return None
    result, launch = max(found, key=lambda each: (each[0].started or "", each[0].attempts, each[0].status != "running"))
    its_nodes = wake([by_id[node["id"]] for node in result.nodes if node["id"] in by_id])
    return FoundJob(
        JobRecord.named(provider.run.run, str(result.job)), result, launch, its_nodes, next(iter(reasons), None)
    )


def read_job(shell: Shell) -> tuple[Result, Mapping[str, Any] | None] | None:
    """The record of the node's latest job, with this computer's paths, and its stored settings."""
    if not (text := JobFolder(shell, "").describe_current()):
        return None
    try:
        document = json.loads(text)
        check_format(document, f"The job on {shell.node.name}")
        result = parse_result(document)
        # These names become paths here.
        if not (
            re.fullmatch(r"\w[\w-]*", document["job"])
            and all(re.fullmatch(r"\w+/\d+", each.name) for each in result.tasks)
        ):
            raise ValueError("a name is not valid")
        record = JobRecord.named(str(shell.node.run), document["job"])
        tasks = [
            replace(task, log=str(record.log_path(int(result.attempts), task.name)), log_complete=False)
            for task in result.tasks
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise NodeError(f"The job's record on {shell.node.name} is damaged ({error}).") from error
    return replace(result, run=record.run, tasks=tasks, billing_nodes=None), document.get("launch")


def fetch(record: JobRecord, result: Result, shells: Sequence[Shell]) -> tuple[Result, datetime]:
    """Like `fetch_job`, for a result that came from the nodes. The caller holds the record's lock."""
    for attempt in range(1, result.attempts + 1):
        for task in result.tasks:
            start_log(record.log_path(attempt, task.name))
    result, last_active = fetch_job(record, result, shells)
    record.write(result)
    return result, last_active


def plan_adoption(
    job: FoundJob, result: Result, last_active: datetime, found_by: Provider, locating: Mapping[str, Any]
) -> tuple[Plan, Adoption]:
    """`locating` are this computer's settings for reaching the run."""
    own_copy = job.record.read_launch()
    values = stored_values({**(own_copy or job.launch or {}), **result.settings}, f"job {result.job}")
    settings = with_defaults({**values, **locating})
    uploads, missing = [], Problems()
    for text in settings.job.upload if own_copy else ():  # A node must not be able to ask for this computer's files.
        with missing.noted():
            uploads.append(parse_upload(text))
    why_no_retry = job.why_stopped
    if not (own_copy or job.launch):
        why_no_retry = "The release that launched it did not keep its settings."
    elif len(uploads) < len(settings.job.upload):
        why_no_retry, uploads = "Its uploads are not on this computer.", []

    began = datetime.fromisoformat(str(result.started))
    provider = choose_provider(settings, found_by.report, found_by.interrupt, began)
    workload = recorded_workload(result)
    provider.slots = workload.slots
    present = {node.id: node for node in job.nodes}
    nodes = [present.get(each["id"]) or _ended_node(each, provider, began) for each in result.nodes]
    mains = {slot.name for slot in workload.slots if slot.kind == "main"}
    is_over = all(task.log_complete for task in result.tasks if task.name in mains)
    plan = Plan(settings, provider, workload, uploads, Offer(reused=nodes), began)
    return plan, Adoption(result, min(last_active, datetime.now(timezone.utc)) if is_over else None, why_no_retry)


def _ended_node(described: Mapping[str, Any], provider: Provider, launched: datetime) -> Node:
    known = {key: described[key] for key in ("id", "name", "type")}
    run = provider.run
    return Node(**known, provider=provider.name, run=run.run, owner=run.owner, state="terminated", launched=launched)


def _time_of(job: str | None) -> str:
    return (job or "").rpartition("-")[0]
