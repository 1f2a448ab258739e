"""Watch an attempt for a stall, and name the rank behind it before the tasks are stopped."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.concurrency import Interrupt, Interrupted, try_all
from launcher.errors import LauncherError, Problems, command_hint
from launcher.events import Alert, Phase
from launcher.hangs.gather import gather
from launcher.hangs.pace import Pace
from launcher.hangs.py_spy import PySpySupply
from launcher.hangs.snapshot import Snapshot
from launcher.hangs.stacks import Stacks
from launcher.jobs.follower import Follower
from launcher.jobs.log_tail import LogTail
from launcher.planning.plans import Plan
from launcher.remote.job_folder import JobFolder
from launcher.state.job_record import JobRecord
from launcher.types import TIMEOUTS, Failure, OwnError

HANGS = ("hang_silent", "hang_waiting_for_peer", *TIMEOUTS)
START_SECONDS = 4
"""A job that ends sooner costs nothing here."""
POLL_SECONDS = 10


class StallWatch:
    def __init__(self, plan: Plan, record: JobRecord, attempt: int, followers: Sequence[Follower]) -> None:
        self._plan = plan
        self._record = record
        self._attempt = attempt
        self._followers = followers
        self._tasks: dict[JobFolder, list[str]] = {}
        for follower in followers:
            self._tasks.setdefault(follower.folder, []).append(follower.task.name)
        self._closed = Interrupt()
        self._supply = PySpySupply(attempt, len(self._tasks), self._closed)
        self.failure: Failure | None = None
        """It is set once a job without a `stall_timeout` has stalled."""

    def follow_pace(self) -> None:
        threading.Thread(target=self._follow_pace, daemon=True).start()

    def supply_samplers(self, folders: Sequence[JobFolder]) -> None:
        """Bring py-spy in the background to the nodes whose samplers have just started."""
        if folders:
            threading.Thread(target=self._bring_py_spy, args=[folders], daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def explain(self, failure: Failure) -> Failure:
        """Return a stall or a collective's timeout with what the stacks of the living ranks say about it."""
        if all(follower.ended for follower in self._followers):
            return failure
        self._plan.report(Phase("Taking stacks"))
        return self._with_stacks(failure, gather(self._tasks, self._attempt, self._supply, self._plan.interrupt))

    def _with_stacks(self, failure: Failure, snapshot: Snapshot) -> Failure:
        if not any(rank.pid or rank.problem for rank in snapshot.ranks):  # It runs no Python.
            return failure
        stacks = Stacks.of(self._record.job, self._attempt, snapshot.ranks, is_stalled=True)
        readers = {follower.task.name: follower.reader for follower in self._followers}
        message, task = f"{stacks.summary}\n{failure.message}", stacks.task or failure.task
        if failure.kind in TIMEOUTS:
            # A rank that has timed out itself is on its way out, wherever that is.
            if not (stacks.task and readers[stacks.task].quiet_part(has_failed=False)):
                message, task = failure.message, failure.task
        elif not stacks.task and len({rank.task for rank in snapshot.ranks if rank.frames}) > 1:
            is_arbitrary = failure.kind == "hang_silent" and all(reader.started for reader in readers.values())
            task = None if is_arbitrary else task
        with suppress(LauncherError):  # A full disk must not hide the failure.
            message += f"\nAll stacks: {stacks.save(self._record, 'stacks')}"
        return replace(failure, task=task, message=message)

    def _bring_py_spy(self, folders: Sequence[JobFolder]) -> None:
        with suppress(Interrupted):
            self._closed.sleep(START_SECONDS)
            try_all(self._supply.bring, folders, Problems(), self._closed)  # Whoever asks for stacks learns why not.

    def _follow_pace(self) -> None:
        with suppress(Interrupted, OSError):
            self._closed.sleep(POLL_SECONDS)
            mains = [follower for follower in self._followers if follower.task.kind == "main"]
            tails = [LogTail(follower, self._plan.workload.reader(follower.task.name)) for follower in mains]
            pace, warned_after = Pace(), None
            while not self.failure:
                if count := max(len(tail.new_steps()) for tail in tails):
                    pace.note_steps(count, time.monotonic())
                elif pace.is_look_due(time.monotonic()):
                    snapshot = gather(self._tasks, self._attempt, self._supply, self._closed)
                    last_lines = "\n".join(tail.last_line for tail in tails)
                    now = time.monotonic()
                    left = pace.note_look(snapshot, sum(tail.size for tail in tails), last_lines, now)
                    if left == 0:
                        self.failure = self._with_stacks(self._stall(mains[0], now - pace.stepped), snapshot)
                    elif left and warned_after != pace.stepped:
                        warned_after = pace.stepped
                        self._warn(snapshot, now - pace.stepped, left)
                self._closed.sleep(POLL_SECONDS)

    def _stall(self, first: Follower, seconds: float) -> Failure:
        message = (
            f"The job has made no step for {seconds:.0f} s, and none of its processes works. "
            "If it was only waiting, allow that with --stall_timeout=SECONDS."
        )
        return OwnError("hang_silent", first.task.name, message, first.reader.last_lines)

    def _warn(self, snapshot: Snapshot, seconds: float, left: float) -> None:
        stacks = Stacks.of(self._record.job, self._attempt, snapshot.ranks, is_stalled=True)
        self._plan.report(
            Alert(
                f"No step for {seconds:.0f} s. {stacks.summary}\nUnless something moves, the job is stopped in "
                f"{left:.0f} s. To see the stacks: {command_hint('stacks', self._record.run)}"
            )
        )
