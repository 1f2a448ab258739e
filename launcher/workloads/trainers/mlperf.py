"""MLPerf's log, whose events need not include a rate."""

import json
from contextlib import suppress
from typing import Any

from launcher.types import Scope
from launcher.workloads.logs import Step
from launcher.workloads.trainers.base import Parser, Reading

MARK = ":::MLLOG "


class Mlperf(Parser):
    """Takes the `throughput` that is logged, or else divides the samples of each epoch or block by its time."""

    markers = (MARK,)

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._train_samples: float | None = None
        self._has_throughput = False
        self._epoch: tuple[float, Any] | None = None
        """When the epoch that is training began, and its number."""
        self._block: tuple[float, float] | None = None
        """When the block that is training began, and the samples before it."""

    def parse(self, line: str) -> Step | None:
        with suppress(ValueError, KeyError, TypeError, AttributeError, ArithmeticError):
            event, _ = json.JSONDecoder().raw_decode(line.partition(MARK)[2])
            rate = self._take_in(event["key"], event["value"], event["time_ms"] / 1000, event.get("metadata") or {})
            if rate and 0 < rate < float("inf"):
                self.readings.append(Reading(rate))
                return Step(None, rate, unit=self.unit)
        return None

    def _take_in(self, key: str, value: Any, time: float, metadata: dict[str, Any]) -> float | None:
        """Return the rate that the event gives, if any."""
        if key == "run_start":
            self.readings, self._epoch, self._block = [], None, None
        elif key == "train_samples":
            self._train_samples = float(value)
        elif key == "tracked_stats" and "throughput" in value:
            if not self._has_throughput:
                self.readings, self._has_throughput = [], True
            return float(value["throughput"])
        elif self._has_throughput:
            return None
        elif key == "block_start" and "samples_count" in metadata:
            self._block, self._epoch = (time, metadata["samples_count"]), None
        elif key == "epoch_start" and "samples_count" not in metadata:
            self._epoch = time, metadata.get("epoch_num")
        elif key in ("eval_start", "block_stop") and self._block:
            (began, before), self._block = self._block, None
            return float(metadata["samples_count"] - before) / (time - began)
        elif key in ("eval_start", "epoch_stop") and self._epoch and self._train_samples:
            (began, number), self._epoch = self._epoch, None
            # Some benchmarks evaluate within an epoch, and then count in samples or in fractions of it.
            if metadata.get("epoch_num", number) == number:
                return self._train_samples / (time - began)
        return None
