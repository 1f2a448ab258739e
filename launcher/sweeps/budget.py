"""`max_cost` and `max_hours`, for a sweep as a whole."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError
from launcher.settings.groups import Settings

COUNT_SECONDS = 5


class Budget:
    """Sets `interrupt` once a limit is reached. `current` gives the settings of the run in use."""

    def __init__(
        self, max_cost: float | None, spent: Callable[[], float], current: Callable[[], Settings], interrupt: Interrupt
    ) -> None:
        self.reached: str | None = None
        self._max_cost = max_cost
        self._spent = spent
        self._current = current
        self._interrupt = interrupt
        self._began = time.monotonic()

    @property
    def hours(self) -> float:
        return (time.monotonic() - self._began) / 3600

    def check(self, upcoming_cost: float = 0) -> None:
        cap, hours = self._max_cost, self._current().limits.max_hours
        if cap and self._spent() + upcoming_cost >= cap:
            self.stop(f"--max_cost={cap:g}")
        elif hours and self.hours >= hours:
            self.stop(f"--max_hours={hours:g}")

    def stop(self, limit: str) -> None:
        """End the sweep because of this limit."""
        self.reached = limit
        self._interrupt.set()

    @contextmanager
    def enforced(self, count_nodes: Callable[[], None]) -> Iterator[None]:
        """Check the limits and count the nodes in the background."""

        def count() -> None:
            while not done.wait(COUNT_SECONDS):
                with suppress(LauncherError):
                    count_nodes()

        def check() -> None:
            while not done.wait(0.2):
                self.check()

        done = threading.Event()
        for work in (count, check):  # Two threads, so that a cloud that does not answer cannot delay the limit.
            threading.Thread(target=work, daemon=True).start()
        try:
            yield
        finally:
            done.set()
