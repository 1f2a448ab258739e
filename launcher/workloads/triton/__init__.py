"""Inference on a Triton server."""

from collections.abc import Mapping
from typing import Any

from launcher.settings.groups import ContainerSettings
from launcher.types import NodeKind, is_s3
from launcher.workloads.benchmark.settings import BenchmarkSettings
from launcher.workloads.spec import WorkloadSpec
from launcher.workloads.triton.settings import CLIENT_PYTHON, TRITON_IMAGE, InferSettings


def _defaults(values: Mapping[str, Any], node_kind: NodeKind) -> dict[str, Any]:
    defaults = {} if "activate" in values else {"python": CLIENT_PYTHON}
    if is_s3(values.get("images")):  # They are staged as training data is.
        defaults["data_dir"] = values["images"]
    if node_kind == "container":
        defaults["image"] = TRITON_IMAGE
        if "url" not in values:
            defaults["server_command"] = "tritonserver"
    return defaults


def _implies(values: Mapping[str, Any]) -> dict[str, str]:
    if "url" in values:  # A server that runs already is measured from here.
        return {"workload": "triton", "provider": "local"}
    return {"workload": "triton"} if "model_repository" in values else {}


SPEC = WorkloadSpec(
    name="triton",
    workload="launcher.workloads.triton.workload:Triton",
    settings=(InferSettings, ContainerSettings, BenchmarkSettings),
    defaults=_defaults,
    implies=_implies,
    chosen_with="`infer`",
)
