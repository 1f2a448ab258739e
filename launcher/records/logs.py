"""Logs are stored as bytes. This turns them into lines, in bounded memory."""

import time
from collections.abc import Iterator
from pathlib import Path

from launcher.errors import SettingsError
from launcher.records.job_record import JobRecord
from launcher.records.result import Result, TaskResult

LONGEST_LINE = 64 * 1024


class LineSplitter:
    """Cuts a byte stream at newlines, and wherever a line grows past LONGEST_LINE."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[str]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if len(self._unfinished) > LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = b""
        return [line.decode(errors="replace").rstrip("\r") for line in lines]

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._unfinished else []


def read_log(record: JobRecord, task: str | None, *, follow: bool) -> Iterator[str]:
    """The lines of a task's latest attempt; with `follow`, also those to come, through later attempts.

    Without a task it is the first one, whose output holds the result.
    """
    attempt = 0
    while True:
        live = follow and record.is_supervised()
        result = record.read()
        if result and result.attempts > attempt and (found := find_task(result, task)):
            attempt = attempt + 1 if attempt else result.attempts
            yield from _read_attempt(record, attempt, record.log_path(attempt, found.name), follow)
        elif live:
            time.sleep(0.1)
        else:
            return


def find_task(result: Result, name: str | None) -> TaskResult | None:
    """None while the job has no tasks yet."""
    if not result.tasks:
        return None
    for task in result.tasks:
        if name in (None, task.name):
            return task
    names = ", ".join(task.name for task in result.tasks)
    raise SettingsError(f"Job {result.job} has no task {name}. Its tasks: {names}.")


def _read_attempt(record: JobRecord, attempt: int, path: Path, follow: bool) -> Iterator[str]:
    splitter = LineSplitter()
    try:
        log = path.open("rb")
    except OSError as error:
        raise SettingsError(f"Cannot read the log {path}: {error.strerror}.") from error
    with log:
        while True:
            # Asked before reading, so that the last bytes are never missed.
            growing = follow and record.is_supervised() and getattr(record.read(), "attempts", 0) == attempt
            while data := log.read(LONGEST_LINE):
                yield from splitter.feed(data)
            if not growing:
                break
            time.sleep(0.1)
    yield from splitter.finish()
