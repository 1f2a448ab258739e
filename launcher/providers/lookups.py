"""What planning asks of the world outside: a cloud's API, this computer's GPUs, the files of an upload."""

from collections.abc import Callable, Hashable

from launcher.concurrency import Once, Value


class Lookups:
    """A launch asks afresh each time. The check of a sweep changes nothing, so it `remembers` answers and errors."""

    def __init__(self, *, remembers: bool) -> None:
        self._remembers = remembers
        self._once = Once()

    def get(self, question: Hashable, ask: Callable[[], Value]) -> Value:
        """Return the answer of `ask`. The `question` must hold all that this depends on."""
        return self._once(question, ask) if self._remembers else ask()


AFRESH = Lookups(remembers=False)
