"""A result and a cluster as a notebook shows them. Only chosen settings appear, since others may hold secrets."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.core import dollars, plural
from launcher.records.result import Result
from launcher.reports import markup
from launcher.reports.summaries import still_billing
from launcher.reports.text import duration

NODE_COLUMNS = ("name", "id", "type", "zone", "public_address", "private_address")


def result_tables(result: Result) -> str:
    facts = {
        "images/sec": result.images_per_sec and f"{result.images_per_sec:.2f} for the whole cluster",
        "workload": result.workload,
        "model": result.settings.get("model"),
        "batch per device": result.settings.get("batch_size"),
        "provider": " ".join(filter(None, [result.provider, result.region])),
        "nodes": len(result.nodes) or None,
        "GPUs": result.gpus or None,
        "attempts": result.attempts or None,
        "time": duration(result.seconds) if result.seconds and result.status != "running" else None,
        "cost": f"{dollars(result.cost)} for its instances" if result.cost and result.status != "running" else None,
        "price": f"{dollars(result.hourly_cost)} an hour" if result.hourly_cost else None,
        "logs": Path(result.tasks[0].log).parent.parent.parent if result.tasks else None,
    }
    tasks = [(task.name, task.node, task.exit_code, _rate(task.images_per_sec)) for task in result.tasks]
    return markup.page(
        markup.paragraph(f"Job {result.job} of run {result.run}: {result.status}", markup.BOLD),
        markup.paragraph(str(result.failure or ""), markup.ALERT),
        markup.facts(facts),
        markup.grid(["task", "node", "exit code", "its own images/sec"], tasks),
        markup.paragraph(f"When the job ended:\n{still_billing(result)}" if result.billing_nodes else "", markup.ALERT),
    )


def cluster_tables(settings: dict[str, object], nodes: Sequence[Mapping[str, Any]], jobs: Sequence[Result]) -> str:
    seen = f"{plural(len(nodes), 'node')} when last seen" if nodes else "no nodes known here"
    return markup.page(
        markup.paragraph(f"Cluster: {seen}", markup.BOLD),
        markup.facts(settings),
        markup.grid(NODE_COLUMNS, ([node.get(column) for column in NODE_COLUMNS] for node in nodes)),
        markup.grid(
            ["job", "workload", "model", "status", "images/sec"],
            ((job.job, job.workload, job.settings.get("model"), job.status, _rate(job.images_per_sec)) for job in jobs),
        ),
    )


def _rate(images_per_sec: float | None) -> str | None:
    return None if images_per_sec is None else f"{images_per_sec:.2f}"
