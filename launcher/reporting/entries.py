"""A report's entry, which is one measurement, and the entries of the launcher's own jobs."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.providers.registry import PROVIDERS
from launcher.settings.masking import mask, mask_all
from launcher.state.home import FORMAT
from launcher.state.identity import efa_interfaces_of, first_worker
from launcher.state.result import JobResult
from launcher.telemetry.findings import hot_or_throttled
from launcher.telemetry.nodes import timed_nodes
from launcher.telemetry.time_use import TimeUse, time_use
from launcher.types import IMAGES, Failure, Finding, Rate, rate_name, split_name
from launcher.workloads.rates import peak_tflops, rate_fields
from launcher.workloads.registry import view_of

POOR_SCALING = "poor_scaling"
"""This finding comes from comparing rows, so each report makes it anew."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ReportEntry:
    """docs/reports.md describes the fields. What is not known is None."""

    path: str
    source: str
    status: str
    throughput: float | None = None
    unit: str | None = None
    images_per_sec: float | None = None
    throughput_stdev: float | None = None
    throughput_range: list[float] | None = None
    throughput_per_device: float | None = None
    readings: int | None = None
    metric_scope: str | None = None
    log_format: str | None = None
    tflops_per_device: float | None = None
    mfu: float | None = None
    uncertainty: float | None = None
    failure: Failure | None = None
    workload: str | None = None
    model: str | None = None
    batch_size: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    mode: str | None = None
    data: str | None = None
    distortions: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] | None = None
    system: str | None = None
    tensorflow: str | None = None
    revision: str | None = None
    image: str | None = None
    setup: str | None = None
    uploads: str | None = None
    commit: str | None = None
    dirty: bool = False
    variable_update: str | None = None
    devices: int | None = None
    workers: int | None = None
    ps: int | None = None
    efa_interfaces: int | None = None
    ps_type: str | None = None
    task_index: int | None = None
    job: str | None = None
    started: str | None = None
    hourly_cost: float | None = None
    cost: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    time_use: TimeUse | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def rate(self) -> float | None:
        """The figure to show and compare: the cluster's, or one device's if their number is not known."""
        return self.throughput or self.throughput_per_device

    @property
    def rate_name(self) -> str:
        is_per_device = self.rate and not self.throughput
        return f"{rate_name(self.unit)} per device" if is_per_device else rate_name(self.unit)

    @property
    def is_identified(self) -> bool:
        """Whether it says what ran. If not, nothing shows that another entry measures the same."""
        return bool(self.source == "job" or self.model)

    def to_dict(self) -> dict[str, Any]:
        document = {name: getattr(self, name) for name in FIELDS}  # asdict is ten times slower.
        failure = self.failure and {**asdict(self.failure), "lines": list(self.failure.lines)}
        return {"format": FORMAT, **document, "failure": failure, "findings": list(map(asdict, self.findings))}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "ReportEntry":
        values = {name: document[name] for name in FIELDS if name in document}
        if (images := values.get("images_per_sec")) is not None:  # Release 0.1.0 had no other rate.
            values["throughput"] = images
            values.setdefault("unit", None if values.get("workload") == "command" else IMAGES)
        values["options"] = mask_all(document.get("options", {}))
        findings = [Finding(item["kind"], item["subject"], item["message"]) for item in document["findings"]]
        values["findings"] = [finding for finding in findings if finding.kind != POOR_SCALING]
        values["time_use"] = _time_use_validator().validate_python(document.get("time_use"))
        if failure := document.get("failure"):
            lines = tuple(map(mask, failure["lines"]))
            values["failure"] = Failure(failure["kind"], failure["task"], mask(failure["message"]), lines)
        return cls(**values)


FIELDS = [declared.name for declared in fields(ReportEntry)]
RATE_FIELDS = FIELDS[FIELDS.index("throughput") : FIELDS.index("uncertainty")]
"""A result has these too."""
HAVE_COLUMNS = {"workload", "model", "batch_size", "precision", "forward_only", "distortions", "variable_update"}
HAVE_COLUMNS |= {"num_workers", "num_ps", "num_gpus", "worker_type", "ps_type", "device", "workload_args", "repeat"}


@cache
def _time_use_validator() -> Any:
    import pydantic  # It loads slowly.

    return pydantic.TypeAdapter(TimeUse | None)


def with_rate(entry: ReportEntry, rate: Rate) -> ReportEntry:
    """Return the entry of a run that succeeded with this rate."""
    known = rate_fields(rate, entry.workers, entry.devices, peak_tflops(entry.system))
    return _with_uncertainty(replace(entry, status="succeeded", failure=None, **known))


def _with_uncertainty(entry: ReportEntry) -> ReportEntry:
    if not (entry.throughput_stdev and entry.readings and entry.readings > 1):
        return entry
    return replace(entry, uncertainty=round(entry.throughput_stdev / math.sqrt(entry.readings), 6))


def job_entries(path: Path | str, result: JobResult, thermal_threshold: float | None) -> Iterator[ReportEntry]:
    """Yield one entry for the job, or one for each of its measurements and one more if it did not succeed."""
    view, settings = view_of(result), {**result.cell, **result.settings}
    own = view.report_fields()
    workers = settings.get("num_workers")
    devices = result.devices or (workers and workers * (settings.get("num_gpus") or 1))
    inputs = result.inputs or {}
    variables = {name: digest for name, digest in inputs.get("env", {}).items() if name not in result.tuning}
    batch = None if settings.get("batch_size") == "auto" else settings.get("batch_size")
    provider = PROVIDERS.get(str(result.provider))
    has_types = provider and provider.has_setting("worker_type")
    types = {split_name(node["name"])[0]: node.get("type") for node in result.nodes} if has_types else {}
    entry = ReportEntry(
        path=str(path),
        source="job",
        status="incomplete" if result.status == "running" else result.status,
        **{name: getattr(result, name) for name in RATE_FIELDS},
        failure=result.failure,
        workload=result.workload,
        model=settings.get("model"),
        batch_size=batch,
        global_batch=batch and devices and batch * devices,
        precision=settings.get("precision"),
        mode=own.get("mode"),
        data=own.get("data"),
        distortions=bool(settings.get("distortions")),
        options={**_options(result, settings, view.report_options), **own.get("options", {})},
        variables=None if result.inputs is None else {**variables, **own.get("variables", {})},
        system=own.get("system") or _system(result, types.get("worker") or settings.get("worker_type")),
        tensorflow=result.versions.get("tensorflow"),
        revision=result.versions.get("benchmark", "").removeprefix(f"{result.workload}-")[:12] or None,
        image=_image(result),
        setup=inputs.get("setup"),
        uploads=inputs.get("uploads"),
        commit=inputs.get("commit"),
        dirty=inputs.get("dirty", False),
        variable_update=settings.get("variable_update"),
        devices=devices,
        workers=workers,
        ps=settings.get("num_ps"),
        efa_interfaces=efa_interfaces_of(vars(result)),
        ps_type=types.get("ps") or settings.get("ps_type"),
        job=result.job,
        started=result.started,
        hourly_cost=None if result.prepaid_nodes else result.hourly_cost or None,
        cost=result.cost or None,
        gpus=list(_gpus(result)),
        time_use=time_use(timed_nodes(result)),
        findings=result.findings if thermal_threshold is None else _findings_at(result, thermal_threshold),
    )
    for measurement in result.measurements:
        is_on_cpu = measurement["runs_on"] == "CPU" and result.gpus
        devices = 1 if is_on_cpu else result.gpus or 1
        measured: dict[str, Any] = {name: value for name, value in measurement.items() if name in FIELDS}
        yield replace(
            entry,
            **measured,
            throughput=measurement["images_per_sec"],
            unit=IMAGES,
            throughput_stdev=measurement["stdev"],
            status="succeeded",
            failure=None,
            options={**entry.options, "concurrency": measurement["concurrency"]},
            system=f"{entry.system} (CPU)" if is_on_cpu else entry.system,
            devices=None if own.get("system") else devices,  # Those of someone else's server are not known.
        )
        entry = replace(entry, cost=None, findings=[])  # They are the job's, and count once.
    if not (result.measurements and result.status == "succeeded"):
        yield _with_uncertainty(entry)


def _options(result: JobResult, settings: Mapping[str, Any], usual: Mapping[str, Any]) -> dict[str, Any]:
    """Return what has no column of its own, but keeps the job apart from others."""
    options = {name: settings[name] for name, value in usual.items() if settings.get(name, value) != value}
    if words := settings.get("workload_args"):
        options["flags"] = shlex.join(words)
    if volume := (result.inputs or {}).get("volume"):
        options["volume"] = volume
    shown = HAVE_COLUMNS.union(usual)
    varied = {name: value for name, value in result.cell.items() if name not in shown and value is not None}
    varied = {name: value for name, value in varied.items() if not name.startswith("params.")}  # The view has them.
    return {**options, **result.tuning, **varied}


def _system(result: JobResult, instance_type: str | None) -> str | None:
    if instance_type:
        has_unused_gpus = result.settings.get("device") == "cpu" and instance_type[0] in "gp"
        return f"{instance_type} (CPU)" if has_unused_gpus else instance_type
    workers = [machine for name, machine in result.hardware.items() if split_name(name)[0] == "worker"]
    gpus = {gpu["name"] or "GPU" for machine in workers for gpu in machine.get("gpus", [])}
    return " + ".join(sorted(gpus or {machine["cpu"] for machine in workers if "cpu" in machine})) or None


def _gpus(result: JobResult) -> Iterator[dict[str, Any]]:
    for node, usage in result.telemetry.items():
        names = {gpu["number"]: gpu["name"] for gpu in result.hardware.get(node, {}).get("gpus", [])}
        yield from ({"node": node, "name": names.get(gpu["number"]), **gpu} for gpu in usage["gpus"])


def _findings_at(result: JobResult, thermal_threshold: float) -> list[Finding]:
    findings = [finding for finding in result.findings if finding.kind not in ("hot_gpu", "throttled_gpu")]
    for node, usage in result.telemetry.items():
        findings += hot_or_throttled(node, usage["gpus"], thermal_threshold)
    return findings


def _image(result: JobResult) -> str | None:
    """Return the job's container with its id, as a tag can move, or else the image of its nodes."""
    if not (container := (result.inputs or {}).get("image")):
        return first_worker(vars(result)).get("image")
    return " ".join(filter(None, [container, result.versions.get("container")]))
