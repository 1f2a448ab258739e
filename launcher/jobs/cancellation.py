"""End a job from outside its supervisor, whether that is at work, suspended or gone."""

from collections.abc import Collection, Sequence, Set
from contextlib import suppress

from launcher.concurrency import poll
from launcher.errors import LauncherError, Problems, SettingsError
from launcher.events import Alert, Listener, Note, Phase
from launcher.jobs.conclusion import conclude_abandoned
from launcher.jobs.recovery import fetch_missing_logs
from launcher.providers.base import Provider
from launcher.remote.job_folder import cancel_jobs
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult

SUPERVISOR_EXIT_SECONDS = 20
COPYING_SECONDS = 600
SILENT_SECONDS = 3


def request_cancel(provider: Provider, report: Listener, run: str) -> set[str]:
    """Tell the run's supervisors on this computer to end their jobs, which may have no nodes yet. Return the jobs.

    A suspended supervisor cannot act, so its job is taken from it.
    """
    jobs = set()
    for record, result in _jobs_at(provider, run):
        if result.status == "running" and record.is_supervised():
            jobs.add(record.job)
            with suppress(SettingsError):  # The mark on the nodes reaches it too.
                record.request_cancel()
        _take_over_if_suspended(record, report)
    return jobs


def cancel_run(
    provider: Provider, report: Listener, run: str, shells: Sequence[Shell], requested: Set[str]
) -> set[str]:
    """End the run's job, bring the local records up to date, and return the names of the jobs ended."""
    jobs = set(requested)
    problems = Problems()
    with problems.noted():  # If one node fails, the logs of the others are still fetched.
        if shells:
            report(Phase(f"Stopping any job of run {run}"))
        jobs |= cancel_jobs(shells)
    for record, result in _jobs_at(provider, run):
        # One that has concluded its job may still be fetching the results.
        if record.job in jobs or result.status != "running":
            _await_supervisor(record, result, report)
    with problems.noted():
        fetch_missing_logs(provider, run, shells, cancelled=jobs)
    close_records(provider, run, cancelled=jobs)
    problems.raise_all()
    return jobs


def close_records(
    provider: Provider, run: str, *, cancelled: Set[str] = frozenset(), ended_nodes: Collection[str] = ()
) -> None:
    """Conclude the jobs that nobody can take over: those that began no task, and those whose nodes have all ended.

    `ended_nodes` are ids. A record that cannot be written is left as it is.
    """
    for record, result in _jobs_at(provider, run):
        has_nodes = any(node["id"] not in ended_nodes for node in result.nodes)
        if result.status != "running" or (result.tasks and has_nodes) or record.is_supervised():
            continue
        with suppress(LauncherError):
            was_cancelled = record.job in cancelled or result.tasks
            conclude_abandoned(record, result, "cancelled" if was_cancelled else "interrupted")


def _jobs_at(provider: Provider, run: str) -> list[tuple[JobRecord, JobResult]]:
    return [(record, result) for record, result in JobRecord.history(run) if provider.owns_job(record, result)]


def _take_over_if_suspended(record: JobRecord, report: Listener) -> None:
    if record.is_suspended():
        report(Note(f"The launcher of job {record.job} is suspended, so this one takes the job over."))
        with suppress(SettingsError):
            record.revoke_lock()


def _await_supervisor(record: JobRecord, result: JobResult, report: Listener) -> None:
    """Give a supervisor on this computer the time to finish its record and fetch the job's files."""

    def has_stopped_working() -> bool:
        return not record.is_supervised() or record.is_suspended()

    if not poll(has_stopped_working, SILENT_SECONDS, None, pause=0.2):
        seconds = COPYING_SECONDS if result.pending_downloads or result.output else SUPERVISOR_EXIT_SECONDS
        pid = record.supervisor_pid()
        advice = f" To stop waiting: kill -9 {pid}" if pid else ""
        report(Alert(f"Waiting up to {seconds} s for the launcher of job {record.job} to fetch its output.{advice}"))
        poll(has_stopped_working, seconds, None, pause=0.2)
    _take_over_if_suspended(record, report)
