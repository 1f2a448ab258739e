"""From settings to a Workload. The number is that of a worker's GPUs."""

from collections.abc import Callable

from launcher.settings.groups import Settings
from launcher.workloads.base import Workload
from launcher.workloads.cnn import Cnn
from launcher.workloads.command import Command
from launcher.workloads.tf_cnn_benchmarks import TfCnnBenchmarks
from launcher.workloads.triton import Triton

WORKLOADS: dict[str, Callable[[Settings, int], Workload]] = {
    TfCnnBenchmarks.name: lambda settings, gpus: TfCnnBenchmarks(settings.run, settings.benchmark, gpus),
    Cnn.name: lambda settings, gpus: Cnn(settings.run, settings.benchmark, gpus),
    Command.name: Command,
    Triton.name: Triton,
}
