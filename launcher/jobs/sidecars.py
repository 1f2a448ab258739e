"""Download a sidecar's log now and then, which costs far less than a stream from every node."""

import threading
from contextlib import suppress
from pathlib import Path

from launcher.concurrency import Interrupted
from launcher.errors import LauncherError
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import despite_drops
from launcher.state.logs import LogWriter, start_log
from launcher.timers import call_later
from launcher.types import Task

FETCH_SECONDS = 30


class SidecarLog:
    def __init__(self, task: Task, attempt: int, folder: JobFolder, path: Path) -> None:
        self.task = task
        self.folder = folder
        self.spawned = False
        self.ended = False
        """The sidecar has ended or will never start, and all its output is here."""
        self._attempt = attempt
        self._log = LogWriter(path, start_log(path))
        self._is_over = False
        self._fetching = threading.Lock()

    def begin(self) -> None:
        self.spawned = True
        call_later(FETCH_SECONDS, self._keep_fetching)

    def join(self) -> None:
        """Fetch the rest of the log of a sidecar that has been stopped."""
        self._is_over = True
        if self.spawned:
            self._fetch()

    def abandon(self) -> None:
        self._is_over = True

    def _keep_fetching(self) -> None:
        if not self._is_over:
            self._fetch()
            call_later(FETCH_SECONDS, self._keep_fetching)

    def _fetch(self) -> None:
        def read_rest() -> str:
            return self.folder.read_rest(self._attempt, self.task.name, self._log.offset, self._log.write).state

        # A sidecar never fails a job. A log that could not be fetched keeps its node from being ended.
        with self._fetching, suppress(LauncherError, Interrupted):
            if not self.ended:
                was_stopped = self._is_over
                state = despite_drops(read_rest, tries=None)
                self.ended = state != "running" and (state != "waiting" or was_stopped)
