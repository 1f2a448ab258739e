"""While a new run's last nodes boot, the early ones are leased and put to work."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from launcher.concurrency import Interrupt, Interrupted, in_parallel
from launcher.errors import LauncherError
from launcher.remote.lease import Lease
from launcher.remote.shell import Shell


class EarlyPrepare:
    """Works in the background and raises nothing. The usual preparation repeats what failed, and reports it."""

    def __init__(
        self, leases: Sequence[Lease], set_limits: Callable[[Sequence[Shell]], None], work: Callable[[Lease], None]
    ) -> None:
        self.has_set_limits = False
        self._leases = leases
        self._awaited: list[threading.Event] = []
        self._begin(lambda _: self._set_limits(set_limits))
        for lease in leases:
            self._begin(partial(self._take, lease, work))

    def taken(self, interrupt: Interrupt) -> dict[str, Lease]:
        """Return the leases that were taken, by node. Call it once all nodes answer."""
        for event in self._awaited:
            while not event.wait(0.1):
                interrupt.check()
        return {lease.folder.shell.node.name: lease for lease in self._leases if lease.path}

    def give_up(self) -> None:
        in_parallel(Lease.release, self._leases)

    def _begin(self, work: Callable[[threading.Event], None]) -> None:
        def run() -> None:
            try:
                with suppress(LauncherError, Interrupted):
                    work(done)
            finally:
                done.set()

        self._awaited.append(done := threading.Event())
        threading.Thread(target=run, daemon=True).start()

    def _set_limits(self, set_limits: Callable[[Sequence[Shell]], None]) -> None:
        set_limits([lease.folder.shell for lease in self._leases])
        self.has_set_limits = True

    def _take(self, lease: Lease, work: Callable[[Lease], None], taken: threading.Event) -> None:
        lease.folder.shell.connect()
        lease.take("any")  # Another launch that has been here first wins.
        taken.set()
        work(lease)
