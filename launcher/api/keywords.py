"""The settings as typed keywords, for editors and notebooks. A test keeps them in step with the declarations."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, get_args

from launcher.planning.load import schema
from launcher.settings.file import FilePath

Function = TypeVar("Function", bound=Callable[..., Any])
Strings = str | Sequence[str]
Integers = int | str | Sequence[int]
Paths = FilePath | Sequence[FilePath]
KeyValues = Mapping[str, object] | str | Sequence[str | tuple[str, str]]


def show_keywords(function: Function) -> Function:
    """Spell out `**settings: Unpack[...]` in the function's signature, for `help()` and Jupyter's completion."""
    signature = inspect.signature(function)
    *parameters, rest = signature.parameters.values()
    declared = schema()
    for name, annotation in get_args(rest.annotation)[0].__annotations__.items():
        default = declared[name].default if name in declared else None
        parameters.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=annotation))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return function


class LocatingKeywords(TypedDict, total=False):
    config: FilePath | None
    provider: str
    owner: str
    region: Strings | None
    profile: str | None
    hosts: Paths
    kubeconfig: FilePath | None
    context: str | None
    namespace: str | None
    ssh_key_path: FilePath | None
    ssh_key_passphrase: str | None
    ssh_user: str
    ssh_port: int
    ssh_from: Strings
    address_service: str
    private_ip: bool
    jump_host: str | None
    proxy_command: str | None
    ssm: bool
    host_keys: Literal["verify", "strict", "pin"]
    quiet: bool


class ShapelessKeywords(LocatingKeywords, total=False):
    run: str
    colocate_ps: bool
    allow_open_ports: bool
    image: str | None
    idle_minutes: float
    max_hours: float | None
    max_hourly_cost: float | None
    wait_for_capacity: float
    workload: str
    down: bool
    detach: bool
    check: bool
    upload: Paths
    setup: Paths
    env: KeyValues
    download: Paths
    output: FilePath | None
    resume: FilePath | None
    share_data: bool
    python: FilePath | None
    activate: FilePath | None
    max_attempts: int | None
    max_interruptions: int
    start_timeout: float
    stall_timeout: float | None
    device: Literal["gpu", "cpu"] | None
    num_gpus: int | None
    gpu_fraction: float | None
    data_dir: FilePath | None
    flops_per_unit: float | None
    workload_args: Strings
    telemetry: bool
    sample_seconds: float
    thermal_threshold: float
    ami: str | None
    key_name: str | None
    security_group: Strings
    zone: str | None
    subnet: str | None
    spot: bool
    efa: bool | None
    placement_group: bool | str | None
    capacity_reservation: str | None
    disk_gb: int | None
    instance_profile: str | None
    tags: KeyValues
    base_ami: str | None
    tensorflow_version: str | None
    benchmarks_repo: str | None
    benchmarks_commit: str | None
    extra_script: FilePath | None
    cpu: str | None
    memory: str | None
    ps_cpu: str | None
    ps_memory: str | None
    gpu_resource: str | None
    gpu_units: int | None
    node_selector: KeyValues
    toleration: Strings
    volume: Strings
    pull_secret: Strings
    service_account: str | None
    runtime_class: str | None
    label: KeyValues
    model: str | None
    batch_size: int | Literal["auto"] | None
    halve_on_oom: bool
    num_batches: int | None
    num_warmup_batches: int
    variable_update: str | None
    precision: Literal["fp32", "fp16", "bf16"]
    xla: bool
    forward_only: bool
    optimizer: Literal["sgd", "momentum", "rmsprop", "adam"]
    data_name: str | None
    distortions: bool
    copies: int
    benchmarks_dir: FilePath
    strategy: Literal["ddp", "fsdp"] | None
    compile: bool
    sequence_length: int | None
    command: str | None
    params: KeyValues
    metric: str | None
    unit: str | None
    metric_scope: Literal["cluster", "worker", "device"] | None
    run_on: Literal["all", "first"]
    model_repository: FilePath | None
    models: Strings
    batch_sizes: Integers
    concurrency: Integers
    scaling: Literal["NONE", "INCEPTION", "VGG"]
    classes: int
    passes: int
    protocol: Literal["http", "grpc"] | None
    url: str | None
    server_command: str | None


class JobKeywords(ShapelessKeywords, total=False):
    num_workers: int
    num_ps: int | None
    worker_type: Strings
    ps_type: str


class LaunchKeywords(JobKeywords, total=False):
    images: FilePath | None


class SweepKeywords(LaunchKeywords, total=False):
    runs: int
    min_gpus: int | None
    max_gpus: int | None
    max_cost: float | None
    dry_run: bool
    retry_failed: bool
    fresh: bool


class RecommendKeywords(ShapelessKeywords, total=False):
    images: FilePath | None
    num_workers: Integers
    num_ps: Integers
    worker_type: Strings
    ps_type: Strings
    work: float | None
    deadline_hours: float | None
    max_trial_workers: int | None
    max_cost: float | None
    dry_run: bool
    retry_failed: bool
    fresh: bool
