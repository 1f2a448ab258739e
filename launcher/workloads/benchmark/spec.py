"""What the specs of tf_cnn_benchmarks and of the bundled benchmark share."""

from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from launcher.errors import SettingsError
from launcher.settings.groups import Settings
from launcher.settings.sources import did_you_mean
from launcher.types import Failure
from launcher.workloads.benchmark.models import MODELS, has_model
from launcher.workloads.benchmark.settings import BenchmarkSettings, names_a_file
from launcher.workloads.spec import ResultView, SweepRules

if TYPE_CHECKING:
    from launcher.state.result import JobResult


class BenchmarkView(ResultView):
    report_options = MappingProxyType(
        {"optimizer": "sgd", "xla": False, "copies": 1, "colocate_ps": False, "gpu_fraction": None, "data_name": None}
    )

    def title(self) -> str | None:
        if "batch_size" not in self.settings:
            return None
        return f"{self.result.workload}, {self.settings['model']}, batch {self.settings['batch_size']} per device"

    def rate_facts(self, rate: float) -> dict[str, str]:
        if not (copies := self.result.copies):
            return super().rate_facts(rate)
        scores, seconds = copies["scores"], copies["overlap_seconds"]
        overlap = "not known without telemetry"
        if seconds is not None:
            overlap = f"{seconds:.1f} s, of the {copies['longest_seconds']:.1f} s that the slowest took"
        return {
            self.rate_name: f"{self.format_rate(rate)} for all {self.settings['copies']} copies together",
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
            raise SettingsError(f"No workload has a model {model}.{did_you_mean(model, sorted(MODELS[workload]))}")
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


def cannot_export(settings: Settings) -> list[str]:
    asked = settings.of(BenchmarkSettings)
    needs_launcher = {"batch_size=auto": asked.batch_size == "auto", "halve_on_oom": asked.halve_on_oom}
    return [name for name, is_given in needs_launcher.items() if is_given]
