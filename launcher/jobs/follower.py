"""Download one task's log as it grows, and learn how the task ends."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher.concurrency import Interrupted
from launcher.errors import LauncherError, NodeLost
from launcher.events import Output
from launcher.jobs.judge import ObservedTask
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import CHUNK, Stream, despite_drops
from launcher.state.home import explained_file_errors
from launcher.state.lines import LineSplitter
from launcher.state.logs import LogWriter, start_log, write_log
from launcher.telemetry.fabric import FabricLog
from launcher.types import Failure, Task
from launcher.workloads.logs import LOG_CUT, LogLevel, LogReader

LINES_SHOWN_OF_A_FLOOD = 10
FULL_PACKET = 8 * 1024
"""More is likely to follow so large a piece."""
FLOOD_BYTES = 128 * 1024
LARGEST_BACKLOG = 2 * 1024 * 1024
FLOOD_SECONDS = 0.5
"""How often the last lines of a flood are read and shown. In between it is only skimmed."""
Show = Callable[[Output, LogLevel], None]


@dataclass(eq=False)
class Follower:
    """Stores a task's output at `path` and feeds it to the `reader`, on a thread of its own."""

    task: Task
    attempt: int
    folder: JobFolder
    path: Path
    reader: LogReader
    show: Show

    def __post_init__(self) -> None:
        self.spawned = False
        self.ready = False
        self.ended = False
        """The task has ended, and all its output is here."""
        self.exit_code: int | None = None
        self.disk_was_full = False
        self.error: Exception | None = None
        """Why the log can be followed no further."""
        self.fabric = FabricLog(self.task.name)
        self._offset = 0
        self._splitter = LineSplitter()
        self._backlog = bytearray()
        self._skipped = 0
        self._flood_shown = -math.inf
        self._reading = threading.Lock()
        self._state = "running"
        self._log_is_cut = False
        self._stream: Stream | None = None
        self._abandoned = False
        self._copier = threading.Thread(target=self._guard, args=[self._follow], daemon=True)
        start_log(self.path)  # So that the log can be read before its task starts.

    def observe(self) -> ObservedTask:
        """Return what the judge needs to know of the task now."""
        ended = self.ended  # Read first, because the copier sets it last.
        error = None
        if isinstance(self.error, LauncherError):
            error = self.error.failure
        elif ended and self._state == "unstarted":
            message = f"{self.task.name} never started: its launcher left too early."
            error = Failure("task_died", self.task.name, message)
        return ObservedTask(
            name=self.task.name,
            kind=self.task.kind,
            reader=self.reader,
            spawned=self.spawned,
            output_bytes=self._offset,
            awaits_port=bool(self.task.port) and not self.ready,
            ended=ended,
            exit_code=self.exit_code,
            error=error,
        )

    def begin(self, prefix: Sequence[str] = ()) -> None:
        """Follow a task that this launcher or another has started. What is here of its log is read, but not shown."""

        def await_port() -> None:
            self.ready = self.folder.await_port(self.attempt, self.task, prefix)

        self.spawned = True
        self.ready = self.task.port is None
        self._copier.start()
        if not self.ready:
            threading.Thread(target=self._guard, args=[await_port], daemon=True).start()

    def abandon(self) -> None:
        """Stop following, whatever the task does."""
        self._abandoned = True
        if self._stream:
            self._stream.close()

    def read_backlog(self, *, at_once: bool = False) -> None:
        """Read what has been stored but not read. In a flood, that is done only now and then, unless `at_once`."""
        if at_once or time.monotonic() - self._flood_shown >= FLOOD_SECONDS:
            with self._reading:
                if self._backlog:
                    self._read(self._take_backlog(), self.show)

    def catch_up(self, pause: Callable[[float], None]) -> None:
        """Return once all that the task had printed has been read and, if it had ended, that is known."""
        if self._copier.is_alive():
            known = None
            with suppress(NodeLost):  # The copier finds that out too.
                known = self.folder.tasks().get((self.attempt, self.task.name))
            log_size = known.log_size if known and known.state == "running" else math.inf
            while self._copier.is_alive() and self._offset < log_size:
                pause(0.05)
            self.read_backlog(at_once=True)

    def join(self) -> None:
        """Wait for the rest of the log of a task that has been stopped."""
        if self.spawned:
            self._copier.join()
        if self._state == "stopped":
            self._guard(lambda: despite_drops(self._fetch_last_words))

    def _fetch_last_words(self) -> None:
        """Store what the task's children printed after the task itself had ended, as while they saved their state."""
        self.folder.read_rest(self.attempt, self.task.name, self._offset, LogWriter(self.path, self._offset).write)

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            with suppress(Interrupted):
                work()
        except Exception as error:
            self.error = self.error or error

    def _follow(self) -> None:
        with explained_file_errors(), self.path.open("rb") as log:
            while data := log.read(CHUNK):
                self.fabric.feed(data)
                self._read(data, show=lambda *_: None)
                self._offset += len(data)
        while self._state == "running":
            self._state = despite_drops(self._copy, tries=None)
        self.read_backlog(at_once=True)
        self._feed(self._splitter.finish(), self.show)
        if self._log_is_cut:  # The node may have had no room even for saying so.
            self.reader.feed(LOG_CUT)
        self.exit_code = int(self._state) if self._state.isdecimal() else None
        self.ended = True

    def _copy(self) -> str:
        self._check_wanted()
        self._stream = self.folder.follow_log(self.attempt, self.task.name, self._offset)
        with closing(self._stream) as stream:
            self._check_wanted()
            for data in iter(stream.read, b""):
                self._store(data)
            exit_code, stderr = stream.wait()
        self._check_wanted()
        state = self._read_rest()
        if exit_code and state == "running":
            raise self.folder.shell.failed(f"follow the log of {self.task.name}", exit_code, stderr)
        return state

    def _read_rest(self) -> str:
        status = self.folder.read_rest(self.attempt, self.task.name, self._offset, self._store)
        self.disk_was_full, self._log_is_cut = status.disk_was_full, status.log_is_cut
        return status.state

    def _check_wanted(self) -> None:
        if self._abandoned:
            raise Interrupted

    def _store(self, data: bytes) -> None:
        write_log(self.path, self._offset, data)
        self.fabric.feed(data)
        with self._reading:
            self._backlog += data
            if len(self._backlog) >= LARGEST_BACKLOG:
                rest = self._skim(self._take_backlog(), self.show)
                if len(rest) < FLOOD_BYTES:  # These lines may be skimmed too, once more has come.
                    self._backlog += rest
                else:
                    self._read_lines(rest, self.show)
        if len(data) < FULL_PACKET:
            self.read_backlog()
        self._offset += len(data)

    def _take_backlog(self) -> bytes:
        data = bytes(self._backlog)
        self._backlog.clear()
        return data

    def _skim(self, data: bytes, show: Show) -> bytes:
        """Let the reader skim the most of a flood, and return the rest, which it must be fed."""
        if len(data) < FLOOD_BYTES or b"\n" not in data:
            return data
        start = data.find(b"\n") + 1 if self._splitter.is_mid_line else 0
        self._feed(self._splitter.feed(data[:start]), show)
        end = self.reader.skim(data, start)
        self._skipped += end - start
        return data[end:]

    def _read(self, data: bytes, show: Show) -> None:
        self._read_lines(self._skim(data, show), show)

    def _read_lines(self, data: bytes, show: Show) -> None:
        """Feed the reader. After a flood, only errors and the last lines are shown."""
        lines = self._splitter.feed(data)
        skipped, self._skipped = self._skipped, 0
        if skipped:
            self._flood_shown = time.monotonic()
            show(Output(self.task.name, f"({skipped // 1024} KiB came too fast to show. The log has them.)"), "normal")
        self._feed(lines, show, hidden=len(lines) - LINES_SHOWN_OF_A_FLOOD if skipped else 0)
        if bar := self._splitter.bar:
            show(Output(self.task.name, bar, is_unfinished=True), "normal")

    def _feed(self, lines: list[str], show: Show, hidden: int = 0) -> None:
        for index, line in enumerate(lines):
            if (level := self.reader.feed(line)) == "error" or index >= hidden:
                show(Output(self.task.name, line), level)
