"""Worker 0's files: one checkpoint that is replaced as training goes on, and the finished weights."""

import hashlib
import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from .errors import BadCheckpoint

FILE_NAME = "checkpoint.npz"


class Snapshot(NamedTuple):
    step: int
    """Timed steps done, in all attempts."""
    vectors: Any
    """The weights, then the optimizer's slots."""
    updates: float
    device_state: Any


class Checkpoints:
    def __init__(self, flags: Namespace, layout: str) -> None:
        """`layout` describes the model's variables."""
        self._flags = flags
        self._path = Path(flags.train_dir).expanduser() / FILE_NAME
        digest = hashlib.sha256(layout.encode()).hexdigest()[:8]
        self._kind = f"{flags.optimizer} in {flags.precision} on a model with layout {digest}"
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self.start_clock(0)

    def read(self) -> Snapshot | None:
        advice = "Remove it, or choose another --train_dir."
        try:
            with np.load(self._path) as file:
                kind = str(file["kind"])
                found = Snapshot(int(file["step"]), file["vectors"], float(file["updates"]), file["device_state"])
        except FileNotFoundError:
            return None
        except (OSError, EOFError, ValueError, KeyError, BadZipFile) as error:
            raise BadCheckpoint(f"{self._path} cannot be read. {advice} ({error})") from error
        if kind != self._kind:
            raise BadCheckpoint(f"{self._path} is of {kind}, not of {self._kind}. {advice}")
        if found.step >= self._flags.num_batches:
            raise BadCheckpoint(f"{self._path} is at step {found.step}, so --num_batches leaves none to time. {advice}")
        return found

    def start_clock(self, step: int) -> None:
        self._saved_step, self._saved_at = step, time.monotonic()

    def is_due(self, step: int) -> bool:
        steps, seconds = self._flags.save_model_steps, self._flags.save_model_secs
        if not self._saved_step < step < self._flags.num_batches:  # After the last, a retry would have nothing to time.
            return False
        if steps and step // steps > self._saved_step // steps:
            return True
        return 0 < seconds <= time.monotonic() - self._saved_at and (not self._writing or self._writing.done())

    def save(self, step: int, freeze: Callable[[int], Callable[[], Snapshot]]) -> None:
        self.wait()
        self.start_clock(step)
        self._writing = self._writer.submit(self._write, freeze(step))

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def _write(self, fetch: Callable[[], Snapshot]) -> None:
        snapshot = fetch()
        try:
            with replacing(self._path) as partial:
                np.savez(partial, kind=self._kind, **snapshot._asdict())
        except OSError as error:  # The measurement is still good.
            print(f"Warning: step {snapshot.step} was not saved to {self._path}: {error}\n", end="")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which then replaces `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
