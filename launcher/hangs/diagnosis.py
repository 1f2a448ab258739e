"""Name the rank that the others wait for, or none if the evidence does not. These are pure functions."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from launcher.hangs.snapshot import RankStack, place
from launcher.hangs.waiting import wait_of

Ranks = Sequence[RankStack]
MOST_NAMES = 3
MOST_GROUPS = 4
SAME_SIZES = ("all_reduce", "broadcast")
"""In other collectives, the ranks may rightly pass different sizes."""
STATES = {
    "stopped": ("is stopped by a signal", "are stopped by a signal"),
    "exited": ("has exited", "have exited"),
    "failed": ("has failed", "have failed"),
    "no_rank": ("has no Python rank running", "have no Python rank running"),
    "unreadable": ("could not be read", "could not be read"),
}


class Diagnosis(NamedTuple):
    summary: str
    culprits: Ranks = ()

    @property
    def task(self) -> str | None:
        """The task of the culprits, if they are all in one."""
        tasks = {rank.task for rank in self.culprits}
        return tasks.pop() if len(tasks) == 1 else None


def diagnose(all_ranks: Ranks, *, is_stalled: bool) -> Diagnosis:
    """Return one sentence on where the ranks are. Unless the job `is_stalled`, they may all be at work."""
    ranks = [rank for rank in all_ranks if rank.state == "stopped" or not rank.is_server] or all_ranks
    if not is_stalled and any(rank.moves for rank in ranks) and not any(map(_certainly_waits, ranks)):
        return Diagnosis(f"The job is moving. At this moment, {_describe(ranks)}.")
    for rule in (_stopped, _not_waiting, _mismatched, _gone, _odd_stack, _odd_thread):
        if found := rule(ranks):
            others = [rank for rank in ranks if all(rank is not culprit for culprit in found.culprits)]
            return Diagnosis(f"{found.summary}; {_describe(others, are_others=True)}.", found.culprits)
    summary = _describe(ranks)
    return Diagnosis(f"{'A' + summary[1:] if summary.startswith('all ') else summary}.")


def group_by(key: Callable[[RankStack], Hashable], ranks: Iterable[RankStack]) -> list[list[RankStack]]:
    """Return the ranks that have equal keys, with the smallest group first."""
    groups: dict[Hashable, list[RankStack]] = {}
    for rank in ranks:
        groups.setdefault(key(rank), []).append(rank)
    return sorted(groups.values(), key=len)


def names(ranks: Ranks, most: int = MOST_NAMES) -> str:
    shown = [rank.name for rank in ranks]
    if len(shown) > most:
        shown[most - 1 :] = [f"{len(shown) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def doing(rank: RankStack, count: int = 1) -> str:
    """Return what `count` ranks like this one do, to follow their names."""
    if rank.state in STATES:
        where = f" in {place(rank.frames)}" if rank.frames else ""
        return STATES[rank.state][count > 1] + where + (f" ({rank.problem})" if rank.problem else "")
    if wait := wait_of(rank):
        return f"{'wait' if count > 1 else 'waits'} in {wait.name}"
    return f"{'are' if count > 1 else 'is'} in {place(rank.frames)}"


def _describe(ranks: Ranks, *, are_others: bool = False) -> str:
    if len(ranks) > 1 and len(set(map(doing, ranks))) == 1:
        return f"{'the other' if are_others else 'all'} {len(ranks)} ranks {doing(ranks[0], len(ranks))}"
    return _list_groups(ranks)


def _list_groups(ranks: Ranks) -> str:
    groups = group_by(doing, ranks)
    parts = [f"{names(group)} {doing(group[0], len(group))}" for group in groups]
    if len(parts) > MOST_GROUPS:
        parts[MOST_GROUPS - 1 : -1] = [f"{sum(map(len, groups[MOST_GROUPS - 1 : -1]))} ranks are elsewhere"]
    return "; ".join(parts) or "no rank is running"


def _certainly_waits(rank: RankStack) -> bool:
    wait = wait_of(rank)
    return bool(wait and wait.is_certain)


def _blame(culprits: Ranks) -> Diagnosis:
    return Diagnosis(_list_groups(culprits), culprits)


def _minority(key: Callable[[RankStack], Hashable], ranks: Ranks) -> Ranks:
    """Return the ranks that differ from more than half of all."""
    groups = group_by(key, ranks)
    return [rank for group in groups[:-1] for rank in group] if groups and 2 * len(groups[-1]) > len(ranks) else []


def _stopped(ranks: Ranks) -> Diagnosis | None:
    stopped = [rank for rank in ranks if rank.state == "stopped"]
    return _blame(stopped) if 0 < len(stopped) < len(ranks) else None


def _not_waiting(ranks: Ranks) -> Diagnosis | None:
    return _if_awaited([rank for rank in ranks if rank.state == "running" and not wait_of(rank)], ranks)


def _gone(ranks: Ranks) -> Diagnosis | None:
    """Blame those that have left. They may just have finished, so no living rank must be able to explain the wait."""
    if any(rank.state == "unreadable" or (rank.state == "running" and not wait_of(rank)) for rank in ranks):
        return None
    return _if_awaited([rank for rank in ranks if rank.state in ("exited", "no_rank")], ranks)


def _if_awaited(suspects: Ranks, ranks: Ranks) -> Diagnosis | None:
    """Blame the suspects if at least as many ranks wait. One that has failed has waited until its timeout."""
    waiting = [rank for rank in ranks if wait_of(rank) or rank.state == "failed"]
    return _blame(suspects) if 0 < len(suspects) <= len(waiting) else None


def _mismatched(ranks: Ranks) -> Diagnosis | None:
    """Blame the few whose flight recorder has another call than the others' at a collective that is open."""
    for number, group in sorted(
        {(call.number, call.group) for rank in ranks for call in rank.collectives if call.is_open}
    ):
        call_of = partial(_call_text, group, number)
        callers = [rank for rank in ranks if call_of(rank)]
        if odd := _minority(call_of, callers):
            usual = next(call_of(rank) for rank in callers if rank not in odd)
            own = f"{names(odd)} called {call_of(odd[0])} in {place(odd[0].frames)}"
            return Diagnosis(f"{own} where the others called {usual}", odd)
        if len(set(map(call_of, callers))) > 1:  # Later differences only follow from this one.
            return None
    return None


def _call_text(group: str, number: int, rank: RankStack) -> str | None:
    for call in reversed(rank.collectives):
        if (call.group, call.number) == (group, number) and not call.is_p2p:
            shapes = ", ".join(str(list(shape)) for shape in call.sizes if call.name in SAME_SIZES)
            return f"{call.name} of shape {shapes}" if shapes else call.name
    return None


def _odd_stack(ranks: Ranks) -> Diagnosis | None:
    """Blame one task whose stack differs from most, if all or none of the ranks are known to wait."""
    if any(rank.state != "running" or rank.open_collective for rank in ranks):  # The recorder knows better.
        return None
    waits = [wait_of(rank) for rank in ranks]
    if any(waits) and not all(waits):
        return None
    # Ranks may rightly reach one collective from different lines.
    odd = _minority(wait_of if all(map(_certainly_waits, ranks)) else lambda rank: rank.stack, ranks)
    if len({rank.task for rank in odd}) != 1:
        return None
    usual = next(rank for rank in ranks if rank not in odd)
    apart = [frame for frame in odd[0].frames if str(frame) not in usual.stack]
    return Diagnosis(f"{names(odd)} {'are' if odd[1:] else 'is'} in {place(apart or odd[0].frames)}", odd)


def _odd_thread(ranks: Ranks) -> Diagnosis | None:
    """Blame the only rank that runs the user's code for a framework's thread, such as a generator of tf.data."""
    if len(ranks) < 2 or any(not wait_of(rank) or _certainly_waits(rank) for rank in ranks):
        return None
    called_back = [
        (rank, thread.frames)
        for rank in ranks
        for thread in rank.threads[1:]
        # Python's own threads begin in threading.py, and may rightly run on one rank only.
        if any(frame.is_users for frame in thread.frames) and thread.frames[-1].module != "threading.py"
    ]
    if len({rank.name for rank, _ in called_back}) != 1:
        return None
    rank, frames = called_back[0]
    return Diagnosis(f"{rank.name} is in {place(frames)}", [rank])
