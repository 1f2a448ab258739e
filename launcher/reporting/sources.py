"""From the paths that the user names to entries."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.errors import SettingsError
from launcher.reporting import lambda_files
from launcher.reporting.bare_logs import is_benchmark_log, only_serves, parse_logs, read_text
from launcher.reporting.entries import Entry
from launcher.reporting.job_entries import job_entries
from launcher.settings.groups import RUN_NAME, TelemetrySettings
from launcher.state.home import check_format, launcher_home
from launcher.state.result import parse_result, results_in_log
from launcher.state.sweep_record import SWEEP_FILE, SweepRecord
from launcher.telemetry.findings import gpu_trouble
from launcher.telemetry.gpu_tools import parse_gpus
from launcher.telemetry.usage import GpuUsage, summarise

NOT_LOGS = (
    ".csv",
    ".json",
    ".html",
    ".png",
    ".py",
    ".md",
    ".rst",
    ".sh",
    ".ipynb",
    ".yaml",
    ".yml",
    ".npz",
    ".h5",
    ".gz",
)
"""In a folder these are passed over. They may quote a log, or be an earlier report of the same logs."""
SIGNS_OF_A_LOG = re.compile(r"Traceback \(most|FATAL |tensorflow[/:.]|Segmentation fault|core dumped|Killed")
LARGEST_FOUND = 64 * 2**20


class Reader:
    """Reads each file once, however many of the paths lead to it."""

    def __init__(self, thermal_threshold: float | None) -> None:
        self._threshold = thermal_threshold
        self._seen: set[tuple[int, int]] = set()
        self._exported: list[tuple[str | None, str | None]] = []

    def read(self, name: str | os.PathLike[str]) -> list[Entry]:
        path, had, exports = _locate(name), len(self._seen), len(self._exported)
        try:
            entries = list(self._folder(path) if path.is_dir() else self._file(path, is_named=True))
        except OSError as error:
            raise SettingsError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
        if not entries and len(self._exported) == exports and (len(self._seen) > had or not had):
            raise SettingsError(f"{path} holds no job, sweep or log of a benchmark.")
        return entries

    def _is_new(self, path: Path) -> bool:
        count, details = len(self._seen), path.stat()
        self._seen.add((details.st_dev, details.st_ino))
        return len(self._seen) > count

    def _folder(self, folder: Path) -> Iterator[Entry]:
        with os.scandir(folder) as listing:
            children = sorted((each for each in listing if each.name[0] != "."), key=lambda each: _in_order(each.name))
        names = [each.name for each in children]
        if own := next((name for name in (SWEEP_FILE, "result.json") if name in names), None):
            entries = list(self._file(folder / own, is_named=False))
            yield from entries
            if entries or any(name.startswith("attempt-") for name in names):
                return
        for child in children if self._is_new(folder) else ():
            if child.is_dir():
                # A local node's folder holds the logs of its jobs again.
                is_passed_over = child.name == "thermal" or (child.name == "local" and "runs" in names)
                yield from () if is_passed_over else self._folder(Path(child))
            elif child.is_file() and not child.name.endswith(NOT_LOGS) and child.stat().st_size <= LARGEST_FOUND:
                yield from self._file(Path(child), is_named=False)

    def _file(self, path: Path, *, is_named: bool) -> Iterator[Entry]:
        if not self._is_new(path):
            return
        text = read_text(path)
        facts, is_log = lambda_files.folder_facts(path), is_named or path.suffix in (".log", ".out")
        if path.suffix == ".json" or re.match(r'\s*(\[\s*)?\{\s*"format"', text):
            yield from self._documents(path, text)
        elif exported := {(each.run, each.job): each for each in results_in_log(text)}:
            # Every pod of a job prints its result.
            new = [result for key, result in exported.items() if key not in self._exported]
            self._exported += exported
            for result in new:
                yield from job_entries(path, result, self._threshold)
        elif facts or is_benchmark_log(text) or (is_log and (not text.strip() or SIGNS_OF_A_LOG.search(text))):
            for entry, steps in parse_logs(str(path), text):
                if facts:
                    entry = self._with_thermal_log(lambda_files.with_folder_facts(entry, facts), path, steps)
                if is_named or entry.failure or not only_serves(text):
                    yield entry
        elif is_named:
            yield from self._other_file(path, text)

    def _documents(self, path: Path, text: str) -> Iterator[Entry]:
        """What the launcher stores, or prints with --json."""
        try:
            loaded = json.loads(text)
            documents = loaded if isinstance(loaded, list) else [loaded]
            ours = [each for each in documents if isinstance(each, dict) and isinstance(each.get("format"), int)]
            for document in ours:
                check_format(document, str(path))
                yield from self._document(path, document)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SettingsError(f"Cannot read {path} ({error!r}). Restore it, or leave it out.") from error
        if not ours:
            yield from self._other_file(path, text)

    def _document(self, path: Path, document: dict[str, Any]) -> Iterator[Entry]:
        if "cells" in document:
            for record, result in SweepRecord.parse(path.parent, document).outcomes():
                if not record or self._is_new(record.folder / "result.json"):
                    yield from job_entries(record.folder if record else path, result, self._threshold)
        elif "tasks" in document:
            yield from job_entries(
                path.parent if path.name == "result.json" else path, parse_result(document), self._threshold
            )
        elif "source" in document:
            yield Entry.from_dict(document)

    def _other_file(self, path: Path, text: str) -> Iterator[Entry]:
        readings = Entry(path=str(path), source="telemetry", status="incomplete")
        if text.startswith(lambda_files.WIDE_HEADER[0]):
            batches = path.with_name(path.name.replace("-throughput-", "-bs-"))
            yield from lambda_files.parse_wide(
                path, text, read_text(batches) if batches != path and batches.exists() else None
            )
        elif samples := lambda_files.parse_thermal(text):
            yield self._with_gpus(readings, lambda_files.thermal_usage(samples))
        elif gpus := parse_gpus(text):
            yield self._with_gpus(replace(readings, system=gpus[0].name), summarise([{"gpus": gpus}]).gpus)

    def _with_thermal_log(self, entry: Entry, log: Path, steps: Sequence[tuple[float | None, Any]]) -> Entry:
        if not (path := lambda_files.thermal_path(log)).is_file():
            return entry
        samples = lambda_files.parse_thermal(read_text(path), entry.devices)
        # Until the first step, the heat is that of the run before.
        timed = [each for each in samples if steps and each.time >= (steps[0][0] or 0)]
        return self._with_gpus(entry, lambda_files.thermal_usage(timed or samples[-1:]))

    def _with_gpus(self, entry: Entry, gpus: Sequence[GpuUsage]) -> Entry:
        trouble = gpu_trouble("", gpus, self._threshold or TelemetrySettings.thermal_threshold)
        known = [{name: value for name, value in vars(gpu).items() if value not in (None, {})} for gpu in gpus]
        return replace(entry, gpus=known, findings=[*entry.findings, *trouble])


def _locate(name: str | os.PathLike[str]) -> Path:
    """A name that is no path may be that of a sweep or a run."""
    given = Path(os.path.expanduser(name))  # noqa: PTH111  (pathlib raises for an unknown user)
    stored = [launcher_home() / kind / given for kind in ("sweeps", "runs")] if re.match(RUN_NAME, str(name)) else []
    if found := next((each for each in (given, *stored) if str(name) and each.exists()), None):
        return found
    raise SettingsError(f"There is no file, folder, sweep or run {name}.")


def _in_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
