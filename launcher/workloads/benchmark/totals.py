"""From the workers' logs to one cluster figure that can be trusted.

Each worker's step rate is its own, but its `total images/sec` is its estimate for the whole cluster.
So the totals of a cluster are never added. They are checked against what the step rates imply.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import stdev

from launcher.state.result import Copies, JobResult
from launcher.types import IMAGES, Failure, Finding, Rate, Rates
from launcher.workloads.benchmark.log import BenchmarkLog
from launcher.workloads.logs import Spans

ROUNDING = 0.05
"""Step rates are printed with one decimal."""
ENOUGH_OVERLAP = 0.8


def cluster_rates(logs: Sequence[BenchmarkLog], *, synchronous: bool) -> Rates | Failure:
    """Return the first log's total, if every log is consistent with it."""
    for log in logs:
        if failure := log.check_finished():
            return failure
    steps = {log.task: log.last_step.rate for log in logs if log.last_step}
    for log in logs:
        # In lockstep every worker has the same rate, and its own was timed over the same span as its total.
        rates = [steps[log.task]] * len(logs) if synchronous else list(steps.values())
        if failure := check_total(log, rates):
            return failure
    return Rates(total_rate(logs[0]), {task: rate for task, rate in steps.items() if rate > 0})


def total_rate(log: BenchmarkLog) -> Rate:
    """Return a finished log's total. Its spread is the jitter of the steps, scaled from this task to the cluster."""
    total, step = log.total, log.last_step
    assert total
    has_jitter = step and step.rate > 0 and math.isfinite(step.jitter)
    return Rate(value=total, unit=IMAGES, stdev=step.jitter * total / step.rate if step and has_jitter else None)


def summed_rates(logs: Sequence[BenchmarkLog]) -> Rates | Failure:
    """Return the sum for copies, which know nothing of each other."""
    scores = {}
    for log in logs:
        if isinstance(failure := cluster_rates([log], synchronous=True), Failure):
            return failure
        scores[log.task] = total_rate(log).value
    return Rates(Rate(value=round(sum(scores.values()), 2), unit=IMAGES), scores)


def check_total(log: BenchmarkLog, step_rates: Sequence[float]) -> Failure | None:
    """Return a failure unless the total of a finished log fits the step rates of all tasks that train."""
    total, step = log.total, log.last_step
    assert total and step
    implied = sum(step_rates)
    slack = ROUNDING * len(step_rates)
    count = step.step or 1
    seconds = count * (log.device_batch or 1) / (step.rate + ROUNDING)
    # The two clocks may disagree by a step at each end. Time between steps can only lower the total,
    # and weighs most in very short runs. Either bound catches a factor of 2 in a run of some length.
    above = 1.25 + 2 / count
    below = min(3, 1.5 + 2 / count + 0.5 / seconds)
    if (implied - slack) / below <= total <= (implied + slack) * above:
        return None
    return log.bogus_total(f"The step rates imply {implied:.1f}. Some revisions miscount; very short runs are noisy.")


def with_copies(result: JobResult, spans: Spans) -> JobResult:
    """Add up the copies' scores, and say when their sum may mislead."""
    scores = [task.throughput for task in result.tasks if task.throughput]
    findings = list(result.findings)
    overlap = longest = None
    if len(spans) == len(scores):
        overlap = round(max(min(end for _, end in spans) - max(start for start, _ in spans), 0), 2)
        longest = round(max(end - start for start, end in spans), 2)
        if overlap < ENOUGH_OVERLAP * longest - 0.2:  # Each time is good to a tenth of a second.
            message = (
                f"All copies ran together for only {overlap:.1f} s of the {longest:.1f} s that the slowest took, so "
                "their sum overstates what the machine can do at once. Raise --num_batches."
            )
            findings.append(Finding("little_overlap", "copy/0", message))
    if len({tuple(gpu["uuid"] for gpu in machine.get("gpus", [])) for machine in result.hardware.values()}) > 1:
        message = "The copies did not all get the same GPU, so their sum is not what one GPU can do."
        findings.append(Finding("several_gpus", "copy/0", message))
    total, spread = round(sum(scores), 2), round(stdev(scores), 2)
    copies = Copies(scores=scores, sum=total, stdev=spread, overlap_seconds=overlap, longest_seconds=longest)
    return replace(result, copies=copies, findings=findings)
