"""What the scores of copies add up to, and when their sum may mislead."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import stdev
from typing import Any

from launcher.state.result import JobResult
from launcher.types import Finding

ENOUGH_OVERLAP = 0.8


def with_copies(result: JobResult, spans: Sequence[tuple[float, float]]) -> JobResult:
    """`spans` are the times of each copy's first and last step, where they are known."""
    copies = _copies([task.images_per_sec for task in result.tasks if task.images_per_sec], spans)
    return replace(result, copies=copies, findings=[*_little_overlap(copies), *_several_gpus(result)])


def _copies(scores: Sequence[float], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
    overlap = longest = None
    if len(spans) == len(scores):
        overlap = round(max(min(end for _, end in spans) - max(spans)[0], 0), 2)
        longest = round(max(end - start for start, end in spans), 2)
    figures = {"scores": list(scores), "sum": round(sum(scores), 2), "stdev": round(stdev(scores), 2)}
    return {**figures, "overlap_seconds": overlap, "longest_seconds": longest}


def _little_overlap(copies: Mapping[str, Any]) -> Iterator[Finding]:
    overlap, longest = copies["overlap_seconds"], copies["longest_seconds"]
    if overlap is not None and overlap < ENOUGH_OVERLAP * longest - 0.2:  # Each time is good to a tenth of a second.
        message = (
            f"All copies ran together for only {overlap:.1f} s of the {longest:.1f} s that the slowest took, so their "
            "sum overstates what the machine can do at once. Raise --num_batches."
        )
        yield Finding("little_overlap", "copy/0", message)


def _several_gpus(result: JobResult) -> Iterator[Finding]:
    sets = {tuple(gpu.get("uuid") for gpu in machine.get("gpus", [])) for machine in result.hardware.values()}
    if len(sets) > 1:
        message = "The copies did not all get the same GPU, so their sum is not what one GPU can do."
        yield Finding("several_gpus", "copy/0", message)
