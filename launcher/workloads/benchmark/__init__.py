"""What tf_cnn_benchmarks and the bundled cnn benchmark share: their settings, their view and their sweep rules."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

from launcher.errors import SettingsError
from launcher.settings.declaration import setting
from launcher.settings.groups import Settings, TaskSettings
from launcher.settings.sources import Given, did_you_mean
from launcher.types import IMAGES, Failure, NodeKind, rate_name
from launcher.workloads.benchmark.models import MODELS, has_model
from launcher.workloads.spec import ResultView, SweepRules, WorkloadSpec

if TYPE_CHECKING:
    from launcher.state.result import JobResult

VariableUpdate = Literal[
    "parameter_server",
    "distributed_replicated",
    "distributed_all_reduce",
    "collective_all_reduce",
    "replicated",
    "independent",
]
WRITING_FLAG = re.compile(r"(train|eval|benchmark_log)_dir|\w+_file(_prefix)?|save_\w+|summary_verbosity")


@dataclass(frozen=True)
class BenchmarkSettings(TaskSettings):
    """The benchmark"""

    model: str | None = setting(
        None, "model name, or FILE.py:FUNCTION", "resnet50 on GPUs, a small model on CPUs", common=True
    )
    batch_size: int | Literal["auto"] | None = setting(
        None,
        "images or sequences per device, or auto for as many as fit in memory",
        "64 images on GPUs, 32 on CPUs",
        common=True,
        ge=1,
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
    optimizer: Literal["sgd", "momentum", "rmsprop", "adam"] = setting(
        "sgd", "optimizer to train with", "sgd, or adam for a Llama"
    )
    data_name: str | None = setting(None, "data set, such as imagenet or cifar10")
    distortions: bool = setting(False, "apply random distortions to the images in data_dir")
    copies: int = setting(1, "independent copies of the benchmark that run at once on one device", ge=1, le=64)
    benchmarks_dir: str = setting("~/git0/benchmarks", "tensorflow/benchmarks checkout on the nodes", path="on_node")


def names_a_file(model: str) -> bool:
    return ":" in model or model.endswith(".py")


def _settings_in_args(words: Iterable[str]) -> tuple[dict[str, Given], tuple[str, ...]]:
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


class BenchmarkView(ResultView):
    report_options = MappingProxyType(
        {"optimizer": "sgd", "xla": False, "copies": 1, "colocate_ps": False, "gpu_fraction": None, "data_name": None}
    )

    def title(self) -> str | None:
        if "batch_size" not in self.settings:
            return None
        return f"{self.result.workload}, {self.settings['model']}, batch {self.settings['batch_size']} per device"

    def rate_facts(self, usual: dict[str, str]) -> dict[str, str]:
        if not (copies := self.result.copies):
            return usual
        scores, seconds = copies["scores"], copies["overlap_seconds"]
        overlap = "not known without telemetry"
        if seconds is not None:
            overlap = f"{seconds:.1f} s, of the {copies['longest_seconds']:.1f} s that the slowest took"
        return {
            rate_name(IMAGES): f"{copies['sum']:.2f} for all {self.settings['copies']} copies together",
            "spread": f"{min(scores):.2f} to {max(scores):.2f}, standard deviation {copies['stdev']:.2f}",
            "overlap": overlap,
        }

    def report_fields(self) -> dict[str, Any]:
        settings = {**self.result.cell, **self.settings}
        return {
            "mode": "inference" if settings.get("forward_only") else "train",
            "data": "real" if settings.get("data_dir") else "synthetic",
        }


class BenchmarkSweepRules(SweepRules):
    def key_extras(self, settings: Settings) -> dict[str, Any]:
        return {"folder": str(Path.cwd())} if names_a_file(settings.of(BenchmarkSettings).model or "") else {}

    def skip_reason(self, settings: Settings) -> str | None:
        workload, model = settings.job.workload, settings.of(BenchmarkSettings).model
        if not model or names_a_file(model) or has_model(workload, model):
            return None
        if not (others := [name for name in MODELS if has_model(name, model)]):
            raise SettingsError(
                f"No TensorFlow benchmark has a model {model}.{did_you_mean(model, sorted(MODELS[workload]))}"
            )
        return f"The {workload} workload has no model {model}; {others[0]} has."

    def skip_reason_after(self, failure: Failure) -> str | None:
        # These are tf_cnn_benchmarks' words. Its revisions differ in the models that they have.
        if any("Invalid model name" in line for line in failure.lines):
            return f"The benchmark on the nodes lacks this model: {failure.lines[0]}"
        return None

    def carry_over(self, settings: Settings, earlier: "JobResult") -> Settings:
        if settings.of(BenchmarkSettings).batch_size != "auto":
            return settings
        return settings.replace(batch_size=earlier.settings["batch_size"], halve_on_oom=True)

    def for_trial(self, settings: Settings) -> Settings:
        kept, writes = [], False
        for word in settings.task.workload_args:
            if word.startswith("-"):  # Any other word is the value of the flag before it.
                writes = bool(WRITING_FLAG.fullmatch(word.lstrip("-").partition("=")[0]))
            if not writes:
                kept.append(word)
        return settings.replace(workload_args=tuple(kept))


def _cannot_export(settings: Settings) -> list[str]:
    asked = settings.of(BenchmarkSettings)
    needs_launcher = {"batch_size=auto": asked.batch_size == "auto", "halve_on_oom": asked.halve_on_oom}
    return [name for name, is_given in needs_launcher.items() if is_given]


def _defaults(values: Mapping[str, Any], node_kind: NodeKind) -> dict[str, Any]:
    """Keep to this computer's CPU, whose TensorFlow may have no CUDA, unless a share of its GPU is asked for."""
    return {"device": "cpu"} if node_kind == "this computer" and not values.get("gpu_fraction") else {}


benchmark_spec = partial(
    WorkloadSpec,
    settings=(BenchmarkSettings,),
    defaults=_defaults,
    settings_in_args=_settings_in_args,
    cannot_export=_cannot_export,
    view=BenchmarkView,
    sweep_rules=BenchmarkSweepRules(),
)
