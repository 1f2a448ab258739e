"""The bundled benchmark in payload/cnn, which is pushed to the nodes."""

from importlib.resources import files
from typing import Any

from launcher.core import Failure
from launcher.errors import JobFailed, SettingsError
from launcher.settings.groups import BenchmarkSettings, RunSettings, changed_settings
from launcher.workloads.base import NodeFacts, Preparation
from launcher.workloads.benchmark import MODES_WITH_PS, Benchmark

SUPPORTED = (
    "model",
    "batch_size",
    "num_batches",
    "num_warmup_batches",
    "device",
    "num_gpus",
    "variable_update",
    "workload_args",
)


class Cnn(Benchmark):
    name = "cnn"
    small_model = "tiny"

    def __init__(self, run: RunSettings, asked: BenchmarkSettings, gpus: int) -> None:
        super().__init__(run, asked, gpus)
        refused = [f"{name}={getattr(asked, name)}" for name in changed_settings(asked) if name not in SUPPORTED]
        if self.mode not in MODES_WITH_PS:
            refused.append(f"variable_update={self.mode}")
        if self.passed_flag("cross_replica_sync") is not None:
            refused.append("cross_replica_sync")
        if refused:
            raise SettingsError(
                f"The cnn workload does not support {', '.join(refused)}. "
                "tf_cnn_benchmarks does: use --workload=tf_cnn_benchmarks with a checkout at --benchmarks_dir."
            )

    def preparation(self) -> Preparation:
        sources = files("launcher").joinpath("payload").joinpath("cnn").iterdir()
        package = {f"cnn/{each.name}": each.read_bytes() for each in sources if each.name.endswith(".py")}
        return Preparation(files={**package, "run_cnn.py": b"from cnn.__main__ import main\n\nmain()\n"})

    def program(self, node: NodeFacts) -> list[str]:
        python, keras = node.versions.get("python", "3.10"), node.versions.get("keras", "3")
        if [int(part) for part in python.split(".")[:2]] < [3, 10] or keras.startswith(("1.", "2.")):
            message = (
                f"The cnn workload needs Python 3.10 or newer and Keras 3, but {node.python} is Python {python} "
                f"with Keras {node.versions.get('keras', 'missing')}. Choose another with --activate or --python."
            )
            raise JobFailed(Failure("fatal_environment_error", None, message))
        return [f"{node.folder}/run_cnn.py"]

    def own_flags(self, node: NodeFacts) -> dict[str, Any]:
        return {}

    def environment(self, node: NodeFacts) -> dict[str, str]:
        return {"KERAS_BACKEND": "tensorflow", "TF_USE_LEGACY_KERAS": "0"}
