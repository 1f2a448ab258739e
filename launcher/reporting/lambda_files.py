"""Parse what Lambda's benchmark scripts leave: their folders and thermal logs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from launcher.reporting.bare_logs import read_text
from launcher.reporting.entries import ReportEntry
from launcher.state.result import GpuUsage

LOG_PATH = re.compile(
    r"(?:(?P<system>[^/]*?)(?:\.logs)?/)?(?P<data>syn|real)-(?P<update>\w+)-(?P<precision>fp\d+)-(?P<gpus>\d+)gpus"
    r"(?P<distortions>-distortions)?(?P<inference>-inference)?/(?P<model>[^/]+)-(?P<batch>\d*)/throughput/[^/]+"
)
THERMAL_LINE = re.compile(r"(?m)^\d{10}, ?[\d.]*, ?\d.*(?:\n\d{1,3}(?:\.\d+)?[, ]*$)*")
"""On AMD machines, each further GPU's temperature follows on a line of its own."""


class ThermalSample(NamedTuple):
    time: float
    images_per_sec: float | None
    """The latest step's, which at first is left over from the run before."""
    temperatures: list[float | None]


def folder_facts(path: Path) -> re.Match[str] | None:
    return LOG_PATH.fullmatch("/".join(path.absolute().parts[-5:])) if path.parent.name == "throughput" else None


def with_folder_facts(entry: ReportEntry, facts: re.Match[str]) -> ReportEntry:
    """Add what the folders' names say. Only they tell the precision, or what ran if it died before its banner."""
    devices, batch = entry.devices or int(facts["gpus"]), entry.batch_size or int(facts["batch"] or 0) or None
    return replace(
        entry,
        system=facts["system"] or entry.system,
        model=facts["model"],
        precision=facts["precision"],
        mode="inference" if facts["inference"] else "train",
        data="synthetic" if facts["data"] == "syn" else "real",
        distortions=bool(facts["distortions"]),
        options={name: value for name, value in entry.options.items() if name != "data_name"},
        variable_update=facts["update"],
        workers=1,
        devices=devices,
        batch_size=batch,
        global_batch=batch and batch * devices,
    )


def thermal_log_of(log: Path, gpus: int | None) -> list[ThermalSample]:
    """Return the samples that were taken beside a log, if there are any."""
    path = log.parent.parent / "thermal" / log.name
    return parse_thermal(read_text(path), gpus) if path.is_file() else []


def parse_thermal(text: str, gpus: int | None = None) -> list[ThermalSample]:
    """Parse a thermal log. It lists all the machine's GPUs, of which a run uses the first `gpus`."""
    rows = (re.split(r",? *\n|,", line.rstrip(", ")) for line in THERMAL_LINE.findall(text))
    return [ThermalSample(float(row[0]), _number(row[1]), list(map(_number, row[2:][:gpus]))) for row in rows]


def thermal_usage(samples: Sequence[ThermalSample]) -> list[GpuUsage]:
    columns = zip_longest(*(sample.temperatures for sample in samples))
    peaks = (max(filter(None, column), default=None) for column in columns)
    return [GpuUsage(number=number, samples=len(samples), peak_temperature=peak) for number, peak in enumerate(peaks)]


@lru_cache(1024)
def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\s*\d+\.?\d*\s*", text) else None
