"""`logs`: the output of a run's latest job."""

from collections.abc import Iterator, Mapping
from typing import Any

from launcher.api.search import search
from launcher.errors import LauncherError, SettingsError, command_hint
from launcher.events import Alert, Listener
from launcher.jobs.recovery import fetch_missing_logs, open_shells
from launcher.jobs.transfer.unfetched import nodes_with_missing_output
from launcher.planning.load import locating_values
from launcher.providers.shared_home import own_jobs, stored_launch
from launcher.state.job_record import JobRecord
from launcher.state.logs import find_task, read_attempt, read_log, setup_step_logs
from launcher.state.result import JobResult


def logs(run: str, task: str | None, keywords: Mapping[str, Any], report: Listener, *, follow: bool) -> Iterator[str]:
    """Yield the lines of a task or setup step of the run's latest job. What is missing here comes from the nodes."""
    record, result = _latest_with_logs(run, keywords, follow=follow)
    setup_steps = setup_step_logs(record)
    if setup_steps and not (task or result.tasks or (follow and record.is_supervised())):
        task = list(setup_steps)[-1]
    if task in setup_steps:
        yield from read_attempt(record, setup_steps[task], task)
        return
    if nodes_with_missing_output(result) and not record.is_supervised():
        try:
            found = search({**keywords, "provider": result.provider}, report, run=run)
            for listing in found.listings:
                with open_shells(listing.provider, listing.own_nodes) as shells:
                    fetch_missing_logs(listing.provider, run, shells)
            found.raise_errors()
        except LauncherError as error:
            report(Alert(str(error)))
    yield from read_log(record, task, follow=follow)
    shown = find_task(record.read() or result, task)
    if shown and not shown.log_complete and not record.is_supervised():
        why = f"{shown.name} runs on without a launcher, or its node is out of reach or gone"
        report(Alert(f"There may be more: {why}."))


def _latest_with_logs(run: str, keywords: Mapping[str, Any], *, follow: bool) -> tuple[JobRecord, JobResult]:
    history = JobRecord.history(run, strict=True)
    if len({stored_launch(record).get("identity") for record, _ in history} - {None}) > 1:  # It takes a call to AWS.
        history = own_jobs(history, locating_values(keywords))
    for record, result in history:
        # A job that was refused has no logs, but one that is starting will have.
        has_logs = result.tasks or setup_step_logs(record) or (follow and record.is_supervised())
        if has_logs and keywords.get("provider") in (None, result.provider):
            return record, result
    raise SettingsError(
        f"This computer has no logs of a run {run}. To list the runs: {command_hint('status')}\n"
        f"To fetch those of a job that another computer launched: {command_hint('attach', run)}"
    )
