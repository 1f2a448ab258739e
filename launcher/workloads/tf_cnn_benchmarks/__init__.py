"""tf_cnn_benchmarks, from a checkout on the nodes."""

from launcher.settings.groups import Settings
from launcher.workloads.benchmark import BenchmarkSettings, BenchmarkSweepRules, benchmark_spec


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


SPEC = benchmark_spec(
    name="tf_cnn_benchmarks",
    workload="launcher.workloads.tf_cnn_benchmarks.workload:TfCnnBenchmarks",
    sweep_rules=_SweepRules(),
)
