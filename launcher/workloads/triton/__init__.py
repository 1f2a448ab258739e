"""Inference on a Triton server."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final, Literal

from launcher.errors import SettingsError
from launcher.settings.declaration import setting
from launcher.settings.groups import ContainerSettings, Settings
from launcher.types import NodeKind, is_s3
from launcher.workloads.benchmark import BenchmarkSettings
from launcher.workloads.spec import ResultView, SweepRules, WorkloadSpec

TRITON_IMAGE = "nvcr.io/nvidia/tritonserver:25.08-py3"
TENSORFLOW_IMAGE = "nvcr.io/nvidia/tritonserver:25.02-py3"
"""The last release that has the TensorFlow back end."""
CLIENT_HOME = "launcher-client"
CLIENT_PYTHON = f"~/{CLIENT_HOME}/bin/python"
"""The inference client's Python, which is installed on the node."""
FIGURE_COLUMNS: Final = ("images_per_sec", "p50_ms", "p90_ms", "p95_ms", "p99_ms")
HEADER = ("MODEL", "ON", "BATCH", "CONCURRENCY", "IMAGES/SEC", "P50 MS", "P90 MS", "P95 MS", "P99 MS")


@dataclass(frozen=True)
class InferSettings:
    """Inference"""

    model_repository: str | None = setting(
        None, "Triton model repository: a folder, s3://BUCKET/PREFIX or node:PATH", path="data"
    )
    models: tuple[str, ...] = setting((), "comma-separated models to measure", "all", commas=True)
    batch_sizes: tuple[int, ...] = setting((), "comma-separated batch sizes", "1", commas=True)
    concurrency: tuple[int, ...] = setting((), "comma-separated numbers of batches in flight", "1", commas=True)
    images: str | None = setting(
        None, "input images: a file, a folder, s3://BUCKET/PREFIX or node:PATH", "synthetic", path="data"
    )
    scaling: Literal["NONE", "INCEPTION", "VGG"] = setting("NONE", "pixel scaling")
    classes: int = setting(0, "number of top classes to show for the first images", ge=0)
    passes: int = setting(4, "number of timed passes over the images", ge=1)
    protocol: Literal["http", "grpc"] | None = setting(None, "protocol of the client", "what `url` says, else http")
    url: str | None = setting(None, "HOST:PORT of a running Triton, to measure from this computer")
    server_command: str | None = setting(None, "command that starts an installed tritonserver", "run it in a container")


class TritonView(ResultView):
    report_options = MappingProxyType({"gpu_fraction": None})
    tables_note = "each *_Throughput.csv holds seconds per image"

    def title(self) -> str | None:
        if not (settings := self.settings):
            return None
        source = settings["images"] or "synthetic input"
        title = f"triton at {settings['url'] or self.result.provider}, over {settings['protocol']}, {source}"
        return f"{title}, in {settings['image']}" if settings.get("image") else title

    def rate_facts(self, usual: dict[str, str]) -> dict[str, str]:
        return {}  # The table has it.

    def table(self) -> list[list[str]]:
        rows = []
        for measurement in self.result.measurements:
            batch = str(measurement["batch_size"])
            if measurement["requests_per_batch"] > 1:
                batch += f" (split into {measurement['requests_per_batch']} requests)"
            case = [measurement["model"], measurement["runs_on"] or "-", batch, str(measurement["concurrency"])]
            rows.append(case + [f"{measurement[name]:.2f}" for name in FIGURE_COLUMNS])
        return [list(HEADER), *rows] if rows else []

    def report_fields(self) -> dict[str, Any]:
        return {
            "mode": "inference",
            "data": "real" if self.settings.get("images") else "synthetic",
            "system": self.settings.get("url"),
            "options": {"protocol": self.settings.get("protocol")},
        }


class _SweepRules(SweepRules):
    def key_extras(self, settings: Settings) -> dict[str, Any]:
        # Release 0.1.0 passed images in S3 as `data_dir`, so the keys that it stored have both.
        images = settings.of(InferSettings).images
        extras = {"data_dir": images} if is_s3(images) else {}
        if settings.node_kind == "container":  # Its keys also have the pods' default image.
            extras["image"] = TRITON_IMAGE
        return extras

    def for_trial(self, settings: Settings) -> Settings:
        asked = settings.of(InferSettings)
        if len(asked.models) != 1 or len(asked.batch_sizes) > 1 or len(asked.concurrency) > 1:
            raise SettingsError(
                "A trial has one rate. Name one of --models, and at most one batch size and concurrency."
            )
        return settings


def _defaults(values: Mapping[str, Any], node_kind: NodeKind) -> dict[str, Any]:
    defaults = {} if "activate" in values else {"python": CLIENT_PYTHON}
    if node_kind == "container" and "url" not in values:
        defaults["server_command"] = "tritonserver"
    return defaults


def _complete(settings: Settings, offline: bool) -> Settings:
    from launcher.workloads.triton.image import with_image

    return with_image(settings, offline=offline)


def _implies(values: Mapping[str, Any]) -> dict[str, str]:
    if "url" in values:  # A server that runs already is measured from here.
        return {"workload": "triton", "provider": "local"}
    return {"workload": "triton"} if "model_repository" in values else {}


SPEC = WorkloadSpec(
    name="triton",
    workload="launcher.workloads.triton.workload:Triton",
    settings=(InferSettings, ContainerSettings, BenchmarkSettings),
    defaults=_defaults,
    complete=_complete,
    implies=_implies,
    chosen_with="`infer`",
    cannot_export=lambda settings: ["inference"],
    view=TritonView,
    sweep_rules=_SweepRules(),
)
