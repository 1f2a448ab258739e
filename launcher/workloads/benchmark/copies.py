"""Add up the scores of a benchmark's copies, and say when their sum may mislead."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import stdev

from launcher.state.result import Copies, JobResult
from launcher.types import Finding

ENOUGH_OVERLAP = 0.8


def with_copies(result: JobResult, spans: Sequence[tuple[float, float]]) -> JobResult:
    """Add `copies` and their findings. `spans` are the times of each copy's first and last step, where known."""
    scores = [task.images_per_sec for task in result.tasks if task.images_per_sec]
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
