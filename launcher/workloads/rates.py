"""From the readings in a log to one rate, and from that to a result's throughput and MFU."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from launcher.state.result import JobResult
from launcher.types import SHARED_UNITS, Rate, Rates, counts_images, split_name

WARM_UP_WINDOW = 200
INTERRUPTIONS = ("Traceback (most recent call last)", "failed (exitcode: ")
"""What Python and torchrun print when a process dies. Readings that follow are those of a new start."""
PEAK_TFLOPS = {
    r"\bT4\b|^g4dn\.": 65,
    r"\bA10G\b|^g5\.": 70,
    r"\bL4\b|^gr?6\.": 121,
    r"\bL40S\b|^g6e\.": 362,
    r"\bA100\b|^p4de?\.": 312,
    r"\bH100 PCIe\b": 756,
    r"\bH[12]00 NVL\b": 835,
    r"\bH[12]00\b|^p5(e|en)?\.": 989,
    r"\bB200\b|^p6-b200\.": 2250,
}
"""The dense 16-bit peak of a GPU, by its name or its instance type. Data sheets lead with twice that."""


def split_at_interruptions(text: str) -> list[str]:
    pieces = [text]
    for words in INTERRUPTIONS:
        pieces = [part for piece in pieces for part in piece.split(words)]
    return pieces


def warm_up_length(rates: Sequence[float]) -> int:
    """Return how many readings precede the steady part: the first, and all that follow it far from the rest."""
    start = min(1, len(rates) - 1)
    while start + 1 < len(rates) and rates[start] < median(rates[start + 1 : start + WARM_UP_WINDOW]) / 2:
        start += 1
    sample = rates[start :: 1 + len(rates) // 10_000]
    middle = median(sample)
    # For normal noise, 4.5 median deviations are three standard deviations.
    far = max(4.5 * median(abs(rate - middle) for rate in sample), middle / 10)
    return next(index for index in range(start, len(rates)) if abs(rates[index] - middle) <= far)


def median_rate(steady: Sequence[float], **known: Any) -> Rate:
    """Return the median of the readings with their spread. `known` has the other fields of the Rate."""
    mean, stdev = fmean(steady), None
    if len(steady) > 1:  # statistics.stdev takes seconds for a million readings.
        stdev = math.dist(steady, [mean] * len(steady)) / math.sqrt(len(steady) - 1)
    return Rate(value=median(steady), stdev=stdev, readings=len(steady), **known)


def peak_tflops(gpu: str | None) -> float | None:
    return next((peak for name, peak in PEAK_TFLOPS.items() if re.search(name, gpu or "")), None)


def rate_fields(
    rate: Rate, workers: int | None, devices: int | None, peak: float | None, flops_per_unit: float | None = None
) -> dict[str, Any]:
    """Return the fields of a result, or of a report's row, for a rate. What cannot be known from it is None."""
    devices = rate.devices or devices
    factor = {"worker": workers, "device": devices}.get(rate.scope, 1)
    cluster = factor and rate.value * factor
    per_device = None
    if rate.scope == "device" or (rate.scope == "cluster" and rate.unit in SHARED_UNITS):
        per_device = rate.value
    elif cluster and devices and rate.scope != "ambiguous":
        per_device = cluster / devices

    mfu, tflops = rate.mfu, rate.tflops
    if flops_per_unit and cluster and devices and rate.scope != "ambiguous":
        mfu, tflops = None, flops_per_unit * cluster / devices / 1e12
    if tflops and peak and not mfu:
        mfu = tflops / peak
    return {
        "throughput": tidy(cluster),
        "unit": rate.unit,
        "images_per_sec": tidy(cluster) if counts_images(rate.unit) else None,
        "throughput_stdev": tidy(rate.stdev * factor) if factor and rate.stdev is not None else None,
        "throughput_range": [tidy(bound * factor) for bound in rate.bounds] if factor and rate.bounds else None,
        "throughput_per_device": tidy(per_device),
        "readings": rate.readings,
        "metric_scope": rate.scope,
        "log_format": rate.log_format,
        "devices": devices,
        "tflops_per_device": tidy(tflops),
        "mfu": round(mfu, 4) if mfu and mfu <= 1 else None,
    }


def with_rates(result: JobResult, rates: Rates) -> JobResult:
    """Return the result of a job that has succeeded with these rates."""
    result = replace(result, status="succeeded")
    if not rates.rate:
        return result
    settings, is_images = result.settings, counts_images(rates.rate.unit)
    workers = settings.get("num_workers") or 1
    devices = workers * (settings.get("num_gpus") or 1)
    fields = rate_fields(rates.rate, workers, devices, _peak_of(result), settings.get("flops_per_unit"))
    fields.update(rates.result_fields)
    tasks = []
    for task in result.tasks:
        own = tidy(rates.tasks.get(task.name))
        tasks.append(replace(task, throughput=own, images_per_sec=own if is_images else None))
    return replace(result, tasks=tasks, **fields)


def _peak_of(result: JobResult) -> float | None:
    """Return the peak of the job's GPUs, if it used some and they are all alike."""
    names = [gpu["name"] for machine in result.hardware.values() for gpu in machine.get("gpus", [])]
    types = [node["type"] for node in result.nodes if split_name(node["name"])[0] == "worker"]
    peaks = set(map(peak_tflops, names or types))
    return peaks.pop() if result.gpus and len(peaks) == 1 else None


def tidy(number: float | None) -> float | None:
    """Drop the last digits, which only floating-point arithmetic has put there."""
    return number and float(f"{number:.10g}")
