"""nccl-tests. Its result is the bus bandwidth at the largest size, and not the average that it prints."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress

from launcher.types import Scope
from launcher.workloads.logs import Step
from launcher.workloads.trainers.base import Parser, Reading

HEADER = re.compile(r"# +(size +count +type .*busbw.*)")
ROW = re.compile(r"(?<![\w.])\d{1,15} +\d{1,15} +[a-z]\w+ .*")
RANK = re.compile(r"# +Rank +(\d{1,6}) +(?:Group|Pid)")


class NcclTests(Parser):
    markers: tuple[str, ...] = ("busbw", " Pid ")

    def __init__(self, unit: str, scope: Scope) -> None:
        super().__init__(unit, scope)
        self._columns: list[str] = []
        self._largest = 0

    def parse(self, line: str) -> Step | None:
        if rank := RANK.search(line):
            self.devices = int(rank[1]) + 1
        elif header := HEADER.search(line):  # Of several tables, the last counts.
            self._columns, self.readings, self._largest, self.problem = header[1].split(), [], 0, None
            self.markers = ("  ", "Out of bounds")
        elif re.search(r"Out of bounds values *: *[1-9]", line):
            self.problem = "nccl-tests found wrong values"
        elif self._columns and (row := ROW.search(line)):
            with suppress(ValueError, IndexError):
                return self._parse_row(row[0].split())
        return None

    def steady(self) -> Sequence[Reading]:
        return [reading for reading in self.readings if reading.rate]

    def _parse_row(self, cells: list[str]) -> Step | None:
        columns = self._columns
        if "redop" in columns and not cells[columns.index("redop")].isalpha():  # Old versions leave it blank.
            cells.insert(columns.index("redop"), "none")
        if len(cells) < len(columns):
            return None
        size, bandwidth = int(cells[0]), float(cells[columns.index("busbw")])
        if not math.isfinite(bandwidth):
            return None
        if any(name == "#wrong" and cell not in ("0", "N/A") for name, cell in zip(columns, cells, strict=False)):
            self.problem = "nccl-tests found wrong values"
        if size > self._largest:
            self._largest, self.readings = size, []
        if size == self._largest:
            self.readings.append(Reading(bandwidth))
        return Step(None, bandwidth, unit=self.unit)
