"""Parse what Lambda's benchmark scripts leave: their folders, thermal logs and wide CSVs."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from launcher.reporting.bare_logs import read_text
from launcher.reporting.entries import ReportEntry
from launcher.state.result import GpuUsage
from launcher.types import Failure

LOG_PATH = re.compile(
    r"(?:(?P<system>[^/]*?)(?:\.logs)?/)?(?P<data>syn|real)-(?P<update>\w+)-(?P<precision>fp\d+)-(?P<gpus>\d+)gpus"
    r"(?P<distortions>-distortions)?(?P<inference>-inference)?/(?P<model>[^/]+)-(?P<batch>\d*)/throughput/[^/]+"
)
THERMAL_LINE = re.compile(r"(?m)^\d{10}, ?[\d.]*, ?\d.*")
WIDE_HEADER = ("name_gpu", "num_gpu")
WIDE_NAME = re.compile(r"tf-(train|inference)-(throughput|bs)-(\w+)\.csv")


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
    rows = (line.rstrip(", ").split(",") for line in THERMAL_LINE.findall(text))
    return [ThermalSample(float(row[0]), _number(row[1]), list(map(_number, row[2:][:gpus]))) for row in rows]


def thermal_usage(samples: Sequence[ThermalSample]) -> list[GpuUsage]:
    columns = zip_longest(*(sample.temperatures for sample in samples))
    peaks = (max(filter(None, column), default=None) for column in columns)
    return [GpuUsage(number=number, samples=len(samples), peak_temperature=peak) for number, peak in enumerate(peaks)]


def parse_wide(path: Path, text: str) -> Iterator[ReportEntry]:
    """Parse a table of throughput, with the table of batch sizes beside it if there is one, or the latter alone."""
    named = WIDE_NAME.fullmatch(path.name)
    is_of_batches = bool(named and named[2] == "bs")
    batches = path.with_name(path.name.replace("-throughput-", "-bs-"))
    sizes = dict(_cells(text)) if is_of_batches else {}
    if batches != path and batches.exists():
        sizes = dict(_cells(read_text(batches)))
    for (system, devices, model), cell in _cells(text):
        rate = None if is_of_batches else _number(cell) or None
        whole = int(_number(sizes.get((system, devices, model), "")) or 0) or None
        status = "succeeded" if rate else "failed"
        yield ReportEntry(
            path=str(path),
            source="table",
            status="incomplete" if is_of_batches else status,
            failure=None if rate or is_of_batches else Failure("bogus_result", None, f"The table says {cell}."),
            images_per_sec=rate,
            model=model,
            precision=named[3] if named else None,
            mode=named[1] if named else None,
            system=re.sub(rf"\b{devices}x ", "", system),
            devices=devices,
            global_batch=whole,
            batch_size=whole and whole // devices,
        )


def _cells(text: str) -> Iterator[tuple[tuple[str, int, str], str]]:
    rows = csv.reader(text.splitlines(), delimiter=text[len(WIDE_HEADER[0]) :][:1] or ",")
    models = next(rows, [])[2:]
    for row in rows:
        if len(row) > 1 and row[1].isdecimal() and (devices := int(row[1])):
            yield from (((row[0], devices, model), cell) for model, cell in zip(models, row[2:], strict=False) if cell)


@lru_cache(1024)
def _number(text: str) -> float | None:
    return float(text) if text.strip().replace(".", "", 1).isdecimal() else None
