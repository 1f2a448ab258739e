"""Runs beside a node's tasks, so that its checkpoints outlive the node."""

import resource
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Callable, List, Optional

from .folder import Folder, scan
from .snapshots import SETTLE_SECONDS, Recorder
from .stores import Store

LOOK_SECONDS = 2
TICK_SECONDS = 0.2


class Sidecar:
    """Snapshots the folder while the node's tasks run. `tasks` are their folders."""

    def __init__(self, folder: Folder, store: Store, attempt: int, nodes: List[str], tasks: List[Path]) -> None:
        self._folder = folder
        self._store = store
        self._attempt = attempt
        self._nodes = nodes
        self._tasks = tasks
        self._recorder: Optional[Recorder] = None
        self._last_error = ""
        self._is_done = threading.Event()

    def run(self, shared_work: Optional[Callable[[], None]], on_whole: Callable[[], None]) -> None:
        """Return when the tasks have ended. `shared_work` for other nodes is repeated until theirs have ended too."""
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # Each file of a save is held open.
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        helper = threading.Thread(target=self._repeat, args=[shared_work], daemon=True)
        if shared_work:
            helper.start()
        while not self._have_tasks_ended():
            self._try(lambda: self._started().look())
            # All nodes look at the same moments, so that even a save which is soon replaced is seen by all.
            moment = (time.time() // LOOK_SECONDS + 1) * LOOK_SECONDS
            while time.time() < moment and not self._have_tasks_ended():
                time.sleep(max(min(moment - time.time(), TICK_SECONDS), 0))
        while not self._try(partial(self._end, on_whole)):
            time.sleep(LOOK_SECONDS)
        if shared_work:
            while not all(map(self._has_ended, self._nodes)):
                time.sleep(self._store.poll_seconds)
            self._is_done.set()
            helper.join()

    def _started(self) -> Recorder:
        self._recorder = self._recorder or Recorder(self._folder, self._store, self._attempt, self._nodes)
        return self._recorder

    def _have_tasks_ended(self) -> bool:
        return all((task / "exit").exists() for task in self._tasks)

    def _end(self, on_whole: Callable[[], None]) -> None:
        recorder, is_whole = self._started(), False
        if not self._may_be_cut_short():
            with suppress(OSError):  # The launcher fetches what is not stored.
                is_whole = recorder.look(0)
        recorder.end(is_whole)
        if is_whole:
            on_whole()

    def _may_be_cut_short(self) -> bool:
        """Return whether a task failed just as something was written."""
        failures = [task / "exit" for task in self._tasks if (task / "exit").read_text().strip() != "0"]
        times = [found.details.st_mtime for found in scan(self._folder.path).files.values()]
        return any(max(times, default=0) > failure.stat().st_mtime - SETTLE_SECONDS for failure in failures)

    def _has_ended(self, node: str) -> bool:
        try:
            index = self._store.safe_index(node)
        except OSError:
            return True
        return bool(index and index.has_ended)

    def _repeat(self, shared_work: Callable[[], None]) -> None:
        is_last = False
        while not is_last:
            is_last = self._is_done.wait(self._store.poll_seconds)
            self._try(shared_work)

    def _try(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except OSError as error:
            if str(error) != self._last_error and not isinstance(error, (ConnectionRefusedError, FileNotFoundError)):
                print(f"The latest checkpoint is not copied yet: {error}", flush=True)
            self._last_error = str(error)
            return False
        return True
