"""What the results of trials mean for the search."""

import math
from collections.abc import Mapping
from itertools import permutations

from launcher.errors import command_hint
from launcher.jobs.trial import NO_RATE
from launcher.recommending.shapes import Outcome, Setback, Shape, TrialRate
from launcher.state.result import JobResult
from launcher.sweeps.runner import is_settled
from launcher.telemetry.links import BURSTING
from launcher.telemetry.nodes import timed_nodes
from launcher.types import SHARED_UNITS

Results = Mapping[Shape, JobResult]
BATCHES = "batches/s"
CLEARLY_FASTER = 1.15
BURST_ERROR = 0.1
"""The rate on baseline bandwidth is only inferred."""
READ_ONLY = (
    "A trial mounts volumes read-only, so that it cannot overwrite your checkpoints. "
    "Save them under $LAUNCHER_CHECKPOINT_DIR, and put caches on the node's own disk."
)


def outcomes_of(results: Results) -> dict[Shape, Outcome]:
    in_batches = counts_batches(results)
    return {
        shape: _trial_rate(result, result.throughput, in_batches=in_batches) if result.throughput else _setback(result)
        for shape, result in results.items()
    }


def counts_batches(results: Results) -> bool:
    """Return whether the rates are of steps in which each device has a batch of its own, so that they add up.

    They are not if the user says that the rate is the cluster's, or if more workers take their steps faster.
    """
    steps = {
        shape: result.throughput_per_device or 0 for shape, result in results.items() if result.unit in SHARED_UNITS
    }
    if not steps or any(results[shape].settings.get("metric_scope") == "cluster" for shape in steps):
        return False
    pairs = permutations(steps, 2)
    return not any(more.extends(fewer) and steps[more] > CLEARLY_FASTER * steps[fewer] for more, fewer in pairs)


def unit_of(results: Results) -> str | None:
    """Return the unit of the outcomes."""
    units = (result.unit for result in results.values() if result.throughput)
    return BATCHES if counts_batches(results) else next(units, None)


def why_hopeless(results: Results) -> str | None:
    """Return why no further trial is worth its price, and those so far give no answer."""
    rated = [result for result in results.values() if result.throughput]
    if any(result.metric_scope == "ambiguous" for result in rated):
        return (
            "It is not clear whose rate --metric reads, because several workers print one. "
            "Add --metric_scope=cluster, worker or device."
        )
    if any(result.unit == "GB/s" for result in rated):
        return "The command reports a bandwidth, and not how fast it gets through any work. Compare it with `sweep`."
    if len(units := sorted({str(result.unit) for result in rated})) > 1:
        return f"The trials report {' and '.join(units)}, which cannot be compared. Choose one rate with --metric."
    kinds = [result.failure.kind for result in results.values() if result.failure]
    if not rated and NO_RATE in kinds:
        return "The first trial gave no rate, so no others were started."
    if not rated and sum(kind not in ("oom", "cloud_error") for kind in kinds) > 1:
        return "The first trials failed, so no others were started."
    return None


def _trial_rate(result: JobResult, throughput: float, *, in_batches: bool) -> TrialRate:
    rate = (result.throughput_per_device or throughput) * (result.devices or 1) if in_batches else throughput
    seconds, error = result.seconds or 0, _error(result, throughput)
    startup = (result.trial and result.trial["startup_seconds"]) or seconds
    if share := _sustained_share(result):
        return TrialRate(rate, math.hypot(error, BURST_ERROR), startup, seconds, sustained=rate * share)
    return TrialRate(rate, error, startup, seconds)


def _setback(result: JobResult) -> Setback:
    if not (failure := result.failure):
        return Setback(f"The trial was {result.status}.", "accident")
    reason = f"{failure}\n{READ_ONLY}" if "Read-only file system" in str(failure) else str(failure)
    if result.tasks and failure.kind != "oom":
        reason += f"\nFor its logs: {command_hint('logs', str(result.job))}"
    if failure.kind == "oom":
        return Setback(reason, "memory")
    return Setback(reason, "lasting" if is_settled(result) or failure.kind == "cloud_error" else "accident")


def _error(result: JobResult, throughput: float) -> float:
    """Return the standard error of the rate as a share of it, from its readings' spread and their rounding."""
    low, high = result.throughput_range or (0, 0)
    rounding = (high - low) / math.sqrt(12) / throughput
    if result.trial and result.trial["stopped"]:
        return math.hypot(result.trial["unsteadiness"] or 0, rounding)
    # A benchmark's one total is a mean over many steps, and its spread is that of single ones.
    spread, readings = result.throughput_stdev or 0, result.readings or 1
    return math.hypot(1.25 * spread / math.sqrt(readings) / throughput if readings > 1 else 0, rounding)


def _sustained_share(result: JobResult) -> float | None:
    """Return how much of the rate lasts, if a node moved more data than its type sustains."""
    loads = [
        node.mbit / 1000 / baseline for node in timed_nodes(result) if (baseline := node.hardware.get("baseline_gbit"))
    ]
    return 1 / max(loads) if max(loads, default=0) > BURSTING else None
