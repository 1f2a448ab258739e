"""A report's entry, which is one measurement from a job, a log or a table."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from launcher.settings.masking import mask, mask_all
from launcher.state.home import FORMAT
from launcher.types import Failure, Finding


@dataclass(frozen=True, kw_only=True, slots=True)
class ReportEntry:
    """docs/reports.md describes the fields. What is not known is None."""

    path: str
    source: str
    status: str
    images_per_sec: float | None = None
    uncertainty: float | None = None
    failure: Failure | None = None
    workload: str | None = None
    model: str | None = None
    batch_size: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    mode: str | None = None
    data: str | None = None
    distortions: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    system: str | None = None
    tensorflow: str | None = None
    revision: str | None = None
    variable_update: str | None = None
    devices: int | None = None
    workers: int | None = None
    ps: int | None = None
    ps_type: str | None = None
    task_index: int | None = None
    hourly_cost: float | None = None
    cost: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p95_ms: float | None = None
    p99_ms: float | None = None
    gpus: list[dict[str, Any]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        document = {name: getattr(self, name) for name in FIELDS}  # asdict is ten times slower.
        failure = self.failure and {**asdict(self.failure), "lines": list(self.failure.lines)}
        return {"format": FORMAT, **document, "failure": failure, "findings": list(map(asdict, self.findings))}

    @classmethod
    def from_dict(cls, document: dict[str, Any]) -> "ReportEntry":
        values = {name: document[name] for name in FIELDS if name in document}
        values["options"] = mask_all(document.get("options", {}))
        values["findings"] = [Finding(item["kind"], item["subject"], item["message"]) for item in document["findings"]]
        if failure := document.get("failure"):
            lines = tuple(map(mask, failure["lines"]))
            values["failure"] = Failure(failure["kind"], failure["task"], mask(failure["message"]), lines)
        return cls(**values)


FIELDS = [declared.name for declared in fields(ReportEntry)]
