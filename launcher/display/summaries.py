"""A job's result, and lists of runs and nodes, as text."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from launcher.display.text import duration, printable, table
from launcher.errors import command_hint
from launcher.planning.plans import Plan
from launcher.providers.registry import PROVIDERS
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult, RunStatus, TaskResult, rate_name
from launcher.types import Node, dollars, plural
from launcher.workloads.command import first_words

MOST_DOWNLOADS_LISTED = 8


def shown_rate(result: JobResult, rate: float | None) -> str | None:
    """A command's is not rounded: in its unit, all of it may lie beyond two decimals."""
    if rate is None:
        return None
    return str(rate) if result.settings.get("command") else f"{rate:.2f}"


def result_facts(result: JobResult) -> dict[str, str]:
    """Those that are known, by label. The terminal and notebooks show the same."""
    settings, rate, facts = result.settings, shown_rate(result, result.images_per_sec), {}
    if command := settings.get("command"):
        facts["workload"] = f"command, {first_words(command)}"
    elif "protocol" in settings:
        source = settings["images"] or "synthetic input"
        facts["workload"] = (
            f"{result.workload} at {settings['url'] or result.provider}, over {settings['protocol']}, {source}"
        )
    elif "batch_size" in settings:
        facts["workload"] = f"{result.workload}, {settings['model']}, batch {settings['batch_size']} per device"
    if "num_ps" in settings:
        nodes = f"{plural(settings['num_workers'], 'worker')} + {settings['num_ps']} ps"
        facts["cluster"] = f"{nodes} on {result.provider}, {plural(result.gpus, 'GPU') if result.gpus else 'CPU'}"
    if machine := result.tasks and result.hardware.get(result.tasks[0].node):
        facts["hardware"] = describe_machine(machine)
    if rate and not result.measurements:
        whose = f" for all {settings['copies']} copies together" if result.copies else " for the whole cluster"
        facts[rate_name(result)] = f"{rate}, worker/0's last match" if command else f"{rate}{whose}"
    if result.copies:
        facts.update(_copies_facts(result.copies))
    if result.findings:
        facts["findings"] = "\n".join(each.message for each in result.findings)
    facts["attempts"] = str(result.attempts)
    if result.status != "running":
        facts["time"] = duration(result.seconds or 0)
        if result.cost and result.hourly_cost:
            facts["cost"] = f"{dollars(result.cost)} for its instances, at {dollars(result.hourly_cost)} an hour"
    if result.tasks:
        facts["logs"] = str(Path(result.tasks[0].log).parent.parent.parent)
    if result.measurements:
        facts["tables"] = f"{facts['logs']}/*.csv; each *_Throughput.csv holds seconds per image"
    if downloads := result.downloads[:MOST_DOWNLOADS_LISTED]:
        more = len(result.downloads) - len(downloads)
        facts["downloaded"] = "\n".join([*downloads, *[f"... and {more} more"] * bool(more)])
    if result.output:
        facts["output"] = result.output
    return facts


def describe_machine(hardware: Mapping[str, Any]) -> str:
    if gpus := Counter(gpu["name"] or "GPU" for gpu in hardware.get("gpus", [])):
        return " + ".join(f"{count} x {name}" for name, count in gpus.items())
    return f"{plural(hardware['cores'], 'core')} of {hardware['cpu']}" if "cpu" in hardware else "not known"


def _copies_facts(copies: Mapping[str, Any]) -> dict[str, str]:
    scores, overlap = copies["scores"], "not known without telemetry"
    if copies["overlap_seconds"] is not None:
        overlap = f"{copies['overlap_seconds']:.1f} s, of the {copies['longest_seconds']:.1f} s that the slowest took"
    spread = f"{min(scores):.2f} to {max(scores):.2f}, standard deviation {copies['stdev']:.2f}"
    return {"spread": spread, "overlap": overlap}


def summarise_result(result: JobResult) -> str:
    rows = []
    for label, fact in result_facts(result).items():
        rows += [[label * (not number), line] for number, line in enumerate(fact.splitlines())]
        if label == rate_name(result):
            rows += [[f"  {task.name}", _score(result, task)] for task in result.tasks if task.images_per_sec]
    parts = [f"Job {result.job} of run {result.run}: {result.status}\n{table(rows, '  ')}"]
    return printable("\n\n".join(parts + [table(measurement_rows(result), "  ")] * bool(result.measurements)))


def measurement_rows(result: JobResult) -> list[list[str]]:
    """With their header. Latencies are of a whole batch."""
    percentiles = ("p50", "p90", "p95", "p99")
    rows = [
        [
            "MODEL",
            "ON",
            "BATCH",
            "REQUESTS",
            "CONCURRENCY",
            "IMAGES/SEC",
            *(f"{each.upper()} MS" for each in percentiles),
        ]
    ]
    for each in result.measurements:
        cells = [each[name] or "-" for name in ("model", "runs_on", "batch_size", "requests_per_batch", "concurrency")]
        figures = [each["images_per_sec"], *(each[f"{name}_ms"] for name in percentiles)]
        rows.append([*map(str, cells), *(f"{figure:.2f}" for figure in figures)])
    return rows


def _score(result: JobResult, task: TaskResult) -> str:
    gpus = result.hardware.get(task.node, {}).get("gpus", []) if result.copies else []
    return " on ".join([str(task.images_per_sec), *filter(None, [", ".join(map(describe_gpu, gpus))])])


def describe_gpu(gpu: Mapping[str, Any]) -> str:
    return f"{gpu['name'] or 'GPU'} ({gpu.get('uuid') or gpu['number']})"


def describe_outcome(result: JobResult) -> str:
    if result.images_per_sec:
        return f"{shown_rate(result, result.images_per_sec)} {rate_name(result)}"
    if result.measurements and not result.failure:
        return plural(len(result.measurements), "measurement")
    if result.failure:
        return f"skipped. {result.failure.message}" if result.status == "skipped" else f"failed ({result.failure.kind})"
    return result.status


def still_billing(result: JobResult) -> str | None:
    """What the user must know on leaving: what still costs money, and how to end it."""
    run = str(result.run)
    end = f"To end the run: {command_hint('terminate', f'--run={run}')}"
    if result.status == "running" and result.tasks:
        return f"The job goes on. For its logs and result: {command_hint('attach', run)}\n{end}"
    if not result.billing_nodes:
        return None
    where = f" in {result.region}" if result.region else ""
    return f"Still running and billing{where}: {plural(result.billing_nodes, 'node')} of run {run}.\n{end}"


def summarise_plan(plan: Plan) -> str:
    lines = ["All checks passed. Nothing was changed."]
    if plan.reused:
        lines += ["", "Would reuse:", list_nodes(plan.reused, with_run=False)]
    for request in plan.requests:
        shown = _without_scripts(request)
        lines += ["", "Would request:", *(f"  {key}: {json.dumps(value)}" for key, value in shown.items())]
    lines += ["", f"Would run {plan.workload.summary}", *(f"  {task}: {line}" for task, line in plan.commands.items())]
    return printable("\n".join(lines))


def _without_scripts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_scripts(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_without_scripts, value))
    return "<the idle switch; --json shows it>" if isinstance(value, str) and "\n" in value else value


def summarise_run(status: RunStatus) -> str:
    place = f"{status.provider} {status.region or ''}".strip()
    cost = f", {dollars(status.hourly_cost)} an hour" if status.hourly_cost else ""
    lines = [f"Run {status.run} ({place}, owner {status.owner}): {plural(len(status.nodes), 'node')}{cost}"]
    attach = command_hint("attach", status.run)
    job, tagged = status.job, max((node.job or "" for node in status.nodes), default="")
    is_known_here = os.access(JobRecord.named(status.run, tagged).folder, os.F_OK)
    if tagged and not is_known_here and not (job and str(job.job) > tagged):
        lines.append(f"  Job {tagged}: launched from another computer. For its logs and result: {attach}")
    elif job:
        state: str = job.status
        if job.status == "running" and not status.supervised:
            why = "is suspended" if JobRecord.named(status.run, str(job.job)).is_suspended() else "has gone"
            state = f"its launcher {why}, so nothing here is fetching its logs or retrying it. To go on: {attach}"
        elif job.images_per_sec:
            state += f", {shown_rate(job, job.images_per_sec)} {rate_name(job)}"
        elif job.failure:
            state += f" ({job.failure.kind})"
        lines.append(f"  Job {job.job}: {state}")
    if status.nodes:
        lines.append(list_nodes(status.nodes, with_run=False))
    region = [f"--region={status.region}"] if "region" in PROVIDERS[status.provider].located_by else []
    end = command_hint("terminate", f"--run={status.run}", *region)
    if stopped := sum(node.asleep for node in status.nodes):
        lines.append(f"  The disks of {plural(stopped, 'stopped node')} still bill. To end the run: {end}")
    if status.leftovers:
        lines.append(f"  Left over, at no cost: {', '.join(status.leftovers)}. To remove: {end}")
    return printable("\n".join(lines))


def list_nodes(nodes: Sequence[Node], *, with_run: bool = True) -> str:
    now = datetime.now(timezone.utc)
    rows = [["RUN", "OWNER", "NODE", "ID", "TYPE", "STATE", "ZONE", "ADDRESS", "AGE"]]
    for node in nodes:
        address = node.public_address or node.private_address
        cells = [node.run, node.owner, node.name, node.id, node.type, node.state, node.zone, address]
        rows.append([*(cell or "-" for cell in cells), duration((now - node.launched).total_seconds())])
    return printable(table([row[0 if with_run else 2 :] for row in rows], "  "))
