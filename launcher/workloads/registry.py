"""From settings to a Workload. The number is that of a worker's GPUs."""

from collections.abc import Callable

from launcher.settings.groups import Settings
from launcher.workloads.base import Workload
from launcher.workloads.cnn.workload import Cnn
from launcher.workloads.command.workload import Command
from launcher.workloads.tf_cnn_benchmarks.workload import TfCnnBenchmarks
from launcher.workloads.triton.workload import Triton

WORKLOADS: dict[str, Callable[[Settings, int], Workload]] = {
    TfCnnBenchmarks.name: lambda settings, gpus: TfCnnBenchmarks(settings.run, settings.benchmark, gpus),
    Cnn.name: lambda settings, gpus: Cnn(settings.run, settings.benchmark, gpus),
    Command.name: Command,
    Triton.name: Triton,
}
