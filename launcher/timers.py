"""Work that is due later. One thread waits for all of it, so that a node needs none of its own."""

import sched
import threading
import time
from collections.abc import Callable


class _Timers:
    def __init__(self) -> None:
        self._added = threading.Event()
        self._scheduler = sched.scheduler(time.monotonic)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def call_later(self, seconds: float, work: Callable[[], object]) -> None:
        """Do the work after so long, on a new thread. It cannot be cancelled, so it must ask whether it is wanted."""
        self._scheduler.enter(seconds, 0, self._start, (work,))
        self._added.set()
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, daemon=True)
                self._thread.start()

    def _start(self, work: Callable[[], object]) -> None:
        try:
            threading.Thread(target=work, daemon=True).start()
        except RuntimeError:  # The system has no thread to spare now. Giving up would let every lease expire.
            self.call_later(1, work)

    def _run(self) -> None:
        while True:
            self._added.clear()
            self._added.wait(self._scheduler.run(blocking=False))


call_later = _Timers().call_later
