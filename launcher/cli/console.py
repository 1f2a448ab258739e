"""The terminal: results on standard output, everything else on standard error."""

import errno
import getpass
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, TextIO

from launcher.display.text import printable
from launcher.errors import SettingsError
from launcher.events import Alert, Output
from launcher.settings.masking import mask

if TYPE_CHECKING:
    from launcher.display.progress import Progress

ERASE_LINE = "\r\x1b[K"


class Console:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.write_error: SettingsError | None = None
        """Why some of the result did not reach a reader that is still there."""
        self._on_terminal = sys.stdout.isatty()
        self._has_result = False
        self._closing_lines: list[str] = []
        self._progress: Progress | None = None

    def progress(self, *, quiet: bool) -> "Progress":
        """Start showing events, and return the listener for them."""
        from launcher.display.progress import Progress

        self._flush_progress()
        self._progress = Progress(quiet=quiet, live=True)
        return self._progress

    def alert(self, text: str) -> None:
        if self._progress:
            self._progress(Alert(text))

    def result(self, document: Any, text: str | None) -> None:
        """Print a command's result. Only the first counts, so that `--json` gives exactly one document."""
        self._flush_progress()
        if self.as_json:
            text = json.dumps(document, indent=2, default=datetime.isoformat)
        if text and not self._has_result:
            self._write(f"{text}\n", flush=True)
        self._has_result = True

    def lines(self, lines: Iterable[str], *, flush: bool) -> None:
        """Print a result that is other programs' text, for as long as it can be written."""
        for line in lines:
            if not self._write(f"{printable(line) if self._on_terminal else line}\n", flush=flush):
                return

    def log(self, lines: Iterable[Output], *, flush: bool) -> None:
        """Print a log. A terminal has its progress bars redrawn in place, and a pipe gets a frame now and then."""
        from launcher.display.progress import Throttle, as_shown

        frames, erase = Throttle(), ""
        for output in lines:
            if self._on_terminal:
                shown = as_shown(output, longest=sys.maxsize)
                text = printable(str(shown))
                width = shutil.get_terminal_size().columns - 1
                text = erase + (text[:width] if shown.is_unfinished else f"{text}\n")
                erase = ERASE_LINE if shown.is_unfinished else ""
            else:
                text = f"{output}\n" if not output.is_unfinished or frames.is_due() else ""
            if not self._write(text, flush=flush):
                return
        self._write("\n" if erase else "", flush=flush)

    def say(self, text: str) -> None:
        self._flush_progress()
        with suppress(OSError):
            print(printable(mask(text)), file=sys.stderr, flush=True)

    def say_last(self, text: str | None) -> None:
        """Print the text after the result and any error, where it cannot be missed."""
        if text:
            self._closing_lines.append(text)

    def confirm(self, question: str) -> bool:
        if not sys.stdin.isatty():
            raise SettingsError("Nothing was changed: there is no terminal to ask on. Add --yes.")
        with suppress(OSError):
            print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def ask_secret(self, prompt: str) -> str | None:
        self._flush_progress()
        with suppress(EOFError):
            return getpass.getpass(prompt) if sys.stdin.isatty() else None
        return None

    def close(self) -> None:
        self._flush_progress()
        self._write("", flush=True)
        if self.write_error:
            self.say(f"Error: {self.write_error}")
        for text in self._closing_lines:
            self.say(text)
        try:
            sys.stderr.flush()
        except OSError:
            _discard(sys.stderr)

    def _write(self, text: str, *, flush: bool) -> bool:
        """Write to standard output, and return whether that worked."""
        try:
            print(text, end="", flush=flush)
        except OSError as error:
            # A reader that has left, such as `head` or a closed terminal, must not change the exit code.
            if not (isinstance(error, BrokenPipeError) or (self._on_terminal and error.errno == errno.EIO)):
                self.write_error = SettingsError(
                    f"Cannot write to standard output: {error.strerror}. What was written there is incomplete.\n"
                    "Make room, or send it elsewhere."
                )
            _discard(sys.stdout)
            return False
        return True

    def _flush_progress(self) -> None:
        if self._progress:
            self._progress.flush()


def prepare_streams() -> None:
    """Open each closed stream on /dev/null, and make the others escape what their encoding lacks."""
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError:  # The next socket or file would get this number, and with it our output.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    for name, mode in {"stdin": "r", "stdout": "w", "stderr": "w"}.items():
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _discard(stream: TextIO) -> None:
    """Send all further output to /dev/null, so that Python does not complain about the stream as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
