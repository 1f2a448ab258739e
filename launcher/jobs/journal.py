"""A job's record as it changes: on this computer, and on the job's nodes for whoever attaches."""

import gzip
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any, NamedTuple

from launcher.concurrency import Interrupted, in_parallel, try_all
from launcher.errors import JobCancelled, LauncherError, NodeError, Problems, TakenOver
from launcher.jobs.conclusion import Outcome, conclude
from launcher.jobs.cost import metered, with_redone
from launcher.planning.inputs import job_inputs
from launcher.planning.load import locating_names
from launcher.planning.plans import Plan
from launcher.providers.registry import PROVIDERS
from launcher.remote.job_folder import OUTCOME, RECORD, JobFolder
from launcher.remote.shell import Shell
from launcher.settings.groups import JobSettings, LimitSettings, TelemetrySettings
from launcher.settings.masking import mask, mask_settings
from launcher.state.home import check_format
from launcher.state.identity import tuning_of
from launcher.state.job_record import JobRecord
from launcher.state.output import job_output
from launcher.state.result import Activity, JobResult, TaskResult, Trial, node_record, parse_result, without_secrets
from launcher.types import Node, Rates, hourly_cost

NOT_KEPT = ("detach", "env")
"""These are secret or hold on one computer only. The settings that locate the run are left out too."""
PER_NODE = ("launch", "nodes", "tasks", "hardware", "telemetry", "pending_downloads")
"""The parts of a record that an outcome leaves out, because they grow with the cluster or never change."""
PUBLISH_SECONDS = 5
MOST_NODES_TRIED = 3
LAST_OUTPUT_SECONDS = 900
"""How long after its last output a task may still have been at work. NCCL waits ten minutes for a rank."""


class Journal:
    """The record of a supervised job, without secrets.

    `launch` has the settings that a later attempt needs, besides the result's own. `ended` is when the work of a job
    that was taken over had ended: the time from then until the takeover is not the job's cost.
    """

    def __init__(
        self, plan: Plan, record: JobRecord, result: JobResult, launch: Mapping[str, Any], ended: datetime | None = None
    ) -> None:
        self._env = plan.settings.job.env
        self.record = record
        self.result = without_secrets(result, self._env)
        self.launch = mask_settings(launch, self._env)
        self._ended = ended
        self._opened = datetime.now(timezone.utc)
        self._nodes: Sequence[Node] | None = None
        self._lost_training: tuple[float, float] | None = None
        """From which to which of the job's seconds the attempt that failed had trained."""
        self._thermal_threshold = plan.settings.telemetry.thermal_threshold

    @classmethod
    def of_new_job(cls, plan: Plan) -> "Journal":
        record = JobRecord.new(plan.run)
        output = plan.settings.job.output
        result = JobResult(
            run=record.run,
            job=record.job,
            status="running",
            provider=plan.settings.run.provider,
            owner=plan.provider.owner,
            workload=plan.workload.name,
            inputs=job_inputs(plan.settings, plan.transfers),
            activity="boot",
            tuning=tuning_of(plan.settings.job.env),
            cell=dict(plan.cell),
            trial=Trial(stopped=None, startup_seconds=None, unsteadiness=None) if plan.is_trial else None,
            started=plan.began.isoformat(timespec="microseconds"),
            output=job_output(output, record) if output else None,
            **_cluster_of(plan),
        )
        return cls(plan, record, result, _stored_settings(plan))

    def update(self, **changes: Any) -> None:
        """Change the result and store it. Raise TakenOver if the job is another launcher's by now."""
        self.result = without_secrets(replace(self.result, **changes), self._env)
        try:
            self.record.write(self.result)
        except TakenOver:
            self.result = replace(self.record.read() or self.result, billing_nodes=self.result.billing_nodes)
            raise

    def note_candidate(self, plan: Plan) -> None:
        """Store that the job, which has no nodes yet, now follows this plan."""
        self.launch = mask_settings(_stored_settings(plan), self._env)
        self.update(**_cluster_of(plan))
        self.record.write_launch(self.launch)

    def note_nodes(self, nodes: Sequence[Node]) -> None:
        """Store the job's nodes, and count their cost from when each started."""
        self._skip_to_takeover()
        self._nodes = nodes
        prepaid = sum(node.is_prepaid for node in nodes)
        self.result = replace(self.result, hourly_cost=hourly_cost(nodes), prepaid_nodes=prepaid)
        self.begin("setup")
        self.update(nodes=[node_record(node) for node in nodes])

    def begin(self, activity: Activity) -> None:
        """Count the cost so far, and what follows as this activity's. The next update stores that."""
        before = self._metered()
        if before.activity == "training":
            self._lost_training = (before.activity_began, before.seconds or 0)
        self._skip_to_takeover()
        now = self._metered()
        self.result = replace(now, activity=activity, activity_began=now.seconds or 0)

    def activity_period(self) -> tuple[float, float]:
        """Return the Unix times at which the current activity began and, if that was before a takeover, ended."""
        began = datetime.fromisoformat(str(self.result.started)).timestamp() + self.result.activity_began
        return began, self._ended.timestamp() + LAST_OUTPUT_SECONDS if self._ended else math.inf

    def note_redone(self, checkpoint_age: Callable[[], float]) -> None:
        """Count the last attempt's training since its newest checkpoint as redone, now that the next one begins."""
        if self._lost_training and self.result.hourly_cost:
            began, ended = self._lost_training
            saved = (self._metered().seconds or 0) - checkpoint_age()
            self.result = with_redone(self.result, ended - max(began, saved))
        self._lost_training = None

    def note_survivors(self, nodes: Sequence[Node]) -> None:
        """Count the cost of only these nodes from now on."""
        self.result = self._metered()
        self._nodes = nodes

    def published(self) -> str:
        """Return the record as the nodes keep it."""
        self.record.check_lock()
        return json.dumps({**self.result.to_dict(), "launch": self.launch})

    def publish_end(self, folders: Sequence[JobFolder]) -> None:
        """Give the first node that answers the final record. The others have most of it, and get only the outcome."""
        record = self.published()
        outcome = json.dumps({name: value for name, value in json.loads(record).items() if name not in PER_NODE})

        def send(name: str, text: str, to: Sequence[JobFolder]) -> None:
            compressed = gzip.compress(text.encode())
            in_parallel(lambda folder: folder.publish(name, compressed), to, timeout=PUBLISH_SECONDS + len(to) / 10)

        rest = list(folders)
        for folder in folders[:MOST_NODES_TRIED]:
            rest.remove(folder)
            with suppress(NodeError, Interrupted, TimeoutError):
                send(RECORD, record, [folder])
                break
        send(OUTCOME, outcome, rest)

    def conclude(self, ending: Rates | Exception, tasks: Sequence[TaskResult]) -> None:
        """Conclude the job, only in memory, so that a full disk keeps no node alive.

        An error is masked in place, because the caller goes on to raise it.
        """
        self.result = replace(self.result, tasks=list(tasks))
        if isinstance(ending, LauncherError):
            ending.reword(lambda text: mask(text, self._env))
        try:
            self.record.check_lock()
        except TakenOver:  # Its verdict and its `down` are the successor's. The next update raises this again.
            return
        self.result = conclude(self.record, self._metered(), _outcome_of(ending), self._thermal_threshold)

    def _skip_to_takeover(self) -> None:
        if self._ended:
            until_takeover = self._opened - datetime.fromisoformat(str(self.result.started))
            self.result = replace(self._metered(), seconds=until_takeover.total_seconds())
            self._ended = None

    def _metered(self) -> JobResult:
        return metered(self.result, self._ended or datetime.now(timezone.utc), self._nodes)


def _outcome_of(ending: Rates | Exception) -> Outcome:
    if isinstance(ending, Rates):
        return ending
    if isinstance(ending, Interrupted):
        return "interrupted"
    if isinstance(ending, JobCancelled):
        return "cancelled"
    return ending.failure if isinstance(ending, LauncherError) else LauncherError(repr(ending)).failure


def _cluster_of(plan: Plan) -> dict[str, Any]:
    """Return the fields of a result that depend on which candidate is taken."""
    return {
        "region": plan.provider.location().region,
        "settings": dict(plan.workload.settings),
        "gpus": plan.gpus,
        "candidates": plan.candidates,
    }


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
        "download": [":".join(filter(None, download)) for download in transfers.downloads],
        "allow_open_ports": settings.run.allow_open_ports,
        "identity": plan.provider_plan.identity,
        "identity_profile": plan.provider.location().settings.get("profile"),
        "s3_profile": settings.aws.profile,
        "env_names": [name for name, _ in settings.job.env],
    }


class Published(NamedTuple):
    """A job as a node has it: its record with this computer's paths, and its settings."""

    result: JobResult
    launch: Mapping[str, Any]
    is_whole: bool
    """If not, the job has ended, and another node was sent its tasks' results and its telemetry."""


def read_job(shell: Shell, job: str = "") -> Published | None:
    """Return what was published of that job, or of the node's latest."""
    text, outcome = JobFolder(shell, job).describe()
    if not text:
        return None
    try:
        document = {**json.loads(text), **json.loads(outcome or "{}")}
        check_format(document, f"The job on {shell.node.name}")
        result = parse_result(document)
        # A result masks the credentials that release 0.1.0 published in its settings, but a retry needs them.
        launch = {**document["launch"], **document["settings"]}
        are_tasks_valid = all(re.fullmatch(r"\w+/\d+", task.name) for task in result.tasks)
        if not (are_tasks_valid and re.fullmatch(r"\w[\w-]*", document["job"])):  # These names become paths here.
            raise ValueError("a name is not valid")
        record = JobRecord.named(str(shell.node.run), document["job"])
        tasks = [
            replace(task, log=str(record.log_path(int(result.attempts), task.name)), log_complete=False)
            for task in result.tasks
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise NodeError(f"The job's record on {shell.node.name} is damaged ({error}).") from error
    result = replace(result, run=record.run, region=shell.node.region, owner=shell.node.owner)
    return Published(replace(result, tasks=tasks, billing_nodes=None, downloads=[]), launch, not outcome)


def read_whole_job(shell: Shell, others: Sequence[Shell], job: str = "") -> Published | None:
    """Read the job from this node or, if that has only its outcome, from the one among `others` that has it all."""
    published = read_job(shell, job)
    if not published or published.is_whole:
        return published
    answers = try_all(lambda other: read_job(other, str(published.result.job)), others, Problems())
    return latest_of([published, *answers])


def latest_of(answers: Iterable[Published | None]) -> Published:
    """Return the answer that knows most. There must be one."""
    return max(filter(None, answers), key=lambda answer: (recency(answer.result), answer.is_whole))


def recency(result: JobResult) -> tuple[str, int, bool]:
    """Return a key that orders records by job, and within one job by how far it had come."""
    return result.started or "", result.attempts, result.status != "running"
