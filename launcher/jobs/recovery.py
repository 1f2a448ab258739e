"""Recover jobs that have no supervisor: fetch their output, conclude them, and clear their nodes for the next job."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from itertools import product

from launcher.concurrency import in_parallel, poll
from launcher.errors import LauncherError, NodeLost, Problems, StorageError, command_hint
from launcher.events import Alert, Listener
from launcher.jobs.conclusion import conclude, outcome_in_logs
from launcher.jobs.cost import metered
from launcher.jobs.journal import read_whole_job, recency
from launcher.jobs.spend import ledger_of
from launcher.jobs.transfer import unfetched
from launcher.jobs.transfer.downloads import fetch_downloads, jobs_with_downloads_on
from launcher.planning.plans import Plan
from launcher.providers.base import Provider
from launcher.remote.job_folder import JobFolder, TaskState, cancel_jobs
from launcher.remote.shell import Shell, despite_drops
from launcher.settings.groups import LimitSettings
from launcher.state.job_record import JobRecord
from launcher.state.logs import LogWriter, start_log
from launcher.state.output import deliver
from launcher.state.result import JobResult, TaskResult
from launcher.types import Node, plural

SIDECAR_END_SECONDS = 5
SPARE_NODE_SECONDS = 20
WOKEN_NODE_SECONDS = 600


@contextmanager
def open_shells(provider: Provider, nodes: Sequence[Node]) -> Iterator[list[Shell]]:
    """Yield a shell for each node that is running."""
    shells = [provider.shell(node) for node in nodes if node.state == "running"]
    try:
        yield shells
    finally:
        for shell in shells:
            shell.close()


def wake_nodes(provider: Provider, report: Listener, nodes: Sequence[Node], purpose: str) -> list[Node]:
    """Return these nodes running. Tell the user why stopped ones are started, because they then bill."""
    if stopped := sum(node.asleep for node in nodes):
        report(Alert(f"Starting {plural(stopped, 'stopped node')} {purpose}"))
    woken = provider.wake(nodes)
    if stopped and (ledger := ledger_of(provider, str(nodes[0].run))):
        ledger.note_up(woken, 60 * LimitSettings.idle_minutes, deadline=None)
    return woken


def fetch_missing_logs(
    provider: Provider, run: str, shells: Sequence[Shell], *, cancelled: Set[str] = frozenset(), sparing: str = ""
) -> None:
    """Fetch what these nodes have beyond the local logs, for each of the run's jobs that nobody supervises.

    A job whose record still says `running` is concluded if its tasks turn out to have ended.
    """
    problems = Problems()
    marked: dict[str, Shell] = {}
    unmigrated: dict[str, Shell] = {}

    def look(shell: Shell) -> None:
        with problems.noted(), suppress(NodeLost):  # Its supervisor may just have carried out `down`.
            marked.update(dict.fromkeys(unfetched.marked_jobs(shell), shell))
            unmigrated.update(dict.fromkeys(unfetched.unmigrated_jobs(shell), shell))

    in_parallel(look, shells)
    marked.update(unmigrated)
    latest = {shell.node.job: shell for shell in shells if shell.node.job}
    for job, shell in {**latest, **marked}.items():
        with problems.noted():
            _learn_of_job(JobRecord.named(run, job), shell, shells, is_marked=job in marked)
    for record, result in JobRecord.history(run):
        holders = unfetched.nodes_with_missing_output(result)
        is_wanted = record.job in unmigrated or any(shell.node.id in holders for shell in shells)
        if is_wanted and record.job != sparing and not record.is_supervised():
            with problems.noted(), record.lock():
                current = record.read() or result
                if record.job in unmigrated:
                    current = unfetched.migrate_checkpoints(record, current, shells)
                current, last_active = fetch_job(record, current, shells)
                if current.status == "running" and _has_ended(provider, run, current):
                    outcome = outcome_in_logs(record, current)
                    if outcome == "interrupted" and record.job in cancelled:
                        outcome = "cancelled"
                    current = conclude(record, metered(current, last_active), outcome)
                record.write(current)
                current = fetch_downloads(record, current, shells, problems)
                record.write(current)
                deliver(record, current)
    unfetched.unmark_fetched(run, list(marked), shells)
    problems.raise_all()


def _has_ended(provider: Provider, run: str, result: JobResult) -> bool:
    """Return whether each task has ended, or has gone with its node."""
    names = {task.node for task in result.tasks if not task.log_complete}
    ids = {node["id"] for node in result.nodes if node["name"] in names}
    return not (ids and any(node.id in ids and not node.ended for node in provider.nodes(run=run)))


def _learn_of_job(record: JobRecord, shell: Shell, others: Sequence[Shell], *, is_marked: bool) -> None:
    """Take in what other computers did: a job whose output nobody has fetched, or more of one that began here."""
    own = record.read()
    if record.is_supervised() or (own and not unfetched.nodes_with_missing_output(own)):
        return
    published = read_whole_job(shell, others, record.job)
    if not published or published.result.job != record.job:
        return
    if own:
        is_wanted = recency(published.result) > recency(own)
    else:
        is_wanted = is_marked or published.result.status == "running" or record.folder.exists()
    if is_wanted:
        record.write(published.result)


def fetch_job(record: JobRecord, result: JobResult, shells: Sequence[Shell]) -> tuple[JobResult, datetime]:
    """Fetch the logs of all attempts. Return the result with its tasks up to date, and their last activity."""
    for attempt, task in product(range(1, result.attempts + 1), result.tasks):
        start_log(record.log_path(attempt, task.name))
    by_id = {shell.node.id: shell for shell in shells}
    folders = {node["name"]: JobFolder(by_id[node["id"]], record.job) for node in result.nodes if node["id"] in by_id}
    found: dict[str, dict[tuple[int, str], TaskState]] = {}

    def fetch(name: str) -> None:
        with suppress(NodeLost):
            found[name] = fetch_logs(record, folders[name])
            if only_sidecars_run(name, found[name]):  # They are about to write their last lines.
                poll(lambda: not only_sidecars_run(name, folders[name].tasks()), SIDECAR_END_SECONDS, None, pause=0.2)
                found[name] = fetch_logs(record, folders[name])

    def only_sidecars_run(node: str, states: Mapping[tuple[int, str], TaskState]) -> bool:
        running = {key for key, known in states.items() if known.state == "running"}
        own = {(result.attempts, task.name) for task in result.tasks if task.node == node}
        return bool(running) and own <= states.keys() - running

    def updated(task: TaskResult) -> TaskResult:
        if task.node not in found:
            return task
        known = found[task.node].get((result.attempts, task.name))
        state = known.state if known else "unstarted"
        return replace(task, log_complete=state != "running", exit_code=int(state) if state.isdecimal() else None)

    in_parallel(fetch, folders)
    own = {task.name for task in result.tasks}  # A sidecar goes on writing after the work has ended.
    times = (known.last_active for tasks in found.values() for (_, name), known in tasks.items() if name in own)
    last_active = max(times, default=0)
    return replace(result, tasks=list(map(updated, result.tasks))), datetime.fromtimestamp(last_active, timezone.utc)


def fetch_logs(record: JobRecord, folder: JobFolder) -> dict[tuple[int, str], TaskState]:
    """Fetch all that one node has of a job's logs, and return how its tasks stood just before."""

    def fetch(attempt: int, task: str, size: int) -> None:
        path = record.log_path(attempt, task)
        offset = start_log(path)
        if offset < size:
            folder.read_rest(attempt, task, offset, LogWriter(path, offset).write)

    tasks = folder.tasks()
    for (attempt, task), known in tasks.items():
        despite_drops(partial(fetch, attempt, task, known.log_size))
    return tasks


def settle_earlier_jobs(plan: Plan, job: str | None, used: Sequence[Shell]) -> None:
    """Stop earlier jobs on the run's spare nodes, as leasing has on those in use, and fetch their output from all.

    Raise StorageError if `job` could overwrite files that an earlier job has yet to download.
    """
    run, spare = plan.run, plan.provider_plan.spare
    nodes = [shell.node for shell in used]
    _settle(plan, job, used, spare, SPARE_NODE_SECONDS)
    waiting = jobs_with_downloads_on(run, nodes) if job else []
    # A job's files are downloaded once all its nodes have said how it ended.
    ids = {node["id"] for result in waiting for node in result.nodes}
    if stopped := [node for node in spare if node.asleep and node.id in ids]:
        woken = wake_nodes(plan.provider, plan.report, stopped, "to download an earlier job's output.")
        _settle(plan, job, used, [node for node in spare if node not in stopped] + woken, WOKEN_NODE_SECONDS)
        waiting = jobs_with_downloads_on(run, nodes)
    if waiting:
        raise StorageError(
            f"The downloads of job {waiting[0].job} are still only on the nodes, and this job could overwrite them.\n"
            f"Remove the cause, for example with {command_hint('ssh', run)}, and launch again. Or use another --run.\n"
            f"To give them up and end the nodes: {command_hint('terminate', f'--run={run}', '--force')}"
        )


def _settle(plan: Plan, job: str | None, used: Sequence[Shell], spare: Sequence[Node], seconds: float) -> None:
    def clear(shells: list[Shell]) -> None:
        in_parallel(lambda shell: shell.connect(), shells)
        plan.provider.set_limits(shells)
        if job:
            cancel_jobs(shells)

    try:
        with open_shells(plan.provider, spare) as shells:
            in_parallel(clear, [shells], fail_fast=plan.interrupt, timeout=seconds)
            fetch_missing_logs(plan.provider, plan.run, [*used, *shells])
    except (LauncherError, TimeoutError) as error:
        cause = str(error) or "A node that this job does not use is out of reach."
        plan.report(Alert(f"An earlier job may have left tasks or unfetched output. {cause}"))
