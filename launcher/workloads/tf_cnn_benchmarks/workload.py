"""tf_cnn_benchmarks, from a checkout of tensorflow/benchmarks that is on the nodes."""

import posixpath
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from launcher.errors import SettingsError
from launcher.workloads.base import NodeFacts, Placement, Preparation, SourcePatch
from launcher.workloads.benchmark import names_a_file
from launcher.workloads.benchmark.workload import Benchmark, with_tensorflow_probe

SUBFOLDER = "scripts/tf_cnn_benchmarks"
ENTRY_POINT = "tf_cnn_benchmarks.py"
ALL_REDUCE_SPECS = {"distributed_all_reduce": "pscpu", "collective_all_reduce": "collective"}


class TfCnnBenchmarks(Benchmark):
    small_model = "lenet"

    def check(self) -> None:
        super().check()
        if self.given.job.resume:
            raise SettingsError("tf_cnn_benchmarks cannot resume. The cnn workload and commands can.")
        unsupported = {
            "precision=bf16": self.asked.precision == "bf16",
            f"model={self.model}": names_a_file(self.model),
        }
        if refused := [name for name, applies in unsupported.items() if applies]:
            raise SettingsError(
                f"tf_cnn_benchmarks does not support {', '.join(refused)}. The bundled benchmark does: --workload=cnn"
            )

    def preparation(self) -> Preparation:
        advice = (
            "Point --benchmarks_dir at a checkout of tensorflow/benchmarks, push one with --upload, "
            "or leave it out and use the bundled benchmark: --workload=cnn"
        )
        return with_tensorflow_probe(Preparation(patch=source_patch(self._folder, advice)))

    def program(self, node: NodeFacts) -> list[str]:
        return [posixpath.join(node.expand(self._folder), ENTRY_POINT)]

    def own_flags(self, placement: Placement, hosts: Mapping[str, str]) -> dict[str, Any]:
        asked = self.asked
        # `distortions` is always given because its default differs between revisions.
        flags: dict[str, Any] = {"optimizer": asked.optimizer, "distortions": asked.distortions}
        if not self.on_gpu:
            flags.update(data_format="NHWC", local_parameter_device="cpu")
        optional = {
            "use_fp16": asked.precision == "fp16",
            "xla": asked.xla,
            "forward_only": asked.forward_only,
            "data_dir": placement.node.data_folder(asked.data_dir),
            "data_name": asked.data_name,
            "all_reduce_spec": not self.passed_flag("all_reduce_spec") and ALL_REDUCE_SPECS.get(self.mode),
        }
        flags.update((name, value) for name, value in optional.items() if value)
        return flags

    def environment(self, node: NodeFacts) -> dict[str, str]:
        # It needs Keras 2. Where Keras 3 took that name, Keras 2 is the package tf-keras.
        has_keras_3 = not node.versions.get("keras", "2").startswith(("1", "2"))
        return {"TF_USE_LEGACY_KERAS": "1"} if has_keras_3 and "tf_keras" in node.versions else {}

    @property
    def _folder(self) -> str:
        root = self.asked.benchmarks_dir.rstrip("/")
        return root if root.endswith(SUBFOLDER) else f"{root}/{SUBFOLDER}"


def source_patch(folder: str, if_missing: str) -> SourcePatch:
    from launcher.bundled.patches import fix

    # Nodes from one image have the same sources, so each file is parsed once.
    return SourcePatch(folder, ENTRY_POINT, if_missing, lru_cache(maxsize=None)(fix))
