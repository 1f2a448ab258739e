"""Find the exceptions in a task's output, to tell its own mistakes from a lost peer or a killed rank."""

import re
import signal
from typing import NamedTuple

RECENT_LINES = 100
"""An exit is explained by this many lines, so not by an error that the program survived long ago."""
RANK = re.compile(r"\[rank\d+\]: ?")
EXCEPTION = re.compile(r"[\w.]*(Error|Exception): ")
RAISED = re.compile(r"[A-Za-z_][\w.<>]*(:|$)")
"""The line that ends a traceback, whatever the exception's class is called."""
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
WRAPPER = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError: .*non-zero exit status)")
"""These only say that a child failed. The child has said why."""
TORCHRUN_EXIT = re.compile(r"\s+exitcode\s*: (-?\d+) \(pid")
CHILD_KILLED = re.compile(
    r"SignalException: |terminated with signal SIG|died with <Signals\.|is killed by signal|exited with code -\d"
)
LOST_PEER = (
    r"UnavailableError|Connection (closed|reset) by (remote )?peer|Connection refused|Connection was likely closed"
    r"|Dist(Network|Store)Error|Rendezvous(Connection|Timeout|Closed)Error|gloo/transport/|Gloo connectFullMesh failed"
    r"|ncclRemoteError|remote process exited|Watchdog caught collective operation timeout"
)


class Raised(NamedTuple):
    text: str
    first_of_chain: str
    """The exception that this one was raised from, or else itself."""
    line_number: int


class Tracebacks:
    """Follows the tracebacks of each rank by itself, because the ranks of one node interleave their lines."""

    def __init__(self) -> None:
        self.rank_exit_code: int | None = None
        """The exit code of the rank that torchrun names as the root cause. A signal is negative."""
        self._line_number = 0
        self._latest: dict[str, Raised] = {}
        self._in_traceback: set[str] = set()
        self._in_chain: set[str] = set()

    def feed(self, line: str) -> bool:
        """Return whether the line is part of a traceback."""
        self._line_number += 1
        prefix = RANK.match(line)
        rank, text = (prefix[0].strip(), line[prefix.end() :]) if prefix else ("", line)
        if found := TORCHRUN_EXIT.match(text):  # The root cause is listed last.
            self.rank_exit_code = int(found[1])
        if text.startswith(("Traceback", '  File "')):
            self._in_traceback.add(rank)
            return True
        if text.startswith(CHAINED):
            self._in_chain.add(rank)
        if rank not in self._in_traceback:
            return False
        if not text.startswith(" "):
            self._in_traceback.remove(rank)
            if RAISED.match(text) and not WRAPPER.match(text):
                earlier = self._latest.get(rank) if rank in self._in_chain else None
                self._latest[rank] = Raised(text, earlier.first_of_chain if earlier else text, self._line_number)
            self._in_chain.discard(rank)
        return True

    @property
    def raised(self) -> list[Raised]:
        """The exceptions that may have ended a process. PyTorch puts a rank only before those that did."""
        latest = dict(self._latest)
        unranked = latest.pop("", None)
        if latest or not unranked or self.lines_since(unranked) > RECENT_LINES:
            return list(latest.values())
        return [unranked]

    @property
    def own(self) -> Raised | None:
        """The first exception that neither a lost peer nor a killed child explains."""
        for raised in self.raised:
            both = f"{raised.first_of_chain}\n{raised.text}"
            if not (re.search(LOST_PEER, raised.first_of_chain) or CHILD_KILLED.search(both)):
                return raised
        return None

    def lines_since(self, raised: Raised) -> int:
        return self._line_number - raised.line_number

    def signal_number(self, exit_code: int) -> int | None:
        """Return the signal that ended the command, or the rank that failed first."""
        if 128 < exit_code < 128 + signal.NSIG:
            return exit_code - 128
        if self.rank_exit_code and self.rank_exit_code < 0:
            return -self.rank_exit_code
        return None
