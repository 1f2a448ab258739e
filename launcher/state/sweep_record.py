"""A sweep's folder on this computer: `sweeps/<name>/` with `sweep.json` and a result for each cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypedDict

from launcher.errors import RunBusy
from launcher.state.home import launcher_home, read_document, try_lock, write_document
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult, parse_result

SWEEP_FILE = "sweep.json"


class BillingNode(TypedDict):
    run: str
    price: float
    counted: float
    """The Unix time up to which the node is counted in the sweep's cost."""


class SweepRun(TypedDict):
    place: dict[str, str]
    """The settings that locate the run."""
    before: list[str]
    """The ids of the nodes that were there before the sweep."""


class EnvDigests(TypedDict):
    of: str
    """The slow digest of all the sweep's values of `env` together."""
    each: list[str]
    """That of each value, as it goes into the cells' keys."""


@dataclass
class SweepRecord:
    folder: Path
    cells: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of the latest command, by key and in order: the settings that set each apart."""
    is_finished: bool = False
    cost: float = 0
    """Since it was last finished or begun afresh. This is what `max_cost` limits."""
    earlier_cost: float = 0
    billing: dict[str, BillingNode] = field(default_factory=dict)
    """By node id."""
    runs: dict[str, SweepRun] = field(default_factory=dict)
    """The runs in which the sweep may have nodes."""
    latest_job: str | None = None
    busy_until: float | None = None
    """While a job runs that would never end by itself, the Unix time at which its nodes power off."""
    missing_output: dict[str, str] = field(default_factory=dict)
    """By job that succeeded: the error about output of it that no later fetch can bring, such as a wrong download."""
    env_digests: EnvDigests | None = None

    @classmethod
    def named(cls, name: str) -> "SweepRecord":
        folder = launcher_home() / "sweeps" / name
        return cls.parse(folder, read_document(folder / SWEEP_FILE) or {})

    @classmethod
    def parse(cls, folder: Path, document: Mapping[str, Any]) -> "SweepRecord":
        return cls(folder, **{name: document[name] for name in cls.__annotations__ if name in document})

    @property
    def total_cost(self) -> float:
        return self.earlier_cost + self.cost

    def write(self) -> None:
        document = {name: getattr(self, name) for name in SweepRecord.__annotations__ if name != "folder"}
        write_document(self.folder / SWEEP_FILE, document)

    def outcome(self, key: str) -> tuple[JobRecord | None, JobResult | None]:
        """Return a cell's job and result. The job's own record is newer; the copy here lets the folder be moved."""
        document = read_document(self.folder / "cells" / f"{key}.json")
        return self._outcome_in(key, document) if document else (None, None)

    def results_so_far(self) -> dict[str, JobResult]:
        """Return the results of those `cells` that are more than planned, by key."""
        paths = {path.name.removesuffix(".json"): path for path in self.folder.glob("cells/*.json")}
        documents = ((key, read_document(paths[key])) for key in self.cells if key in paths)
        return {
            key: self._outcome_in(key, document)[1]
            for key, document in documents
            if document and (document.get("job") or document.get("status") != "planned")
        }

    def _outcome_in(self, key: str, document: dict[str, Any]) -> tuple[JobRecord | None, JobResult]:
        run, job = document.get("run"), document.get("job")
        record = JobRecord(str(run), str(job), self._home / f"runs/{run}/{job}")
        own = record.read() if job and document.get("status") != "skipped" else None
        result, cell = own or parse_result(document), self.cells.get(key, document.get("cell", {}))
        is_same = list(result.cell.items()) == list(cell.items())
        return record if own else None, result if is_same else replace(result, cell=cell)

    @cached_property
    def _home(self) -> Path:
        return self.folder.resolve().parent.parent

    def write_outcome(self, key: str, result: JobResult) -> None:
        write_document(self.folder / "cells" / f"{key}.json", result.to_dict())

    def lock(self) -> IO[bytes]:
        if lock := try_lock(self.folder / ".lock"):
            return lock
        raise RunBusy(f"The sweep {self.folder.name} is running already. Wait for it, or name another with --run.")
