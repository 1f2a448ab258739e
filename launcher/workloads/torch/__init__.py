"""The bundled PyTorch benchmark."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from launcher.errors import SettingsError
from launcher.settings.declaration import setting
from launcher.settings.groups import Settings
from launcher.settings.sources import did_you_mean
from launcher.types import NodeKind, rate_text
from launcher.workloads.benchmark import BenchmarkSettings, BenchmarkSweepRules, BenchmarkView, benchmark_spec
from launcher.workloads.benchmark.models import has_model
from launcher.workloads.torch.models import MODELS, Llama, ResNet, Strategy


@dataclass(frozen=True)
class TorchSettings:
    """The PyTorch benchmark"""

    strategy: Strategy | None = setting(
        None, "copy the model to every device, or shard it over them", "ddp, but fsdp from llama-8b up"
    )
    compile: bool = setting(False, "compile the model with torch.compile")
    sequence_length: int | None = setting(None, "tokens in a sequence of a Llama", "2048, or 128 for llama-tiny", ge=2)


def model_named(name: str) -> ResNet | Llama:
    if name not in MODELS:
        hint = did_you_mean(name, list(MODELS))
        raise SettingsError(f"The torch workload has no model {name}.{hint} It has: {', '.join(MODELS)}.")
    return MODELS[name]


class TorchView(BenchmarkView):
    report_options = MappingProxyType(
        {"strategy": "ddp", "compile": False, "sequence_length": None, "optimizer": "sgd"}
    )

    def title(self) -> str | None:
        return describe(self.settings) if self.settings.get("strategy") and "precision" in self.settings else None

    def rate_facts(self, usual: dict[str, str]) -> dict[str, str]:
        facts = dict(usual)
        if not self.result.gpus and (tflops := self.result.tflops_per_device):
            facts["MFU"] = f"not known for CPUs; the model takes {rate_text(tflops)} TFLOP/s per device"
        if times := self.result.step_time:
            step, communication = times["step_ms"], times["communication_ms"]
            split = f"{times['compute_ms']:.1f} ms of compute and {communication:.1f} ms of exposed communication"
            facts["step"] = f"{step:.1f} ms: {split} ({communication / step:.0%})"
        return facts

    def report_fields(self) -> dict[str, Any]:
        versions = {
            name: version for name, version in self.result.versions.items() if name in ("torch", "transformers")
        }
        return {**super().report_fields(), "options": versions}


def describe(settings: Mapping[str, Any]) -> str:
    """Return one line that says what these recorded settings train."""
    tokens = f" x {settings['sequence_length']} tokens" if settings.get("sequence_length") else ""
    batch = f"batch {settings['batch_size']}{tokens} per device"
    compiled = ", compiled" if settings.get("compile") else ""
    return f"torch, {settings['model']}, {batch}, {settings['strategy'].upper()}, {settings['precision']}{compiled}"


class TorchSweepRules(BenchmarkSweepRules):
    def skip_reason(self, settings: Settings) -> str | None:
        model = settings.of(BenchmarkSettings).model
        if not model or model in MODELS:
            return None
        if not (has_model("cnn", model) or has_model("tf_cnn_benchmarks", model)):
            model_named(model)
        return f"The torch workload has no model {model}; a TensorFlow benchmark has."


def _defaults(values: Mapping[str, Any], node_kind: NodeKind) -> dict[str, Any]:
    model = MODELS.get(values.get("model", ""))
    return {"optimizer": model.optimizer} if model else {}


SPEC = benchmark_spec(
    name="torch",
    workload="launcher.workloads.torch.workload:Torch",
    settings=(TorchSettings, BenchmarkSettings),
    framework="PyTorch",
    defaults=_defaults,
    implies=lambda values: {"workload": "torch"} if str(values.get("model")).startswith("llama") else {},
    view=TorchView,
    sweep_rules=TorchSweepRules(),
)
