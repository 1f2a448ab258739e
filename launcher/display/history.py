"""The tables of `history`. Each is a list of rows with its header first, and has no empty column."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from launcher.display.summaries import describe_rate
from launcher.display.text import duration, shorten
from launcher.errors import command_hint
from launcher.jobs.spend import PARTS
from launcher.types import dollars, plural

Row = Mapping[str, Any]
LONGEST_COMMAND = 40
LONGEST_CHANGES = 40


def job_table(jobs: Sequence[Row]) -> list[Sequence[str]]:
    header = ["JOB", "RUN", "DATE", "TIME", "SHAPE", "STATUS", "RATE", "COST", "COMMAND", "CHANGED"]
    return _without_empty_columns(header, list(map(_job_cells, jobs)))


def run_table(runs: Sequence[Row]) -> list[Sequence[str]]:
    parts = [*PARTS, "other"]
    if len(runs) > 1:
        priced = [run for run in runs if run["cost"]]
        total = {
            "run": "all runs",
            "jobs": sum(run["jobs"] for run in runs),
            "cost": sum(run["cost"] for run in priced),
            "costs": {name: sum(run["costs"].get(name, 0) for run in priced) for name in parts},
            "is_estimate": any(run["is_estimate"] for run in priced),
        }
        runs = [*runs, total]
    rows = []
    for run in runs:
        cost = f"{'~' if run['is_estimate'] else ''}{dollars(run['cost'])}" if run["cost"] else ""
        amounts = (dollars(amount) if (amount := run["costs"].get(name)) else "" for name in parts)
        rows.append([run["run"], str(run["jobs"]), cost, *amounts])
    return _without_empty_columns(["RUN", "JOBS", "COST", *map(str.upper, parts)], rows)


def history_notes(jobs: Sequence[Row], runs: Sequence[Row], unreadable: Sequence[str]) -> list[str]:
    notes = [] if runs else ["There are no such jobs on this computer."]
    if any(run["is_estimate"] for run in runs):
        notes.append("~ marks an estimate: this computer did not see when some of the run's nodes stopped.")
    if up := [f"{plural(run['nodes_up'], 'node')} of {run['run']}" for run in runs if run["nodes_up"]]:
        notes.append(f"Still billing when last seen: {', '.join(up)}. To look again: {command_hint('status')}")
    billing = {run["run"] for run in runs if run["nodes_up"]}
    for run in sorted(billing & {job["run"] for job in jobs if job["status"] == "unsupervised"}):
        notes.append(
            f"A job of {run} has lost its launcher and may still be training, so the run may have cost much more. "
            f"To find out: {command_hint('attach', run)}"
        )
    return [*notes, *(f"Left out: {why}" for why in unreadable)]


def _job_cells(job: Row) -> list[str]:
    shape = f"{job['workers'] or 1} x {job['worker_type'] or job['provider']}"
    if job["ps"]:
        shape += f" + {job['ps']} ps"
    return [
        str(job["job"]),
        str(job["run"]),
        f"{datetime.fromisoformat(job['started']).astimezone():%a %Y-%m-%d %H:%M}" if job["started"] else "",
        "" if job["seconds"] is None else duration(job["seconds"]),
        shape,
        f"{job['status']} ({job['failure']})" if job["failure"] else str(job["status"]),
        describe_rate(job["throughput"], job["unit"], job["metric_scope"]) if job["throughput"] else "",
        dollars(job["cost"]) if job["cost"] else "",
        shorten(job["command"] or " ".join(filter(None, [job["workload"], job["model"]])), LONGEST_COMMAND),
        shorten(", ".join(job["changed"]), LONGEST_CHANGES),
    ]


def _without_empty_columns(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    kept = [index for index in range(len(header)) if any(row[index] for row in rows)]
    return [[row[index] or "-" for index in kept] for row in (header, *rows)] if rows else []
