"""Download one task's log as it grows, and learn how the task ends."""

import math
import threading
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
from launcher.state.logs import start_log, write_log
from launcher.telemetry.fabric import FabricLog
from launcher.types import Failure, Task
from launcher.workloads.logs import LOG_CUT, LogLevel, LogReader

LINES_SHOWN_OF_A_FLOOD = 10
SIDECAR_FETCH_SECONDS = 30
"""A sidecar's log is fetched this often and at the end, which costs far less than a stream from every node."""
FULL_PACKET = 8 * 1024
"""More is likely to follow so large a piece."""
FLOOD_BYTES = 128 * 1024
LARGEST_BACKLOG = 2 * 1024 * 1024


@dataclass(eq=False)
class Follower:
    """Stores a task's output at `path` and feeds it to the `reader`, on a thread of its own."""

    task: Task
    attempt: int
    folder: JobFolder
    path: Path
    reader: LogReader
    show: Callable[[Output, LogLevel], None]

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
        self._reading = threading.Lock()
        self._state = "running"
        self._log_is_cut = False
        self._stream: Stream | None = None
        self._abandoned = False
        self._is_over = threading.Event()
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
        self._is_over.set()
        if self._stream:
            self._stream.close()

    def read_backlog(self) -> None:
        """Read what has been stored but not read. A flood is read in large parts, most of which can be skipped."""
        with self._reading:
            if not self._backlog:
                return
            data = bytes(self._backlog)
            self._backlog.clear()
            self._read(data, self.show)

    def catch_up(self, pause: Callable[[float], None]) -> None:
        """Return once all that the task had printed has been read and, if it had ended, that is known."""
        if self._copier.is_alive():
            known = None
            with suppress(NodeLost):  # The copier finds that out too.
                known = self.folder.tasks().get((self.attempt, self.task.name))
            log_size = known.log_size if known and known.state == "running" else math.inf
            while self._copier.is_alive() and self._offset < log_size:
                pause(0.05)
            self.read_backlog()

    def join(self) -> None:
        """Wait for the rest of the log of a task that has been stopped."""
        self._is_over.set()
        if self.spawned:
            self._copier.join()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            with suppress(Interrupted):
                work()
        except Exception as error:
            self.error = self.error or error

    def _follow(self) -> None:
        with explained_file_errors(), self.path.open("rb") as log:
            while data := log.read(CHUNK):
                self._read(data, show=lambda *_: None)
                self._offset += len(data)
        while self._state == "running":
            self._state = despite_drops(self._fetch if self.task.kind == "sidecar" else self._copy, tries=None)
        self.read_backlog()
        self._feed(self._splitter.finish(), self.show)
        if self._log_is_cut:  # The node may have had no room even for saying so.
            self.reader.feed(LOG_CUT)
        self.exit_code = int(self._state) if self._state.isdecimal() else None
        self.ended = True

    def _fetch(self) -> str:
        self._is_over.wait(SIDECAR_FETCH_SECONDS)
        self._check_wanted()
        return self._read_rest()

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
        with self._reading:
            self._backlog += data
        if len(data) < FULL_PACKET or len(self._backlog) >= LARGEST_BACKLOG:
            self.read_backlog()
        self._offset += len(data)

    def _read(self, data: bytes, show: Callable[[Output, LogLevel], None]) -> None:
        """Feed the reader. Of a flood it skims the most, and only errors and the last lines are shown."""
        self.fabric.feed(data)
        first_end = data.find(b"\n") + 1
        self._feed(self._splitter.feed(data[:first_end]), show)
        end = self.reader.skim(data, first_end) if first_end and len(data) >= FLOOD_BYTES else first_end
        lines = self._splitter.feed(data[end:])
        if skipped := end - first_end:
            show(Output(self.task.name, f"({skipped // 1024} KiB came too fast to show. The log has them.)"), "normal")
        self._feed(lines, show, hidden=len(lines) - LINES_SHOWN_OF_A_FLOOD if skipped else 0)
        if bar := self._splitter.bar:
            show(Output(self.task.name, bar, is_unfinished=True), "normal")

    def _feed(self, lines: list[str], show: Callable[[Output, LogLevel], None], hidden: int = 0) -> None:
        for index, line in enumerate(lines):
            if (level := self.reader.feed(line)) == "error" or index >= hidden:
                show(Output(self.task.name, line), level)
