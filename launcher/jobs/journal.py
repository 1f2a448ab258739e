"""A job's record as it changes: on this computer, and on the job's nodes for whoever attaches."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta, timezone
from typing import Any

from launcher.core import Failure, Node, hourly_cost
from launcher.errors import JobCancelled, JobFailed, LauncherError
from launcher.planning.plans import Plan
from launcher.records.job_record import JobRecord
from launcher.records.result import Result
from launcher.remote import files
from launcher.remote.lease import Lease
from launcher.waiting import Interrupted
from launcher.workloads.base import Rates

OF_ONE_COMPUTER = ("region", "profile", "quiet", "detach")
NODE_FIELDS = ("name", "id", "type", "zone", "image", "public_address", "private_address")


class Journal:
    def __init__(self, plan: Plan, adopted: Result | None) -> None:
        self.record = JobRecord.named(plan.run, str(adopted.job)) if adopted else JobRecord.new(plan.run)
        self.result = adopted or Result(
            run=self.record.run,
            job=self.record.job,
            status="running",
            provider=plan.provider.name,
            region=plan.provider.place().get("region"),
            owner=plan.settings.run.owner,
            workload=plan.workload.name,
            settings=dict(plan.workload.settings),
            gpus=plan.gpus,
            started=plan.began.isoformat(timespec="microseconds"),
        )
        settings = plan.settings
        values = {**asdict(settings.ec2), **asdict(settings.limits), **asdict(settings.job)}
        self.launch = {name: value for name, value in values.items() if name not in OF_ONE_COMPUTER}
        """With the result's own settings, all that a later attempt needs. No secrets."""
        if plan.uploads:
            self.launch["upload"] = [f"{source}:{target}" for source, target in plan.uploads]

    def update(self, **changes: Any) -> None:
        self.result = replace(self.result, **changes)
        self.record.write(self.result)

    def note_nodes(self, nodes: Sequence[Node]) -> None:
        self.result = metered(self.result, datetime.now(timezone.utc), nodes)
        self.update(nodes=[{key: getattr(node, key) for key in NODE_FIELDS} for node in nodes])

    def note_survivors(self, nodes: Sequence[Node]) -> None:
        self.result = replace(metered(self.result, datetime.now(timezone.utc)), hourly_cost=hourly_cost(nodes))

    def publish(self, lease: Lease) -> None:
        document = json.dumps({**self.result.to_dict(), "launch": self.launch})
        files.put(lease.folder.shell, f"{lease.path}/job.json", files.File(document.encode(), 0o600))

    def conclude(self, outcome: Rates | Exception, when: datetime) -> None:
        """Only in memory, so that a full disk keeps no node alive."""
        result = metered(self.result, when)
        if isinstance(outcome, Rates):
            self.result = with_rates(result, outcome)
        elif isinstance(outcome, Interrupted | JobCancelled):
            self.result = replace(result, status="interrupted" if isinstance(outcome, Interrupted) else "cancelled")
        else:
            error = outcome if isinstance(outcome, LauncherError) else LauncherError(repr(outcome))
            self.result = replace(result, status="failed", failure=error.failure)


def with_rates(result: Result, rates: Rates) -> Result:
    tasks = [replace(task, images_per_sec=rates.tasks.get(task.name)) for task in result.tasks]
    return replace(result, status="succeeded", images_per_sec=rates.cluster, tasks=tasks)


def metered(result: Result, until: datetime, nodes: Sequence[Node] = ()) -> Result:
    """Carry the time and the cost forward: at the recorded price, or at that of `nodes`, each since it started."""
    started = datetime.fromisoformat(str(result.started))
    since = started + timedelta(seconds=result.seconds or 0)
    until = max(until, since)
    hourly = hourly_cost(nodes) if nodes else result.hourly_cost
    spans = [(node.hourly_cost, max(since, node.launched)) for node in nodes] or [(hourly, since)]
    added = sum((price or 0) * max((until - start).total_seconds(), 0) / 3600 for price, start in spans)
    cost = None if hourly is None else round((result.cost or 0) + added, 6)
    return replace(result, seconds=round((until - started).total_seconds(), 2), hourly_cost=hourly, cost=cost)


def recorded_error(result: Result) -> JobFailed | None:
    """What to raise for a job that has ended."""
    if result.status == "succeeded":
        return None
    ended = Failure("cancelled", None, f"The job was {result.status}.")
    error = JobFailed(result.failure) if result.failure else JobCancelled(ended)
    error.result = result
    return error
