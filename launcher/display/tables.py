"""A result and a cluster as a notebook shows them. Only chosen settings appear, since others may hold secrets."""

from collections.abc import Mapping, Sequence
from typing import Any

from launcher.display import markup
from launcher.display.summaries import result_facts, shown_rate, still_billing
from launcher.state.result import JobResult
from launcher.types import plural
from launcher.workloads.registry import view_of

NODE_COLUMNS = ("name", "id", "type", "zone", "public_address", "private_address")


def result_tables(result: JobResult) -> str:
    tasks = [(task.name, task.node, task.exit_code, shown_rate(result, task.images_per_sec)) for task in result.tasks]
    view = view_of(result)
    header, *rows = view.table() or [[]]
    return markup.page(
        markup.paragraph(f"Job {result.job} of run {result.run}: {result.status}", markup.BOLD),
        markup.paragraph(str(result.failure or ""), markup.ALERT),
        markup.facts(result_facts(result)),
        markup.grid([name.lower() for name in header], rows),
        markup.grid(["task", "node", "exit code", f"its own {view.rate_name}"], tasks),
        markup.paragraph(f"When the job ended:\n{still_billing(result)}" if result.billing_nodes else "", markup.ALERT),
    )


def cluster_tables(settings: dict[str, object], nodes: Sequence[Mapping[str, Any]], jobs: Sequence[JobResult]) -> str:
    seen = f"{plural(len(nodes), 'node')} when last seen" if nodes else "no nodes known here"
    rows = [
        (job.job, job.workload, job.settings.get("model"), job.status, shown_rate(job, job.images_per_sec))
        for job in jobs
    ]
    return markup.page(
        markup.paragraph(f"Cluster: {seen}", markup.BOLD),
        markup.facts(settings),
        markup.grid(NODE_COLUMNS, ([node.get(column) for column in NODE_COLUMNS] for node in nodes)),
        markup.grid(["job", "workload", "model", "status", "images/sec"], rows),
    )
