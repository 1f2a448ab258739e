"""The plain data that every layer shares."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from datetime import datetime, timezone
from typing import Literal, NamedTuple

NodeKind = Literal["machine", "container", "this computer"]
"""What a provider's nodes are. A container has only the GPUs that it asks for."""


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine or pod. `run` is None if the launcher did not start it. A provider may add fields in a subclass."""

    id: str
    provider: str
    run: str | None
    owner: str | None
    name: str
    state: str
    type: str
    launched: datetime
    region: str | None = None
    zone: str | None = None
    image: str | None = None
    public_address: str | None = None
    private_address: str | None = None
    reason: str | None = None
    """Why the node stopped or ended, in the provider's words."""
    bills: bool = False
    hourly_cost: float | None = None
    """In US dollars, as it was when the node was created. It is 0 in a Capacity Block."""
    spot: bool = False
    efa_interfaces: int = 0
    job: str | None = None
    """The latest job that was given this node, where the provider keeps that."""

    @property
    def ended(self) -> bool:
        return self.state in ("shutting-down", "terminated")

    @property
    def asleep(self) -> bool:
        return self.state in ("stopping", "stopped")

    @property
    def is_prepaid(self) -> bool:
        return self.hourly_cost == 0

    @property
    def job_time(self) -> str:
        """When its job was launched, as the start of that job's name. These sort by time."""
        return (self.job or "").rpartition("-")[0]

    def terminated(self) -> "Node":
        return replace(self, state="terminated", bills=False)


class Leftover(NamedTuple):
    """Something other than a node that was made for a run."""

    run: str
    owner: str | None
    description: str
    awaits_shutdown: bool = False
    """Whether it is held by nodes that are shutting down, and is removed without being asked for after that."""
    bills: bool = False


class Traffic(NamedTuple):
    """What a task receives in each training step of the whole job. It sends as much."""

    bytes: float
    images: int


class GpuSupport(NamedTuple):
    """The NVIDIA GPUs on which a program runs, as a closed range of compute capabilities."""

    program: str
    oldest: float
    newest: float
    remedy: str
    """What to tell the user whose GPU is outside the range."""


TaskKind = Literal["main", "service", "sidecar"]
Framework = Literal["TensorFlow", "PyTorch"]
"""What the images of `ami build` can have."""


@dataclass(frozen=True, kw_only=True)
class Slot:
    """A workload's request for room to run one task."""

    name: str
    node: str
    kind: TaskKind = "main"
    gpus: int = 0
    memory_mib: int = 0
    """A lower bound, for providers whose nodes share one machine."""
    listens: bool = False
    """Whether the task opens a port that has no authentication."""
    may_listen: bool = False
    """Whether the task is the user's program, which may open any port."""
    can_use_efa: bool = False
    """Whether the task may talk to its peers through NCCL or MPI. TensorFlow's gRPC gains nothing from EFA."""
    traffic: Traffic | None = None
    beside: str | None = None
    """The slot, on another node, whose machine and GPUs this one shares."""
    gpu_fraction: float | None = None
    disk_gb: int = 0
    """The disk space that it needs on top of the image's own."""
    in_container: bool = False
    needs_image_setup: bool = True
    framework: Framework = "TensorFlow"
    """Which image a new node boots, and what a bare one installs if it needs the image's setup."""
    uses_image_framework: bool = False
    """Whether the task computes with the framework that its node's image has."""
    gpu_support: GpuSupport | None = None
    """The GPUs that its own program supports, if that is known."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """One process of a job.

    A `main` task must finish, a `service` must stay up until it is stopped, and a `sidecar` decides nothing.
    """

    name: str
    node: str
    argv: tuple[str, ...]
    kind: TaskKind
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    """More variables, which like those of `--env` are never shown or stored."""
    port: int | None = None
    """The task is ready once this port answers."""
    after: tuple[str, ...] = ()
    """Tasks that must be ready before this one starts."""
    progress: str | None = None
    """An extended regular expression for the lines that show a main task at work. Without one, running counts."""
    can_wait: bool = False
    """Whether this is a sidecar that a short job does not need."""


NEVER = "^$ never"
"""As a task's pattern of progress, it keeps the idle switch from taking the task for work."""


class FailureKind(NamedTuple):
    retry: bool
    exit_code: int
    only_once: bool = False
    """Whether the job is given up when it fails in the same way again."""


# Causes come before their symptoms: when several tasks fail together, the earliest kind here is reported.
FAILURE_KINDS = {
    "bad_settings": FailureKind(False, 2),
    "run_busy": FailureKind(False, 3),
    "cloud_error": FailureKind(False, 3),
    "node_lost": FailureKind(False, 3),
    "node_reclaimed": FailureKind(True, 3),
    "spot_interruption": FailureKind(True, 3),
    "node_error": FailureKind(False, 3),
    "gpu_fault": FailureKind(True, 3),
    "bad_node": FailureKind(False, 3),
    "storage_error": FailureKind(False, 3),
    "setup_failed": FailureKind(False, 1),
    "oom": FailureKind(False, 1),
    "server_died": FailureKind(False, 1),
    "py2_error": FailureKind(False, 1),
    "py3_error": FailureKind(False, 1),
    "fatal_environment_error": FailureKind(False, 1),
    "fatal_flag_error": FailureKind(False, 1),
    "gpu_program_error": FailureKind(False, 1),
    "bogus_result": FailureKind(False, 1),
    "port_in_use": FailureKind(True, 1),
    "inference_error": FailureKind(False, 1),
    "stale_ps": FailureKind(True, 1),
    "task_died": FailureKind(True, 1),
    "nccl_system_error": FailureKind(True, 1, only_once=True),
    "rendezvous_timeout": FailureKind(True, 1, only_once=True),
    "collective_timeout": FailureKind(True, 1, only_once=True),
    "retryable_endpoint_failure": FailureKind(True, 1),
    "hang_waiting_for_peer": FailureKind(True, 1),
    "hang_silent": FailureKind(True, 1),
    "internal_error": FailureKind(False, 1),
}
TIMEOUTS = ("rendezvous_timeout", "collective_timeout")
SYMPTOMS = ("nccl_system_error", *TIMEOUTS, "retryable_endpoint_failure")
"""A task may fail in these ways only because another has failed."""


@dataclass(frozen=True)
class Failure:
    """Why an attempt or a job failed. `lines` are the log lines that show it."""

    kind: str
    task: str | None
    message: str
    lines: tuple[str, ...] = ()

    @property
    def precedence(self) -> tuple[int, bool]:
        return list(FAILURE_KINDS).index(self.kind), isinstance(self, OwnError)

    def __str__(self) -> str:
        return "\n".join([self.message, *(f"  | {line}" for line in self.lines)])


class OwnError(Failure):
    """A user's command failed by itself, and not for a lost node, peer or port, or by a signal.

    That only decides about the next attempt. A record keeps it as a plain Failure, to which it is equal.
    """

    __hash__ = Failure.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Failure) and astuple(self) == astuple(other)


Scope = Literal["cluster", "worker", "device", "ambiguous"]
"""Whose rate a figure is. An ambiguous one is the first worker's, which may or may not speak for the cluster."""
IMAGES = "images/s"
SHARED_UNITS = ("steps/s", "batches/s", "iterations/s", "it/s", "GB/s")
"""All ranks take these in lockstep, so such a rate is each device's too, and does not grow with their number."""


@dataclass(frozen=True, kw_only=True)
class Rate:
    """A figure as a log gives it. docs/formats.md describes the fields that a result gets from it."""

    value: float
    unit: str | None = None
    scope: Scope = "cluster"
    stdev: float | None = None
    readings: int = 1
    bounds: tuple[float, float] | None = None
    log_format: str | None = None
    devices: int | None = None
    """How many the whole job used, if the log says."""
    tflops: float | None = None
    """Of one device."""
    mfu: float | None = None


class Rates(NamedTuple):
    """What a job that succeeded has measured: its rate, and the figure that each task printed."""

    rate: Rate | None
    tasks: Mapping[str, float]
    warning: str | None = None
    result_fields: Mapping[str, object] = {}
    """What else the logs gave, as fields of the result."""


@dataclass(frozen=True)
class Finding:
    """A reason why a job was slow, or why its rate may mislead. `subject` is a task or a node."""

    kind: str
    subject: str
    message: str


def is_s3(path: str | None) -> bool:
    return bool(path and path.lower().startswith("s3://"))


def split_name(name: str) -> tuple[str, int]:
    """Return the role and index of a node or task name such as `worker/3`."""
    role, _, index = name.partition("/")
    return role, int(index or 0)


def gpus_seen(slots: Sequence[Slot], node: str) -> int:
    """Return how many GPUs the tasks of that node can see."""
    owners = {slot.beside or slot.name for slot in slots if slot.node == node}
    return sum(slot.gpus for slot in slots if slot.name in owners)


def hourly_cost(nodes: Iterable[Node]) -> float | None:
    """Return what the nodes that bill cost together, or None if a price is not known."""
    prices = [node.hourly_cost for node in nodes if node.bills]
    return None if None in prices else round(sum(filter(None, prices)), 6)


def short_digest(text: str, length: int) -> str:
    """Return the start of the text's SHA-256. It is part of stored names, so it must never change."""
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def counts_images(unit: str | None) -> bool:
    """Return whether a rate in this unit is also given as `images_per_sec`."""
    return unit in (None, IMAGES)


def rate_name(unit: str | None) -> str:
    """Return the unit as it is shown. Images are spelled as tf_cnn_benchmarks spells them."""
    return "images/sec" if unit == IMAGES else unit or "throughput"


def rate_text(rate: float) -> str:
    """Return a rate with two decimals, or with more if it would have fewer than four digits."""
    decimals = 3 - math.floor(math.log10(rate)) if 0 < rate < 10 else 2
    whole, _, fraction = f"{rate:,.{decimals}f}".partition(".")
    return f"{whole}.{fraction.rstrip('0'):0<2}"


def counted(unit: str | None) -> str:
    """Return what a unit counts, such as tokens."""
    return unit.removesuffix("/s") if unit else "units"


def dollars_per_million(hourly: float | None, rate: float | None, unit: str | None, scope: str | None) -> float | None:
    """Return what a million of the unit cost at this rate, if it is the whole cluster's and counts work."""
    return hourly / 3600 / rate * 1e6 if hourly and rate and scope != "ambiguous" and unit != "GB/s" else None


def dollars(amount: float) -> str:
    return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.4f}"


def utc_text(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, timezone.utc):%Y-%m-%d %H:%M} UTC"


def plural(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} copies" if noun == "copy" else f"{count} {noun}s"
