"""Throughput and temperature over time. They are read again for the few entries that are drawn, to spare memory."""

from collections import defaultdict
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from launcher.errors import LauncherError
from launcher.jobs.analysis import AttemptLogs
from launcher.reporting import lambda_files
from launcher.reporting.bare_logs import parse_logs, read_text
from launcher.reporting.entries import ReportEntry
from launcher.state.job_record import JobRecord

Points = list[tuple[float, float]]
MOST_NODES = 16


class Timeline(NamedTuple):
    rates: Points
    """The first task's own."""
    temperatures: list[Points]
    cpu: Points


def timeline(entry: ReportEntry) -> Timeline | None:
    """Return the entry's timeline, or None if nothing in it has a time."""
    with suppress(OSError, LauncherError):
        found = _of_job(Path(entry.path)) if entry.source == "job" else _of_lambda_files(entry)
        return found if found and (len(found.rates) > 1 or found.temperatures) else None
    return None


def _of_job(folder: Path) -> Timeline | None:
    record = JobRecord("", "", folder)
    if not ((result := record.read()) and result.tasks):
        return None
    logs, first = AttemptLogs(record, result), result.tasks[0]
    temperatures = defaultdict(list)
    for node in result.nodes[:MOST_NODES]:
        used = logs.gpus(node["name"])
        for sample in logs.samples(node["name"]):
            for gpu in sample.gpu_readings:
                if gpu.number in used and gpu.temperature is not None:
                    temperatures[node["name"], gpu.number].append((sample.time, gpu.temperature))
    rates = [(time, step.images_per_sec) for time, step in logs.steps(first.name) if time]
    cpu = [(sample.time, sample.cpu_percent) for sample in logs.samples(first.node) if sample.cpu_percent is not None]
    return Timeline(rates, list(temperatures.values()), cpu)


def _of_lambda_files(entry: ReportEntry) -> Timeline | None:
    path = Path(entry.path)
    if entry.source == "telemetry":
        samples = lambda_files.parse_thermal(read_text(path))
        own = dropwhile(lambda sample: sample.images_per_sec == samples[0].images_per_sec, samples)
        rates = [(sample.time, sample.images_per_sec) for sample in own if sample.images_per_sec]
    elif lambda_files.folder_facts(path):
        samples = lambda_files.thermal_log_of(path, entry.devices)
        _, steps = next(parse_logs("", read_text(path)))
        rates = [(time, step.images_per_sec) for time, step in steps if time]
    else:
        return None
    temperatures = defaultdict(list)
    for sample in samples:
        for number, temperature in enumerate(sample.temperatures):
            if temperature is not None:
                temperatures[number].append((sample.time, temperature))
    return Timeline(rates, list(temperatures.values()), [])
