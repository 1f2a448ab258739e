"""From the workers' logs to one cluster figure that can be trusted.

Each worker's step rate is its own, but its `total images/sec` is its estimate for the whole cluster.
So totals are never added. They are checked against what the step rates imply.
"""

import math
from collections.abc import Sequence

from launcher.core import Failure
from launcher.workloads.base import Rates
from launcher.workloads.benchmark_log import BenchmarkLog

ROUNDING = 0.05
"""Step rates are printed with one decimal."""


def cluster_rates(logs: Sequence[BenchmarkLog], *, synchronous: bool) -> Rates | Failure:
    """The first log's total, if every log bears it out."""
    for log in logs:
        if log.total is None:
            message = f"{log.task} exited without printing its total images/sec."
            return Failure("bogus_result", log.task, message, log.last_lines)
    steps = {log.task: log.last_step.images_per_sec for log in logs if log.last_step}
    for log in logs:
        # In lockstep every worker has the same rate, and its own was timed over the same span as its total.
        rates = [steps.get(log.task, 0)] * len(logs) if synchronous else list(steps.values())
        if failure := check_total(log, rates):
            return failure
    assert logs[0].total
    return Rates(logs[0].total, {task: rate for task, rate in steps.items() if rate > 0})


def check_total(log: BenchmarkLog, step_rates: Sequence[float]) -> Failure | None:
    """Whether a log's total fits the step rates of all tasks that train. No total, no verdict."""
    total, step = log.total, log.last_step
    if total is None:
        return None
    if not (math.isfinite(total) and total > 0):
        problem = "Raise --num_batches if the run was very short, and empty --train_dir if it has a checkpoint"
    elif step is None:
        problem = "It printed no training step"
    else:
        implied = sum(step_rates)
        slack = ROUNDING * len(step_rates)
        seconds = step.step * (log.device_batch or 1) / (step.images_per_sec + ROUNDING)
        # The two clocks may disagree by a step at each end. Time between steps can only lower the total,
        # and weighs most in very short runs. Either bound catches a factor of 2 in a run of some length.
        above = 1.25 + 2 / step.step
        below = min(3, 1.5 + 2 / step.step + 0.5 / seconds)
        if (implied - slack) / below <= total <= (implied + slack) * above:
            return None
        problem = f"The step rates imply {implied:.1f}. Some revisions miscount; very short runs are noisy"
    message = f"{log.task} printed a total of {total:.2f} images/sec, which cannot be right. {problem}."
    return Failure("bogus_result", log.task, message, log.last_lines[-4:])
