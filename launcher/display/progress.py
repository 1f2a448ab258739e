"""Events as they happen: a live status line on a terminal, one output in Jupyter, plain lines anywhere else."""

import secrets
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from launcher.display import markup
from launcher.display.text import printable
from launcher.events import Alert, Event, Note, Output, Phase
from launcher.state.lines import CURSOR_UP, last_frame

COUNT_SECONDS = 10
"""The least time between two plain lines about one phase."""
LONGEST_FRAME_PAUSE_SECONDS = 30
WRITE_WAIT_SECONDS = 1
MOST_WAITING_LINES = 2000
LONGEST_SHOWN = 2000
REDRAW_SECONDS = 0.5
LATEST_LINES = 8


class Progress:
    """A Listener that never raises or blocks for long: a closed or paused terminal must not hold up a job."""

    def __init__(self, *, quiet: bool = False, live: bool = False) -> None:
        self._quiet = quiet
        self._screen = _Screen(live=live and not quiet)
        self._cell = _CellOutput(shell) if (shell := _jupyter_shell()) else None
        self._lock = threading.Lock()
        self._waiting: deque[Event | None] = deque()
        self._idle = threading.Event()
        self._idle.set()
        self._stuck = False
        self._phase: Phase | None = None
        self._skipped = 0

    def __call__(self, event: Event) -> None:
        if self._quiet and not isinstance(event, Alert):
            return
        if isinstance(event, Output):
            event = as_shown(event)
        with self._lock:
            if event == self._phase:
                return
            if isinstance(event, Phase):
                self._phase = event
            if self._cell:
                self._cell.show(event)
                return
            if isinstance(event, Output) and len(self._waiting) >= MOST_WAITING_LINES:
                self._skipped += 1
                return
            self._enqueue(event)
        # Usually this keeps the event in order with what its sender prints next.
        if not (isinstance(event, Output) or self._stuck):
            self._stuck = not self._idle.wait(WRITE_WAIT_SECONDS)

    def stay_in_this_cell(self) -> None:
        """Tie the output to the running cell, for work that may report nothing until a later one runs."""
        if self._cell:
            self._cell.open()

    def flush(self) -> None:
        """Show all that is waiting, and take the status line away until the next phase."""
        with self._lock:
            self._enqueue(None)
        self._idle.wait()

    def _enqueue(self, event: Event | None) -> None:
        if self._skipped:
            self._waiting.append(Note(f"({self._skipped} lines came too fast to show. The logs have them.)"))
            self._skipped = 0
        self._waiting.append(event)
        if self._idle.is_set():
            self._idle.clear()
            threading.Thread(target=self._show_waiting, daemon=False).start()

    def _show_waiting(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._stuck = False
                    self._idle.set()
                    return
                event = self._waiting.popleft()
            with suppress(Exception, SystemExit):  # rich exits on a broken pipe.
                self._screen.show(event)


def as_shown(output: Output, longest: int = LONGEST_SHOWN) -> Output:
    """Return a line as a terminal would leave it."""
    line = last_frame(output.line)
    if len(line) > longest:
        line = f"{line[:longest]} (cut short here)"
    return Output(output.task, line, output.is_unfinished or output.line.endswith(CURSOR_UP))


class Throttle:
    """Chooses the frames of a progress bar that go into a pipe: the first, and then ever fewer."""

    def __init__(self) -> None:
        self._pause = 1.0
        self._next = 0.0

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        self._next, self._pause = now + self._pause, min(2 * self._pause, LONGEST_FRAME_PAUSE_SECONDS)
        return True


class _Screen:
    def __init__(self, *, live: bool) -> None:
        self._bar = _make_bar() if live and sys.stderr.isatty() else None
        self._title = ""
        self._count_printed = 0.0
        self._frames = Throttle()

    def show(self, event: Event | None) -> None:
        match event:
            case Phase():
                self._show_phase(event)
            case Output(is_unfinished=True):
                self._show_frame(str(event))
            case Output():
                if self._bar:
                    self._bar.frame = ""
                self._print(str(event))
            case Note(text):
                self._print(text)
            case Alert(text):
                self._print(text, "yellow")
            case None if self._bar and self._bar.live.is_started:
                self._bar.stop()

    def _show_frame(self, text: str) -> None:
        if self._bar:
            self._bar.frame = printable(text)
            self._bar.start()
        elif self._frames.is_due():
            self._print(text)

    def _show_phase(self, phase: Phase) -> None:
        is_new, self._title = phase.title != self._title, phase.title
        count = f"{phase.done}/{phase.total}" if phase.total else ""
        if self._bar:
            if is_new:
                self._bar.frame = ""
                self._print(phase.title, "bold")
                for task in self._bar.task_ids:
                    self._bar.remove_task(task)
                self._bar.add_task(phase.title, total=phase.total or None, count=count)
                self._bar.start()
            self._bar.update(self._bar.task_ids[0], completed=phase.done, count=count)
        elif is_new or phase.done == phase.total or time.monotonic() - self._count_printed > COUNT_SECONDS:
            self._count_printed = time.monotonic()
            self._print(f"{phase.title} {count}".rstrip())

    def _print(self, text: str, style: str | None = None) -> None:
        if self._bar:
            self._bar.console.print(printable(text), style=style, markup=False, emoji=False, soft_wrap=True)
        else:
            print(printable(text), file=sys.stderr, flush=True)


def _make_bar() -> Any:
    from rich import console, progress, text

    class StatusLine(progress.Progress):
        frame = ""
        """That of the task's own progress bar, which is shown above the status line."""

        def get_renderables(self) -> Iterator[Any]:
            if self.frame:
                yield text.Text(self.frame, no_wrap=True, overflow="ellipsis")
            yield from super().get_renderables()

    screen = console.Console(stderr=True, highlight=False)
    if not screen.is_interactive:
        return None
    return StatusLine(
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


def _jupyter_shell() -> Any:
    """Return Jupyter's shell, or None elsewhere. Other kernels, such as Spyder's, may not redraw an output."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel.zmqshell" in sys.modules else None
    return shell if type(shell).__name__ == "ZMQInteractiveShell" else None


class _CellOutput:
    """One output in Jupyter, redrawn in place with the notes, the phase, the latest lines and every alert."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._lock = threading.RLock()  # Any thread may show an event.
        self._id: str | None = None
        self._pending_redraw: threading.Timer | None = None
        self._phase = ""
        self._lines: deque[str] = deque(maxlen=LATEST_LINES)
        self._ends_with_frame = False
        # Ordered sets: what is said again and again, as in a wait for capacity, is shown once.
        self._notes: dict[str, None] = {}
        self._alerts: dict[str, None] = {}

    def open(self) -> None:
        """Create the output in the cell that is running. Redraws find it there, whichever cell runs by then."""
        with self._lock:
            if not self._id:
                self._id = secrets.token_hex(16)
                self._draw(update=False)

    def show(self, event: Event) -> None:
        with self._lock:
            match event:
                case Phase(title, done, total):
                    self._phase = f"{title} {done}/{total}" if total else title
                case Output():
                    if self._ends_with_frame:
                        self._lines.pop()
                    self._lines.append(str(event))
                    self._ends_with_frame = event.is_unfinished
                case Note(text):
                    self._notes[text] = None
                case Alert(text):
                    self._alerts[text] = None
            if not self._id:
                self.open()
            elif not self._pending_redraw:
                # Also when a cell ends: a notebook that is run as a batch stops listening after its last.
                self._shell.events.register("post_execute", self._redraw)
                self._pending_redraw = threading.Timer(REDRAW_SECONDS, self._redraw)
                self._pending_redraw.start()

    def _redraw(self) -> None:
        with self._lock:
            if self._pending_redraw:
                self._pending_redraw.cancel()
                self._pending_redraw = None
                self._draw(update=True)
                self._shell.events.unregister("post_execute", self._redraw)

    def _draw(self, *, update: bool) -> None:
        parts = [
            ("\n".join(self._notes), ""),
            (self._phase, markup.BOLD),
            ("\n".join(self._lines), markup.LOG),
            *((alert, markup.ALERT) for alert in self._alerts),
        ]
        forms = {
            "text/html": markup.page(*(markup.paragraph(text, style) for text, style in parts)),
            "text/plain": printable("\n".join(text for text, _ in parts if text)),
        }
        with suppress(Exception):  # A kernel that is shutting down must not keep a job from cleaning up.
            self._shell.display_pub.publish(forms, transient={"display_id": self._id}, update=update)
