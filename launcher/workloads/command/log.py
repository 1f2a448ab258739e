"""The output of a program that the launcher knows nothing about. Its exit code decides; the text only explains."""

import math
import re
import signal
from collections import deque
from dataclasses import replace

from launcher.types import Failure, OwnError
from launcher.workloads.base import LogLevel, Step
from launcher.workloads.benchmark.log import ERROR, LONGEST_EVIDENCE, describe_exit
from launcher.workloads.command.errors import CHILD_KILLED, EXCEPTION, LOST_PEER, RANK, RECENT_LINES, Errors

NUMBER = re.compile(r"(?<![\w.])([-+]?(?:\d[\d,]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(_|\.\d| ?[kKMG]\b)?")
"""The second group is a sign that the first is not the whole number."""
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
COLOUR = re.compile(r"\x1b\[[\d;]*m")
KEPT_OF_A_FLOOD = 3 * RECENT_LINES
"""Room for blank lines, and for the start of a traceback."""
CAUSES = {
    "storage_error": (r"No space left on device|Disk quota exceeded", "ran out of disk space."),
    "oom": (r"ResourceExhaustedError|OutOfMemoryError|CUDA out of memory|^MemoryError", "ran out of memory."),
    "port_in_use": (r"(?i)address already in use|Could not start gRPC server", "could not open its port."),
    "retryable_endpoint_failure": (LOST_PEER, "lost its connection to another task."),
    "fatal_environment_error": (
        r"^(ImportError|ModuleNotFoundError|SyntaxError|IndentationError)|can't open file|Could not activate the env",
        "cannot run. Send its files with --upload, install what it needs with --setup, or choose another --python.",
    ),
    "fatal_flag_error": (
        r"FATAL Flags parsing error|: error: (unrecognized |the following )?argument",
        "refused its flags.",
    ),
}
LOG_CUT = "launcher: lines are missing from this log, because the node's disk was full."
"""remote/job_folder.sh adds this line."""
CANNOT_RUN = {126: "cannot be executed", 127: "was not found"}


class CommandLog:
    """A LogReader."""

    started = True
    progress = None

    def __init__(self, task: str, metric: re.Pattern[str] | None = None, *, has_peers: bool = True) -> None:
        self.task = task
        self._has_peers = has_peers
        self.last_step: Step | None = None
        self.last_match: str | None = None
        self._metric = metric
        self._recent: deque[str] = deque(maxlen=RECENT_LINES)
        self.is_cut = False
        """Whether lines are missing, so that the last match may not be the last that was printed."""
        self.errors = Errors()

    @property
    def rate(self) -> float | None:
        """The last match, if that is a rate."""
        value = self.last_step.images_per_sec if self.last_step else 0
        return value if 0 < value < math.inf and not self.is_cut else None

    @property
    def last_lines(self) -> tuple[str, ...]:
        return tuple(self._recent)[-8:]

    def feed(self, line: str) -> LogLevel:
        if line == LOG_CUT:
            self.is_cut = True
            return "error"
        if self._metric:
            self._read_metric(self._metric, line)
        if last := line.rpartition("\r")[2][:LONGEST_EVIDENCE].rstrip():
            self._recent.append(last)
        in_traceback = self.errors.feed(last)
        return "error" if in_traceback or ERROR.match(RANK.sub("", last, count=1)) else "normal"

    def skippable(self, data: bytes, start: int) -> int:
        before, *kept = data.rsplit(b"\n", KEPT_OF_A_FLOOD)
        end = max(len(before) + 1, start)
        if sum(bool(line.strip()) for line in kept) <= RECENT_LINES:
            return start
        if self._metric:
            text = COLOUR.sub("", data[start:end].decode(errors="replace"))
            if any(map(self._metric.search, text.replace("\r", "\n").split("\n"))):
                return start
        return end

    def alarm(self) -> None:
        return None

    def check_finished(self) -> None:
        return None

    def explain_exit(self, exit_code: int | None) -> Failure | None:
        if exit_code == 0:  # A ps may know when its job is done.
            return None
        lines = self._evidence()
        died = Failure("task_died", self.task, f"{self.task} {describe_exit(exit_code)}.", lines)
        if exit_code is None:
            return died
        number = self.errors.signal_number(exit_code)
        if number and exit_code <= 128:
            died = replace(died, message=f"A rank of {self.task} {describe_exit(128 + number)}.")
        # A process raises these against itself, also when it falls over after an exception or a lost peer.
        if number not in (None, signal.SIGABRT, signal.SIGSEGV, signal.SIGPIPE):
            return died
        if known := self._known_cause():
            return known
        if exit_code in CANNOT_RUN:
            message = f"A program of {self.task} {CANNOT_RUN[exit_code]}. Check --command, --upload and --setup."
            return Failure("fatal_environment_error", self.task, message, lines)
        was_killed = number in (signal.SIGABRT, signal.SIGSEGV) or any(map(CHILD_KILLED.search, self._recent))
        return died if was_killed and not self.errors.own else OwnError(died.kind, self.task, died.message, lines)

    def explain_silence(self, seconds: float) -> Failure:
        message = f"No task printed anything for {seconds:g} s. If they are just quiet, leave out --stall_timeout."
        return OwnError("hang_silent", self.task, message, self.last_lines)

    def _evidence(self) -> tuple[str, ...]:
        """The last lines, and the exception before them: torchrun follows its child's with a page of its own."""
        last = self.last_lines
        raised = self.errors.own or next(iter(self.errors.raised), None)
        if raised and self.errors.lines_since(raised) >= len(last):
            return raised.text, "...", *last[-2:]
        return last

    def _known_cause(self) -> Failure | None:
        raised = [text for error in self.errors.raised for text in (error.first_of_chain, error.text)]
        # An error that was only logged, and not raised, may have been survived.
        unsurvived = [line for line in self._recent if not EXCEPTION.match(line)] + raised
        searched = dict.fromkeys(CAUSES, unsurvived)
        searched["oom"] = searched["port_in_use"] = searched["retryable_endpoint_failure"] = [*self._recent, *raised]
        if self.errors.own or (self.errors.rank_exit_code or 0) > 1:
            # The other ranks on the node then lose their peer, which is only a symptom.
            searched["retryable_endpoint_failure"] = []
            searched["port_in_use"] = searched["storage_error"] = raised
        if not self._has_peers and self.errors.rank_exit_code is None:  # It has lost some other server.
            searched["retryable_endpoint_failure"] = []
        for kind, (pattern, message) in CAUSES.items():
            if evidence := [line for line in searched[kind] if re.search(pattern, line)]:
                return Failure(kind, self.task, f"{self.task} {message}", (evidence[-1],))
        return None

    def _read_metric(self, metric: re.Pattern[str], line: str) -> None:
        # A progress bar redraws its line after a carriage return.
        for part in COLOUR.sub("", line).split("\r"):
            for match in metric.finditer(part):
                self.last_match = next(filter(None, match.groups()), match[0])
                number = self.last_step.step + 1 if self.last_step else 1
                self.last_step = Step(number, _as_number(self.last_match), math.nan, math.nan, math.nan)


class SetupStepLog(CommandLog):
    """Of a step that gets a node ready. It is not retried."""

    def __init__(self, task: str, kind: str, advice: str) -> None:
        super().__init__(task)
        self._kind, self._advice = kind, advice

    def explain_exit(self, exit_code: int | None) -> Failure:
        message = f"{self.task} {describe_exit(exit_code)}. {self._advice}".rstrip()
        return Failure(self._kind, self.task, message, self.last_lines)


def _as_number(text: str) -> float:
    """NaN unless the text has exactly one number, whose commas can only part thousands."""
    found = NUMBER.findall(text)
    if len(found) != 1 or found[0][1]:
        return math.nan
    number = found[0][0].rstrip(",")
    return float(number.replace(",", "")) if "," not in number or THOUSANDS.fullmatch(number) else math.nan
