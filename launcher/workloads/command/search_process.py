"""Searches lines for a user's pattern, as a program of its own.

A regular expression can take years. While it runs it holds Python's lock, and only a signal to the main thread can end
it. So it runs here, where a timer does that, and the launcher goes on answering Ctrl-C.
"""

import marshal
import re
import signal
import sys
import time
from typing import Any

TICK_SECONDS = 0.25
"""Of CPU time. A line that is still being searched after a whole tick is skipped."""
BEFORE_NUMBER = re.compile(r"(?:\d[\d.,]*(?:[eE][-+]?)?)?$")
AFTER_NUMBER = re.compile(r"(?:[.,]?\d)*(?:[eE][-+]?\d+)?(?: ?[a-zA-Z]{1,12})?")
"""It takes the next word too, which may be a suffix such as `k` or `million`."""
NOT_IN_NUMBER = frozenset(["", " ", "\t", "=", ":", "(", "["])


class TooSlow(Exception):
    pass


def rate_text(found: re.Match[str], groups: list[int]) -> str:
    """Return the text of the first group that matched, with the rest of a number that the pattern cuts through."""
    group = next((group for group in groups if found[group]), 0)
    text, line, (start, end) = found[group], found.string, found.span(group)
    if start == found.start() and line[start - 1 : start] not in NOT_IN_NUMBER and text[:1].isdecimal():
        text = BEFORE_NUMBER.search(line, max(start - 30, 0), start)[0] + text  # type: ignore[index]
    if end == found.end() and text[-1:].isdecimal():
        text += AFTER_NUMBER.match(line, end)[0]  # type: ignore[index]
    return text


def search(pattern: str, text: str, seconds: float) -> tuple[list[tuple[int, str, str | None]], int, float]:
    """Return each match as (line index, rate, step), the number of lines skipped, and the seconds left."""
    compiled, deadline = re.compile(pattern), time.process_time() + seconds
    step_group = compiled.groupindex.get("step")
    groups = [group for group in range(1, compiled.groups + 1) if group != step_group]
    matches, skipped = [], 0
    index = index_at_tick = -1

    def on_tick(*_: Any) -> None:
        nonlocal index_at_tick
        is_stuck, index_at_tick = index == index_at_tick, index
        if is_stuck:
            raise TooSlow

    signal.signal(signal.SIGPROF, on_tick)
    signal.setitimer(signal.ITIMER_PROF, TICK_SECONDS, TICK_SECONDS)
    for index, line in enumerate(text.split("\n")):
        try:
            for found in compiled.finditer(line):
                matches.append((index, rate_text(found, groups), found[step_group] if step_group else None))
        except TooSlow:
            skipped += 1
        if index == index_at_tick and time.process_time() > deadline:
            break
    signal.setitimer(signal.ITIMER_PROF, 0)
    return matches, skipped, deadline - time.process_time()


def serve() -> None:
    """Answer each request on stdin, until the launcher has gone."""
    while size := sys.stdin.buffer.readline():
        answer = marshal.dumps(search(*marshal.loads(sys.stdin.buffer.read(int(size)))))
        sys.stdout.buffer.write(b"%d\n%b" % (len(answer), answer))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
