"""When a job that has no `stall_timeout` has stalled. This does no I/O and reads no clock.

Steps also pause for evaluation and saving, and stopping those is far worse than waiting. So a pause only makes the
launcher look, and a job has stalled when look after look shows that nothing works.
"""

import re

from launcher.hangs.diagnosis import diagnose
from launcher.hangs.snapshot import RankStack, Snapshot
from launcher.hangs.waiting import wait_of

FEWEST_STEPS = 2
LOOK_SECONDS = 60
STILL_SECONDS = 240
DOUBTFUL_SECONDS = 1800
"""This applies instead if the job may be waiting for something that is slow, such as a disk or a server."""
PAUSES = 3
"""A job may always stand still for this many of its longest pause so far."""
BUSY_CORES = 0.05
SPINNING_CORES = 1.5
BUSY_BYTES_PER_SECOND = 20_000
SLOW_WORK = re.compile(r"(?i)sav(e|ing)|checkpoint|ckpt|upload|push_to|export|eval|valid")
FINISHED = re.compile(r"(?i)100%|\b(\d+)/\1\b|train_runtime|\b(done|finished|completed?)\b")


class Pace:
    """Is told of a job's steps, and of what each look has shown."""

    def __init__(self) -> None:
        self._steps = 0
        self.stepped = 0.0
        self._longest_pause = 0.0
        self._look: tuple[float, Snapshot, int] | None = None
        self._still_since = 0.0
        self._has_stirred = False
        """Whether it has printed or used a core since then, in a way that need not be work."""

    def note_steps(self, count: int, now: float) -> None:
        if self._steps:
            self._longest_pause = max(self._longest_pause, now - self.stepped)
        self._steps += count
        self.stepped, self._look = now, None

    def is_look_due(self, now: float) -> bool:
        if self._look:
            return now - self._look[0] >= LOOK_SECONDS
        return self._steps >= FEWEST_STEPS and now - self.stepped >= max(LOOK_SECONDS, 2 * self._longest_pause)

    def note_look(self, snapshot: Snapshot, output_bytes: int, last_line: str, now: float) -> float | None:
        """Return the seconds that the job has left if it stays as it is, or None if it may be at work."""
        earlier, self._look = self._look, (now, snapshot, output_bytes)
        has_printed = bool(earlier and earlier[2] != output_bytes)
        is_awaited = _is_awaited(snapshot)
        # While ranks wait for one that does nothing, output is only a heartbeat or a warning.
        if not earlier or _has_worked(earlier[1], snapshot, now - earlier[0]) or (has_printed and not is_awaited):
            self._still_since, self._has_stirred = now, False
            return None
        self._has_stirred |= has_printed or _may_compute(earlier[1], snapshot, now - earlier[0])
        is_doubtful = self._has_stirred or _is_doubtful(snapshot, last_line)
        limit = max(DOUBTFUL_SECONDS if is_doubtful else STILL_SECONDS, PAUSES * self._longest_pause)
        return max(self._still_since + limit - now, 0)


def _is_awaited(snapshot: Snapshot) -> bool:
    waits = filter(None, map(wait_of, snapshot.ranks))
    return any(wait.is_certain for wait in waits) or bool(diagnose(snapshot.ranks, is_stalled=True).culprits)


def _has_worked(before: Snapshot, after: Snapshot, seconds: float) -> bool:
    def positions(snapshot: Snapshot) -> list[object]:
        return [(rank.pid, rank.state, rank.stack, rank.collectives) for rank in snapshot.ranks]

    if not (before.is_complete and after.is_complete) or any(rank.moves for rank in after.ranks):
        return True
    if before.saved_bytes != after.saved_bytes or positions(before) != positions(after):
        return True
    pairs = list(zip(before.ranks, after.ranks, strict=True))
    moved_bytes = [after.io_bytes - before.io_bytes, *(new.io_bytes - old.io_bytes for old, new in pairs)]
    # A rank that waits for a GPU spins, so the CPU time of those that wait proves nothing.
    culprits = diagnose(after.ranks, is_stalled=True).culprits
    is_explained = bool(culprits) and not any(map(wait_of, culprits))
    spent = [after.cpu_seconds - before.cpu_seconds]
    for old, new in pairs:
        wait = wait_of(new)
        used = new.cpu_seconds - old.cpu_seconds
        may_spin = is_explained and used < SPINNING_CORES * seconds and not _is_in_slow_work(new)
        if not (wait and (wait.is_certain or may_spin)):
            spent.append(used)
    return max(map(abs, spent)) > BUSY_CORES * seconds or max(map(abs, moved_bytes)) > BUSY_BYTES_PER_SECOND * seconds


def _may_compute(before: Snapshot, after: Snapshot, seconds: float) -> bool:
    """Return whether a rank uses a core in a call to its framework. It may spin there, or compute."""
    return any(
        new.cpu_seconds - old.cpu_seconds > BUSY_CORES * seconds and (wait := wait_of(new)) and not wait.is_certain
        for old, new in zip(before.ranks, after.ranks, strict=True)
    )


def _is_doubtful(snapshot: Snapshot, last_line: str) -> bool:
    if SLOW_WORK.search(last_line) or FINISHED.search(last_line):
        return True
    ranks = [rank for rank in snapshot.ranks if not rank.is_server]
    if any(rank.state in ("unreadable", "no_rank") for rank in ranks) or not any(rank.frames for rank in ranks):
        return True
    if not _is_awaited(snapshot) and any(map(wait_of, ranks)):  # It may be one long computation on a GPU.
        return True
    return any(map(_is_in_slow_work, ranks))


def _is_in_slow_work(rank: RankStack) -> bool:
    # Activation checkpointing saves nothing.
    functions = (frame.function for frame in rank.frames if frame.module != "torch/utils/checkpoint.py")
    return any(map(SLOW_WORK.search, functions))
