"""tf_cnn_benchmarks, from a checkout on the nodes."""

from launcher.workloads.benchmark.settings import BenchmarkSettings, benchmark_defaults, from_workload_args
from launcher.workloads.spec import WorkloadSpec

SPEC = WorkloadSpec(
    name="tf_cnn_benchmarks",
    workload="launcher.workloads.tf_cnn_benchmarks.workload:TfCnnBenchmarks",
    settings=(BenchmarkSettings,),
    defaults=benchmark_defaults,
    settings_in_args=from_workload_args,
)
