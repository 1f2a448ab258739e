"""Throughput and temperature over time. They are read again for the few entries that are drawn, to spare memory."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from launcher.errors import LauncherError
from launcher.jobs.analysis import Recording
from launcher.reporting import lambda_files
from launcher.reporting.bare_logs import parse_logs, read_text
from launcher.reporting.entries import Entry
from launcher.state.job_record import JobRecord
from launcher.telemetry.gpu_tools import Gpu

Points = list[tuple[float, float]]
MOST_NODES = 16


class Timeline(NamedTuple):
    rates: Points
    """The first task's own."""
    temperatures: dict[str, Points]
    cpu: Points


def timeline(entry: Entry) -> Timeline | None:
    """None unless something in it has a time."""
    with suppress(OSError, LauncherError):
        found = _of_job(Path(entry.path)) if entry.source == "job" else _of_files(entry)
        return found if found and (len(found.rates) > 1 or found.temperatures) else None
    return None


def _of_job(folder: Path) -> Timeline | None:
    record = JobRecord("", "", folder)
    if not ((result := record.read()) and result.tasks):
        return None
    recording, first = Recording(record, result), result.tasks[0]
    readings = [
        (
            sample["time"],
            f"{node['name']} ",
            [gpu for gpu in sample["gpus"] if gpu.number in recording.gpus(node["name"])],
        )
        for node in result.nodes[:MOST_NODES]
        for sample in recording.samples(node["name"])
    ]
    rates = [(time, step.images_per_sec) for time, step in recording.steps(first.name) if time]
    cpu = [(each["time"], each["cpu_percent"]) for each in recording.samples(first.node) if "cpu_percent" in each]
    return Timeline(rates, _temperatures(readings), cpu)


def _of_files(entry: Entry) -> Timeline | None:
    path = Path(entry.path)
    if entry.source == "telemetry":
        samples = lambda_files.parse_thermal(read_text(path))
        own = dropwhile(lambda each: each.images_per_sec == samples[0].images_per_sec, samples)
        rates = [(each.time, each.images_per_sec) for each in own if each.images_per_sec]
    elif lambda_files.folder_facts(path):
        thermal = lambda_files.thermal_path(path)
        samples = lambda_files.parse_thermal(read_text(thermal), entry.devices) if thermal.is_file() else []
        rates = [(time, step.images_per_sec) for time, step in next(parse_logs("", read_text(path))).steps if time]
    else:
        return None
    readings = (
        (each.time, "", [Gpu(at, temperature=heat) for at, heat in enumerate(each.temperatures)]) for each in samples
    )
    return Timeline(rates, _temperatures(readings), [])


def _temperatures(readings: Iterable[tuple[float, str, Sequence[Gpu]]]) -> dict[str, Points]:
    lines = defaultdict(list)
    for time, node, gpus in readings:
        for gpu in gpus:
            if gpu.temperature is not None:
                lines[f"{node}GPU {gpu.number}"].append((time, gpu.temperature))
    return dict(lines)
