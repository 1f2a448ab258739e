"""A sweep's folder on this computer: `sweeps/<name>/` with `sweep.json` and a result for each cell."""

import fcntl
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from launcher.errors import RunBusy
from launcher.state.home import explained_file_errors, launcher_home, read_document, write_document
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult, parse_result

SWEEP_FILE = "sweep.json"


@dataclass
class SweepRecord:
    folder: Path
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of the latest command, by key and in order: the settings that set each apart."""
    is_finished: bool = False
    cost: float = 0
    billing: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By node id: its `run`, its `price`, and the time up to which it is `counted` in the cost."""
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those in which the sweep may have nodes: their `place`, and the ids of the nodes that were there `before` it."""
    latest_job: str | None = None
    missing_output: dict[str, str] = field(default_factory=dict)
    """By job that succeeded: the error about output of it that no later fetch can bring, such as a wrong download."""

    @classmethod
    def named(cls, name: str) -> "SweepRecord":
        folder = launcher_home() / "sweeps" / name
        return cls.parse(folder, read_document(folder / SWEEP_FILE) or {})

    @classmethod
    def parse(cls, folder: Path, document: Mapping[str, Any]) -> "SweepRecord":
        return cls(folder, **{name: document[name] for name in cls.__annotations__ if name in document})

    def write(self) -> None:
        write_document(
            self.folder / SWEEP_FILE, {name: value for name, value in vars(self).items() if name != "folder"}
        )

    def outcome(self, key: str) -> tuple[JobRecord | None, JobResult | None]:
        """The job's own record is newer, if it is still there. The copy here lets the folder travel alone."""
        if not (document := read_document(self.folder / "cells" / f"{key}.json")):
            return None, None
        copy = parse_result(document)
        record = JobRecord(
            str(copy.run), str(copy.job), self.folder.resolve().parent.parent / f"runs/{copy.run}/{copy.job}"
        )
        own = record.read() if copy.job and copy.status != "skipped" else None
        return record if own else None, replace(own or copy, cell=self.cells.get(key, copy.cell))

    def outcomes(self) -> Iterator[tuple[JobRecord | None, JobResult]]:
        for record, result in map(self.outcome, self.cells):
            if result:
                yield record, result

    def write_outcome(self, key: str, result: JobResult) -> None:
        write_document(self.folder / "cells" / f"{key}.json", result.to_dict())

    def lock(self) -> IO[bytes]:
        with explained_file_errors():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / ".lock").open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise RunBusy(
                f"The sweep {self.folder.name} is running already. Wait for it, or name another with --run."
            ) from None
        return lock
