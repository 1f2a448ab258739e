"""The settings of tf_cnn_benchmarks and of the bundled cnn benchmark."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from launcher.settings.declaration import setting
from launcher.settings.groups import TaskSettings
from launcher.settings.sources import Given
from launcher.types import NodeKind

VariableUpdate = Literal[
    "parameter_server",
    "distributed_replicated",
    "distributed_all_reduce",
    "collective_all_reduce",
    "replicated",
    "independent",
]


@dataclass(frozen=True)
class BenchmarkSettings(TaskSettings):
    """The benchmark"""

    model: str | None = setting(
        None, "model name, or FILE.py:FUNCTION", "resnet50 on GPUs, a small model on CPUs", common=True
    )
    batch_size: int | Literal["auto"] | None = setting(
        None, "images per device, or auto for as many as fit in memory", "64 on GPUs, 32 on CPUs", common=True, ge=1
    )
    halve_on_oom: bool = setting(False, "retry with half the batch size when memory runs out; implied by auto")
    num_batches: int | None = setting(None, "number of timed steps", "1000 on GPUs, 50 on CPUs", common=True, ge=1)
    num_warmup_batches: int = setting(10, "number of steps before the timed ones", ge=0)
    variable_update: VariableUpdate | None = setting(
        None, "how gradients are shared", "distributed_replicated in a cluster"
    )
    precision: Literal["fp32", "fp16", "bf16"] = setting("fp32", "floating-point precision")
    xla: bool = setting(False, "compile with XLA")
    forward_only: bool = setting(False, "measure inference instead of training")
    optimizer: Literal["sgd", "momentum", "rmsprop", "adam"] = setting("sgd", "optimizer to train with")
    data_name: str | None = setting(None, "data set, such as imagenet or cifar10")
    distortions: bool = setting(False, "apply random distortions to the images in data_dir")
    copies: int = setting(1, "independent copies of the benchmark that run at once on one device", ge=1, le=64)
    benchmarks_dir: str = setting("~/git0/benchmarks", "tensorflow/benchmarks checkout on the nodes", path="on_node")


def names_a_file(model: str) -> bool:
    return ":" in model or model.endswith(".py")


def benchmark_defaults(values: Mapping[str, Any], node_kind: NodeKind) -> dict[str, Any]:
    return {"device": "cpu"} if node_kind == "this computer" else {}


def from_workload_args(words: Iterable[str]) -> tuple[dict[str, Given], tuple[str, ...]]:
    """Take the benchmark flags that are also settings out of `words`, so that plan and record know them."""
    ours = {declared.name: declared for declared in fields(BenchmarkSettings)}
    switches = {name for name, declared in ours.items() if declared.type is bool} | {"use_fp16"}
    given, rest = {}, []
    remaining = iter(words)
    for word in remaining:
        name, has_value, value = word.lstrip("-").partition("=")
        is_switch = name.removeprefix("no") in switches
        if not word.startswith("-") or not (name in ours or is_switch):
            rest.append(word)
            continue
        if is_switch and not has_value:
            value = str(name in switches)  # absl writes --noxla for --xla=false.
            name = name.removeprefix("no")
        elif not has_value:
            value = next(remaining, "")
        if name == "use_fp16":
            name, value = "precision", "fp16" if value.lower() in ("true", "t", "1") else "fp32"
        given[name] = Given(value.lower() if name == "device" else value, "after --")
    return given, tuple(rest)
