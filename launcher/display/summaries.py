"""Results, plans and nodes as text and as HTML. Only chosen settings appear, since others may hold secrets."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from itertools import zip_longest
from pathlib import Path
from typing import Any

from launcher.display import markup
from launcher.display.text import duration, printable, table
from launcher.errors import command_hint
from launcher.planning.plans import Plan
from launcher.state.result import JobResult, TaskResult
from launcher.telemetry.fabric import NO_EFA
from launcher.types import Node, counted, dollars, dollars_per_million, plural, rate_name, rate_text
from launcher.workloads.registry import view_of

MOST_DOWNLOADS_LISTED = 8
NODE_COLUMNS = ("name", "id", "type", "zone", "public_address", "private_address")
SCOPES = {
    "cluster": "for the whole cluster",
    "worker": "for the whole cluster, from each worker's rate",
    "device": "for the whole cluster, from the rate per device",
    "ambiguous": "as the first worker prints it. That is ambiguous without --metric_scope",
}


def shown_rate(rate: float | None) -> str | None:
    """Return a rate without separators, as the benchmarks print it."""
    return None if rate is None else rate_text(rate).replace(",", "")


def _rate_facts(result: JobResult) -> dict[str, str]:
    facts = {rate_name(result.unit): f"{shown_rate(result.throughput)} {SCOPES[result.metric_scope or 'cluster']}"}
    spread = []
    if result.throughput_stdev is not None:
        spread.append(f"standard deviation {shown_rate(result.throughput_stdev)}")
    if (result.readings or 0) > 1:
        spread.append(f"median of {result.readings} readings after warm-up")
    if result.throughput_range:
        low, high = map(shown_rate, result.throughput_range)
        spread.append(f"between {low} and {high}, because the log's numbers are rounded")
    if spread:
        facts["spread"] = "; ".join(spread)
    if result.throughput_per_device not in (None, result.throughput):
        facts["per device"] = f"{shown_rate(result.throughput_per_device)}, on {result.devices} devices"
    if result.log_format:
        facts["recognised"] = f"the output of {result.log_format}"
    if work := _describe_work(result):
        facts["MFU"] = work
    return facts


def _describe_work(result: JobResult) -> str | None:
    tflops = f"{rate_text(result.tflops_per_device)} TFLOP/s per device" if result.tflops_per_device else None
    if result.mfu:
        return ", at ".join(filter(None, [f"{result.mfu:.1%} of the GPU's dense 16-bit peak", tflops]))
    return f"not known. {tflops} is more than the GPU's peak, or that peak is not known" if tflops else None


def result_facts(result: JobResult) -> dict[str, str]:
    """Return the known facts by label. The terminal and notebooks show the same."""
    view, settings = view_of(result), result.settings
    facts = {}
    if title := view.title():
        facts["workload"] = title
    if "num_ps" in settings:
        nodes = f"{plural(settings['num_workers'], 'worker')} + {settings['num_ps']} ps"
        facts["cluster"] = f"{nodes} on {result.provider}, {plural(result.gpus, 'GPU') if result.gpus else 'CPU'}"
    for candidate in result.candidates:
        if candidate["outcome"] == "taken":
            facts["taken"] = f"{candidate['worker_type']} in {candidate['region']}"
    if machine := result.tasks and result.hardware.get(result.tasks[0].node):
        facts["hardware"] = _describe_machine(machine)
    if result.throughput is not None:
        facts.update(view.rate_facts(_rate_facts(result)))
    elif result.status == "succeeded" and "metric" in settings and not settings["metric"]:
        facts["throughput"] = "none, because no trainer's rate was recognised. --metric reads any other output."
    if findings := [finding.message for finding in result.findings if finding.kind != NO_EFA]:
        facts["findings"] = "\n".join(findings)
    facts.update(view.more_facts())
    if result.trial:
        facts["trial"] = "of `recommend`, which stops it once its rate is steady, and ends its nodes"
    facts["attempts"] = str(result.attempts)
    if result.status != "running":
        facts["time"] = duration(result.seconds or 0)
        if cost := "\n".join(_describe_cost(result)):
            facts["cost"] = cost
    if result.tasks:
        facts["logs"] = str(Path(result.tasks[0].log).parent.parent.parent)
    if result.measurements:
        facts["tables"] = f"{facts['logs']}/*.csv; {view.tables_note}"
    if result.downloads:
        facts["downloaded"] = "\n".join(result.downloads[:MOST_DOWNLOADS_LISTED])
    if (more := len(result.downloads) - MOST_DOWNLOADS_LISTED) > 0:
        facts["downloaded"] += f"\n... and {more} more"
    if result.output:
        facts["output"] = result.output
    return facts


def _describe_cost(result: JobResult) -> Iterator[str]:
    if result.cost and result.hourly_cost:
        yield f"{dollars(result.cost)} for its instances, at {dollars(result.hourly_cost)} an hour"
    if result.prepaid_nodes:
        yield f"not counted: {plural(result.prepaid_nodes, 'instance')} of a prepaid Capacity Block"
    elif price := dollars_per_million(result.hourly_cost, result.throughput, result.unit, result.metric_scope):
        yield f"{dollars(price)} per million {counted(result.unit)} at this rate"


def _describe_machine(hardware: Mapping[str, Any]) -> str:
    if gpus := Counter(gpu["name"] or "GPU" for gpu in hardware.get("gpus", [])):
        return " + ".join(f"{count} x {name}" for name, count in gpus.items())
    return f"{plural(hardware['cores'], 'core')} of {hardware['cpu']}" if "cpu" in hardware else "not known"


def _first_warning(result: JobResult) -> str:
    """Return what a summary must say before anything else, if there is such a thing."""
    return next((finding.message for finding in result.findings if finding.kind == NO_EFA), "")


def summarise_result(result: JobResult) -> str:
    view = view_of(result)
    rows: list[tuple[str, str]] = []
    for label, fact in result_facts(result).items():
        rows += zip_longest([label], fact.splitlines(), fillvalue="")
        if label == rate_name(result.unit):
            rows += [(f"  {task.name}", _task_rate(result, task)) for task in result.tasks if task.throughput]
    text = f"Job {result.job} of run {result.run}: {result.status}\n{table(rows, '  ')}"
    if warning := _first_warning(result):
        text = f"{warning}\n{text}"
    if own_table := view.table():
        text += f"\n\n{table(own_table, '  ')}"
    return printable(text)


def _task_rate(result: JobResult, task: TaskResult) -> str:
    """Return the task's rate, and for tasks that should share a GPU also the one that it had."""
    if result.copies and (gpus := result.hardware.get(task.node, {}).get("gpus")):
        names = [f"{gpu['name'] or 'GPU'} ({gpu.get('uuid') or gpu['number']})" for gpu in gpus]
        return f"{shown_rate(task.throughput)} on {', '.join(names)}"
    return str(shown_rate(task.throughput))


def describe_rate(rate: float, unit: str | None, scope: str | None = None) -> str:
    text = f"{shown_rate(rate)} {rate_name(unit)}" if unit else f"throughput {shown_rate(rate)}"
    return f"{text} (ambiguous)" if scope == "ambiguous" else text


def describe_outcome(result: JobResult) -> str:
    if result.throughput:
        return describe_rate(result.throughput, result.unit, result.metric_scope)
    if result.measurements and not result.failure:
        return plural(len(result.measurements), "measurement")
    if result.failure:
        return f"skipped. {result.failure.message}" if result.status == "skipped" else f"failed ({result.failure.kind})"
    return result.status


def still_billing(result: JobResult) -> str | None:
    """Return what the user must know on leaving: what still costs money, and how to end it."""
    run = str(result.run)
    end = f"To end the run: {command_hint('terminate', f'--run={run}')}"
    if result.status == "running" and result.tasks:
        return f"The job goes on. For its logs and result: {command_hint('attach', run)}\n{end}"
    if not result.billing_nodes:
        return None
    where = f" in {result.region}" if result.region else ""
    return f"Still running and billing{where}: {plural(result.billing_nodes, 'node')} of run {run}.\n{end}"


def summarise_plan(plan: Plan, *, details: bool = False) -> str:
    """Return what `launcher plan` prints. With `details`, it has the provider's requests in full."""
    lines = ["All checks passed. Nothing was changed."]
    if plan.reused:
        lines += ["", "Would reuse:", list_nodes(plan.reused, with_run=False)]
    if details:
        for request in plan.requests:
            lines += ["", "Would request:"]
            lines += [f"  {key}: {json.dumps(_without_scripts(value))}" for key, value in request.items()]
    elif plan.requests:
        count = plural(len(plan.nodes) - len(plan.reused), "new node")
        lines += ["", f"Would request {count}. --json or --debug shows the requests."]
    lines += ["", f"Would run {plan.summary}", *(f"  {task}: {line}" for task, line in plan.commands.items())]
    return printable("\n".join(lines))


def _without_scripts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_scripts(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_scripts, value))
    return "<the idle switch; --json shows it>" if isinstance(value, str) and "\n" in value else value


def list_nodes(nodes: Sequence[Node], *, with_run: bool = True) -> str:
    now = datetime.now(timezone.utc)
    rows = [["RUN", "OWNER", "NODE", "ID", "TYPE", "STATE", "ZONE", "ADDRESS", "AGE"]]
    for node in nodes:
        address = node.public_address or node.private_address
        cells = [node.run, node.owner, node.name, node.id, node.type, node.state, node.zone, address]
        rows.append([*(cell or "-" for cell in cells), duration((now - node.launched).total_seconds())])
    return printable(table([row[0 if with_run else 2 :] for row in rows], "  "))


def result_tables(result: JobResult) -> str:
    tasks = [(task.name, task.node, task.exit_code, shown_rate(task.throughput)) for task in result.tasks]
    view = view_of(result)
    header, *rows = view.table() or [[]]
    return markup.page(
        markup.paragraph(_first_warning(result), markup.ALERT),
        markup.paragraph(f"Job {result.job} of run {result.run}: {result.status}", markup.BOLD),
        markup.paragraph(str(result.failure or ""), markup.ALERT),
        markup.facts(result_facts(result)),
        markup.grid([name.lower() for name in header], rows),
        markup.grid(["task", "node", "exit code", f"its own {rate_name(result.unit)}"], tasks),
        markup.paragraph(f"When the job ended:\n{still_billing(result)}" if result.billing_nodes else "", markup.ALERT),
    )


def cluster_tables(settings: dict[str, object], nodes: Sequence[Mapping[str, Any]], jobs: Sequence[JobResult]) -> str:
    seen = f"{plural(len(nodes), 'node')} when last seen" if nodes else "no nodes known here"
    rows = [
        (job.job, job.workload, job.settings.get("model"), job.status, job.throughput and describe_outcome(job))
        for job in jobs
    ]
    return markup.page(
        markup.paragraph(f"Cluster: {seen}", markup.BOLD),
        markup.facts(settings),
        markup.grid(NODE_COLUMNS, ([node.get(column) for column in NODE_COLUMNS] for node in nodes)),
        markup.grid(["job", "workload", "model", "status", "throughput"], rows),
    )
