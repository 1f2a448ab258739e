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
"""remote/tasks.sh adds this line."""
RECENT_LINES = 100
"""An exit is explained by this many lines, so not by an error that the program survived long ago."""
LINES_KEPT_WHEN_SKIPPING = 3 * RECENT_LINES
"""This leaves room for blank lines, and for the start of a traceback."""
PREFIX = re.compile(
    r"(?:(?P<host>\d+(?:\.\d+){3}): ?)?"  # pdsh, under DeepSpeed
    r"(?:\[[^]]*,(?P<mpi>\d{1,9})\]<std(?:out|err)>:(?: (?! \S))?"  # mpirun --tag-output
    r"|\[default\d+\]:|\[rank\d+\]:(?=\[rank))?"  # torchrun --tee, also with torchtitan's --role=rank
    r"(?:\[rank(?P<pytorch>\d{1,9})\]: ?)?"
)
RAISED = re.compile(r"[A-Za-z_][\w.<>]*(:|$)")
"""The line that ends a traceback, whatever the exception's class is called."""
CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
WRAPPER = re.compile(r"[\w.]*(ChildFailedError|CalledProcessError: .*non-zero exit status)")
"""These only say that a child failed. The child has said why."""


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
    def has_trained(self) -> bool:
        """False while its only steps are those of an evaluation or a warm-up."""
        return True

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
            self._remember(last)
        in_traceback = self._tracebacks.feed(last)
        return "error" if in_traceback or ERROR.match(split_prefix(last)[1]) else "normal"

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

    def dying_cause(self) -> Failure | None:
        """Return why this main task cannot go on, if it has not exited but another has already lost a peer."""
        return None

    def quiet_part(self, *, has_failed: bool) -> str | None:
        """Name this main task, or those of its ranks, that reported no error while another task waited in vain."""
        return None

    def mismatch(self) -> str | None:
        """Return the line which says that the tasks have made different collective calls."""
        return None

    def failed_call(self) -> str | None:
        """Return the name of the function in which this task met a collective's error."""
        return None

    def explain_silence(self, seconds: float) -> Failure:
        """Return the failure for a task that has run into `start_timeout` or `stall_timeout`."""
        what, limit = ("made no progress for", "stall") if self.started else ("did not start within", "start")
        message = f"{self.task} {what} {seconds:g} s. If it is just slow, raise --{limit}_timeout."
        return Failure("hang_silent", self.task, message, self.last_lines)

    def _remember(self, line: str) -> None:
        self._recent.append(line)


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


class Prefix(NamedTuple):
    """What a starter and PyTorch have put before a line. It keeps apart the ranks, which interleave their lines."""

    text: str
    host: str | None
    rank: int | None
    is_pytorch: bool
    """PyTorch puts a rank only before an exception that ends the process, and before the messages of its C++."""


def split_prefix(line: str) -> tuple[Prefix, str]:
    found = PREFIX.match(line)
    assert found  # All its parts are optional.
    rank = found["pytorch"] or found["mpi"]
    prefix = Prefix(found[0].strip(), found["host"], int(rank) if rank else None, bool(found["pytorch"]))
    return prefix, line[found.end() :]


class Raised(NamedTuple):
    text: str
    first_of_chain: str
    """The exception that this one was raised from, or else itself."""
    line_number: int
    prefix: Prefix


class Tracebacks:
    """The latest exception of each rank in a task's output."""

    def __init__(self) -> None:
        self._line_number = -1
        self._latest: dict[Prefix, Raised] = {}
        self._in_traceback: set[Prefix] = set()
        self._in_chain: set[Prefix] = set()

    @property
    def raised(self) -> list[Raised]:
        return list(self._latest.values())

    def feed(self, line: str) -> bool:
        """Return whether the line is part of a traceback."""
        self._line_number += 1
        prefix, text = split_prefix(line)
        if text.startswith(("Traceback", '  File "')):
            self._in_traceback.add(prefix)
            return True
        if text.startswith(CHAINED):
            self._in_chain.add(prefix)
        if prefix not in self._in_traceback:
            return False
        if not text.startswith(" "):
            self._in_traceback.remove(prefix)
            if RAISED.match(text) and not WRAPPER.match(text):
                earlier = self._latest.get(prefix) if prefix in self._in_chain else None
                first = earlier.first_of_chain if earlier else text
                self._latest[prefix] = Raised(text, first, self._line_number, prefix)
            self._in_chain.discard(prefix)
        return True
