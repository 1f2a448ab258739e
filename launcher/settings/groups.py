"""The settings that belong to no one provider or workload. Those declare their own, each in its `settings.py`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar

from launcher.settings.declaration import Pairs, changed_settings, setting
from launcher.types import NodeKind

Group = TypeVar("Group")

MAX_NODES = 1000
RUN_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
ON_NODE = "node:"
"""The prefix of a path that is on the node already."""


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    run: str = setting("default", "name of the cluster; the same name reuses its nodes", common=True, pattern=RUN_NAME)
    provider: str = setting("ec2", "where the nodes come from", common=True)
    num_workers: int = setting(1, "number of workers", common=True, ge=1, le=MAX_NODES)
    num_ps: int | None = setting(
        None, "number of parameter servers; 1 unless the workload or mode has none", common=True, ge=0, le=MAX_NODES
    )
    colocate_ps: bool = setting(False, "run the parameter servers on the workers' nodes, in turn")
    owner: str = setting(
        "", "whose run it is; your user name, on EC2 with your AWS identity, unless given", max_length=256
    )
    allow_open_ports: bool = setting(False, "run even where the tasks' ports cannot be closed to outsiders")


@dataclass(frozen=True)
class AwsSettings:
    """AWS"""

    region: str | None = setting(None, "AWS region; boto3's unless given")
    profile: str | None = setting(None, "AWS profile; boto3's unless given")


@dataclass(frozen=True)
class ContainerSettings:
    """Containers"""

    image: str | None = setting(None, "container image of the pods, or of Triton for `infer`")


@dataclass(frozen=True)
class LimitSettings:
    """Limits on spending"""

    idle_minutes: float = setting(30, "minutes after which an idle node powers off; 0 for never", ge=0, le=10**6)
    max_hours: float | None = setting(
        None,
        "hours from the launch until the nodes power off, idle or not; 0 for never; they keep their limit unless given",
        ge=0,
        le=10**5,
    )
    max_hourly_cost: float | None = setting(None, "refuse a run that costs more US dollars an hour", ge=0)
    wait_for_capacity: float = setting(0, "minutes to keep trying while every zone, or the cluster, is full", ge=0)


@dataclass(frozen=True)
class AccessSettings:
    """SSH"""

    ssh_key_path: str | None = setting(
        None, "private key file; the agent's or the launcher's own unless given", env="SSH_KEY_PATH"
    )
    ssh_key_passphrase: str | None = setting(None, "passphrase of that file; never stored", flag=False, secret=True)
    ssh_user: str = setting("ubuntu", "login name on the nodes")
    ssh_port: int = setting(22, "SSH port of the nodes", ge=1, le=65535)
    ssh_from: tuple[str, ...] = setting((), "address or CIDR range to admit SSH from; yours unless given; repeatable")
    address_service: str = setting(
        "https://checkip.amazonaws.com", "URL that answers with this computer's public address", flag=False
    )
    private_ip: bool = setting(False, "connect to the nodes' private addresses")
    jump_host: str | None = setting(None, "[USER@]HOST[:PORT] to connect through, as with ssh -J")
    host_keys: Literal["verify", "strict", "pin"] = setting(
        "verify", "check a node's first login by its token or console output, by the console alone, or not at all"
    )


@dataclass(frozen=True)
class JobSettings:
    """The job"""

    workload: str = setting(
        "tf_cnn_benchmarks", "what to run; the local provider runs cnn unless benchmarks_dir is given"
    )
    down: bool = setting(False, "terminate the run after the job, pass or fail", common=True)
    detach: bool = setting(False, "return once the tasks run, and supervise them in the background")
    upload: tuple[str, ...] = setting((), "LOCAL[:REMOTE], a file or folder to push to every node; repeatable")
    setup: tuple[str, ...] = setting(
        (), "shell command, or a file with a script, to run once on each node; repeatable", path="script"
    )
    env: Pairs = setting(
        (), "NAME=VALUE for the tasks, or NAME for its value here; never stored; repeatable", secret=True
    )
    download: tuple[str, ...] = setting((), "REMOTE[:LOCAL], a file or folder to fetch after the job; repeatable")
    output: str | None = setting(None, "folder or s3://BUCKET/PREFIX that receives logs, result and checkpoints")
    resume: str | None = setting(None, "an earlier job's place under `output`, whose checkpoints this job starts from")
    share_data: bool = setting(True, "give each worker only its share of a data_dir in S3")
    python: str | None = setting(None, "Python on the nodes; that of the environment found unless given")
    activate: str | None = setting(
        None, "conda environment, virtualenv or shell command that sets up a task", path="on_node"
    )
    max_attempts: int | None = setting(
        None, "attempts before a job fails; unless given, 3, and a command's own error is not retried", ge=1
    )
    max_interruptions: int = setting(5, "spot interruptions that a job may survive, besides its attempts", ge=0)
    start_timeout: float = setting(
        600, "seconds each for nodes to boot, for SSH to answer and for training to begin", gt=0
    )
    stall_timeout: float | None = setting(
        600,
        "seconds without a training step that count as a stall; for a command, without output and only if given",
        gt=0,
    )
    quiet: bool = setting(False, "show only warnings, errors and the result")


@dataclass(frozen=True)
class TaskSettings:
    """Devices and data"""

    device: Literal["gpu", "cpu"] | None = setting(None, "gpu if the instance type has one; cpu on the local provider")
    num_gpus: int | None = setting(None, "devices per worker; all its GPUs, or one CPU device", ge=1)
    gpu_fraction: float | None = setting(
        None, "share of the GPU's memory for each task; 0.8 in all for copies, unless given", gt=0, le=1
    )
    data_dir: str | None = setting(
        None, "training data on the nodes, or s3://BUCKET/PREFIX; synthetic data unless given", path="on_node"
    )
    workload_args: tuple[str, ...] = setting((), "more flags for the benchmark: what follows --", flag=False)


@dataclass(frozen=True)
class TelemetrySettings:
    """Telemetry"""

    telemetry: bool = setting(True, "sample every node's GPUs, CPU, memory and network")
    sample_seconds: float = setting(1, "seconds between two samples", ge=0.1, le=3600)
    thermal_threshold: float = setting(85, "degrees Celsius from which a GPU is reported as hot", gt=0)


@dataclass(frozen=True)
class SweepSettings:
    """The sweep"""

    runs: int = setting(1, "repeats of each cell; the file's `repeats`, or 3 for Lambda's files, unless given", ge=1)
    min_gpus: int | None = setting(None, "run each cell with every number of GPUs from this one ...", ge=1, le=1024)
    max_gpus: int | None = setting(None, "... to this one", ge=1, le=1024)
    max_cost: float | None = setting(None, "US dollars in all at which the sweep ends", gt=0)
    dry_run: bool = setting(False, "check and list the cells with their prices, and launch nothing")
    retry_failed: bool = setting(False, "also run the cells that failed before")
    fresh: bool = setting(False, "run every cell, whatever results there are")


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


@dataclass(frozen=True)
class Settings:
    """All the settings of a launch, in groups. `of` returns a provider's or a workload's own group."""

    groups: tuple[Any, ...]
    node_kind: NodeKind
    """What the chosen provider's nodes are, which is all that a workload knows about it."""

    @classmethod
    def build(cls, groups: Iterable[type], values: Mapping[str, Any], node_kind: NodeKind) -> "Settings":
        return cls(tuple(group(**_values_for(group, values)) for group in groups), node_kind)

    def of(self, group: type[Group]) -> Group:
        return next(instance for instance in self.groups if type(instance) is group)

    def replace(self, **values: Any) -> "Settings":
        return Settings(tuple(replace(group, **_values_for(group, values)) for group in self.groups), self.node_kind)

    def values(self) -> dict[str, Any]:
        return {name: value for group in self.groups for name, value in vars(group).items()}

    def changed(self) -> dict[str, Any]:
        """Return the values that are not their setting's default."""
        return {name: getattr(group, name) for group in self.groups for name in changed_settings(group)}

    @property
    def run(self) -> RunSettings:
        return self.of(RunSettings)

    @property
    def aws(self) -> AwsSettings:
        return self.of(AwsSettings)

    @property
    def limits(self) -> LimitSettings:
        return self.of(LimitSettings)

    @property
    def access(self) -> AccessSettings:
        return self.of(AccessSettings)

    @property
    def job(self) -> JobSettings:
        return self.of(JobSettings)

    @property
    def task(self) -> TaskSettings:
        return self.of(TaskSettings)

    @property
    def telemetry(self) -> TelemetrySettings:
        return self.of(TelemetrySettings)


def _values_for(group: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    return {declared.name: values[declared.name] for declared in fields(group) if declared.name in values}
