"""A job's folder on this computer: `runs/<run>/<job>/` with `result.json` and the logs."""

import fcntl
import secrets
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

from launcher.errors import SettingsError
from launcher.records.home import explained_file_errors, launcher_home, read_document, write_document
from launcher.records.result import Result, parse_result


@dataclass(frozen=True)
class JobRecord:
    run: str
    job: str
    folder: Path

    @classmethod
    def new(cls, run: str) -> "JobRecord":
        return cls.named(run, f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}")

    @classmethod
    def named(cls, run: str, job: str) -> "JobRecord":
        return cls(run, job, launcher_home() / "runs" / run / job)

    @classmethod
    def history(cls, run: str, *, strict: bool = False) -> list[tuple["JobRecord", Result]]:
        """The run's jobs, newest first. Unless `strict`, a record that cannot be read blocks no launch or teardown."""
        jobs = []
        for path in launcher_home().glob(f"runs/{run}/*/result.json"):
            record = cls.named(run, path.parent.name)
            with nullcontext() if strict else suppress(SettingsError):
                if result := record.read():
                    jobs.append((record, result))
        return sorted(jobs, key=lambda job: job[1].started or "", reverse=True)

    def log_path(self, attempt: int, task: str) -> Path:
        return self.folder / f"attempt-{attempt}" / f"{task}.log"

    def read(self) -> Result | None:
        document = read_document(self.folder / "result.json")
        return parse_result(document) if document else None

    def write(self, result: Result) -> None:
        write_document(self.folder / "result.json", result.to_dict())

    def read_launch(self) -> dict[str, Any] | None:
        """The settings that a later attempt needs, if this computer launched the job."""
        document = read_document(self.folder / "launch.json")
        return document["settings"] if document else None

    def write_launch(self, settings: Mapping[str, Any]) -> None:
        write_document(self.folder / "launch.json", {"settings": settings})

    def request_cancel(self) -> None:
        """Reaches a supervisor on this computer even while its job has no nodes."""
        with explained_file_errors():
            (self.folder / ".cancel").touch()

    def is_cancel_requested(self) -> bool:
        return (self.folder / ".cancel").exists()

    def lock(self) -> IO[bytes]:
        """Mark the job as supervised until the returned file is closed or this process ends."""
        with explained_file_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".supervisor").open("wb")
            fcntl.flock(lock, fcntl.LOCK_EX)
        return lock

    def is_supervised(self) -> bool:
        try:
            with (self.folder / ".supervisor").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False
