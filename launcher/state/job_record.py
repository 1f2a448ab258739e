"""A job's folder on this computer: `runs/<run>/<job>/` with `result.json`, the logs and its supervisor's lock."""

import fcntl
import os
import re
import secrets
import threading
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from launcher.concurrency import poll
from launcher.errors import DamagedFile, RunBusy, SettingsError, TakenOver, command_hint
from launcher.state.home import explained_file_errors, launcher_home, read_document, try_lock, write_document
from launcher.state.result import JobResult, parse_result

JOB_ID = re.compile(r"\d{8}-\d{6}-\w+")
LOCK_FILE = ".supervisor"
"""The supervisor holds an flock on it, and writes its pid there."""
LOCK_WAIT_SECONDS = 2
"""Whoever asks whether the lock is held takes it for a moment."""
_WRITING = threading.RLock()


@dataclass(unsafe_hash=True)
class JobRecord:
    run: str
    job: str
    folder: Path
    _lock: IO[bytes] | None = field(default=None, init=False, compare=False)
    _lock_identity: os.stat_result | None = field(default=None, init=False, compare=False)

    @classmethod
    def new(cls, run: str) -> "JobRecord":
        return cls.named(run, f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")

    @classmethod
    def named(cls, run: str, job: str) -> "JobRecord":
        return cls(run, job, launcher_home() / "runs" / run / job)

    @classmethod
    def find(cls, job: str) -> "JobRecord | None":
        """Return the record of the job with this id, in whatever run."""
        paths = launcher_home().glob(f"runs/*/{job}/result.json") if JOB_ID.fullmatch(job) else iter(())
        return next((cls.named(path.parents[1].name, job) for path in paths), None)

    @classmethod
    def history(cls, run: str, *, strict: bool = False) -> list[tuple["JobRecord", JobResult]]:
        """Return the run's jobs, newest first. Unless `strict`, a record that cannot be read is left out."""
        jobs = []
        for path in launcher_home().glob(f"runs/{run}/*/result.json"):
            record = cls.named(run, path.parent.name)
            with nullcontext() if strict else suppress(SettingsError):
                if result := record.read(strict=True):
                    jobs.append((record, result))
        return sorted(jobs, key=lambda job: job[1].started or "", reverse=True)

    def log_path(self, attempt: int, task: str) -> Path:
        return self.folder / f"attempt-{attempt}" / f"{task}.log"

    def read(self, *, strict: bool = False) -> JobResult | None:
        """Return the job's result. Unless `strict`, a damaged one counts as missing, since its nodes have a copy."""
        path = self.folder / "result.json"
        with nullcontext() if strict else suppress(DamagedFile):
            if document := read_document(path):
                return _parse_stored(path, document)
        return None

    def write(self, result: JobResult) -> None:
        """Store the result, unless a concluded one is stored that knows more."""
        with _WRITING:
            self.check_lock()
            stored = self.read()
            if not (stored and _is_staler(result, stored)):
                write_document(self.folder / "result.json", result.to_dict())

    def read_launch(self) -> dict[str, Any] | None:
        """Return the settings that a later attempt needs, if this computer launched the job and can read them."""
        with suppress(DamagedFile):
            settings = (read_document(self.folder / "launch.json") or {}).get("settings")
            return settings if isinstance(settings, dict) else None
        return None

    def write_launch(self, settings: Mapping[str, Any]) -> None:
        write_document(self.folder / "launch.json", {"settings": settings})

    def request_cancel(self) -> None:
        """Ask a supervisor on this computer to cancel the job, even while it has no nodes."""
        with explained_file_errors():
            (self.folder / ".cancel").touch()

    def is_cancel_requested(self) -> bool:
        return (self.folder / ".cancel").exists()

    def lock(self) -> IO[bytes]:
        """Mark the job as supervised until the returned file is closed or this process ends, or raise RunBusy."""
        if not (lock := poll(lambda: try_lock(self.folder / LOCK_FILE), LOCK_WAIT_SECONDS, None, pause=0.1)):
            raise RunBusy(f"Another launcher on this computer is working on job {self.job}.")
        self._lock, self._lock_identity = lock, os.fstat(lock.fileno())
        with suppress(OSError):  # On a full disk the lock still works.
            lock.truncate(0)
            lock.write(f"{os.getpid()}\n".encode())
        return lock

    def unlock(self) -> None:
        if self._lock:
            self._lock.close()

    def revoke_lock(self) -> None:
        """Take the job from its supervisor, which can then write nothing more. A rename needs no room on the disk."""
        with explained_file_errors(), suppress(FileNotFoundError):
            (self.folder / LOCK_FILE).rename(self.folder / f".revoked-{secrets.token_hex(4)}")

    def check_lock(self) -> None:
        """Raise TakenOver if the lock that was taken through this object has been revoked."""
        own = self._lock_identity
        with suppress(OSError):
            if own and any(os.path.samestat(own, path.stat()) for path in self.folder.glob(".revoked-*")):
                raise TakenOver(
                    f"Another launcher took over job {self.job} while this one was suspended.\n"
                    f"For the rest of the logs and the result: {command_hint('attach', self.run)}"
                )

    def is_supervised(self) -> bool:
        """Return whether a process on this computer holds the lock, even a suspended one."""
        try:
            with (self.folder / LOCK_FILE).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def is_suspended(self) -> bool:
        """Return whether Ctrl-Z or SIGSTOP has stopped the supervisor."""
        import psutil  # It reads /proc as it loads.

        with suppress(psutil.Error, ValueError):
            if pid := self.supervisor_pid():
                return bool(psutil.Process(pid).status() == psutil.STATUS_STOPPED)
        return False

    def supervisor_pid(self) -> int | None:
        with suppress(OSError, ValueError):
            return int((self.folder / LOCK_FILE).read_bytes()) if self.is_supervised() else None
        return None


def run_named(name: str, *, must_be_latest: bool = False) -> str:
    """Return the name, or for a job's id that of its run. What acts on a run's job must not hit a later one."""
    if not (record := JobRecord.find(name)):
        return name
    # A launch that was refused because the run was busy has no attempt.
    began = (other.job for other, result in JobRecord.history(record.run) if result.attempts or other == record)
    if must_be_latest and (latest := next(began, name)) != name:
        raise SettingsError(f"Run {record.run} has had a later job than {name}, {latest}. Name that job, or the run.")
    return record.run


def _parse_stored(path: Path, document: dict[str, Any]) -> JobResult:
    """Parse a result, and check the fields that finding and ending its nodes rely on."""
    try:
        result = parse_result(document)
        names = [text for node in result.nodes for text in (node["id"], node["name"])]
        if not all(isinstance(text, str) for text in (result.status, result.started or "", *names)):
            raise TypeError("a name is not text")
        if not (isinstance(result.attempts, int) and isinstance(result.pending_downloads, dict)):
            raise TypeError("a field has the wrong type")
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile.at(path, error) from error
    return result


def _is_staler(result: JobResult, stored: JobResult) -> bool:
    if stored.status == "running":
        return False
    if stored.status == "succeeded":
        return result.status != "succeeded"
    if result.attempts != stored.attempts:
        return result.attempts < stored.attempts
    # A job that was given up while a node was unreachable may turn out to be running still.
    is_in_doubt = stored.status == "failed" and not all(task.log_complete for task in stored.tasks)
    return result.status == "running" and not is_in_doubt
