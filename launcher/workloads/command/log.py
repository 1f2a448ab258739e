"""The output of a program that the launcher knows nothing about. Its exit code decides; the text only explains."""

import re
import signal
from collections import deque
from collections.abc import Sequence

from launcher.telemetry.fabric import HAS_EFA
from launcher.types import Failure, OwnError, Rate
from launcher.workloads.command.causes import HOST_MEMORY, LOST_PEER
from launcher.workloads.command.ending import OWN_SIGNALS, Ending, Error
from launcher.workloads.command.floods import contains_any, pieces
from launcher.workloads.command.metric import MetricLog
from launcher.workloads.command.rank_exits import RankExit, signed
from launcher.workloads.logs import LOG_CUT, LogLevel, Step, TailReader, describe_exit
from launcher.workloads.trainers import TrainerLog

LINES_KEPT = 1000
"""Every rank that loses a peer says so, after the one that failed."""
STACK = re.compile(r"frame #\d|\[rank\d+\]:   |NCCL INFO")
"""These lines are many, and explain nothing."""
RANK_FAILS = ("]: Traceback (most", "terminate called after")
MISMATCH = re.compile(r"Shape mismatch in the collective instance \d+.*?\]\.|Collective instance \d+ expected type.*")
FAILED_CALL = re.compile(r"\[Op:(?:__inference_(\w+)_\d+|(\w+))\]")
"""These two are TensorFlow's. Its error reaches every worker, and names whichever came to the collective later."""
PEER_SECONDS = 5
FAILING_PEER_SECONDS = 40
"""torchrun gives its other ranks 30 s to end after one has failed."""
RAISED = "raised an exception"
CANNOT_RUN = {126: "cannot be executed", 127: "was not found"}


class CommandLog(TailReader):
    """Finds the rate with the user's `metric`, or without one by recognising the trainer.

    A task that `starts_peers`, as mpirun does, also has the output of the ranks on the other nodes.
    """

    def __init__(
        self, task: str, metric: MetricLog | None = None, *, has_peers: bool = True, starts_peers: bool = False
    ) -> None:
        super().__init__(task)
        self.trainers = TrainerLog()
        self._metric = metric
        self._has_peers = has_peers
        self._starts_peers = starts_peers
        self._kept: deque[str] = deque(maxlen=LINES_KEPT)
        self._known_ending: tuple[tuple[str, ...], Ending] | None = None

    @property
    def problem(self) -> str | None:
        """Why the log gives no rate, if it was expected to."""
        if self.is_cut and (self._metric or self.trainers.rate()):
            return "a full disk has cut the log short"
        return (self._metric or self.trainers).problem

    @property
    def has_trained(self) -> bool:
        return not self._metric or self._metric.has_trained

    @property
    def seconds_to_exit(self) -> float:
        ending = self._ending()
        return FAILING_PEER_SECONDS if ending.own_error or ending.is_stopping else PEER_SECONDS

    def rate(self) -> Rate | None:
        return None if self.is_cut else (self._metric or self.trainers).rate()

    def feed(self, line: str) -> LogLevel:
        if line == HAS_EFA:
            return "noise"
        level = super().feed(line)
        if line != LOG_CUT and self._read_rates(line) and self.trainers.prints_on_last_node:
            return "news"
        return level

    def read_steps(self, lines: Sequence[str]) -> list[Step]:
        text = "\n".join(lines)
        for line in lines:
            super().feed(line)
        return (self._metric or self.trainers).feed(text)

    def skim(self, data: bytes, start: int) -> int:
        end = super().skim(data, start)
        for first, stop in pieces(data, start, end):
            text = data[first:stop].decode(errors="replace")
            if not (self._metric or contains_any(text, (*RANK_FAILS, *self.trainers.markers))):
                continue
            if fails := [found for mark in RANK_FAILS if (found := data.find(mark.encode(), first, stop)) >= 0]:
                # What the other ranks print next may be a flood.
                end = max(data.rfind(b"\n", first, min(fails)) + 1, first)
                self._read_rates(data[first:end].decode(errors="replace"))
                break
            self._read_rates(text)
        return end

    def explain_exit(self, exit_code: int | None) -> Failure | None:
        if exit_code == 0:  # A ps may know when its job is done.
            return None
        if exit_code is None:
            return super().explain_exit(exit_code)
        ending, own_exit = self._ending(), RankExit(signed(exit_code), None)
        if ending.lacks_program:  # mpirun's exit code then looks like a signal.
            return self._exit_failure(RankExit(127, None), self.task)
        # mpirun and Lightning end with a signal when a rank has failed, and say so.
        if own_exit.code < 0 and -own_exit.code not in OWN_SIGNALS and not ending.exits:
            return self._exit_failure(own_exit, self.task)
        if killed := ending.killed:
            return self._rank_failure(killed)
        first_exit = ending.unexplained_exit or next((end for end in ending.exits if not end.was_stopped), own_exit)
        if error := ending.own_error:
            if error.rank in (None, first_exit.rank):
                error = error._replace(rank=first_exit.rank, host=error.host or first_exit.host)
            is_task = error.rank is None and not error.host
            return self._error_failure(error, describe_exit(exit_code) if is_task else RAISED)
        if ending.unexplained_exit:
            return self._rank_failure(ending.unexplained_exit)
        if symptom := ending.symptom:
            is_alone = not (self._has_peers or ending.exits or symptom.rank is not None)
            if not (is_alone and symptom.cause is LOST_PEER):  # It has lost some other server.
                return self._error_failure(symptom)
        return self._exit_failure(own_exit, self.task)

    def dying_cause(self) -> Failure | None:
        ending = self._ending()
        return self._error_failure(ending.own_error) if ending.is_dying and ending.own_error else None

    def quiet_part(self, *, has_failed: bool) -> str | None:
        ending = self._ending()
        if ranks := ending.quiet_ranks:
            return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))} of {self.task}"
        return None if has_failed or ending.symptom else self.task

    def mismatch(self) -> str | None:
        return self._last_match(MISMATCH, 0)

    def failed_call(self) -> str | None:
        return self._last_match(FAILED_CALL, 1) or self._last_match(FAILED_CALL, 2)

    def explain_silence(self, seconds: float) -> Failure:
        message = f"No task printed anything for {seconds:g} s. If they are just quiet, leave out --stall_timeout."
        return OwnError("hang_silent", self.task, message, self.last_lines)

    def _remember(self, line: str) -> None:
        super()._remember(line)
        if not STACK.search(line):
            self._kept.append(line)

    def _last_match(self, pattern: re.Pattern[str], group: int) -> str | None:
        return next((found[group] for found in map(pattern.search, reversed(tuple(self._recent))) if found), None)

    def _ending(self) -> Ending:
        """Return what the last lines say. The judge asks many times a second, and another thread adds lines."""
        lines = tuple(self._kept)
        if not self._known_ending or self._known_ending[0] != lines:
            self._known_ending = lines, Ending(lines)
        return self._known_ending[1]

    def _error_failure(self, error: Error, what: str = RAISED) -> Failure:
        """Return the failure that an error shows. `what` describes one whose cause is not known."""
        subject = self._subject(error.rank, error.host)
        if error.cause:
            failure_type = OwnError if error.cause.kind == "task_died" else Failure
            return failure_type(error.cause.kind, self.task, f"{subject} {error.cause.message}", (error.text,))
        # torchrun follows its child's exception with a page of its own.
        is_shown = any(line.endswith(error.text) for line in self.last_lines)
        lines = self.last_lines if is_shown else (error.text, "...", *self.last_lines[-2:])
        return OwnError("task_died", self.task, f"{subject} {what}.", lines)

    def _rank_failure(self, end: RankExit) -> Failure:
        subject = f"A rank of {self.task}" if end.rank is None and not end.host else self._subject(end.rank, end.host)
        if end.code == -signal.SIGKILL:
            return Failure(HOST_MEMORY.kind, self.task, f"{subject} {HOST_MEMORY.message}", self.last_lines)
        return self._exit_failure(end, subject)

    def _exit_failure(self, end: RankExit, subject: str) -> Failure:
        """Return the failure that only an exit code tells of."""
        if end.code in CANNOT_RUN:
            message = f"A program of {self.task} {CANNOT_RUN[end.code]}. Check --command, --upload and --setup."
            return Failure("fatal_environment_error", self.task, message, self.last_lines)
        message = f"{subject} {describe_exit(128 - end.code if end.code < 0 else end.code)}."
        was_killed = (end.code < 0 and end.code != -signal.SIGPIPE) or self._ending().child_was_killed
        return (Failure if was_killed else OwnError)("task_died", self.task, message, self.last_lines)

    def _subject(self, rank: int | None, host: str | None) -> str:
        """Return whom a message is about."""
        who = "A rank" if rank is None else f"Rank {rank}"
        if host:
            return f"{who}, which {self.task} started on {host},"
        if rank is None:
            return self.task
        return f"{who}, which {self.task} started," if self._starts_peers else f"{who} of {self.task}"

    def _read_rates(self, text: str) -> bool:
        """Return whether a trainer is known to report a step in the text."""
        if self._metric:
            self._metric.add(text)
            return False
        return bool(self.trainers.feed(text))
