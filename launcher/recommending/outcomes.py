"""What the results of trials mean for the search."""

import math
from collections.abc import Mapping

from launcher.jobs.trial import NO_RATE
from launcher.recommending.shapes import Measurement, Outcome, Setback, Shape
from launcher.state.result import JobResult
from launcher.sweeps.runner import is_settled
from launcher.telemetry.links import BURSTING
from launcher.telemetry.nodes import timed_nodes
from launcher.types import SHARED_UNITS

BATCHES = "batches/s"
READ_ONLY = (
    "A trial mounts volumes read-only, so that it cannot overwrite your checkpoints. "
    "Save them under $LAUNCHER_CHECKPOINT_DIR, and put caches on the node's own disk."
)


def outcome_of(result: JobResult) -> Outcome:
    if not result.throughput:
        return _setback(result)
    rate = result.throughput
    if result.unit in SHARED_UNITS:  # All devices take a step together, each with a batch of its own.
        rate = (result.throughput_per_device or rate) * (result.devices or 1)
    seconds = result.seconds or 0
    startup = result.trial and result.trial["startup_seconds"]
    share = _sustained_share(result)
    return Measurement(rate, _error(result, result.throughput), startup or seconds, seconds, share and rate * share)


def unit_of(result: JobResult) -> str | None:
    """Return the unit of the trial's Measurement."""
    return BATCHES if result.unit in SHARED_UNITS else result.unit


def why_hopeless(results: Mapping[Shape, JobResult]) -> str | None:
    """Return why no further trial is worth its price, and those so far give no answer."""
    rated = [result for result in results.values() if result.throughput]
    if any(result.metric_scope == "ambiguous" for result in rated):
        return (
            "It is not clear whose rate --metric reads, because several workers print one. "
            "Add --metric_scope=cluster, worker or device."
        )
    if any(result.unit == "GB/s" for result in rated):
        return "The command reports a bandwidth, and not how fast it gets through any work. Compare it with `sweep`."
    if len(units := sorted({str(unit_of(result)) for result in rated})) > 1:
        return f"The trials report {' and '.join(units)}, which cannot be compared. Choose one rate with --metric."
    failures = [result.failure for result in results.values() if result.failure and is_settled(result)]
    if not rated and any(failure.kind == NO_RATE for failure in failures):
        return "The first trial gave no rate, so no others were started."
    if not rated and sum(failure.kind != "oom" for failure in failures) > 1:
        return "The first trials failed, so no others were started."
    return None


def _setback(result: JobResult) -> Setback:
    if not (failure := result.failure):
        return Setback(f"The trial was {result.status}.")
    reason = str(failure)
    if "Read-only file system" in reason:
        reason += f"\n{READ_ONLY}"
    return Setback(reason, is_out_of_memory=failure.kind == "oom")


def _error(result: JobResult, throughput: float) -> float:
    """Return the standard error of the rate as a share of it, from its readings' spread and their rounding."""
    spread, readings = result.throughput_stdev or 0, result.readings or 1
    if not (result.trial and result.trial["stopped"] == "unsteady"):
        # A benchmark's one total is a mean over many steps, and the spread is that of single ones.
        spread = 1.25 * spread / math.sqrt(readings) if readings > 1 else 0
    low, high = result.throughput_range or (0, 0)
    return math.hypot(spread, (high - low) / math.sqrt(12)) / throughput


def _sustained_share(result: JobResult) -> float | None:
    """Return how much of the rate lasts, if a node moved more data than its type sustains."""
    loads = [
        node.mbit / 1000 / baseline for node in timed_nodes(result) if (baseline := node.hardware.get("baseline_gbit"))
    ]
    return 1 / max(loads) if max(loads, default=0) > BURSTING else None
