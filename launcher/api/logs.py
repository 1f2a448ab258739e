"""`logs`: the output of a job."""

import queue
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from launcher.api.search import search
from launcher.concurrency import poll
from launcher.errors import LauncherError, SettingsError, command_hint
from launcher.events import Alert, Listener, Output
from launcher.jobs.recovery import fetch_missing_logs, open_shells
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import locating_values
from launcher.providers.shared_home import own_jobs, stored_launch
from launcher.state.job_record import JobRecord
from launcher.state.logs import find_task, follow_attempt, follow_log, setup_step_logs
from launcher.state.result import JobResult
from launcher.types import plural

ALL = "all"


def logs(
    name: str, task: str | None, attempt: int | None, keywords: Mapping[str, Any], report: Listener, *, follow: bool
) -> Iterator[Output]:
    """Yield the lines of a task or setup step, of the job with that id or of the run's latest.

    What is missing here comes from the nodes. The lines name their task only if all tasks were asked for.
    """
    record, result = _find_job(name, keywords, follow=follow)
    setup_steps = setup_step_logs(record)
    if setup_steps and not (task not in (None, ALL) or result.tasks or (follow and record.is_supervised())):
        task = list(setup_steps)[-1]
    if task in setup_steps:
        yield from _unlabelled(follow_attempt(record, attempt or setup_steps[task], task))
        return
    if attempt is not None and not 1 <= attempt <= result.attempts:
        raise SettingsError(f"Job {record.job} has no attempt {attempt}. It has {plural(result.attempts, 'attempt')}.")
    _fetch_missing(record, result, keywords, report)
    if task == ALL:
        poll(lambda: not (follow and record.is_supervised()) or _tasks(record), float("inf"), None, pause=0.1)
        each = [follow_log(record, own, attempt, follow=follow) for own in _tasks(record)]
        yield from _interleaved(each) if follow else chain(*each)
    else:
        yield from _unlabelled(follow_log(record, task, attempt, follow=follow))
    result = record.read() or result
    shown = result.tasks if task == ALL else filter(None, [find_task(result, task)])
    if (cut := [own.name for own in shown if not own.log_complete]) and not record.is_supervised():
        report(Alert(f"There may be more: {cut[0]} runs on without a launcher, or its node is out of reach or gone."))


def _tasks(record: JobRecord) -> list[str]:
    result = record.read()
    return [task.name for task in result.tasks] if result else []


def _unlabelled(lines: Iterator[Output]) -> Iterator[Output]:
    return (replace(output, task="") for output in lines)


def _interleaved(logs: Sequence[Iterator[Output]]) -> Iterator[Output]:
    """Yield the lines of all these logs as they come."""
    arrived: queue.Queue[Output | LauncherError | None] = queue.Queue(1000)

    def copy(log: Iterator[Output]) -> None:
        try:
            for output in log:
                arrived.put(output)
        except LauncherError as error:
            arrived.put(error)
        finally:
            arrived.put(None)

    for log in logs:
        threading.Thread(target=copy, args=[log], daemon=True).start()
    for _ in logs:
        for item in iter(arrived.get, None):
            if isinstance(item, LauncherError):
                raise item
            yield item


def _fetch_missing(record: JobRecord, result: JobResult, keywords: Mapping[str, Any], report: Listener) -> None:
    if not nodes_with_missing_output(result) or record.is_supervised():
        return
    try:
        found = search({**keywords, "run": record.run, "provider": result.provider}, report, run=record.run)
        for listing in found.listings:
            with open_shells(listing.provider, listing.own_nodes) as shells:
                fetch_missing_logs(listing.provider, record.run, shells)
        found.raise_errors()
    except LauncherError as error:
        report(Alert(str(error)))


def _find_job(name: str, keywords: Mapping[str, Any], *, follow: bool) -> tuple[JobRecord, JobResult]:
    if (named := JobRecord.find(name)) and (result := named.read(strict=True)):
        if not (result.tasks or setup_step_logs(named) or named.is_supervised()):
            raise SettingsError(f"Job {name} has no logs: it ended before any task began. {result.failure or ''}")
        return named, result
    history = JobRecord.history(name, strict=True)
    if len({stored_launch(record).get("identity") for record, _ in history} - {None}) > 1:  # It takes a call to AWS.
        history = own_jobs(history, locating_values(keywords))
    for record, result in history:
        # A job that was refused has no logs, but one that is starting will have.
        has_logs = result.tasks or setup_step_logs(record) or (follow and record.is_supervised())
        if has_logs and keywords.get("provider") in (None, result.provider):
            return record, result
    raise SettingsError(
        f"This computer has no logs of a run or job {name}. To list those that it has: {command_hint('history')}\n"
        f"To fetch those of a job that another computer launched: {command_hint('attach', name)}"
    )
