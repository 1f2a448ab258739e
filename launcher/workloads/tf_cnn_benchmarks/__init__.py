"""tf_cnn_benchmarks, from a checkout on the nodes."""

from launcher.settings.groups import Settings
from launcher.workloads.benchmark.settings import BenchmarkSettings, benchmark_defaults, from_workload_args
from launcher.workloads.benchmark.spec import BenchmarkSweepRules, BenchmarkView, cannot_export
from launcher.workloads.spec import WorkloadSpec


class _SweepRules(BenchmarkSweepRules):
    def for_lambda_config(self, settings: Settings, gpus: int) -> Settings:
        asked = settings.of(BenchmarkSettings)
        flags = []
        if gpus and asked.device != "cpu" and asked.variable_update == "replicated":
            flags.append("--all_reduce_spec=nccl")
        if asked.distortions:
            flags.append("--nodistort_color_in_yiq")
        data_name = "imagenet" if asked.data_dir else None
        if asked.model == "ssd300":
            data_name = "coco"
        return settings.replace(data_name=asked.data_name or data_name, workload_args=(*flags, *asked.workload_args))


SPEC = WorkloadSpec(
    name="tf_cnn_benchmarks",
    workload="launcher.workloads.tf_cnn_benchmarks.workload:TfCnnBenchmarks",
    settings=(BenchmarkSettings,),
    defaults=benchmark_defaults,
    settings_in_args=from_workload_args,
    cannot_export=cannot_export,
    view=BenchmarkView,
    sweep_rules=_SweepRules(),
)
