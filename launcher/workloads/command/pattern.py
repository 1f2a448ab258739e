"""The user's `metric`, as a pattern that cannot hang the launcher."""

import atexit
import inspect
import marshal
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

from launcher.errors import SettingsError
from launcher.workloads.command import search_process

SPARE_SECONDS = 3
SECONDS_PER_MEGABYTE = 1
"""A pattern that needs more CPU time than these two allow is given up."""
LEADING_RUN = re.compile(r"^(\((?:\?P<\w+>|\?:)?)?(\\[SDWsdw]|\.|\[[^\[\]]+(?<!\\)\])(?=[+*])")


class Pattern:
    """One for all the tasks of a job, so that it is given up only once."""

    def __init__(self, text: str) -> None:
        try:
            re.compile(text)
        except (re.error, OverflowError, RecursionError) as error:
            raise SettingsError(f"metric is not a regular expression: {error}.") from error
        # `(\S+) it/s` is tried from each character of a long word, although only the first can start the first match.
        self._text = LEADING_RUN.sub(r"\1(?<!\2)\2", text)
        self._seconds_left: float = SPARE_SECONDS
        self.skipped_lines = 0

    @property
    def is_given_up(self) -> bool:
        return self._seconds_left <= 0

    def search(self, text: str) -> list[tuple[int, str, str | None]]:
        """Return each match in the lines as its line's index, the text of its rate, and that of its group `step`."""
        with _SEARCHER.lock:
            if self.is_given_up:
                return []
            seconds = min(self._seconds_left, SPARE_SECONDS) + SECONDS_PER_MEGABYTE * len(text) / 1e6
            matches, skipped, self._seconds_left = _SEARCHER.call(self._text, text, seconds)
            self.skipped_lines += skipped
            return list(matches)


class _Searcher:
    """The one search process, which is started when it is first needed."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def call(self, *arguments: Any) -> Any:
        try:
            return self._exchange(marshal.dumps(arguments))
        except (OSError, ValueError, EOFError):  # Something has killed the process, perhaps long ago.
            return self._exchange(marshal.dumps(arguments))

    def _exchange(self, request: bytes) -> Any:
        if not self._process:
            command = [sys.executable, "-I", "-S", "-c", inspect.getsource(search_process)]
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, cwd="/", start_new_session=True, **pipes)
        requests, answers = self._process.stdin, self._process.stdout
        assert requests and answers
        try:
            requests.write(b"%d\n%b" % (len(request), request))
            requests.flush()
            return marshal.loads(answers.read(int(answers.readline())))
        except BaseException:  # Or the next request would get this one's answer.
            self._stop()
            raise

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_SEARCHER = _Searcher()
