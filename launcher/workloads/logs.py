"""The base classes for reading a task's output, live or from its log."""

import re
import signal
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from launcher.state.lines import last_frame
from launcher.types import Failure

LogLevel = Literal["noise", "normal", "news", "error"]
"""Noise is never shown, normal lines are shown for the first task only, and news and errors for every task."""
ReadLog = Callable[[str], Iterable[str]]
"""It takes a task's name, and yields the lines of its log."""
Spans = Sequence[tuple[float, float]]
"""These are the times of the first and last step of each of a workload's `step_tasks`, where known."""
ERROR = re.compile(r"Traceback \(most recent|[\w.]*(Error|Exception): |FATAL |[EF]\d{4} |\S+ \S+: [EF] ")
LONGEST_EVIDENCE = 400
LOG_CUT = "launcher: lines are missing from this log, because the node's disk was full."
"""remote/job_folder.sh adds this line."""
RECENT_LINES = 100
"""An exit is explained by this many lines, so not by an error that the program survived long ago."""
LINES_KEPT_WHEN_SKIPPING = 3 * RECENT_LINES
"""This leaves room for blank lines, and for the start of a traceback."""
RANK = re.compile(r"\[rank\d+\]: ?")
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


class Step(NamedTuple):
    """One report of a rate. What a workload does not print is NaN."""

    step: int | None
    rate: float
    uncertainty: float = float("nan")
    jitter: float = float("nan")
    loss: float = float("nan")
    unit: str | None = None


class LogReader:
    """Reads one task's output line by line, and keeps no more of it than its last lines and its rates.

    By itself it judges a task by its exit code. To report a rate, extend `feed` and set `last_step`.
    """

    started = True
    """Whether start-up is over. Until then `start_timeout` applies, afterwards `stall_timeout`."""
    progress: int | None = None
    """The number of lines that showed the work advancing, or None if any output counts."""

    def __init__(self, task: str) -> None:
        self.task = task
        self.last_step: Step | None = None
        self.is_cut = False
        """Whether a full disk cost the log some lines."""
        self._recent: deque[str] = deque(maxlen=RECENT_LINES)
        self._tracebacks = Tracebacks()

    @property
    def last_lines(self) -> tuple[str, ...]:
        return tuple(self._recent)[-8:]

    @property
    def seconds_to_exit(self) -> float:
        """How long to wait for this main task's exit after another has lost a peer, as it may be the cause."""
        return 0

    def feed(self, line: str) -> LogLevel:
        """Read the next line, and return how to show it."""
        if line == LOG_CUT:
            self.is_cut = True
            return "error"
        if last := last_frame(line)[:LONGEST_EVIDENCE].rstrip():
            self._recent.append(last)
        in_traceback = self._tracebacks.feed(last)
        return "error" if in_traceback or ERROR.match(RANK.sub("", last, count=1)) else "normal"

    def read_steps(self, lines: Sequence[str]) -> list[Step]:
        """Feed the lines, and return the steps that they report."""
        steps = []
        for line in lines:
            before = self.last_step
            self.feed(line)
            if self.last_step and self.last_step is not before:
                steps.append(self.last_step)
        return steps

    def skim(self, data: bytes, start: int) -> int:
        """Take what is needed from a flood's lines from `start`. Return the offset from which they must be fed."""
        return start

    def alarm(self) -> Failure | None:
        """Return a failure that the output proves, even if the process still runs."""
        return None

    def check_finished(self) -> Failure | None:
        """Return what is wrong with the output of a main task that has exited with 0."""
        return None

    def explain_exit(self, exit_code: int | None) -> Failure | None:
        """Return why a main task failed or a service ended. A killed task may have left no exit code."""
        return Failure("task_died", self.task, f"{self.task} {describe_exit(exit_code)}.", self.last_lines)

    def explain_silence(self, seconds: float) -> Failure:
        """Return the failure for a task that has run into `start_timeout` or `stall_timeout`."""
        what, limit = ("made no progress for", "stall") if self.started else ("did not start within", "start")
        message = f"{self.task} {what} {seconds:g} s. If it is just slow, raise --{limit}_timeout."
        return Failure("hang_silent", self.task, message, self.last_lines)


class TailReader(LogReader):
    """Needs only the last lines, so it keeps up with a task that floods its log."""

    def skim(self, data: bytes, start: int) -> int:
        before, *kept = data.rsplit(b"\n", LINES_KEPT_WHEN_SKIPPING)
        if sum(bool(line.strip()) for line in kept) <= RECENT_LINES:
            return start
        return max(len(before) + 1, start)


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "vanished without an exit code: it was killed, or its node restarted"
    if exit_code == 128 + signal.SIGKILL:
        return "was killed (SIGKILL), by someone or by the kernel for lack of memory"
    with suppress(ValueError):
        return f"was ended by {signal.Signals(exit_code - 128).name}"
    return f"exited with code {exit_code}"


class Raised(NamedTuple):
    text: str
    first_of_chain: str
    """The exception that this one was raised from, or else itself."""
    line_number: int


class Tracebacks:
    """The exceptions in a task's output, by rank, because the ranks of one node interleave their lines."""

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
