"""Turn the paths, names and results that the user gives into entries."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError, command_hint
from launcher.jobs.spend import spend_of_run
from launcher.reporting import lambda_files
from launcher.reporting.bare_logs import TimedSteps, is_benchmark_log, merge_ranks, only_serves, parse_logs, read_text
from launcher.reporting.entries import ReportEntry, job_entries
from launcher.reporting.trainer_logs import parse_error_log, parse_trainer_log
from launcher.reporting.wide_tables import is_wide_table, parse_wide
from launcher.settings.file import FilePath
from launcher.settings.groups import RUN_NAME, TelemetrySettings
from launcher.state.home import check_format, launcher_home
from launcher.state.job_record import JobRecord
from launcher.state.result import GpuUsage, JobResult, parse_result, results_in_log
from launcher.state.sweep_record import SWEEP_FILE, SweepRecord
from launcher.telemetry.findings import hot_or_throttled
from launcher.telemetry.gpu_tools import parse_gpus
from launcher.telemetry.usage import gpu_usage
from launcher.types import plural
from launcher.workloads.registry import view_of

NOT_LOGS = re.compile(r"\.(csv|json|html|png|py|md|rst|sh|ipynb|ya?ml|npz|h5|gz)$", re.IGNORECASE)
"""In a folder these are skipped. They may quote a log, or be an earlier report of the same logs."""
LOG_PATTERNS = re.compile(r"Traceback \(most|FATAL |tensorflow[/:.]|Segmentation fault|core dumped|Killed")
LARGEST_FOUND = 64 * 2**20
RATES = ("images_per_sec", "throughput", "throughput_per_device")
FIGURES = (*RATES, "throughput_stdev", "uncertainty")
Source = FilePath | JobResult | Iterable["Source"]


class SourceReader:
    """Reads each file once, however many of the paths lead to it."""

    def __init__(self, thermal_threshold: float | None) -> None:
        self._threshold = thermal_threshold
        self._seen: set[tuple[int, int]] = set()
        self._exported: list[tuple[str | None, str | None]] = []
        self.cost_between_jobs = 0.0
        """What the nodes of whole sweeps and runs cost beyond their jobs."""
        self.jobs: list[JobResult] = []
        self.notes: list[str] = []

    def read(self, source: Source) -> list[ReportEntry]:
        if isinstance(source, JobResult):
            folder = Path(source.tasks[0].log).parents[2] if source.tasks else ""
            return self._job(folder, source)
        if isinstance(source, str | os.PathLike):
            return self._path(self._locate(os.fspath(source)))
        if isinstance(source, Iterable):
            return [entry for part in source for entry in self.read(part)]
        raise SettingsError(f"A report reads paths and Results, not {source!r}.")

    def _locate(self, name: str) -> Path:
        if not (meanings := list(_meanings(name))):
            raise SettingsError(f"There is no file, folder, sweep or run {name}, and no job with that id.")
        (taken, path), *others = meanings
        for kind, other in others:
            if other.resolve() != path.resolve():
                self.notes.append(
                    f"{name} is taken as {taken}. It is also {kind}: {command_hint('report', str(other))}"
                )
        return path

    def _job(self, path: Path | str, result: JobResult) -> list[ReportEntry]:
        if not view_of(result).is_in_reports:
            return []
        self.jobs.append(result)
        return list(job_entries(path, result, self._threshold))

    def _count_whole_cost(self, total: float | None, entries: Sequence[ReportEntry]) -> None:
        self.cost_between_jobs += max((total or 0) - sum(entry.cost or 0 for entry in entries), 0) if entries else 0

    def _path(self, path: Path) -> list[ReportEntry]:
        files_before, exports_before = len(self._seen), len(self._exported)
        try:
            entries = list(self._folder(path) if path.is_dir() else self._file(path, is_named=True))
        except OSError as error:
            raise SettingsError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
        was_read_before = len(self._exported) > exports_before or 0 < files_before == len(self._seen)
        if not (entries or was_read_before):
            raise SettingsError(
                f"{path} holds no job or sweep, and no log of a benchmark or trainer that is recognised."
            )
        if path.parent == launcher_home() / "runs":
            self._count_whole_cost(spend_of_run(path.name).cost, entries)
        return merge_ranks(entries)

    def _is_new(self, path: Path) -> bool:
        count, details = len(self._seen), path.stat()
        self._seen.add((details.st_dev, details.st_ino))
        return len(self._seen) > count

    def _folder(self, folder: Path) -> Iterator[ReportEntry]:
        with os.scandir(folder) as listing:
            children = {child.name: child for child in listing if not child.name.startswith(".")}
        if own := next((name for name in (SWEEP_FILE, "result.json") if name in children), None):
            entries = list(self._file(folder / own, is_named=False))
            yield from entries
            if entries or any(name.startswith("attempt-") for name in children):
                return
        if not self._is_new(folder):
            return
        for child in sorted(children.values(), key=lambda child: _natural_order(child.name)):
            if child.is_dir():
                # A local node's folder holds the logs of its jobs again.
                if not (child.name == "thermal" or (child.name == "local" and "runs" in children)):
                    yield from self._folder(Path(child))
            elif child.is_file() and not NOT_LOGS.search(child.name) and child.stat().st_size <= LARGEST_FOUND:
                yield from self._file(Path(child), is_named=False)

    def _file(self, path: Path, *, is_named: bool) -> Iterator[ReportEntry]:
        if not self._is_new(path):
            return
        text = read_text(path)
        facts, is_log = lambda_files.folder_facts(path), is_named or path.suffix.lower() in (".log", ".out", ".err")
        if path.suffix.lower() == ".json" or re.match(r'\s*(\[\s*)?\{\s*"format"', text):
            yield from self._documents(path, text)
        elif exported := {(result.run, result.job): result for result in results_in_log(text)}:
            # Every pod of a job prints its result.
            new = [result for key, result in exported.items() if key not in self._exported]
            self._exported += exported
            for result in new:
                yield from self._job(path, result)
        elif is_named and is_wide_table(text):
            yield from parse_wide(path, text)
        elif text.startswith("path,source,status,"):
            if is_named:
                raise SettingsError(f"{path} is a report's CSV, which cannot be read back whole. Save one with --json.")
        elif not (facts or "images/sec: " in text) and (trained := parse_trainer_log(str(path), text)):
            yield trained
        elif facts or is_benchmark_log(text) or (is_log and (not text.strip() or LOG_PATTERNS.search(text))):
            for entry, steps in parse_logs(str(path), text):
                if facts:
                    entry = self._with_thermal_log(lambda_files.with_folder_facts(entry, facts), path, steps)
                if is_named or entry.failure or not only_serves(text):
                    yield entry
        elif is_log and (failed := parse_error_log(str(path), text)):
            yield failed
        elif is_named:
            yield from self._other_file(path, text)

    def _documents(self, path: Path, text: str) -> Iterator[ReportEntry]:
        """Read what the launcher stores, or prints with --json."""
        try:
            loaded = json.loads(text)
            documents = loaded if isinstance(loaded, list) else [loaded]
            ours = [item for item in documents if isinstance(item, dict) and isinstance(item.get("format"), int)]
            for document in ours:
                check_format(document, str(path))
                _check_figures(path, document)
                yield from self._document(path, document)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SettingsError(f"Cannot read {path} ({error!r}). Restore it, or leave it out.") from error
        if not ours:
            yield from self._other_file(path, text)

    def _document(self, path: Path, document: dict[str, Any]) -> Iterator[ReportEntry]:
        if "cells" in document:
            sweep = SweepRecord.parse(path.parent, document)
            entries = []
            for record, result in map(sweep.outcome, sweep.cells):
                if result and (not record or self._is_new(record.folder / "result.json")):
                    entries += self._job(record.folder if record else path, result)
            self._count_whole_cost(sweep.total_cost, entries)
            yield from entries
        elif "tasks" in document:
            shown_path = path.parent if path.name == "result.json" else path
            yield from self._job(shown_path, parse_result(document))
        elif "source" in document:
            yield ReportEntry.from_dict(document)

    def _other_file(self, path: Path, text: str) -> Iterator[ReportEntry]:
        readings = ReportEntry(path=str(path), source="telemetry", status="incomplete")
        if samples := lambda_files.parse_thermal(text):
            yield self._with_gpus(readings, lambda_files.thermal_usage(samples))
        elif gpus := parse_gpus(text):
            yield self._with_gpus(replace(readings, system=gpus[0].name), gpu_usage(gpus))

    def _with_thermal_log(self, entry: ReportEntry, log: Path, steps: TimedSteps) -> ReportEntry:
        samples = lambda_files.thermal_log_of(log, entry.devices)
        # Until the first step, the heat is that of the run before.
        timed = [sample for sample in samples if steps and sample.time >= (steps[0][0] or 0)]
        return self._with_gpus(entry, lambda_files.thermal_usage(timed or samples[-1:]))

    def _with_gpus(self, entry: ReportEntry, gpus: Sequence[GpuUsage]) -> ReportEntry:
        findings = hot_or_throttled("", gpus, self._threshold or TelemetrySettings.thermal_threshold)
        known = [{name: value for name, value in gpu.items() if value not in (None, {})} for gpu in gpus]
        return replace(entry, gpus=known, findings=[*entry.findings, *findings])


def _meanings(name: str) -> Iterator[tuple[str, Path]]:
    """Yield all that a name may stand for, each with its path. The first is what it is taken for."""
    given = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises for an unknown user)
    if name and given.exists():
        yield "a folder here" if given.is_dir() else "a file here", given
    if not re.match(RUN_NAME, name):
        return
    if job := JobRecord.find(name):
        yield "a job", job.folder
    sweep, run = (launcher_home() / kind / name for kind in ("sweeps", "runs"))
    if sweep.exists():
        yield "a sweep", sweep
        record = SweepRecord.named(name)  # A sweep's own run has its name too.
        own = {result.job for _, result in map(record.outcome, record.cells) if result}
        if others := {path.parent.name for path in run.glob("*/result.json")} - own:
            yield f"a run with {plural(len(others), 'more job')}", run
    elif run.exists():
        yield "a run", run


def _check_figures(path: Path, document: dict[str, Any]) -> None:
    """Refuse a stored figure that is no number. Any comparison with NaN would pass."""
    for name in FIGURES:
        value = document.get(name)
        is_number = type(value) in (int, float) and 0 <= (value or 0) < math.inf
        if value is not None and not (is_number and (value or name not in RATES)):
            row = document.get("model") or document.get("job") or document.get("path")
            raise SettingsError(
                f"{path}: {name} of {row} is {value!r}, which is no rate. Correct it, or measure again."
            )


def _natural_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
