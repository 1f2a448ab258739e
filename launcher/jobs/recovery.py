"""What can be done for a job without being its supervisor: fetch the rest of its output, and conclude it."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import product

from launcher.concurrency import in_parallel, poll
from launcher.errors import NodeLost, Problems
from launcher.jobs.analysis import assessed
from launcher.jobs.checkpoints.migration import migrate_checkpoints, unmigrated_jobs
from launcher.jobs.journal import advance, metered, read_job
from launcher.jobs.transfer.downloads import fetch_downloads
from launcher.jobs.transfer.unfetched import marked_jobs, nodes_with_missing_output, unmark_fetched
from launcher.planning.plans import recorded_workload
from launcher.providers.base import Provider
from launcher.remote.job_folder import JobFolder, TaskState
from launcher.remote.shell import Shell, despite_drops
from launcher.settings.groups import TelemetrySettings
from launcher.state.job_record import JobRecord
from launcher.state.logs import read_attempt, start_log, write_log
from launcher.state.output import deliver
from launcher.state.result import JobResult, TaskResult, with_rates
from launcher.types import Failure, Node

ASIDE_END_SECONDS = 5


@contextmanager
def open_shells(provider: Provider, nodes: Sequence[Node]) -> Iterator[list[Shell]]:
    """A shell for each node that is running."""
    shells = [provider.shell(node) for node in nodes if node.state == "running"]
    try:
        yield shells
    finally:
        for shell in shells:
            shell.close()


def fetch_missing_logs(
    provider: Provider,
    run: str,
    shells: Sequence[Shell],
    *,
    cancelled: Set[str] = frozenset(),
    sparing: str | None = None,
) -> None:
    """Fetch what these nodes have beyond the local logs, for each of the run's jobs that nobody supervises.

    A job whose record still says `running` is concluded if its tasks turn out to have ended.
    """
    problems, marked, unmigrated = Problems(), {}, {}

    def look(shell: Shell) -> None:
        with problems.noted(), suppress(NodeLost):  # Its supervisor may just have carried out `down`.
            marked.update(dict.fromkeys(marked_jobs(shell), shell))
            unmigrated.update(dict.fromkeys(unmigrated_jobs(shell), shell))

    in_parallel(look, shells)
    marked.update(unmigrated)
    latest = {shell.node.job: shell for shell in shells if shell.node.job}
    for job, shell in {**latest, **marked}.items():
        with problems.noted():
            _learn_of_job(JobRecord.named(run, job), shell, is_marked=job in marked)
    for record, result in JobRecord.history(run):
        is_wanted = record.job in unmigrated or nodes_with_missing_output(result) & {shell.node.id for shell in shells}
        if is_wanted and record.job != sparing and not record.is_supervised():
            with problems.noted(), record.lock():
                current = record.read() or result
                if record.job in unmigrated:
                    current = migrate_checkpoints(record, current, shells)
                fetched, last_active = fetch_job(record, current, shells)
                if fetched.status == "running" and _has_ended(provider, run, fetched):
                    fetched = conclude(fetched, last_active, was_cancelled=record.job in cancelled)
                record.write(fetched)
                bring_results_home(record, fetched, shells)
    unmark_fetched(run, list(marked), shells)
    problems.raise_all()


def _has_ended(provider: Provider, run: str, result: JobResult) -> bool:
    """Whether each task has ended, or has gone with its node."""
    names = {task.node for task in result.tasks if not task.log_complete}
    ids = {node["id"] for node in result.nodes if node["name"] in names}
    return not (ids and any(node.id in ids and not node.ended for node in provider.nodes(run=run)))


def bring_results_home(record: JobRecord, result: JobResult, shells: Sequence[Shell]) -> None:
    """The downloads and the output of a job that has ended without a supervisor here."""
    problems = Problems()
    record.write(result := fetch_downloads(record, result, shells, problems))
    with problems.noted():
        deliver(record, result)
    problems.raise_all()


def _learn_of_job(record: JobRecord, shell: Shell, *, is_marked: bool) -> None:
    """Take in what other computers did: a job whose output nobody has fetched, or more of one that began here."""
    own = record.read()
    if record.is_supervised() or (own and not nodes_with_missing_output(own)):
        return
    published, _ = read_job(shell, record.job) or (None, None)
    if published and published.job == record.job:
        is_unfinished = is_marked or published.status == "running" or record.folder.exists()
        if advance(published) > advance(own) if own else is_unfinished:
            record.write(published)


def fetch_job(record: JobRecord, result: JobResult, shells: Sequence[Shell]) -> tuple[JobResult, datetime]:
    """Fetch the logs of all attempts. Returns the result with its tasks brought up to date, and their last activity."""
    for attempt, task in product(range(1, result.attempts + 1), result.tasks):
        start_log(record.log_path(attempt, task.name))
    by_id = {shell.node.id: shell for shell in shells}
    folders = {node["name"]: JobFolder(by_id[node["id"]], record.job) for node in result.nodes if node["id"] in by_id}
    found: dict[str, dict[tuple[int, str], TaskState]] = {}

    def fetch(name: str) -> None:
        with suppress(NodeLost):
            found[name] = fetch_logs(record, folders[name])
            if only_asides_run(name, found[name]):  # They are about to write their last lines.
                poll(lambda: not only_asides_run(name, folders[name].tasks()), ASIDE_END_SECONDS, None, pause=0.2)
                found[name] = fetch_logs(record, folders[name])

    def only_asides_run(node: str, states: Mapping[tuple[int, str], TaskState]) -> bool:
        running = {key for key, each in states.items() if each.state == "running"}
        own = {(result.attempts, task.name) for task in result.tasks if task.node == node}
        return bool(running) and own <= states.keys() - running

    def updated(task: TaskResult) -> TaskResult:
        if task.node not in found:
            return task
        known = found[task.node].get((result.attempts, task.name))
        state = known.state if known else "unstarted"
        return replace(task, log_complete=state != "running", exit_code=int(state) if state.isdecimal() else None)

    in_parallel(fetch, folders)
    own = {task.name for task in result.tasks}  # An aside goes on writing after the work has ended.
    times = (each.last_active for tasks in found.values() for (_, name), each in tasks.items() if name in own)
    last_active = max(times, default=0)
    return replace(result, tasks=list(map(updated, result.tasks))), datetime.fromtimestamp(last_active, timezone.utc)


def fetch_logs(record: JobRecord, folder: JobFolder) -> dict[tuple[int, str], TaskState]:
    """Fetch all that one node has of a job's logs. The states are from just before."""

    def fetch(attempt: int, task: str, size: int) -> None:
        path = record.log_path(attempt, task)
        offset = start_log(path)

        def store(data: bytes) -> None:
            nonlocal offset
            write_log(path, offset, data)
            offset += len(data)

        if offset < size:
            folder.read_rest(attempt, task, offset, store)

    tasks = folder.tasks()
    for (attempt, task), known in tasks.items():
        despite_drops(partial(fetch, attempt, task, known.log_size))
    return tasks


def conclude(result: JobResult, ended: datetime, *, was_cancelled: bool = False) -> JobResult:
    """A job that finished without a supervisor still gets its figure."""
    result = metered(result, ended)
    workload = recorded_workload(result)
    mains = {slot.name: workload.reader(slot.name) for slot in workload.slots if slot.kind == "main"}
    record = JobRecord.named(str(result.run), str(result.job))
    threshold = (record.read_launch() or {}).get("thermal_threshold", TelemetrySettings.thermal_threshold)
    if any(task.exit_code != 0 for task in result.tasks if task.name in mains):
        return assessed(record, replace(result, status="cancelled" if was_cancelled else "interrupted"), threshold)
    for name, reader in mains.items():
        for line in read_attempt(record, result.attempts, name):
            reader.feed(line)
    rates = workload.rates(mains)
    result = (
        replace(result, status="failed", failure=rates) if isinstance(rates, Failure) else with_rates(result, rates)
    )
    return assessed(record, result, threshold)
