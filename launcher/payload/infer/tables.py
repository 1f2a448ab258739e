"""A cell's figures, and the CSV files. docs/inference.md describes them."""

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
    images, seconds = batch * sum(map(len, passes)), sum(each[-1].ended for each in passes)
    rates = [batch * len(each) / each[-1].ended for each in passes]
    latencies = np.percentile([timing.seconds * 1000 for each in passes for timing in each], PERCENTILES)
    return {
        "images_per_sec": float(f"{images / seconds:.6g}"),
        "stdev": float(f"{stdev(rates):.3g}") if len(rates) > 1 else None,
        **{f"p{percent}_ms": round(float(value), 3) for percent, value in zip(PERCENTILES, latencies)},
        "passes": len(passes),
        "images": images,
        "seconds": round(seconds, 6),
    }


def write_passes(stem: Path, passes: Sequence[Sequence[Timing]], batch: int) -> None:
    _write(Path(f"{stem}_Time.csv"), ([f"{timing.ended:.5f}" for timing in each] for each in passes))
    _write(Path(f"{stem}_Throughput.csv"), ([f"{timing.seconds / batch:.5f}" for timing in each] for each in passes))


def write_summary(folder: Path, measurements: Sequence[dict[str, Any]]) -> None:
    _write(folder / "summary.csv", [measurements[0], *(each.values() for each in measurements)])


def _write(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    draft = path.with_name(".draft")
    with draft.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    draft.replace(path)
