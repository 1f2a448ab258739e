"""The terminal: results on standard output, everything else on standard error."""

import getpass
import json
import os
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any

from launcher.errors import SettingsError
from launcher.reports.progress import Progress
from launcher.reports.text import printable


class Console:
    def __init__(self, *, as_json: bool) -> None:
        self.as_json = as_json
        self.last_word: str | None = None
        """Printed after all else, where it cannot be missed."""
        self._has_result = False
        self._progress: Progress | None = None

    def progress(self, *, quiet: bool) -> Progress:
        self._flush_progress()
        self._progress = Progress(quiet=quiet, live=True)
        return self._progress

    def result(self, document: Any, text: str | None) -> None:
        """Print a command's result. Only the first counts, so that `--json` gives exactly one document."""
        self._flush_progress()
        if self.as_json:
            text = json.dumps(document, indent=2, default=datetime.isoformat)
        if text and not self._has_result:
            with suppress(OSError):  # A reader that has left must not change the exit code.
                print(text, flush=True)
        self._has_result = True

    def say(self, text: str) -> None:
        self._flush_progress()
        with suppress(OSError):
            print(printable(text), file=sys.stderr, flush=True)

    def confirm(self, question: str) -> bool:
        if not _can_ask():
            raise SettingsError("Nothing was changed: there is no terminal to ask on. Add --yes.")
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def ask_secret(self, prompt: str) -> str | None:
        self._flush_progress()
        with suppress(EOFError):
            return getpass.getpass(prompt) if _can_ask() else None
        return None

    def close(self) -> None:
        self._flush_progress()
        if self.last_word:
            self.say(self.last_word)
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Or Python would complain about the closed pipe as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

    def _flush_progress(self) -> None:
        if self._progress:
            self._progress.flush()


def _can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())
