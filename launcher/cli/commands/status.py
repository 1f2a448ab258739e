"""`launcher status`."""

import os
from dataclasses import asdict
from typing import TYPE_CHECKING

from launcher.cli.console import Console
from launcher.cli.existing_runs import add_run_flags, without_bad_config
from launcher.cli.parser import Arguments, Command, Parser
from launcher.display.text import printable
from launcher.errors import command_hint
from launcher.providers.registry import PROVIDERS
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.api.status import RunStatus


def add_flags(parser: Parser) -> None:
    add_run_flags(parser)
    parser.add_switch("all_regions", "look in every region of the account")


def status(arguments: Arguments, console: Console) -> None:
    from launcher.api.search import search
    from launcher.api.status import run_statuses

    arguments = without_bad_config(arguments, console, needs_saved_location=False)
    run = arguments.settings["run"]
    report = console.progress(quiet=arguments.quiet)
    found = search(arguments.settings, report, run=run, all_regions=arguments.options.all_regions)
    statuses = run_statuses(found)
    if console.as_json or not statuses:  # Text can show a part of the answer. JSON and "no runs" cannot.
        found.raise_errors()
    nothing = f"There is no run {run} {found.where}." if run else f"There are no runs {found.where}."
    console.result(list(map(asdict, statuses)), "\n\n".join(map(_summarise, statuses)) or nothing)
    found.raise_errors()


def _summarise(status: "RunStatus") -> str:
    from launcher.display.summaries import list_nodes

    location = f"{status.provider} {status.region or ''}".strip()
    cost = f", {dollars(status.hourly_cost)} an hour" if status.hourly_cost else ""
    lines = [f"Run {status.run} ({location}, owner {status.owner}): {plural(len(status.nodes), 'node')}{cost}"]
    if job := _describe_job(status):
        lines.append(f"  {job}")
    if status.nodes:
        lines.append(list_nodes(status.nodes, with_run=False))
    region = [f"--region={status.region}"] if "region" in PROVIDERS[status.provider].located_by else []
    terminate = command_hint("terminate", f"--run={status.run}", *region)
    if stopped := sum(node.asleep for node in status.nodes):
        lines.append(f"  The disks of {plural(stopped, 'stopped node')} still bill. To end the run: {terminate}")
    if status.leftovers:
        lines.append(f"  Left over, at no cost: {', '.join(status.leftovers)}. To remove: {terminate}")
    return printable("\n".join(lines))


def _describe_job(status: "RunStatus") -> str | None:
    from launcher.display.summaries import describe_outcome
    from launcher.state.job_record import JobRecord

    attach = command_hint("attach", status.run)
    job = status.job
    on_nodes = max((node.job or "" for node in status.nodes), default="")
    is_known_here = os.access(JobRecord.named(status.run, on_nodes).folder, os.F_OK)
    if on_nodes and not is_known_here and not (job and str(job.job) > on_nodes):
        return f"Job {on_nodes}: launched from another computer. For its logs and result: {attach}"
    if not job:
        return None
    state: str = job.status
    if job.status == "running" and not status.supervised:
        why = "is suspended" if JobRecord.named(status.run, str(job.job)).is_suspended() else "has gone"
        state = f"its launcher {why}, so nothing here is fetching its logs or retrying it. To go on: {attach}"
    elif job.images_per_sec:
        state += f", {describe_outcome(job)}"
    elif job.failure:
        state += f" ({job.failure.kind})"
    return f"Job {job.job}: {state}"


COMMAND = Command("status", "[RUN] [FLAGS]", "list runs, their nodes and their latest job", add_flags, status)
