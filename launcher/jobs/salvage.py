"""What can be done for a job without being its supervisor: end it, and fetch the rest of its logs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from launcher.core import Node
from launcher.providers.base import Provider
from launcher.records.home import explained_file_errors
from launcher.records.job_record import JobRecord
from launcher.records.result import TaskResult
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
    """End the run's job, bring its local record up to date, and return the names of the jobs ended."""
    jobs = cancel_jobs(shells)
    for job in jobs:
        record = JobRecord.named(run, job)
        # A supervisor on this computer notices, and finishes the record by itself.
        poll(lambda: not record.is_supervised(), SUPERVISOR_EXIT_SECONDS, None, pause=0.2)  # noqa: B023
        if not record.is_supervised() and (result := record.read()) and result.status == "running":
            record.write(replace(result, status="cancelled"))
    if latest := JobRecord.latest(run):
        fetch_logs(latest, shells)
    return jobs


def fetch_logs(record: JobRecord, shells: Sequence[Shell]) -> None:
    """Append what the nodes have beyond the local logs, unless a supervisor is doing that already."""
    if not record.lacks_output():
        return
    with record.lock():
        result = record.read()
        assert result
        names = {node["id"]: node["name"] for node in result.nodes}
        folders = {names[each.node.id]: JobFolder(each, record.job) for each in shells if each.node.id in names}

        def fetch(task: TaskResult) -> str:
            with explained_file_errors(), record.log_path(result.attempts, task.name).open("ab") as log:
                return folders[task.node].read_rest(result.attempts, task.name, log.tell(), log.write)

        in_parallel(JobFolder.install, folders.values())
        reachable = [task for task in result.tasks if task.node in folders]
        states = in_parallel(lambda task: despite_drops(lambda: fetch(task)), reachable)
        if len(reachable) == len(result.tasks) and "running" not in states:
            record.write(replace(result, logs_complete=True))
