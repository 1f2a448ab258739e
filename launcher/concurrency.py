"""Threads and waits that Ctrl-C can end.

Work runs off the main thread, so that an interrupt never lands inside a call that spends money.
The main thread turns it into an event, which the work looks at whenever it waits.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import tenacity

from launcher.errors import LauncherError, Problems

Item = TypeVar("Item")
Value = TypeVar("Value")


class Interrupted(Exception):
    """The caller has given up on this work."""


class Interrupt(threading.Event):
    """Once this event is set, `check` and `sleep` raise Interrupted."""

    def check(self) -> None:
        self.sleep(0)

    def sleep(self, seconds: float) -> None:
        if self.wait(seconds):
            raise Interrupted


def retrying(seconds: float, interrupt: Interrupt | None, *, longest_pause: float, **rules: Any) -> Any:
    """Return a tenacity.Retrying with short first pauses, a deadline and a sleep that can be interrupted."""
    rules.setdefault("stop", tenacity.stop_after_delay(seconds))
    rules.setdefault("wait", tenacity.wait_exponential(0.1, max=longest_pause) + tenacity.wait_random(0, 0.05))
    return tenacity.Retrying(sleep=(interrupt or Interrupt()).sleep, reraise=True, **rules)


def poll(probe: Callable[[], Value], seconds: float, interrupt: Interrupt | None, *, pause: float) -> Value:
    """Return the first true value of `probe()`, or its last value when the time is up."""
    rules = {"retry": tenacity.retry_if_not_result(bool), "retry_error_callback": lambda state: state.outcome.result()}
    value: Value = retrying(seconds, interrupt, longest_pause=pause, **rules)(probe)
    return value


def in_parallel(
    work: Callable[[Item], Value],
    items: Iterable[Item],
    *,
    fail_fast: Interrupt | None = None,
    timeout: float = math.inf,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Value]:
    """Run `work` on all items at once, and return the values in order or raise the first error.

    It waits for every item. With `fail_fast` it leaves the rest behind at the first error or interrupt,
    and after `timeout` seconds with TimeoutError.
    """
    finished: queue.SimpleQueue[tuple[int, Any, Exception | None]] = queue.SimpleQueue()

    def run(index: int, item: Item) -> None:
        try:
            finished.put((index, work(item), None))
        except Exception as error:
            finished.put((index, None, error))

    threads = [threading.Thread(target=run, args=pair, daemon=True) for pair in enumerate(items)]
    progress(0, len(threads))
    for thread in threads:
        thread.start()
    values: dict[int, Value] = {}
    errors = []
    deadline = time.monotonic() + timeout
    while len(values) < len(threads):
        if fail_fast:
            fail_fast.check()
        if time.monotonic() > deadline:
            raise TimeoutError
        try:
            index, values[index], error = finished.get(timeout=0.1)
        except queue.Empty:
            continue
        if error and fail_fast:
            raise error
        if error:
            errors.append(error)
        elif not errors:
            progress(len(values), len(threads))
    if errors:
        raise errors[0]
    return [values[index] for index in range(len(threads))]


def try_all(
    work: Callable[[Item], Value], items: Iterable[Item], problems: Problems, fail_fast: Interrupt | None = None
) -> list[Value | None]:
    """Run `work` on all items at once. An item that raises a LauncherError gives None, and adds to `problems`."""

    def run(item: Item) -> Value | LauncherError:
        try:
            return work(item)
        except LauncherError as error:
            return error

    outcomes = in_parallel(run, items, fail_fast=fail_fast)
    problems.extend(outcome for outcome in outcomes if isinstance(outcome, LauncherError))
    return [None if isinstance(outcome, LauncherError) else outcome for outcome in outcomes]


@contextmanager
def repeating(seconds: float, work: Callable[[], None]) -> Iterator[None]:
    """Repeat the work in the background until the block ends."""

    def repeat() -> None:
        while not done.wait(seconds):
            work()

    done = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Once:
    """Do the work for a key only once. Whoever asks meanwhile or later gets its value or its error."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, futures.Future[Any]] = {}

    def __call__(self, key: Hashable, work: Callable[[], Value]) -> Value:
        own: futures.Future[Value] = futures.Future()
        outcome: futures.Future[Value] = self._outcomes.setdefault(key, own)
        if outcome is own:
            _settle(own, work)
        return outcome.result()


class Background(Generic[Value]):
    """Run work on a thread of its own. The interpreter waits for it, so its clean-up always runs."""

    def __init__(self, work: Callable[[], Value], interrupt: Interrupt) -> None:
        self.outcome: futures.Future[Value] = futures.Future()
        self._interrupt = interrupt
        threading.Thread(target=_settle, args=[self.outcome, work]).start()

    def wait(self) -> Value:
        """Return the work's value or raise its error. Ctrl-C interrupts the work, and is raised after its clean-up."""
        try:
            self._await_end()
        except KeyboardInterrupt:
            self._interrupt.set()
            self._await_end()
            raise
        return self.outcome.result()

    def _await_end(self) -> None:
        while not self.outcome.done():
            # In short waits: a signal that the kernel hands to another thread does not wake this one.
            with suppress(futures.TimeoutError):
                self.outcome.exception(timeout=0.2)


def _settle(outcome: futures.Future[Value], work: Callable[[], Value]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:
        outcome.set_exception(error)
