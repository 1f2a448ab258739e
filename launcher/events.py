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


Event = Phase | Note | Alert | Output
Listener = Callable[[Event], None]
