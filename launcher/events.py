"""What is reported as it happens. Listeners are called from any thread."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """A step of the launch, sent again as `done` grows."""

    title: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Alert:
    """A note that is shown even with `quiet`."""

    text: str
    repeats: bool = False
    """Whether it is news every time, so that a sweep shows it again for a later cell."""


@dataclass(frozen=True)
class Output:
    task: str
    line: str
    is_unfinished: bool = False
    """Whether it is a frame of a progress bar, which the next one replaces."""

    def __str__(self) -> str:
        return f"{self.task} | {self.line}" if self.task else self.line


Event = Phase | Note | Alert | Output
Listener = Callable[[Event], None]
