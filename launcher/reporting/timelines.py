"""Read how a run's rate, temperatures and CPU load went over time."""

from collections import Counter, defaultdict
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
from launcher.state.result import JobResult
from launcher.types import IMAGES, rate_name

Points = list[tuple[float, float]]
MOST_NODES = 16
WHOSE = {
    "cluster": "for the cluster",
    "worker": "per worker",
    "device": "per device",
    "ambiguous": "of the first worker",
}


class Timeline(NamedTuple):
    rates: Points
    rate_label: str
    """Their unit and their scope."""
    temperatures: list[Points]
    cpu: Points


def read_timeline(entry: ReportEntry) -> Timeline | None:
    """Return None if nothing has a time. To spare memory, logs are read again for the few entries that are drawn."""
    with suppress(OSError, LauncherError):
        found = _job_timeline(Path(entry.path)) if entry.source == "job" else _lambda_timeline(entry)
        return found if found and (len(found.rates) > 1 or found.temperatures) else None
    return None


def _job_timeline(folder: Path) -> Timeline | None:
    record = JobRecord("", "", folder)
    if not ((result := record.read()) and result.tasks):
        return None
    logs, first = AttemptLogs(record, result), next((task for task in result.tasks if task.throughput), result.tasks[0])
    temperatures = defaultdict(list)
    for node in result.nodes[:MOST_NODES]:
        used = logs.gpus(node["name"])
        for sample in logs.samples(node["name"]):
            for gpu in sample.gpu_readings:
                if gpu.number in used and gpu.temperature is not None:
                    temperatures[node["name"], gpu.number].append((sample.time, gpu.temperature))
    steps = [(time, step) for time, step in logs.steps(first.name) if time]
    # Hugging Face's Trainer counts steps as it goes, and samples only at the end.
    unit = next(iter(Counter(step.unit for _, step in steps).most_common(1)), [None])[0]
    rates = [(time, step.rate) for time, step in steps if step.unit == unit]
    cpu = [(sample.time, sample.cpu_percent) for sample in logs.samples(first.node) if sample.cpu_percent is not None]
    return Timeline(rates, f"{rate_name(unit)}\n{WHOSE[_scope_of_steps(result)]}", list(temperatures.values()), cpu)


def _lambda_timeline(entry: ReportEntry) -> Timeline | None:
    path = Path(entry.path)
    if entry.source == "telemetry":
        samples = lambda_files.parse_thermal(read_text(path))
        own = dropwhile(lambda sample: sample.images_per_sec == samples[0].images_per_sec, samples)
        rates = [(sample.time, sample.images_per_sec) for sample in own if sample.images_per_sec]
    elif lambda_files.folder_facts(path):
        samples = lambda_files.thermal_log_of(path, entry.devices)
        _, steps = next(parse_logs("", read_text(path)))
        rates = [(time, step.rate) for time, step in steps if time]
    else:
        return None
    temperatures = defaultdict(list)
    for sample in samples:
        for number, temperature in enumerate(sample.temperatures):
            if temperature is not None:
                temperatures[number].append((sample.time, temperature))
    return Timeline(rates, f"{rate_name(IMAGES)}\n{WHOSE['worker']}", list(temperatures.values()), [])


def _scope_of_steps(result: JobResult) -> str:
    if "metric" not in result.settings:  # A benchmark's total is the cluster's, but its steps are the task's own.
        return "cluster" if result.settings.get("variable_update") == "distributed_all_reduce" else "worker"
    return result.metric_scope or "ambiguous"
