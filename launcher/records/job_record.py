"""A job's folder on this computer: `runs/<run>/<job>/` with `result.json` and the logs."""

import fcntl
import secrets
from collections.abc import Set
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from typing import IO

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
    def latest(cls, run: str, *, on: Set[str] | None = None, or_starting: bool = False) -> "JobRecord | None":
        """The run's newest job that got as far as starting tasks, `on` some of these node ids if given.

        With `or_starting`, a job that is still on its way there counts too.
        """
        jobs = {}
        for path in launcher_home().glob(f"runs/{run}/*/result.json"):
            record = cls.named(run, path.parent.name)
            result = record.read()
            if not result or (on is not None and on.isdisjoint(node["id"] for node in result.nodes)):
                continue
            if result.tasks or (or_starting and record.is_supervised()):
                jobs[result.started or ""] = record
        return jobs[max(jobs)] if jobs else None

    def log_path(self, attempt: int, task: str) -> Path:
        return self.folder / f"attempt-{attempt}" / f"{task}.log"

    def read(self) -> Result | None:
        document = read_document(self.folder / "result.json")
        return parse_result(document) if document else None

    def write(self, result: Result) -> None:
        write_document(self.folder / "result.json", result.to_dict())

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

    def lacks_output(self) -> bool:
        """Whether nodes may hold output that nobody is fetching."""
        return not self.is_supervised() and bool((result := self.read()) and not result.logs_complete)
