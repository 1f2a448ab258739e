"""What can be done for a job without being its supervisor: end it, and fetch the rest of its logs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from launcher.core import Node
from launcher.errors import CloudError, command_hint
from launcher.providers.base import Provider
from launcher.records.home import explained_file_errors
from launcher.records.job_record import JobRecord
from launcher.records.result import Result, Status, TaskResult
from launcher.remote.job_folder import JobFolder, cancel_jobs
from launcher.remote.shell import Shell, despite_drops
from launcher.waiting import in_parallel, poll

SUPERVISOR_EXIT_SECONDS = 20


@contextmanager
def open_shells(provider: Provider, nodes: Sequence[Node]) -> Iterator[list[Shell]]:
    """A shell for each node that is running."""
    shells = [provider.shell(node) for node in nodes if node.state == "running"]
    try:
        yield shells
    finally:
        for shell in shells:
            shell.close()


def cancel_run(run: str, shells: Sequence[Shell]) -> set[str]:
    """End the run's job, bring the local records up to date, and return the names of the jobs ended."""
    jobs = cancel_jobs(shells)
    records = [JobRecord.named(run, job) for job in jobs]
    # A supervisor on this computer notices, and finishes its record by itself.
    poll(lambda: not any(record.is_supervised() for record in records), SUPERVISOR_EXIT_SECONDS, None, pause=0.2)
    fetch_missing_logs(run, shells, ended_as="cancelled")
    return jobs


def fetch_missing_logs(run: str, shells: Sequence[Shell], *, ended_as: Status = "interrupted") -> None:
    """Fetch what these nodes have beyond the local logs, for each of the run's jobs that nobody supervises.

    A job whose record still says `running`, and whose tasks turn out to have ended, gets the status `ended_as`.
    """
    by_id = {shell.node.id: shell for shell in shells}
    for record, result in JobRecord.history(run):
        if nodes_with_missing_output(result) & by_id.keys() and not record.is_supervised():
            with record.lock():
                record.write(_fetch(record, record.read() or result, by_id, ended_as))


def _fetch(record: JobRecord, result: Result, shells: dict[str, Shell], ended_as: Status) -> Result:
    folders = {node["name"]: JobFolder(shells[node["id"]], record.job) for node in result.nodes if node["id"] in shells}

    def fetch(task: TaskResult) -> TaskResult:
        if task.log_complete or task.node not in folders:
            return task
        with explained_file_errors(), record.log_path(result.attempts, task.name).open("ab") as log:
            state = folders[task.node].read_rest(result.attempts, task.name, log.tell(), log.write)
        return replace(task, log_complete=state != "running", exit_code=int(state) if state.isdecimal() else None)

    in_parallel(JobFolder.install, folders.values())
    tasks = in_parallel(lambda task: despite_drops(lambda: fetch(task)), result.tasks)
    is_over = result.status == "running" and all(task.log_complete for task in tasks)
    return replace(result, tasks=tasks, status=ended_as if is_over else result.status)


def nodes_with_missing_output(result: Result) -> set[str]:
    """The ids of the nodes that may hold output which the local logs lack."""
    names = {task.node for task in result.tasks if not task.log_complete}
    return {node["id"] for node in result.nodes if node["name"] in names}


def check_logs_are_home(provider: Provider, results: Iterable[Result]) -> None:
    """Raise if ending the run's nodes now would destroy output of these jobs."""
    ids = {node_id for result in results for node_id in nodes_with_missing_output(result)}
    if ids and (holders := [node for node in provider.own_nodes() if node.id in ids]):
        names = ", ".join(f"{node.name} ({node.state})" for node in holders)
        raise CloudError(
            f"The nodes were kept, because {names} may hold the only copy of some output.\n"
            f"{command_hint('logs', provider.run.run)} fetches it from a node that runs and can be reached; "
            "the next launch restarts a stopped one and fetches it too."
        )
