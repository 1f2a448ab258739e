"""The lock that marks a job as supervised by a process on this computer."""

import fcntl
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import IO

from launcher.concurrency import poll
from launcher.errors import RunBusy
from launcher.state.home import explained_file_errors, make_folder

WAIT_SECONDS = 2
"""Whoever asks whether the lock is held takes it for a moment."""


class JobLock:
    """An flock on a file that names its holder's pid. It is free once it is closed or that process ends."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / ".supervisor"
        self._file: IO[bytes] | None = None
        self._identity: os.stat_result | None = None

    def __enter__(self) -> "JobLock":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def acquire(self) -> None:
        """Take the lock, or raise RunBusy."""
        with explained_file_errors():
            make_folder(self._path.parent)
            if not poll(self._try_acquire, WAIT_SECONDS, None, pause=0.1):
                raise RunBusy(f"Another launcher on this computer is working on job {self._path.parent.name}.")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def is_held(self) -> bool:
        try:
            with self._path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def holder(self) -> int | None:
        """Return the pid of the process that holds the lock, if it is held and that is known."""
        with suppress(OSError, ValueError):
            return int(self._path.read_bytes()) if self.is_held() else None
        return None

    def is_suspended(self) -> bool:
        """Return whether Ctrl-Z or SIGSTOP has stopped the holder."""
        import psutil  # It reads /proc as it loads.

        with suppress(psutil.Error, ValueError):
            if pid := self.holder():
                return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        return False

    def revoke(self) -> None:
        """Free the lock without its holder's help. A rename needs no room on the disk."""
        with explained_file_errors(), suppress(FileNotFoundError):
            self._path.rename(self._path.with_name(f".revoked-{secrets.token_hex(4)}"))

    def was_revoked(self) -> bool:
        """Return whether the lock that this object acquired was taken from it."""
        with suppress(OSError):
            if identity := self._identity:
                return any(os.path.samestat(identity, path.stat()) for path in self._path.parent.glob(".revoked-*"))
        return False

    def _try_acquire(self) -> bool:
        file = self._path.open("ab", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return False
        self._file, self._identity = file, os.fstat(file.fileno())
        with suppress(OSError):  # On a full disk the lock still works.
            file.truncate(0)
            file.write(f"{os.getpid()}\n".encode())
        return True
