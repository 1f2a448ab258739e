"""A job's record as it changes: on this computer, and on the job's nodes for whoever attaches."""

import gzip
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta, timezone
from typing import Any

from launcher.concurrency import Interrupted
from launcher.errors import JobCancelled, JobFailed, LauncherError, NodeError, TakenOver
from launcher.jobs.analysis import assessed
from launcher.planning.load import locating_names
from launcher.planning.plans import Plan
from launcher.providers.registry import PROVIDERS
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.groups import JobSettings, LimitSettings, TelemetrySettings
from launcher.settings.masking import mask, mask_settings
from launcher.state.home import check_format
from launcher.state.job_record import JobRecord
from launcher.state.output import job_output
from launcher.state.result import JobResult, parse_result, tuning_of, with_rates, without_secrets
from launcher.types import Failure, Node, Rates, hourly_cost

NOT_KEPT = ("detach", "env")
"""Secrets, and what holds on one computer only, as the settings that locate the run do too."""
NODE_FIELDS = ("name", "id", "type", "zone", "image", "public_address", "private_address")


class Journal:
    """`ended` is when the work of an `adopted` job ended. The time that it then lay there is not the job's cost."""

    def __init__(
        self,
        plan: Plan,
        adopted: JobResult | None = None,
        ended: datetime | None = None,
        launch: Mapping[str, Any] | None = None,
    ) -> None:
        self._ended = ended
        self._env = plan.settings.job.env
        self._opened = datetime.now(timezone.utc)
        self._nodes: Sequence[Node] | None = None
        self._thermal_threshold = plan.settings.telemetry.thermal_threshold
        self.record = JobRecord.named(plan.run, str(adopted.job)) if adopted else JobRecord.new(plan.run)
        self.result = adopted or JobResult(
            run=self.record.run,
            job=self.record.job,
            status="running",
            provider=plan.settings.run.provider,
            region=plan.provider.location().region,
            owner=plan.provider.owner,
            workload=plan.workload.name,
            settings=dict(plan.workload.settings),
            gpus=plan.gpus,
            tuning=tuning_of(plan.settings.job.env),
            cell=dict(plan.cell),
            started=plan.began.isoformat(timespec="microseconds"),
        )
        if plan.settings.job.output and not adopted:
            self.result = replace(self.result, output=job_output(plan.settings.job.output, self.record))
        self.result = without_secrets(self.result, self._env)
        stored = launch if adopted else _stored_settings(plan)
        self.launch = stored and mask_settings(stored, self._env)
        """With the result's own settings, all that a later attempt needs. No secrets."""

    def update(self, **changes: Any) -> None:
        """Change the result and store it. Raise TakenOver if the job is another launcher's by now."""
        self.result = without_secrets(replace(self.result, **changes), self._env)
        try:
            self.record.write(self.result)
        except TakenOver:
            self.result = replace(self.record.read() or self.result, billing_nodes=self.result.billing_nodes)
            raise

    def note_nodes(self, nodes: Sequence[Node]) -> None:
        if self._ended:
            lain = self._opened - datetime.fromisoformat(str(self.result.started))
            self.result, self._ended = replace(self._metered(), seconds=lain.total_seconds()), None
        self.result, self._nodes = replace(self.result, hourly_cost=hourly_cost(nodes)), nodes
        self.result = self._metered()
        self.update(nodes=[{key: getattr(node, key) for key in NODE_FIELDS} for node in nodes])

    def note_survivors(self, nodes: Sequence[Node]) -> None:
        self.result, self._nodes = self._metered(), nodes

    def published(self) -> bytes:
        """For job.json. Compressed, because every node gets it and it grows with their number."""
        self.record.check_lock()
        return gzip.compress(json.dumps({**self.result.to_dict(), "launch": self.launch}).encode())

    def conclude(self, outcome: Rates | Exception) -> None:
        """Conclude the job, only in memory, so that a full disk keeps no node alive.

        An error is masked in place, because the caller goes on to raise it.
        """
        if isinstance(outcome, LauncherError):
            outcome.reword(lambda text: mask(text, self._env))
        try:
            self.record.check_lock()
        except TakenOver:  # Its verdict and its `down` are the successor's. The next update raises this again.
            return
        result = self._metered()
        if isinstance(outcome, Rates):
            self.result = with_rates(result, outcome)
        elif isinstance(outcome, Interrupted | JobCancelled):
            self.result = replace(result, status="interrupted" if isinstance(outcome, Interrupted) else "cancelled")
        else:
            error = outcome if isinstance(outcome, LauncherError) else LauncherError(repr(outcome))
            self.result = replace(result, status="failed", failure=error.failure)
        self.result = assessed(self.record, self.result, self._thermal_threshold)

    def _metered(self) -> JobResult:
        return metered(self.result, self._ended or datetime.now(timezone.utc), self._nodes)


def _stored_settings(plan: Plan) -> dict[str, Any]:
    settings, transfers = plan.settings, plan.transfers
    kept = (*PROVIDERS[settings.run.provider].settings, LimitSettings, JobSettings, TelemetrySettings)
    groups: list[Any] = [settings.of(group) for group in kept]
    not_kept = (*locating_names(), *NOT_KEPT)
    return {
        **{name: value for group in groups for name, value in asdict(group).items() if name not in not_kept},
        "workdir": transfers.workdir,
        "upload": [f"{source}:{target}" for source, target, _ in transfers.uploads],
        "data_uploads": [f"{source}:{target}" for source, target, is_data in transfers.uploads if is_data],
        "download": [":".join(filter(None, each)) for each in transfers.downloads],
        "allow_open_ports": settings.run.allow_open_ports,
        "identity": plan.provider_plan.identity,
        "identity_profile": plan.provider.location().settings.get("profile"),
        "s3_profile": settings.aws.profile,
        "env_names": [name for name, _ in settings.job.env],
    }


def read_job(shell: Shell, job: str = "") -> tuple[JobResult, Mapping[str, Any] | None] | None:
    """What was published of that job, or of the node's latest: its record with this computer's paths, and settings."""
    if not (text := JobFolder(shell, job).describe()):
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
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise NodeError(f"The job's record on {shell.node.name} is damaged ({error}).") from error
    place: dict[str, Any] = {"run": record.run, "region": shell.node.region, "owner": shell.node.owner}
    # A result masks the credentials that an earlier release published, but a retry needs them.
    launch = document.get("launch") and {**document["launch"], **document.get("settings", {})}
    return replace(result, **place, tasks=tasks, billing_nodes=None, downloads=[]), launch


def advance(result: JobResult) -> tuple[str, int, bool]:
    """Puts records in order: by job, and within one job by how far it had come."""
    return result.started or "", result.attempts, result.status != "running"


def metered(result: JobResult, until: datetime, nodes: Sequence[Node] | None = None) -> JobResult:
    """Carry the time and the cost forward: for `nodes`, each since it started, or else at the recorded price."""
    started = datetime.fromisoformat(str(result.started))
    since = started + timedelta(seconds=result.seconds or 0)
    until = max(until, since)
    spans = [(result.hourly_cost, since)] if nodes is None else [(each.hourly_cost, each.launched) for each in nodes]
    added = sum((price or 0) * max((until - max(since, start)).total_seconds(), 0) / 3600 for price, start in spans)
    cost = None if result.hourly_cost is None else round((result.cost or 0) + added, 6)
    return replace(result, seconds=round((until - started).total_seconds(), 2), cost=cost)


def recorded_error(result: JobResult) -> JobFailed | None:
    """What to raise for a job that has ended."""
    if result.status == "succeeded":
        return None
    ended = Failure("cancelled", None, f"The job was {result.status}.")
    error = JobFailed(result.failure) if result.failure else JobCancelled(ended)
    error.result = result
    return error
