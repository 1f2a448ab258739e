"""Events in Jupyter: one output of a cell, redrawn in place."""

import secrets
import sys
import threading
from collections import deque
from contextlib import suppress
from typing import Any

from launcher.display import markup
from launcher.display.text import printable
from launcher.events import Alert, Event, Note, Output, Phase

REDRAW_SECONDS = 0.5
LATEST_LINES = 8


def jupyter_shell() -> Any:
    """Return Jupyter's shell, or None elsewhere. Other kernels, such as Spyder's, may not redraw an output."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel.zmqshell" in sys.modules else None
    return shell if type(shell).__name__ == "ZMQInteractiveShell" else None


class CellOutput:
    """Shows the notes, the phase, the latest lines and every alert. Any thread may use it."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._lock = threading.RLock()
        self._id: str | None = None
        self._pending_redraw: threading.Timer | None = None
        self._phase = ""
        self._lines: deque[str] = deque(maxlen=LATEST_LINES)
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
                case Output(task, line):
                    self._lines.append(f"{task} | {line}")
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
