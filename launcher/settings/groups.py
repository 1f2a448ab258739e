"""The settings that providers and workloads share. They declare their own in their folders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

from launcher.settings.declaration import Pairs, changed_settings, setting
from launcher.types import NodeKind, Slot, is_s3

Group = TypeVar("Group")

MAX_NODES = 1000
RUN_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
ON_NODE = "node:"
"""The prefix of a path that is on the node already."""


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    run: str = setting(
        "default", "name of the cluster; a launch with the same name reuses its nodes", common=True, pattern=RUN_NAME
    )
    provider: str = setting("ec2", "where the nodes come from", common=True)
    num_workers: int = setting(1, "number of workers", common=True, ge=1, le=MAX_NODES)
    num_ps: int | None = setting(
        None, "number of parameter servers", "1, or 0 if the workload needs none", common=True, ge=0, le=MAX_NODES
    )
    colocate_ps: bool = setting(False, "run the parameter servers on the workers' nodes, round-robin")
    owner: str = setting("", "who owns the run", "your user name, plus your AWS identity on EC2", max_length=256)
    allow_open_ports: bool = setting(False, "run even if the tasks' ports cannot be closed to outsiders")

    def worker_slots(self, **needs: Any) -> list[Slot]:
        return list(_worker_slots(self.num_workers, **needs))

    def ps_slots(self, **needs: Any) -> list[Slot]:
        slots = []
        for index in range(self.num_ps or 0):
            node = f"worker/{index % self.num_workers}" if self.colocate_ps else f"ps/{index}"
            slots.append(Slot(name=f"ps/{index}", node=node, kind="service", **needs))
        return slots


@dataclass(frozen=True)
class AwsSettings:
    """AWS"""

    region: str | None = setting(
        None, "AWS region, or A,B for a launch to try them in order", "from your AWS configuration", alternatives=True
    )
    profile: str | None = setting(None, "AWS profile", "from your AWS configuration")


@dataclass(frozen=True)
class ContainerSettings:
    """Containers"""

    image: str | None = setting(None, "container image to run the job in")


@dataclass(frozen=True)
class LimitSettings:
    """Limits on spending"""

    idle_minutes: float = setting(30, "power a node off after this many idle minutes; 0 means never", ge=0, le=10**6)
    max_hours: float | None = setting(
        None,
        "power nodes off this many hours after the launch; 0 means never",
        "keep their current limit",
        ge=0,
        le=10**5,
    )
    max_hourly_cost: float | None = setting(None, "refuse a run that costs more than this, in US dollars an hour", ge=0)
    wait_for_capacity: float = setting(0, "minutes to keep trying while every zone, or the cluster, is full", ge=0)


@dataclass(frozen=True)
class AccessSettings:
    """SSH"""

    ssh_key_path: str | None = setting(
        None, "private key file", "ssh-agent's key or the launcher's", env="SSH_KEY_PATH"
    )
    ssh_key_passphrase: str | None = setting(
        None, "passphrase of the private key; never stored", flag=False, secret=True
    )
    ssh_user: str = setting("ubuntu", "login name on the nodes")
    ssh_port: int = setting(22, "SSH port of the nodes", ge=1, le=65535)
    ssh_from: tuple[str, ...] = setting((), "address or CIDR range to allow SSH from; repeatable", "your address")
    address_service: str = setting(
        "https://checkip.amazonaws.com", "URL that returns this computer's public address", flag=False
    )
    private_ip: bool = setting(False, "connect to the nodes' private IP addresses")
    jump_host: str | None = setting(None, "[USER@]HOST[:PORT] to connect through, like ssh -J")
    proxy_command: str | None = setting(
        None, "command to connect through, like ssh's ProxyCommand, or none", "that of your ssh_config"
    )
    ssm: bool = setting(False, "connect through AWS Systems Manager's Session Manager, with no open port")
    host_keys: Literal["verify", "strict", "pin"] = setting(
        "verify", "check a new node's host key by token or console output, by console output only, or not at all"
    )


WAYS_IN = ("ssm", "proxy_command", "jump_host")
"""These access settings rule each other out."""


def ways_in(values: Mapping[str, Any]) -> list[str]:
    """Return those of WAYS_IN that the values turn on."""
    return [name for name in WAYS_IN if values.get(name) and values[name] != "none"]


@dataclass(frozen=True)
class JobSettings:
    """The job"""

    workload: str = setting(
        "tf_cnn_benchmarks", "what to run", "tf_cnn_benchmarks, or cnn on the local provider without benchmarks_dir"
    )
    down: bool = setting(False, "terminate the run after the job, whether it succeeds or fails", common=True)
    detach: bool = setting(False, "return once the tasks are running, and supervise them in the background")
    check: bool = setting(False, "check the nodes first, as `launcher check` does, and replace bad ones on EC2")
    upload: tuple[str, ...] = setting((), "LOCAL[:REMOTE], a file or folder to copy to every node; repeatable")
    setup: tuple[str, ...] = setting(
        (), "shell command or script file to run once on each node; repeatable", path="script"
    )
    env: Pairs = setting(
        (), "NAME=VALUE for the tasks, or NAME to pass on its local value; never stored; repeatable", secret=True
    )
    download: tuple[str, ...] = setting((), "REMOTE[:LOCAL], a file or folder to download after the job; repeatable")
    output: str | None = setting(None, "folder or s3://BUCKET/PREFIX for the logs, result and checkpoints")
    resume: str | None = setting(None, "start from the checkpoints in this folder of an earlier job under `output`")
    share_data: bool = setting(True, "copy only each worker's shard of a data_dir in S3")
    python: str | None = setting(None, "Python interpreter on the nodes", "that of the environment found there")
    activate: str | None = setting(
        None, "conda environment, virtualenv or shell command to activate before a task", path="on_node"
    )
    max_attempts: int | None = setting(
        None, "attempts before a job fails", "3, with no retry after a command's own error", ge=1
    )
    max_interruptions: int = setting(
        5, "spot interruptions that a job may survive; they do not count as attempts", ge=0
    )
    start_timeout: float = setting(600, "seconds to wait for each of boot, SSH and the start of training", gt=0)
    stall_timeout: float | None = setting(
        600,
        "seconds without a training step, or a command's output, that count as a stall",
        "600; for a command, by the pace of its steps",
        gt=0,
    )
    quiet: bool = setting(False, "show only warnings, errors and the result")


@dataclass(frozen=True)
class TaskSettings:
    """Devices and data"""

    device: Literal["gpu", "cpu"] | None = setting(
        None, "what to compute on", "gpu if the node has one, but cpu on the local provider without gpu_fraction"
    )
    num_gpus: int | None = setting(None, "devices per worker", "all its GPUs, or one CPU device", ge=1)
    gpu_fraction: float | None = setting(
        None, "fraction of the GPU's memory for each task", "copies share 0.8", gt=0, le=1
    )
    data_dir: str | None = setting(
        None, "training data: a folder on the nodes, or s3://BUCKET/PREFIX", "synthetic data", path="on_node"
    )
    flops_per_unit: float | None = setting(
        None, "FLOPs that one image, token or other unit of the throughput takes, for the MFU", "from the log", gt=0
    )
    workload_args: tuple[str, ...] = setting(
        (), "extra flags for the benchmark; on the command line, what follows --", flag=False
    )


@dataclass(frozen=True)
class TelemetrySettings:
    """Telemetry"""

    telemetry: bool = setting(True, "sample every node's GPUs, CPU, memory and network")
    sample_seconds: float = setting(1, "seconds between samples", ge=0.1, le=3600)
    thermal_threshold: float = setting(85, "temperature in Celsius from which a GPU is reported as hot", gt=0)


@dataclass(frozen=True)
class SweepSettings:
    """The sweep"""

    runs: int = setting(1, "repeats of each cell", "the file's `repeats`, or 3 for Lambda's files", ge=1)
    min_gpus: int | None = setting(None, "run each cell with every number of GPUs from this to max_gpus", ge=1, le=1024)
    max_gpus: int | None = setting(None, "the largest number of GPUs to run each cell with", ge=1, le=1024)
    max_cost: float | None = setting(None, "stop the sweep when it has cost this many US dollars", gt=0)
    dry_run: bool = setting(False, "check and list the cells with their prices, and launch nothing")
    retry_failed: bool = setting(False, "also run the cells that failed before")
    fresh: bool = setting(False, "run every cell, even if it has a result")


COMMON_GROUPS = (
    RunSettings,
    AwsSettings,
    ContainerSettings,
    LimitSettings,
    AccessSettings,
    JobSettings,
    TaskSettings,
    TelemetrySettings,
)


def _shortcut_to(group: type[Group]) -> "cached_property[Group]":
    return cached_property(lambda settings: settings.of(group))


@dataclass(frozen=True)
class Settings:
    """All the settings of a launch, in groups. `of` returns a provider's or a workload's own group."""

    groups: tuple[Any, ...]
    node_kind: NodeKind
    """What the chosen provider's nodes are, which is all that a workload knows about it."""
    files: tuple[str, ...] = field(default=(), compare=False)
    """The files that they were read from."""
    is_for_any_job: bool = field(default=False, compare=False)
    """Whether the nodes come up before their workload is known."""

    @classmethod
    def build(cls, groups: Iterable[type], values: Mapping[str, Any], node_kind: NodeKind) -> "Settings":
        return cls(tuple(group(**_values_for(group, values)) for group in groups), node_kind)

    def of(self, group: type[Group]) -> Group:
        return next(instance for instance in self.groups if type(instance) is group)

    def replace(self, **values: Any) -> "Settings":
        names = values.keys()
        groups = (
            group if names.isdisjoint(vars(group)) else type(group)(**vars(group) | _values_for(group, values))
            for group in self.groups
        )
        return replace(self, groups=tuple(groups))

    def values(self) -> dict[str, Any]:
        return {name: value for group in self.groups for name, value in vars(group).items()}

    def changed(self) -> dict[str, Any]:
        """Return the values that are not their setting's default."""
        return {name: getattr(group, name) for group in self.groups for name in changed_settings(group)}

    run = _shortcut_to(RunSettings)
    aws = _shortcut_to(AwsSettings)
    limits = _shortcut_to(LimitSettings)
    access = _shortcut_to(AccessSettings)
    job = _shortcut_to(JobSettings)
    task = _shortcut_to(TaskSettings)
    telemetry = _shortcut_to(TelemetrySettings)


@lru_cache(1000)
def _worker_slots(count: int, **needs: Any) -> list[Slot]:
    return [Slot(name=f"worker/{index}", node=f"worker/{index}", **needs) for index in range(count)]


def _values_for(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in group.__dataclass_fields__}


def local_data(text: str | None) -> Path | None:
    """Return the path that a `data` setting names, unless it is in S3 or on the node."""
    return Path(text).expanduser().resolve() if text and not (is_s3(text) or text.startswith(ON_NODE)) else None
