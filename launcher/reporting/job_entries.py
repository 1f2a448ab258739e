"""The launcher's own results, as entries."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.providers.registry import PROVIDERS
from launcher.reporting.entries import Entry
from launcher.state.result import JobResult
from launcher.telemetry.findings import gpu_trouble
from launcher.telemetry.usage import GpuUsage
from launcher.types import split_name

OPTIONS = {"optimizer": "sgd", "xla": False, "copies": 1, "colocate_ps": False}
"""With the value that goes without saying."""
MORE_OPTIONS = ("gpu_fraction", "data_name", "command", "metric")
MEASURED = ("model", "batch_size", "images_per_sec", "p50_ms", "p90_ms", "p95_ms", "p99_ms")
HAVE_COLUMNS = (
    *("workload", "model", "batch_size", "precision", "forward_only", "distortions", "variable_update"),
    *("num_workers", "num_ps", "num_gpus", "worker_type", "ps_type", "device", "workload_args", "repeat"),
)


def job_entries(path: Path | str, result: JobResult, thermal_threshold: float | None) -> Iterator[Entry]:
    """One, but for inference: one for each measurement, and one more if the job did not get to its end."""
    entry, settings = _entry(path, result, thermal_threshold), result.settings
    if "protocol" in settings:
        options = {**entry.options, "protocol": settings["protocol"]}
        data, system = "real" if settings["images"] else "synthetic", settings["url"] or entry.system
        entry = replace(entry, mode="inference", data=data, options=options, system=system, images_per_sec=None)
    for each in result.measurements:
        options = {**entry.options, "concurrency": each["concurrency"]}
        is_on_cpu = each["runs_on"] == "CPU" and result.gpus
        yield replace(
            entry,
            **{name: each[name] for name in MEASURED},
            status="succeeded",
            failure=None,
            options=options,
            system=f"{entry.system} (CPU)" if is_on_cpu else entry.system,
            devices=None if settings["url"] else 1 if is_on_cpu else result.gpus or 1,
        )
        entry = replace(entry, cost=None, findings=[])  # They are the job's, and count once.
    if not (result.measurements and result.status == "succeeded"):
        yield entry


def _entry(path: Path | str, result: JobResult, thermal_threshold: float | None) -> Entry:
    settings = {**result.cell, **result.settings}
    options = {name: settings[name] for name, usual in OPTIONS.items() if settings.get(name, usual) != usual}
    options.update((name, settings[name]) for name in MORE_OPTIONS if settings.get(name))
    if words := settings.get("workload_args"):
        options["flags"] = shlex.join(words)
    options.update(result.tuning)
    # Whatever else a sweep varies must keep its cells apart.
    told = (*HAVE_COLUMNS, *OPTIONS, *MORE_OPTIONS)
    options.update((name, value) for name, value in result.cell.items() if name not in told and value is not None)
    workers, batch = settings.get("num_workers"), settings.get("batch_size")
    devices, batch = workers and workers * (settings.get("num_gpus") or 1), None if batch == "auto" else batch
    provider = PROVIDERS.get(str(result.provider))
    has_types = provider and provider.has_setting("worker_type")
    types = {split_name(node["name"])[0]: node.get("type") for node in result.nodes} if has_types else {}
    is_benchmark = not settings.get("command")
    entry = Entry(
        path=str(path),
        source="job",
        status="incomplete" if result.status == "running" else result.status,
        images_per_sec=result.images_per_sec,
        failure=result.failure,
        workload=result.workload,
        model=settings.get("model"),
        batch_size=batch,
        global_batch=batch and devices and batch * devices,
        precision=settings.get("precision"),
        mode=("inference" if settings.get("forward_only") else "train") if is_benchmark else None,
        data=("real" if settings.get("data_dir") else "synthetic") if is_benchmark else None,
        distortions=bool(settings.get("distortions")),
        options=options,
        system=_system(result, types.get("worker") or settings.get("worker_type")),
        tensorflow=result.versions.get("tensorflow"),
        revision=result.versions.get("benchmark", "").removeprefix("cnn-")[:12] or None,
        variable_update=settings.get("variable_update"),
        devices=devices,
        workers=workers,
        ps=settings.get("num_ps"),
        ps_type=types.get("ps") or settings.get("ps_type"),
        hourly_cost=result.hourly_cost or None,
        cost=result.cost or None,
        gpus=list(_gpus(result)),
        findings=result.findings,
    )
    return entry if thermal_threshold is None else _judged_anew(entry, result, thermal_threshold)


def _system(result: JobResult, instance_type: str | None) -> str | None:
    if instance_type:
        return instance_type + " (CPU)" * (result.settings.get("device") == "cpu" and instance_type[0] in "gp")
    workers = [machine for name, machine in result.hardware.items() if split_name(name)[0] == "worker"]
    gpus = {gpu["name"] or "GPU" for machine in workers for gpu in machine.get("gpus", [])}
    return " + ".join(sorted(gpus or {machine["cpu"] for machine in workers if "cpu" in machine})) or None


def _gpus(result: JobResult) -> Iterator[dict[str, Any]]:
    for node, usage in result.telemetry.items():
        names = {gpu["number"]: gpu["name"] for gpu in result.hardware.get(node, {}).get("gpus", [])}
        yield from ({"node": node, "name": names.get(gpu["number"]), **gpu} for gpu in usage["gpus"])


def _judged_anew(entry: Entry, result: JobResult, threshold: float) -> Entry:
    findings = [each for each in entry.findings if each.kind not in ("hot_gpu", "throttled_gpu")]
    for node, usage in result.telemetry.items():
        gpus = [GpuUsage(**{name: gpu[name] for name in GpuUsage.__annotations__}) for gpu in usage["gpus"]]
        findings += gpu_trouble(node, gpus, threshold)
    return replace(entry, findings=findings)
