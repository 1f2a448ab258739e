"""A measurement's figures, and the CSV files. docs/inference.md describes them."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import stdev
from typing import Any

import numpy as np

from .passes import Timing

PERCENTILES = (50, 90, 95, 99)


def figures(passes: Sequence[Sequence[Timing]], batch: int) -> dict[str, Any]:
    images, seconds = batch * sum(map(len, passes)), sum(timings[-1].ended for timings in passes)
    rates = [batch * len(timings) / timings[-1].ended for timings in passes]
    latencies = np.percentile([timing.seconds * 1000 for timings in passes for timing in timings], PERCENTILES)
    return {
        "images_per_sec": float(f"{images / seconds:.6g}"),
        "stdev": float(f"{stdev(rates):.3g}") if len(rates) > 1 else None,
        **{f"p{percent}_ms": round(float(value), 3) for percent, value in zip(PERCENTILES, latencies)},
        "passes": len(passes),
        "images": images,
        "seconds": round(seconds, 6),
    }


def write_passes(stem: Path, passes: Sequence[Sequence[Timing]], batch: int) -> None:
    _write(Path(f"{stem}_Time.csv"), ([f"{timing.ended:.5f}" for timing in timings] for timings in passes))
    _write(
        Path(f"{stem}_Throughput.csv"), ([f"{timing.seconds / batch:.5f}" for timing in timings] for timings in passes)
    )


def write_summary(folder: Path, measurements: Sequence[dict[str, Any]]) -> None:
    _write(folder / "summary.csv", [measurements[0], *(found.values() for found in measurements)])


def _write(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    partial = path.with_name(".draft")
    with partial.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    partial.replace(path)
