"""Events on standard error: a live status line on a terminal, plain lines anywhere else."""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from launcher.events import Alert, Event, Note, Output, Phase
from launcher.reports.text import printable

COUNT_SECONDS = 10
"""The least time between two plain lines about one phase."""


class Progress:
    """A Listener. It never raises: a closed terminal must not keep a job from ending its nodes."""

    def __init__(self, *, quiet: bool = False, live: bool = False) -> None:
        self._quiet = quiet
        self._lock = threading.Lock()
        self._phase: Phase | None = None
        self._phase_printed = 0.0
        self._bar: Any = None
        if live and not quiet and sys.stderr.isatty():
            self._bar = _make_bar()

    def __call__(self, event: Event) -> None:
        if self._quiet and not isinstance(event, Alert):
            return
        with self._lock, suppress(OSError, ValueError):
            match event:
                case Phase():
                    self._show_phase(event)
                case Output(task, line):
                    self._print(f"{task} | {line}")
                case Note(text):
                    self._print(text)
                case Alert(text):
                    self._print(text, "yellow")

    def close(self) -> None:
        """Take the status line away. Later events are plain lines."""
        with self._lock, suppress(OSError, ValueError):
            bar, self._bar = self._bar, None
            if bar:
                bar.stop()

    def _show_phase(self, phase: Phase) -> None:
        earlier, self._phase = self._phase, phase
        if phase == earlier:
            return
        is_new = not earlier or phase.title != earlier.title
        count = f"{phase.done}/{phase.total}" if phase.total else ""
        if self._bar:
            if is_new:
                self._print(phase.title, "bold")
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._bar.add_task(phase.title, total=phase.total or None, count=count)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=phase.done, count=count)
        elif is_new or phase.done == phase.total or time.monotonic() - self._phase_printed > COUNT_SECONDS:
            self._phase_printed = time.monotonic()
            self._print(f"{phase.title} {count}".rstrip())

    def _print(self, text: str, style: str | None = None) -> None:
        if self._bar:
            self._bar.console.print(printable(text), style=style, markup=False, emoji=False, soft_wrap=True)
        else:
            print(printable(text), file=sys.stderr, flush=True)


def _make_bar() -> Any:
    from rich import console, progress

    screen = console.Console(stderr=True, highlight=False)
    if not screen.is_interactive:
        return None
    return progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.TextColumn("{task.fields[count]}"),
        progress.TimeElapsedColumn(),
        console=screen,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
