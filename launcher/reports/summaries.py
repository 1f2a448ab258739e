"""A job's result, and lists of runs and nodes, as text."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path

from launcher.core import Node, plural
from launcher.records.result import Result, RunStatus
from launcher.reports.text import duration, printable, table


def summarise_result(result: Result) -> str:
    settings = result.settings
    devices = plural(result.gpus, "GPU") if result.gpus else "CPU"
    cluster = f"{plural(settings['num_workers'], 'worker')} + {settings['num_ps']} ps on {result.provider}, {devices}"
    rows = [
        ["workload", f"{result.workload}, {settings['model']}, batch {settings['batch_size']} per device"],
        ["cluster", cluster],
    ]
    if result.images_per_sec is not None:
        rows.append(["images/sec", f"{result.images_per_sec:.2f} for the whole cluster"])
    rows += [[f"  {task.name}", f"{task.images_per_sec:.1f}"] for task in result.tasks if task.images_per_sec]
    rows += [["attempts", str(result.attempts)], ["time", duration(result.seconds or 0)]]
    if result.tasks:
        rows.append(["logs", str(Path(result.tasks[0].log).parents[2])])
    return printable(f"Job {result.job} of run {result.run}: {result.status}\n{table(rows, '  ')}")


def summarise_run(status: RunStatus) -> str:
    place = f"{status.provider} {status.region or ''}".strip()
    lines = [f"Run {status.run} ({place}, owner {status.owner}): {plural(len(status.nodes), 'node')}"]
    if job := status.job:
        state: str = job.status
        if job.status == "running" and not status.supervised:
            state = "its launcher has gone, so nothing is fetching its logs or retrying it"
        elif job.images_per_sec:
            state += f", {job.images_per_sec:.2f} images/sec"
        elif job.failure:
            state += f" ({job.failure.kind})"
        lines.append(f"  Job {job.job}: {state}")
    return printable("\n".join([*lines, list_nodes(status.nodes, with_run=False)]))


def list_nodes(nodes: Sequence[Node], *, with_run: bool = True) -> str:
    now = datetime.now(timezone.utc)
    rows = [["RUN", "OWNER", "NODE", "ID", "TYPE", "STATE", "ZONE", "ADDRESS", "AGE"]]
    for node in nodes:
        address = node.public_address or node.private_address
        cells = [node.run, node.owner, node.name, node.id, node.type, node.state, node.zone, address]
        rows.append([*(cell or "-" for cell in cells), duration((now - node.launched).total_seconds())])
    return printable(table([row[0 if with_run else 2 :] for row in rows], "  "))
