"""Where an attempt's ranks are at one moment, as plain data. docs/formats.md describes its JSON."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
STANDARD = re.compile(r".*/lib(?:64)?/python\d[\d.]*t?/(?!site-packages|dist-packages)|<frozen ")


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int

    @property
    def is_users(self) -> bool:
        return not (INSTALLED.match(self.file) or STANDARD.match(self.file))

    @property
    def module(self) -> str:
        """The file's name, with its package if it is an installed one. The rest of a path differs between nodes."""
        return INSTALLED.sub("", self.file) if INSTALLED.match(self.file) else PurePosixPath(self.file).name

    def __str__(self) -> str:
        return f"{self.function} ({self.module}:{self.line})"


@dataclass(frozen=True)
class Thread:
    name: str
    frames: Sequence[Frame]
    """From the innermost outwards."""


@dataclass(frozen=True, kw_only=True)
class Collective:
    """An entry of PyTorch's flight recorder. Each process group numbers its own."""

    group: str
    number: int
    name: str
    sizes: Sequence[Sequence[int]] = ()
    is_p2p: bool = False
    is_open: bool = False


@dataclass(frozen=True, kw_only=True)
class RankStack:
    """One rank, or a task of which no rank was seen."""

    task: str
    name: str
    """The task's name if this is its only rank, and otherwise such as `rank 5 of worker/1`."""
    state: Literal["running", "stopped", "exited", "failed", "no_rank", "unreadable"] = "running"
    problem: str | None = None
    """Why there is no stack."""
    is_server: bool = False
    """Whether it only serves the others, as a parameter server does."""
    rank: int | None = None
    pid: int | None = None
    threads: Sequence[Thread] = ()
    """The main thread comes first."""
    moves: bool = False
    """Whether its stack or its collectives changed while it was watched."""
    collectives: Sequence[Collective] = ()
    cpu_seconds: float = 0
    io_bytes: int = 0
    """These two count from its start, and include its children."""

    @property
    def frames(self) -> Sequence[Frame]:
        return self.threads[0].frames if self.threads else ()

    @property
    def stack(self) -> tuple[str, ...]:
        """The main thread's frames as they are shown and compared."""
        return tuple(map(str, self.frames))

    @property
    def open_collective(self) -> Collective | None:
        return next((collective for collective in self.collectives if collective.is_open), None)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    ranks: Sequence[RankStack]
    is_complete: bool = True
    """Whether every node has answered."""
    cpu_seconds: float = 0
    io_bytes: int = 0
    """These two are of the tasks' processes that belong to no rank, such as a copy to S3."""
    saved_bytes: int = 0
    """The size of the checkpoint folders."""


def place(frames: Sequence[Frame]) -> str:
    """Return the frame that tells the user most: the innermost of their own code, or else of a library."""
    own = [frame for frame in frames if frame.is_users]
    installed = [frame for frame in frames if INSTALLED.match(frame.file)]
    return str(next(iter([*own, *installed, *frames]), "native code"))
