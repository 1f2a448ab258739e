"""The outcome of a job: one shape for Python, `--json` and `result.json`."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, TypedDict, cast

from launcher.errors import reworded
from launcher.settings.masking import Variables, mask, mask_settings
from launcher.state.home import FORMAT, check_format
from launcher.state.identity import Inputs
from launcher.types import IMAGES, Failure, Finding, Node, Scope

Status = Literal["running", "succeeded", "failed", "cancelled", "interrupted", "skipped", "planned"]
"""The last two are for cells of a sweep that have no job."""
RESULT_MARK = "launcher-result: "
"""Stands before the record in the log of an exported pod."""
Activity = Literal["boot", "setup", "training"]


# The parts of a result are TypedDicts, because users index them as they do the JSON. docs/formats.md has the fields.
class NodeRecord(TypedDict):
    name: str
    id: str
    type: str
    zone: str | None
    image: str | None
    public_address: str | None
    private_address: str | None
    efa_interfaces: int
    """A result of release 0.1.0 lacks it."""


class GpuHardware(TypedDict):
    number: int
    uuid: str | None
    name: str | None
    memory_mib: float | None


class Hardware(TypedDict, total=False):
    """What a node is made of. It is empty for a node without Python 3."""

    machine: str
    kernel: str
    cpu: str
    cores: int
    memory_mib: int
    driver: str | None
    gpus: list[GpuHardware]
    baseline_gbit: float


class GpuUsage(TypedDict, total=False):
    """A GPU's samples, as means and peaks. Lambda's thermal logs give only the first three."""

    number: int
    samples: int
    peak_temperature: float | None
    peak_memory_mib: float | None
    utilisation: float | None
    power_w: float | None
    clock_mhz: float | None
    max_clock_mhz: float | None
    throttling: dict[str, float]
    """The share of the samples that gave each reason."""


class TaskUsage(TypedDict):
    samples: int
    running: float
    """How many cores it used, on average."""
    waiting: float
    """How many of its threads were waiting for a core, on average."""
    stopped: float
    """The share of the samples in which a signal had it stopped."""


class RankUsage(TypedDict):
    """The shares of a rank's stack samples. The rest were in calls to TensorFlow or JAX."""

    task: str
    samples: int
    input: float
    peers: float
    """In PyTorch's collectives or its backward pass."""
    own: float


class NodeUsage(TypedDict):
    """A node's samples, as the means and peaks that findings rest on."""

    samples: int
    cpu_percent: float | None
    peak_memory_mib: float | None
    received_mbit: float | None
    sent_mbit: float | None
    gpus: list[GpuUsage]
    tasks: dict[str, TaskUsage]
    ranks: list[RankUsage]
    """A result of release 0.1.0 lacks it."""
    queue_samples: int
    unsent: dict[str, float]
    """By peer, the share of the samples in which the network had yet to deliver data to it."""
    unread: float
    """The share of the samples in which data had arrived that no task had read."""
    is_timed: bool
    """Whether the samples are those of the timed steps, rather than of the whole attempt."""


class Copies(TypedDict):
    """The scores of a benchmark's copies, and how long they ran together."""

    scores: list[float]
    sum: float
    stdev: float
    overlap_seconds: float | None
    longest_seconds: float | None


class StepTime(TypedDict):
    """A training step of the torch workload, in milliseconds."""

    step_ms: float
    compute_ms: float
    """What the slowest rank takes for a step with the communication turned off."""
    communication_ms: float
    """The rest of the step, which is the communication that compute does not hide."""
    compute_ms_by_task: dict[str, float]
    """That of each task's slowest rank."""


class Trial(TypedDict):
    stopped: Literal["steady", "unsteady"] | None
    startup_seconds: float | None
    unsteadiness: float | None


class Measurement(TypedDict):
    """The throughput and latency of one model at one batch size and concurrency."""

    model: str
    batch_size: int
    concurrency: int
    images_per_sec: float
    stdev: float | None
    p50_ms: float
    p90_ms: float
    p95_ms: float
    p99_ms: float
    passes: int
    images: int
    seconds: float
    server_images: int | None
    requests_per_batch: int
    input: str
    runs_on: str | None


@dataclass(frozen=True, kw_only=True)
class TaskResult:
    name: str
    node: str = ""
    exit_code: int | None
    """None while the task runs, and when the launcher stopped it."""
    throughput: float | None = None
    """The rate that the task itself printed."""
    images_per_sec: float | None = None
    log: str
    log_complete: bool = True
    """False while the node may hold more of the log, or of the telemetry samples, than this computer has."""


@dataclass(frozen=True, kw_only=True)
class JobResult:
    """A job's record. A rate that is not known is None, never 0."""

    format: int = FORMAT
    run: str | None = None
    job: str | None = None
    status: Status
    attempts: int = 0
    throughput: float | None = None
    """The whole cluster's rate."""
    unit: str | None = None
    images_per_sec: float | None = None
    """The throughput, if its unit is images or was not stated."""
    throughput_stdev: float | None = None
    throughput_range: list[float] | None = None
    """The least and the most that it can be, if the log's numbers are coarsely rounded."""
    throughput_per_device: float | None = None
    readings: int | None = None
    """How many figures in the log it is the median of."""
    metric_scope: Scope | None = None
    log_format: str | None = None
    """The trainer that was recognised."""
    devices: int | None = None
    tflops_per_device: float | None = None
    mfu: float | None = None
    failure: Failure | None = None
    tasks: list[TaskResult] = field(default_factory=list)
    """The tasks of the last attempt."""
    retried: list[Failure] = field(default_factory=list)
    """What ended each earlier attempt."""
    provider: str | None = None
    region: str | None = None
    owner: str | None = None
    workload: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    """The benchmark's settings as they ran, defaults filled in."""
    inputs: Inputs | None = None
    """None for a job of release 0.1.0."""
    gpus: int = 0
    nodes: list[NodeRecord] = field(default_factory=list)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    """If the launch listed several types or regions, what became of each combination."""
    versions: dict[str, str] = field(default_factory=dict)
    started: str | None = None
    seconds: float | None = None
    hourly_cost: float | None = None
    """Of the job's nodes, in US dollars."""
    cost: float | None = None
    """What they cost during `seconds`."""
    prepaid_nodes: int = 0
    """How many of them are in a Capacity Block, and so in neither figure."""
    costs: dict[str, float] = field(default_factory=dict)
    """That cost by activity. The training that a later attempt had to do again is `redone`."""
    activity: Activity | None = None
    activity_began: float = 0
    """What a running job's nodes are being paid for, and from which of its `seconds` on."""
    billing_nodes: int | None = None
    """How many of the run's nodes still cost money when the launch ended."""
    downloads: list[str] = field(default_factory=list)
    """The files and folders that were downloaded."""
    pending_downloads: dict[str, list[str]] = field(default_factory=dict)
    """The paths that are still to be downloaded, by node."""
    missing_downloads: list[str] = field(default_factory=list)
    """The paths that no node had after the job succeeded. Its nodes are kept, as the files may have another name."""
    output: str | None = None
    """This job's folder or S3 prefix under the `output` setting."""
    hardware: dict[str, Hardware] = field(default_factory=dict)
    """By node."""
    telemetry: dict[str, NodeUsage] = field(default_factory=dict)
    """By node, summed up over the timed steps."""
    findings: list[Finding] = field(default_factory=list)
    copies: Copies | None = None
    step_time: StepTime | None = None
    tuning: dict[str, str] = field(default_factory=dict)
    """A digest of each `env` variable that tunes TensorFlow or its libraries. It keeps unlike jobs apart."""
    measurements: list[Measurement] = field(default_factory=list)
    """Of inference: one for each model, batch size and concurrency that was finished."""
    check: dict[str, Any] | None = None
    """What `check` or --check measured on each node, and what it skipped."""
    trial: Trial | None = None
    cell: dict[str, Any] = field(default_factory=dict)
    """In a sweep, the settings that set this job apart."""

    def __post_init__(self) -> None:
        """Mask the credentials in URLs, whatever made the result. Release 0.1.0 stored them."""
        for name, value in _masked_fields(self, ()).items():
            object.__setattr__(self, name, value)

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        return dict(json.loads(json.dumps(asdict(self))))


def node_record(node: Node) -> NodeRecord:
    """Return what a result keeps of a node."""
    return cast(NodeRecord, {name: getattr(node, name) for name in NodeRecord.__annotations__})


def without_secrets(result: JobResult, env: Variables) -> JobResult:
    """Return the result with the values of `env` masked too."""
    return replace(result, **_masked_fields(result, env))


def _masked_fields(result: JobResult, env: Variables) -> dict[str, Any]:
    masked = partial(reworded, change=lambda text: mask(text, env))
    return {
        "settings": mask_settings(result.settings, env),
        "cell": mask_settings(result.cell, env),
        "failure": result.failure and masked(result.failure),
        "retried": list(map(masked, result.retried)),
    }


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """Return a result's document with the rates that release 0.1.0 stored only as `images_per_sec`."""
    if "throughput" in document:
        return document
    rate, is_command = document.get("images_per_sec"), "metric" in document.get("settings", {})
    tasks = [{**task, "throughput": task.get("images_per_sec")} for task in document["tasks"]]
    if not rate:
        return {**document, "tasks": tasks}
    is_ambiguous = is_command and sum(bool(task["throughput"]) for task in tasks) > 1
    described = {"unit": None if is_command else IMAGES, "metric_scope": "ambiguous" if is_ambiguous else "cluster"}
    return {**document, "throughput": rate, "tasks": tasks, **described}


def parse_result(document: dict[str, Any]) -> JobResult:
    def known(shape: Any, values: dict[str, Any]) -> dict[str, Any]:
        # Later releases may add fields within a format.
        return {name: value for name, value in values.items() if name in shape.__dataclass_fields__}

    def failure(values: dict[str, Any]) -> Failure:
        return Failure(**{**known(Failure, values), "lines": tuple(values.get("lines", ()))})

    document = migrated(document)
    nested = {
        "failure": document["failure"] and failure(document["failure"]),
        "retried": list(map(failure, document.get("retried", []))),
        "findings": [Finding(**known(Finding, finding)) for finding in document.get("findings", [])],
        "tasks": [TaskResult(**known(TaskResult, task)) for task in document["tasks"]],
    }
    return JobResult(**{**known(JobResult, document), **nested})


def results_in_log(text: str) -> Iterator[JobResult]:
    """Yield the results that exported pods printed. A line that was cut off is left out."""
    for found in re.finditer(f"{RESULT_MARK}(.*)", text):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            document, _ = json.JSONDecoder().raw_decode(found[1])
            check_format(document, "A result in the log")
            yield parse_result(document)
