"""Every setting, declared once. The flag, variable, YAML key, keyword, help and reference come from here."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, NamedTuple, get_args, get_origin

MAX_NODES = 1000
RUN_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
Pairs = tuple[tuple[str, str], ...]
"""Given as KEY=VALUE, or as a mapping."""
TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.08-py3"
ON_NODE = "node:"
"""Before a path that is on the node already."""
CLIENT_HOME = "launcher-client"
CLIENT_PYTHON = f"~/{CLIENT_HOME}/bin/python"
"""The inference client's, which is made on the node."""


def setting(
    default: Any,
    help: str,
    *,
    env: str | None = None,
    common: bool = False,
    flag: bool = True,
    secret: bool = False,
    **limits: Any,
) -> Any:
    """Declare a setting.

    `env` is a variable read besides LAUNCHER_<NAME>, `common` puts it first in --help, a `secret` is never shown
    or stored, and `limits` are pydantic's constraints.
    A default of None leaves the choice to the code that the help text describes.
    """
    metadata = {"help": help, "env": env, "common": common, "flag": flag, "secret": secret, "limits": limits}
    return field(default=default, metadata=metadata, repr=not secret)


@dataclass(frozen=True)
class RunSettings:
    """The run"""

    run: str = setting("default", "name of the cluster; the same name reuses its nodes", common=True, pattern=RUN_NAME)
    provider: Literal["ec2", "local", "hosts", "kubernetes"] = setting("ec2", "where the nodes come from", common=True)
    num_workers: int = setting(1, "number of workers", common=True, ge=1, le=MAX_NODES)
    num_ps: int | None = setting(
        None, "number of parameter servers; 1 unless the workload or mode has none", common=True, ge=0, le=MAX_NODES
    )
    colocate_ps: bool = setting(False, "run the parameter servers on the workers' nodes, in turn")
    owner: str = setting(
        "", "whose run it is; your user name, on EC2 with your AWS identity, unless given", max_length=256
    )
    allow_open_ports: bool = setting(False, "run even where the tasks' ports cannot be closed to outsiders")

    @property
    def copies_share_a_node(self) -> bool:
        """Where a node is only a part of a machine, each copy gets its own."""
        return self.provider != "kubernetes"


@dataclass(frozen=True)
class Ec2Settings:
    """EC2"""

    worker_type: str = setting("g4dn.xlarge", "instance type of the workers", common=True)
    ps_type: str = setting("c5.large", "instance type of the parameter servers")
    ami: str | None = setting(
        None, "image to boot; the newest from `ami build`, else a base image that is set up, unless given", env="AMI"
    )
    key_name: str | None = setting(None, "EC2 key pair; one is made unless given", env="KEY_NAME")
    security_group: str | None = setting(
        None, "name or id of a group that admits SSH; one is made unless given", env="SECURITY_GROUP"
    )
    region: str | None = setting(None, "AWS region; boto3's unless given")
    profile: str | None = setting(None, "AWS profile; boto3's unless given")
    zone: str | None = setting(None, "availability zone; the first with capacity for every type unless given")
    subnet: str | None = setting(None, "subnet id; the zone's default subnet unless given")
    spot: bool = setting(False, "use spot instances, and replace those that AWS takes back")
    placement_group: bool | str = setting(
        False, "put the nodes in a cluster placement group: a new one, or the one named", union_mode="left_to_right"
    )
    capacity_reservation: str | None = setting(None, "id of a capacity reservation or Capacity Block to launch into")
    disk_gb: int | None = setting(None, "size of a new node's root disk; the image's unless given", ge=1, le=65536)
    instance_profile: str | None = setting(None, "name or ARN of an IAM instance profile for the nodes")
    tags: Pairs = setting((), "KEY=VALUE, more tags for new nodes and their disks; repeatable")


@dataclass(frozen=True)
class ImageSettings:
    """The image, for `ami build` and for a launch without AMI"""

    base_ami: str | None = setting(None, "Ubuntu image to start from; AWS's current one for the type unless given")
    tensorflow_version: str | None = setting(None, "such as 2.19.1; the pinned one unless given")
    benchmarks_repo: str | None = setting(None, "git URL of tensorflow/benchmarks or a fork; GitHub's unless given")
    benchmarks_commit: str | None = setting(None, "commit, tag or branch of it; the pinned commit unless given")
    extra_script: str | None = setting(None, "shell script, or a file with one, to run in the new Python environment")


@dataclass(frozen=True)
class HostsSettings:
    """Your own machines"""

    hosts: tuple[str, ...] = setting(
        (), "[USER@]HOST[:PORT] or ssh_config aliases, parted by commas, or a file of them; repeatable"
    )


@dataclass(frozen=True)
class KubernetesSettings:
    """Kubernetes"""

    image: str | None = setting(None, "container image of the pods, or of Triton for `infer`")
    kubeconfig: str | None = setting(None, "kubeconfig file; $KUBECONFIG, ~/.kube/config or this pod's unless given")
    context: str | None = setting(None, "its context; the current one unless given")
    namespace: str | None = setting(None, "namespace; the context's unless given")
    cpu: str | None = setting(None, "cores that each pod requests, such as 4 or 500m")
    memory: str | None = setting(None, "memory that each pod requests and may use, such as 16Gi")
    ps_cpu: str | None = setting(None, "the same for a parameter server; `cpu` unless given")
    ps_memory: str | None = setting(None, "the same for a parameter server; `memory` unless given")
    gpu_resource: str | None = setting(None, "name of the GPUs' resource; nvidia.com/gpu unless given")
    gpu_units: int | None = setting(
        None, "how much of it a worker or copy requests; num_gpus, or for vgpu tenths of a GPU, unless given", ge=1
    )
    node_selector: Pairs = setting((), "KEY=VALUE, a label that the pods' machines must have; repeatable")
    toleration: tuple[str, ...] = setting((), "KEY[=VALUE][:EFFECT], a taint that the pods tolerate; repeatable")
    volume: tuple[str, ...] = setting((), "pvc|host|secret|configmap:SOURCE:PATH[:ro], to mount; repeatable")
    pull_secret: tuple[str, ...] = setting((), "Secret with the login for the image's registry; repeatable")
    service_account: str | None = setting(None, "service account of the pods, such as one that may use S3")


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

    workload: Literal["tf_cnn_benchmarks", "cnn", "command", "triton"] = setting(
        "tf_cnn_benchmarks", "what to run; the local provider runs cnn unless benchmarks_dir is given"
    )
    down: bool = setting(False, "terminate the run after the job, pass or fail", common=True)
    detach: bool = setting(False, "return once the tasks run, and supervise them in the background")
    upload: tuple[str, ...] = setting((), "LOCAL[:REMOTE], a file or folder to push to every node; repeatable")
    setup: tuple[str, ...] = setting((), "shell command, or a file with a script, to run once on each node; repeatable")
    env: Pairs = setting(
        (), "NAME=VALUE for the tasks, or NAME for its value here; never stored; repeatable", secret=True
    )
    download: tuple[str, ...] = setting((), "REMOTE[:LOCAL], a file or folder to fetch after the job; repeatable")
    output: str | None = setting(None, "folder or s3://BUCKET/PREFIX that receives logs, result and checkpoints")
    resume: str | None = setting(None, "an earlier job's place under `output`, whose checkpoints this job starts from")
    share_data: bool = setting(True, "give each worker only its share of a data_dir in S3")
    python: str | None = setting(None, "Python on the nodes; that of the environment found unless given")
    activate: str | None = setting(None, "conda environment, virtualenv or shell command that sets up a task")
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
class CommandSettings:
    """Your own command"""

    command: str | None = setting(None, "shell command to run on every node, in place of a benchmark", common=True)
    metric: str | None = setting(None, "regular expression whose first group is the throughput in its output")


@dataclass(frozen=True)
class InferSettings:
    """Inference"""

    model_repository: str | None = setting(None, "Triton's models: a folder, s3://BUCKET/PREFIX or node:PATH")
    models: tuple[str, ...] = setting((), "those to measure, parted by commas; all unless given")
    batch_sizes: tuple[int, ...] = setting((), "images in a batch, parted by commas; 1 unless given")
    concurrency: tuple[int, ...] = setting((), "batches under way at once, parted by commas; 1 unless given")
    images: str | None = setting(None, "a file, a folder, s3://BUCKET/PREFIX or node:PATH; synthetic unless given")
    scaling: Literal["NONE", "INCEPTION", "VGG"] = setting("NONE", "how the pixels are scaled")
    classes: int = setting(0, "how many top classes to show for the first images", ge=0)
    passes: int = setting(4, "timed passes over the images", ge=1)
    protocol: Literal["http", "grpc"] | None = setting(None, "http, or what `url` says, unless given")
    url: str | None = setting(None, "HOST:PORT of a Triton that runs already, to measure from this computer")
    server_command: str | None = setting(None, "an installed tritonserver, with any flags; a container unless given")


@dataclass(frozen=True)
class TelemetrySettings:
    """Telemetry"""

    telemetry: bool = setting(True, "sample every node's GPUs, CPU, memory and network")
    sample_seconds: float = setting(1, "seconds between two samples", ge=0.1, le=3600)
    thermal_threshold: float = setting(85, "degrees Celsius from which a GPU is reported as hot", gt=0)


BatchSize = int | Literal["auto"] | None
VariableUpdate = Literal[
    "parameter_server",
    "distributed_replicated",
    "distributed_all_reduce",
    "collective_all_reduce",
    "replicated",
    "independent",
]


@dataclass(frozen=True)
class BenchmarkSettings:
    """The benchmark"""

    model: str | None = setting(
        None, "a name, or FILE.py:FUNCTION; resnet50 on GPUs, a small one on CPUs, unless given", common=True
    )
    batch_size: BatchSize = setting(
        None, "images per device, or as many as its memory holds; 64 on GPUs, 32 on CPUs", common=True, ge=1
    )
    halve_on_oom: bool = setting(False, "try again with half the batch when memory runs out; auto does so")
    num_batches: int | None = setting(None, "timed steps; 1000 on GPUs, 50 on CPUs", common=True, ge=1)
    num_warmup_batches: int = setting(10, "steps before the timed ones", ge=0)
    device: Literal["gpu", "cpu"] | None = setting(None, "gpu if the instance type has one; cpu on the local provider")
    num_gpus: int | None = setting(None, "devices per worker; all its GPUs, or one CPU device", ge=1)
    variable_update: VariableUpdate | None = setting(
        None, "how gradients are shared; distributed_replicated in a cluster"
    )
    precision: Literal["fp32", "fp16", "bf16"] = setting("fp32", "precision of the computation")
    xla: bool = setting(False, "compile with XLA")
    forward_only: bool = setting(False, "measure inference, not training")
    optimizer: Literal["sgd", "momentum", "rmsprop", "adam"] = setting("sgd", "the optimizer")
    data_dir: str | None = setting(
        None, "training data on the nodes, or s3://BUCKET/PREFIX; synthetic data unless given"
    )
    data_name: str | None = setting(None, "data set, such as imagenet or cifar10")
    distortions: bool = setting(False, "distort the images of data_dir")
    copies: int = setting(1, "independent copies of the benchmark, at once on one node's device", ge=1, le=64)
    gpu_fraction: float | None = setting(
        None, "share of the GPU's memory for each task; 0.8 in all for copies, unless given", gt=0, le=1
    )
    benchmarks_dir: str = setting("~/git0/benchmarks", "a tensorflow/benchmarks checkout on the nodes")
    workload_args: tuple[str, ...] = setting((), "more flags for the benchmark: what follows --", flag=False)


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


@dataclass(frozen=True)
class Settings:
    run: RunSettings
    ec2: Ec2Settings
    image: ImageSettings
    hosts: HostsSettings
    kubernetes: KubernetesSettings
    limits: LimitSettings
    access: AccessSettings
    job: JobSettings
    telemetry: TelemetrySettings
    command: CommandSettings
    benchmark: BenchmarkSettings
    infer: InferSettings


class Declaration(NamedTuple):
    group: "Field[Any]"
    field: "Field[Any]"

    @property
    def variables(self) -> list[str]:
        """The environment variables that set it, the stronger first."""
        return [name for name in (f"LAUNCHER_{self.field.name.upper()}", self.field.metadata["env"]) if name]

    @property
    def help(self) -> str:
        """The declared text, with the choices, the default and the variable of its own."""
        declared = self.field
        literals = [each for each in (declared.type, *get_args(declared.type)) if get_origin(each) is Literal]
        choices = ", ".join(get_args(literals[0])) if literals else None
        default = f"default {declared.default}" if declared.default else None
        variable = declared.metadata["env"] and f"${declared.metadata['env']}"
        details = "; ".join(filter(None, [choices, default, variable]))
        return f"{declared.metadata['help']}{f' ({details})' if details else ''}"

    @property
    def is_list(self) -> bool:
        return isinstance(self.field.default, tuple)


DECLARATIONS = {
    declared.name: Declaration(group, declared)
    for group in fields(Settings)
    for declared in fields(group.type)  # type: ignore[arg-type]
}
FIELDS = {each.name: each for each in (*(each.field for each in DECLARATIONS.values()), *fields(SweepSettings))}


LOCATING = (
    "run",
    "provider",
    "region",
    "profile",
    "owner",
    "hosts",
    *("kubeconfig", "context", "namespace"),
    *(each.name for each in fields(AccessSettings)),
    "quiet",
)
"""The settings that lead to the nodes of an existing run."""


BUILDING = (
    *(each.name for group in (ImageSettings, AccessSettings, LimitSettings) for each in fields(group)),
    *("worker_type", "region", "profile", "zone", "subnet", "key_name", "security_group"),
    *("disk_gb", "instance_profile", "tags", "owner", "env", "device", "start_timeout", "quiet", "image"),
)
"""The settings of `ami build`."""


INFERRING = (
    *(
        name
        for name, each in DECLARATIONS.items()
        if each.group.name not in ("image", "command", "benchmark")
        and name not in ("workload", "num_workers", "num_ps", "colocate_ps", "ps_type", "ps_cpu", "ps_memory", "resume")
    ),
    *("device", "num_gpus", "num_batches", "num_warmup_batches"),
)
"""The settings of `infer`."""


def names_a_file(model: str) -> bool:
    return ":" in model or model.endswith(".py")


def changed_settings(group: Any) -> Iterator[str]:
    """The names in a group whose value is not the default."""
    return (declared.name for declared in fields(group) if getattr(group, declared.name) != declared.default)
