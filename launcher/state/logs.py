"""Logs are stored as bytes. This turns them into lines, in bounded memory."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from launcher.errors import SettingsError
from launcher.state.home import explained_file_errors
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult, TaskResult

LONGEST_LINE = 64 * 1024
WHOLE_ENDING = 1024
"""A result may follow a long progress bar on the same line, and half a number must never be read."""


class LineSplitter:
    """Cuts a byte stream at newlines, and a longer line into pieces of LONGEST_LINE."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[str]:
        lines = (self._unfinished + data).split(b"\n")
        if max(map(len, lines)) > LONGEST_LINE:
            lines = [piece for line in lines for piece in _pieces(line)]
        self._unfinished = lines.pop()
        return [line.decode(errors="replace").rstrip("\r") for line in lines]

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._unfinished else []


def _pieces(line: bytes) -> list[bytes]:
    starts = range(0, max(len(line) - WHOLE_ENDING, 1), LONGEST_LINE)
    return [*(line[start : start + LONGEST_LINE] for start in starts[:-1]), line[starts[-1] :]]


def write_log(path: Path, offset: int, data: bytes) -> None:
    """At an offset, not at the end: whoever else fetches the same bytes cannot double them."""
    with explained_file_errors(), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as log:
        log.seek(offset)
        log.write(data)


def start_log(path: Path) -> int:
    """Make sure that the log exists, and return its size."""
    with explained_file_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            return log.tell()


def read_log(
    record: JobRecord, task: str | None, *, follow: bool, is_live: Callable[[], bool] | None = None
) -> Iterator[str]:
    """The lines of a task's latest attempt; with `follow`, also those to come, through later attempts.

    Without a task it is the first one, whose output holds the result. `is_live` says whether more may come.
    """
    may_grow = (is_live or record.is_supervised) if follow else bool
    attempt = 0
    while True:
        live = may_grow()
        result = record.read()
        if result and result.attempts > attempt and (found := find_task(result, task)):
            attempt = attempt + 1 if attempt else result.attempts
            yield from read_attempt(record, attempt, found.name, may_grow)
        elif live:
            time.sleep(0.1)
        else:
            return


def setup_step_logs(record: JobRecord) -> dict[str, int]:
    """The latest attempt of each task that got a node ready, such as setup_worker/0. The last to write comes last."""
    logs = (path for path in record.folder.glob("attempt-*/*_*/*.log") if not path.match("telemetry_*/*"))
    paths = sorted(logs, key=lambda path: path.stat().st_mtime)
    return {f"{path.parent.name}/{path.stem}": int(path.parents[1].name.removeprefix("attempt-")) for path in paths}


def find_task(result: JobResult, name: str | None) -> TaskResult | None:
    """None while the job has no tasks yet."""
    if not result.tasks:
        return None
    for task in result.tasks:
        if name in (None, task.name):
            return task
    names = ", ".join(task.name for task in result.tasks)
    raise SettingsError(f"Job {result.job} has no task {name}. Its tasks: {names}.")


def read_attempt(record: JobRecord, attempt: int, task: str, may_grow: Callable[[], bool] = bool) -> Iterator[str]:
    path, splitter = record.log_path(attempt, task), LineSplitter()
    try:
        log = path.open("rb")
    except OSError as error:
        raise SettingsError(f"Cannot read the log {path}: {error.strerror}.") from error
    with log:
        while True:
            # Asked before reading, so that the last bytes are never missed.
            growing = may_grow() and getattr(record.read(), "attempts", 0) == attempt
            while data := log.read(LONGEST_LINE):
                yield from splitter.feed(data)
            if not growing:
                break
            time.sleep(0.1)
    yield from splitter.finish()
