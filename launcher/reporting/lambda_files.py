"""What Lambda's benchmark scripts leave: their folders, thermal logs and wide CSVs."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from launcher.reporting.entries import Entry
from launcher.telemetry.usage import GpuUsage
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


def with_folder_facts(entry: Entry, facts: re.Match[str]) -> Entry:
    """They alone tell the precision, and all about a run that died before its banner."""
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


def thermal_path(log: Path) -> Path:
    return log.parent.parent / "thermal" / log.name


def parse_thermal(text: str, gpus: int | None = None) -> list[ThermalSample]:
    """It lists all the machine's GPUs, of which a run uses the first."""
    rows = (line.rstrip(", ").split(",") for line in THERMAL_LINE.findall(text))
    return [ThermalSample(float(row[0]), _number(row[1]), list(map(_number, row[2:][:gpus]))) for row in rows]


def thermal_usage(samples: Sequence[ThermalSample]) -> list[GpuUsage]:
    columns = zip_longest(*(each.temperatures for each in samples))
    peaks = (max(filter(None, column), default=None) for column in columns)
    return [GpuUsage(number=number, samples=len(samples), peak_temperature=peak) for number, peak in enumerate(peaks)]


def parse_wide(path: Path, text: str, batches: str | None) -> Iterator[Entry]:
    """A table of throughput, with that of its batch sizes if there is one; or such a table alone."""
    named = WIDE_NAME.fullmatch(path.name)
    is_of_batches = bool(named and named[2] == "bs")
    sizes = dict(_cells(text if is_of_batches else batches or ""))
    for (system, devices, model), cell in _cells(text):
        rate = None if is_of_batches else _number(cell) or None
        whole = int(_number(sizes.get((system, devices, model), "")) or 0) or None
        yield Entry(
            path=str(path),
            source="table",
            status="incomplete" if is_of_batches else "succeeded" if rate else "failed",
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
    for row in (row for row in rows if row[1:] and row[1].isdecimal() and int(row[1])):
        yield from (((row[0], int(row[1]), model), cell) for model, cell in zip(models, row[2:], strict=False) if cell)


@lru_cache(1024)
def _number(text: str) -> float | None:
    return float(text) if text.strip().replace(".", "", 1).isdecimal() else None
