"""The output of a program that the launcher knows nothing about. Its exit code decides; the text only explains."""

import math
import re
from collections import deque

from launcher.core import Failure
from launcher.workloads.base import Step, Tone
from launcher.workloads.benchmark_log import ERROR, LONGEST_EVIDENCE, describe_exit

NUMBER = re.compile(r"(?<![\w.])([-+]?(?:\d[\d,]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(_|\.\d| ?[kKMG]\b)?")
"""The second group is a sign that the first is not the whole number."""
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
COLOUR = re.compile(r"\x1b\[[\d;]*m")
RECENT_LINES = 100
"""An exit is explained by this many lines, so not by an error that the program survived long ago."""
KEPT_OF_A_FLOOD = 3 * RECENT_LINES
"""Room for blank lines, and for the start of a traceback."""
CAUSES = {
    "oom": (r"ResourceExhaustedError|OutOfMemoryError|CUDA out of memory|^MemoryError", "ran out of memory."),
    "port_in_use": (r"(?i)address already in use|Could not start gRPC server", "could not open its port."),
    "retryable_endpoint_failure": (
        r"UnavailableError|Connection (closed|reset) by peer|DistNetworkError",
        "lost its connection to another task.",
    ),
    "fatal_environment_error": (
        r"^(ImportError|ModuleNotFoundError|SyntaxError|IndentationError)|can't open file|Could not activate the env",
        "cannot run. Send its files with --upload, install what it needs with --setup, or choose another --python.",
    ),
    "fatal_flag_error": (
        r"FATAL Flags parsing error|: error: (unrecognized |the following )?argument",
        "refused its flags.",
    ),
}
RANK = re.compile(r"^\[rank\d+\]: ")
EXCEPTION = re.compile(r"(?![\w.]*ChildFailedError)[\w.]*(Error|Exception): ")
CANNOT_RUN = {126: "cannot be executed", 127: "was not found"}


class CommandLog:
    """A LogReader."""

    started = True
    progress = None

    def __init__(self, task: str, metric: re.Pattern[str] | None = None) -> None:
        self.task = task
        self.last_step: Step | None = None
        self.last_match: str | None = None
        self._metric = metric
        self._recent: deque[str] = deque(maxlen=RECENT_LINES)
        self._in_traceback = False
        self._raised = ""
        self._lines_since = 0

    @property
    def rate(self) -> float | None:
        """The last match, if that is a rate."""
        value = self.last_step.images_per_sec if self.last_step else 0
        return value if 0 < value < math.inf else None

    @property
    def last_lines(self) -> tuple[str, ...]:
        return tuple(self._recent)[-8:]

    def feed(self, line: str) -> Tone:
        if self._metric:
            self._read_metric(self._metric, line)
        if last := line.rpartition("\r")[2][:LONGEST_EVIDENCE].rstrip():
            self._recent.append(last)
        text = RANK.sub("", last)
        if self._in_traceback and EXCEPTION.match(text):
            self._raised, self._lines_since = text, 0
        self._lines_since += 1
        is_error = self._in_traceback or bool(ERROR.match(text))
        self._in_traceback = text.startswith(("Traceback", '  File "')) or (self._in_traceback and text.startswith(" "))
        return "error" if is_error else "normal"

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
        raised = [self._raised] if self._raised and self._lines_since <= RECENT_LINES else []
        last = self.last_lines
        # torchrun follows its child's exception with a page of its own.
        lines = last if self._lines_since <= len(last) or not raised else (*raised, "...", *last[-2:])
        # An error that was only logged, and not raised, may have been survived.
        causes = [*(line for line in self._recent if not EXCEPTION.match(line)), *raised]
        for kind, (pattern, message) in CAUSES.items() if exit_code and exit_code <= 128 else ():
            searched = causes if kind.startswith("fatal") else self._recent
            if evidence := [line for line in searched if re.search(pattern, line)]:
                return Failure(kind, self.task, f"{self.task} {message}", (evidence[-1],))
        if exit_code and exit_code in CANNOT_RUN:
            message = f"A program of {self.task} {CANNOT_RUN[exit_code]}. Check --command, --upload and --setup."
            return Failure("fatal_environment_error", self.task, message, lines)
        return Failure("task_died", self.task, f"{self.task} {describe_exit(exit_code)}.", lines)

    def explain_silence(self, seconds: float) -> Failure:
        message = f"No task printed anything for {seconds:g} s. If they are just quiet, leave out --stall_timeout."
        return Failure("hang_silent", self.task, message, self.last_lines)

    def _read_metric(self, metric: re.Pattern[str], line: str) -> None:
        # A progress bar redraws its line after a carriage return.
        for part in COLOUR.sub("", line).split("\r"):
            for match in metric.finditer(part):
                self.last_match = next(filter(None, match.groups()), match[0])
                number = self.last_step.step + 1 if self.last_step else 1
                self.last_step = Step(number, _as_number(self.last_match), math.nan, math.nan, math.nan)


class ChoreLog(CommandLog):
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
