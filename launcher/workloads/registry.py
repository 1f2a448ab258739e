"""The workloads, by name. A new one is a folder with a `SPEC`, and one entry here."""

from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from launcher.settings.groups import COMMON_GROUPS, Settings
from launcher.types import NodeKind
from launcher.workloads import check, cnn, command, tf_cnn_benchmarks, torch, triton
from launcher.workloads.spec import ResultView

if TYPE_CHECKING:
    from launcher.state.result import JobResult
    from launcher.workloads.base import Workload

SPECS = (tf_cnn_benchmarks.SPEC, cnn.SPEC, torch.SPEC, command.SPEC, triton.SPEC, check.SPEC)
WORKLOADS = {spec.name: spec for spec in SPECS}
_load = cache(resolve_name)


def default_workload(values: Mapping[str, Any], node_kind: NodeKind) -> str:
    """Return tf_cnn_benchmarks, unless this computer would need a checkout of it that nobody has named."""
    needs_checkout = node_kind == "this computer" and "benchmarks_dir" not in values
    return cnn.SPEC.name if needs_checkout else tf_cnn_benchmarks.SPEC.name


def create_workload(settings: Settings, gpus: int) -> "Workload":
    """Return the workload that the settings name, for workers that have `gpus` GPUs each."""
    spec = WORKLOADS[settings.job.workload]
    used = {*COMMON_GROUPS, *spec.settings}
    groups = tuple(group for group in settings.groups if type(group) in used)
    workload_class: type[Workload] = _load(spec.workload)
    return workload_class(Settings(groups, settings.node_kind), gpus)


def view_of(result: "JobResult") -> ResultView:
    """Return the view of a result, also of one whose workload only a later release has."""
    spec = WORKLOADS.get(str(result.workload))
    return spec.view(result) if spec else ResultView(result)
