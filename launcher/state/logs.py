"""Write and read the logs in a job's folder, which are stored as bytes."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import SettingsError
from launcher.events import Output
from launcher.state.home import explained_file_errors
from launcher.state.job_record import JobRecord
from launcher.state.lines import LONGEST_LINE, LineSplitter
from launcher.state.result import JobResult, TaskResult


def write_log(path: Path, offset: int, data: bytes) -> None:
    """Write at an offset, not at the end, so that two launchers that fetch the same bytes do not double them."""
    with explained_file_errors(), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as log:
        log.seek(offset)
        log.write(data)


@dataclass
class LogWriter:
    """Stores the pieces of a log one after another, from `offset` on."""

    path: Path
    offset: int

    def write(self, data: bytes) -> None:
        write_log(self.path, self.offset, data)
        self.offset += len(data)


def start_log(path: Path) -> int:
    """Make sure that the log exists, and return its size."""
    with explained_file_errors():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as log:
            return log.tell()


def follow_log(
    record: JobRecord, task: str | None, attempt: int | None, *, follow: bool, is_live: Callable[[], bool] | None = None
) -> Iterator[Output]:
    """Yield the lines of one attempt of a task. The default task is the first one, whose output holds the result.

    The default attempt is the latest, and with `follow` also the later ones. `is_live` says whether more may come.
    """
    may_grow = (is_live or record.is_supervised) if follow else lambda: False
    shown = 0
    while not (attempt and shown):
        live = may_grow()
        result = record.read()
        if result and result.attempts > shown and (found := find_task(result, task)):
            shown = attempt or (shown + 1 if shown else result.attempts)
            yield from follow_attempt(record, shown, found.name, may_grow)
        elif live:
            time.sleep(0.1)
        else:
            return


def setup_step_logs(record: JobRecord) -> dict[str, int]:
    """Return the latest attempt of each setup step, such as setup_worker/0. The last to write comes last."""
    logs = (path for path in record.folder.glob("attempt-*/*_*/*.log") if not path.match("telemetry_*/*"))
    paths = sorted(logs, key=lambda path: path.stat().st_mtime)
    return {f"{path.parent.name}/{path.stem}": int(path.parents[1].name.removeprefix("attempt-")) for path in paths}


def find_task(result: JobResult, name: str | None) -> TaskResult | None:
    """Return the named task or else the first, or None while the job has no tasks yet."""
    if not result.tasks:
        return None
    for task in result.tasks:
        if name in (None, task.name):
            return task
    names = ", ".join(task.name for task in result.tasks)
    raise SettingsError(f"Job {result.job} has no task {name}. Its tasks: {names}.")


def read_attempt(record: JobRecord, attempt: int, task: str) -> Iterator[str]:
    """Yield the lines that one log has now."""
    return (output.line for output in follow_attempt(record, attempt, task))


def follow_attempt(
    record: JobRecord, attempt: int, task: str, may_grow: Callable[[], bool] = lambda: False
) -> Iterator[Output]:
    """Yield the lines of one log, and wait for more while `may_grow()` and the attempt is the job's latest."""
    path, splitter, bar = record.log_path(attempt, task), LineSplitter(), ""
    try:
        log = path.open("rb")
    except OSError as error:
        raise SettingsError(f"Cannot read the log {path}: {error.strerror}.") from error
    with log:
        while True:
            # Asked before reading, so that the last bytes are never missed.
            growing = may_grow() and getattr(record.read(), "attempts", 0) == attempt
            while data := log.read(LONGEST_LINE):
                yield from (Output(task, line) for line in splitter.feed(data))
            if not growing:
                break
            if (frame := splitter.bar) not in ("", bar):
                bar = frame
                yield Output(task, frame, is_unfinished=True)
            time.sleep(0.1)
    yield from (Output(task, line) for line in splitter.finish())
