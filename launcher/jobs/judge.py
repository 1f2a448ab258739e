"""The one judge of an attempt: from the tasks' states, their parsed logs and the time to a verdict.

A launch, an attach, the recovery of an unsupervised job and an exported job all use it. It does no I/O and reads no
clock, and exported pods run it with nothing but the standard library.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from launcher.types import SYMPTOMS, TIMEOUTS, Failure, OwnError, TaskKind
from launcher.workloads.logs import LogReader

SETTLE_SECONDS = 1
"""One failure sets off others. This is the time for the first one's cause to arrive."""
MOST_TASKS_QUOTED = 16


@dataclass(frozen=True, kw_only=True)
class ObservedTask:
    """What is known of a main task or a service. Sidecars are not judged."""

    name: str
    kind: TaskKind
    reader: LogReader
    """It has been fed the task's output so far."""
    spawned: bool = True
    output_bytes: int = 0
    awaits_port: bool = False
    """Whether the task has a port that has not answered yet."""
    ended: bool = False
    """Whether the task has ended and the reader has all its output."""
    exit_code: int | None = None
    error: Failure | None = None
    """What keeps the task from running or from being followed, such as a lost node."""

    @property
    def succeeded(self) -> bool:
        return self.kind == "main" and self.ended and self.exit_code == 0


class Timeouts(NamedTuple):
    """The seconds that the tasks may take to start, and that they may then go without progress."""

    start: float = math.inf
    stall: float | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How an attempt stands, with the times that the next verdict needs."""

    state: Literal["starting", "running", "failing", "failed", "timed_out", "succeeded"]
    """`failing` means that a failure was seen, and that its cause may still arrive."""
    failure: Failure | None = None
    """Why the attempt has failed or timed out. None in every other state."""
    began: float
    progress: int = 0
    progressed: float
    """When `progress` last changed."""
    failing_since: float | None = None
    failed_tasks: tuple[str | None, ...] = ()
    """In the order in which they were seen to fail."""


def judge(
    tasks: Sequence[ObservedTask], timeouts: Timeouts | None = None, now: float = 0, previous: Verdict | None = None
) -> Verdict:
    """Return how the attempt stands at the time `now`, in seconds.

    While the attempt runs, call this again and again, each time with the `previous` verdict. One call with only the
    tasks tells whether an attempt that is over has succeeded.
    """
    timeouts = timeouts or Timeouts()
    previous = previous or Verdict(state="starting", began=now, progressed=now)
    progress = sum(map(_progress, tasks))
    has_progressed = progress != previous.progress
    progressed = now if has_progressed else previous.progressed
    verdict = Verdict(state="running", began=previous.began, progress=progress, progressed=progressed)

    mains = [task for task in tasks if task.kind == "main"]
    if all(task.succeeded for task in mains):  # What becomes of the services no longer matters.
        return replace(verdict, state="succeeded")

    if failures := list(filter(None, map(_failure, tasks))):
        since = now if previous.failing_since is None else previous.failing_since
        order = tuple(dict.fromkeys([*previous.failed_tasks, *(failure.task for failure in failures)]))
        verdict = replace(verdict, failing_since=since, failed_tasks=order)
        failure = _best_explanation(failures, order)
        if now - since < _seconds_for_cause(failure, mains):
            return replace(verdict, state="failing")
        return replace(verdict, state="failed", failure=_mismatch(failure, mains) or _with_culprit(failure, mains))

    if all(task.reader.started or task.ended for task in mains):
        since, limit = progressed, timeouts.stall or math.inf
    else:
        since, limit = verdict.began, timeouts.start
        verdict = replace(verdict, state="starting")
    if now - since > limit and not has_progressed:
        return replace(verdict, state="timed_out", failure=_explain_silence(tasks, limit))
    return verdict


def _progress(task: ObservedTask) -> int:
    """Return a number that grows as the task advances. For a reader that knows no better, any output counts."""
    advance = task.output_bytes if task.reader.progress is None else task.reader.progress
    return task.spawned + advance + task.ended


def _failure(task: ObservedTask) -> Failure | None:
    if task.error:
        return task.error
    if task.succeeded:
        return task.reader.check_finished()
    if task.ended:
        return task.reader.explain_exit(task.exit_code)
    # A service sees its clients come and go, so its output proves nothing while it runs.
    return task.reader.alarm() if task.kind == "main" else None


def _best_explanation(failures: Sequence[Failure], order: Sequence[str | None]) -> Failure:
    """Return the failure that explains the others. Of a program's own errors, which may be anything, the first does."""
    best = min(failures, key=lambda failure: failure.precedence)
    if not isinstance(best, OwnError):
        return best
    own = [failure for failure in failures if isinstance(failure, OwnError)]
    first = min(own, key=lambda failure: order.index(failure.task))
    return best if best.lines == first.lines else first  # An error that all tasks have is no single one's.


def _mismatch(failure: Failure, mains: Sequence[ObservedTask]) -> Failure | None:
    """If a mismatched collective has failed all tasks, blame the one that was in another function than most."""
    if failure.kind not in ("task_died", *SYMPTOMS):
        return None
    if not (line := next(filter(None, (task.reader.mismatch() for task in mains if not task.succeeded)), None)):
        return None
    calls = {task.name: call for task in mains if (call := task.reader.failed_call())}
    usual, count = next(iter(Counter(calls.values()).most_common(1)), ("", 0))
    odd = [name for name, call in calls.items() if call != usual]
    advice = "Check that all workers make the same calls with the same shapes."
    if len(odd) != 1 or 2 * count <= len(mains):
        return OwnError("task_died", None, f"The workers made different collective calls. {advice}", (line,))
    message = f"{odd[0]} made a collective call in {calls[odd[0]]} where the others made theirs in {usual}. {advice}"
    return OwnError("task_died", odd[0], message, (line,))


def _with_culprit(failure: Failure, mains: Sequence[ObservedTask]) -> Failure:
    """If the failure is only a symptom, look for its cause among the tasks and ranks that have not exited with one."""
    if failure.kind not in SYMPTOMS:
        return failure
    if causes := list(filter(None, (task.reader.dying_cause() for task in mains if not task.ended))):
        return min(causes, key=lambda cause: cause.precedence)
    is_timeout = failure.kind in TIMEOUTS
    # After a lost connection, a task that is quiet may just not have noticed yet.
    suspects = mains if is_timeout else [task for task in mains if task.succeeded]
    parts = {task.name: task.reader.quiet_part(has_failed=task.ended and not task.succeeded) for task in suspects}
    quiet = {name: part for name, part in parts.items() if part}
    if not quiet:
        return failure
    names = "; ".join(list(quiet.values())[:MOST_TASKS_QUOTED])
    if not is_timeout:
        return replace(failure, message=f"{failure.message} These had already exited with 0: {names}.")
    task = next(iter(quiet)) if len(quiet) == 1 else failure.task
    return replace(failure, task=task, message=f"The others probably waited for {names}. {failure.message}")


def _seconds_for_cause(failure: Failure, mains: Sequence[ObservedTask]) -> float:
    """Return how long to wait for the failure behind this one, which decides whether the job is retried."""
    if failure.kind not in SYMPTOMS and not any(task.reader.mismatch() for task in mains if task.ended):
        return SETTLE_SECONDS
    return max([SETTLE_SECONDS, *(task.reader.seconds_to_exit for task in mains if not task.ended)])


def _explain_silence(tasks: Sequence[ObservedTask], seconds: float) -> Failure:
    if late := next((task for task in tasks if task.awaits_port), None):
        message = f"{late.name} did not open its port within {seconds:g} s. If it is just slow, raise --start_timeout."
        return Failure("hang_waiting_for_peer", late.name, message, late.reader.last_lines)
    silent = [task.reader for task in tasks if task.kind == "main" and not task.ended]
    silent.sort(key=lambda reader: reader.started)  # One that never started holds up the others.
    failure = min((reader.explain_silence(seconds) for reader in silent), key=lambda failure: failure.precedence)
    others = [task for task in tasks if task.name != failure.task][:MOST_TASKS_QUOTED]
    last_lines = [f"{task.name}: {task.reader.last_lines[-1]}" for task in others if task.reader.last_lines]
    return replace(failure, lines=(*failure.lines, *last_lines))
