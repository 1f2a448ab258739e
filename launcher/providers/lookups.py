"""What planning asks of the world outside: a cloud's API, this computer's GPUs, the files of an upload."""

from collections.abc import Callable, Hashable
from typing import Any

from launcher.concurrency import Value
from launcher.errors import LauncherError


class Lookups:
    """A launch asks afresh each time. The check of a sweep changes nothing, so it `remembers` answers and errors."""

    def __init__(self, *, remembers: bool) -> None:
        self._remembers = remembers
        self._answers: dict[Hashable, Any] = {}
        self._errors: dict[Hashable, LauncherError] = {}

    def get(self, question: Hashable, ask: Callable[[], Value]) -> Value:
        """Return the answer of `ask`. The `question` must hold all that this depends on."""
        if not self._remembers:
            return ask()
        if question not in self._answers:
            if question in self._errors:
                raise self._errors[question].with_traceback(None)
            try:
                self._answers[question] = ask()
            except LauncherError as error:
                self._errors[question] = error
                raise
        answer: Value = self._answers[question]
        return answer


AFRESH = Lookups(remembers=False)
