"""The bundled TensorFlow benchmark."""

from launcher.workloads.benchmark.settings import (
    BenchmarkSettings,
    benchmark_defaults,
    from_workload_args,
    names_a_file,
)
from launcher.workloads.benchmark.spec import BenchmarkSweepRules, BenchmarkView, cannot_export
from launcher.workloads.spec import WorkloadSpec

SPEC = WorkloadSpec(
    name="cnn",
    workload="launcher.workloads.cnn.workload:Cnn",
    settings=(BenchmarkSettings,),
    defaults=benchmark_defaults,
    implies=lambda values: {"workload": "cnn"} if names_a_file(str(values.get("model"))) else {},
    settings_in_args=from_workload_args,
    cannot_export=cannot_export,
    payload=("cnn",),
    view=BenchmarkView,
    sweep_rules=BenchmarkSweepRules(),
)
