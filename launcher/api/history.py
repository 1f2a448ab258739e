"""`history`: the jobs that this computer knows, and what they and their runs cost. It calls no provider."""

import os
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import date, datetime, timedelta, timezone
from typing import Any

from launcher.display import markup
from launcher.display.history import history_notes, job_table, run_table
from launcher.display.text import printable, table
from launcher.errors import DamagedFile, SettingsError, command_hint
from launcher.jobs.cost import metered
from launcher.jobs.spend import Document, job_end, job_start, spend_of
from launcher.settings.groups import RUN_NAME
from launcher.settings.masking import mask
from launcher.settings.sources import did_you_mean
from launcher.state.home import launcher_home, read_document
from launcher.state.identity import differences, first_worker, identity_of
from launcher.state.job_record import JobRecord
from launcher.state.ledger import Span, all_spans
from launcher.state.result import migrated, parse_result

COPIED = (
    *("job", "run", "started", "seconds", "status", "attempts", "workload", "provider", "gpus"),
    *("throughput", "unit", "images_per_sec", "metric_scope", "hourly_cost", "cost"),
)
SECONDS_IN = {"h": 3600, "d": 86400, "w": 7 * 86400}


@dataclass(frozen=True, repr=False)
class History:
    """Past jobs, oldest first, and the totals of their runs. Iterating gives the jobs."""

    jobs: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    unreadable: list[str]
    """Why records were left out."""

    def to_dict(self) -> dict[str, Any]:
        """Return what `history --json` prints."""
        return {"jobs": self.jobs, "runs": self.runs, "unreadable": self.unreadable}

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.jobs)

    def __len__(self) -> int:
        return len(self.jobs)

    def __repr__(self) -> str:
        tables = [table(job_table(self.jobs)), table(run_table(self.runs))]
        return printable("\n\n".join(filter(None, [*tables, "\n".join(self._notes())])))

    def _repr_html_(self) -> str:
        grids = [markup.grid(rows[0], rows[1:]) for rows in (job_table(self.jobs), run_table(self.runs)) if rows]
        return markup.page(*grids, *map(markup.paragraph, self._notes()))

    def _notes(self) -> list[str]:
        return history_notes(self.jobs, self.runs, self.unreadable)


def history(run: str | None = None, *, since: str | date | None = None) -> History:
    """Return the jobs of one run or of all, or the job with that id. `since` is a date, a time, or such as "7d"."""
    start = _parse_since(since) if since else 0
    only = JobRecord.find(run) if run else None
    found = History([], [], [])
    for name in _run_names(only.run if only else run):
        jobs = sorted(_read_jobs(name, found.unreadable), key=job_start)
        spans = all_spans(name)
        recent = [(job, row) for job, row in _rows(jobs) if _may_have_run_since(start, job, spans)]
        found.jobs.extend(row for _, row in recent if not only or row["job"] == only.job)
        jobs = [job for job, _ in recent]
        # A job that was running at that time counts whole, and so does its nodes' time.
        spend = spend_of(spans, jobs, since=min([start, *map(job_start, jobs[:1])]))
        if jobs or spend.cost:
            found.runs.append({"run": name, "jobs": len(jobs), **asdict(spend)})
    found.jobs.sort(key=lambda row: row["started"] or "")
    return found


def _may_have_run_since(start: float, job: Document, spans: list[Span]) -> bool:
    """A job whose launcher has gone may run for as long as its nodes are up."""
    ids = {node["id"] for node in job["nodes"]} if job["status"] == "unsupervised" else ()
    return job_end(job) >= start or bool(
        ids and any(span.node in ids and (span.gone or start) >= start for span in spans)
    )


def _run_names(run: str | None) -> list[str]:
    names = sorted(path.name for path in launcher_home().glob("runs/*/") if re.match(RUN_NAME, path.name))
    if run and run not in names:
        raise SettingsError(
            f"This computer knows no run or job {run}.{did_you_mean(run, names)} To list all: {command_hint('history')}"
        )
    return [run] if run else names


def _read_jobs(run: str, unreadable: list[str]) -> Iterator[Document]:
    """Yield the documents as they are stored. Making a Result of each would take several times as long."""
    folder = launcher_home() / "runs" / run
    for name in os.listdir(folder) if os.access(folder, os.R_OK) and folder.is_dir() else []:  # noqa: PTH208
        path = folder / name / "result.json"
        try:
            if document := read_document(path):
                job = migrated(document)
                if job["status"] == "running":
                    job = _up_to_date(JobRecord(run, name, path.parent), job)
                yield _essentials(job)
        except SettingsError as error:
            unreadable.append(str(error))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            unreadable.append(str(DamagedFile.at(path, error)))


def _up_to_date(record: JobRecord, job: dict[str, Any]) -> dict[str, Any]:
    if not record.is_supervised():
        return {**job, "status": "unsupervised"}
    return vars(metered(parse_result(job), datetime.now(timezone.utc)))


def _essentials(job: Document) -> Document:
    """Return the job's row, with what is needed for the totals and for comparing it. It raises if they are damaged."""
    settings, failure = job.get("settings", {}), job.get("failure")
    row: dict[str, Any] = {name: job.get(name) for name in COPIED}
    row["command"] = settings.get("command") and mask(settings["command"])
    row["model"] = settings.get("model")
    row["workers"], row["ps"] = settings.get("num_workers"), settings.get("num_ps")
    row["worker_type"] = first_worker(job).get("type")
    row["failure"] = failure["kind"] if isinstance(failure, dict) else None
    row["costs"] = {name: float(cost) for name, cost in job.get("costs", {}).items()}
    row.update({name: float(row[name]) for name in ("seconds", "throughput", "cost") if row[name] is not None})
    job_start(row)
    return {**row, "nodes": [{"id": node["id"]} for node in job.get("nodes", ())], "identity": identity_of(job)}


def _rows(jobs: list[Document]) -> Iterator[tuple[Document, dict[str, Any]]]:
    """Yield each job with its row, which names what has changed since the run's last job that began an attempt."""
    before = None
    for job in jobs:
        row = {name: value for name, value in job.items() if name not in ("nodes", "identity")}
        row["changed"] = list(differences(before, job["identity"])) if before and job["attempts"] else []
        if job["attempts"]:
            before = job["identity"]
        yield job, row


def _parse_since(since: str | date) -> float:
    """Return a Unix time. A date or a time without a zone is this computer's."""
    text = str(since).strip().lower()
    if age := re.fullmatch(r"(\d{1,4}) ?([hdw])", text):
        return datetime.now().timestamp() - int(age[1]) * SECONDS_IN[age[2]]
    if text in ("today", "yesterday"):
        text = str(date.today() - timedelta(days=text == "yesterday"))
    try:
        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError) as error:
        forms = "2026-12-24, 2026-12-24T18:00, today, yesterday, 12h, 7d or 2w"
        raise SettingsError(f"since cannot be {since!r}. Write it as {forms}.") from error
