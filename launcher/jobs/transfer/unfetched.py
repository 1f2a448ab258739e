"""Which nodes hold output that exists nowhere else: by this computer's records, and by the marks on the nodes."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import LauncherError
from launcher.payload.checkpoints.merging import ALL_SENT, CHECKPOINTS, SYNC
from launcher.remote.job_folder import JobFolder, node_folder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult

BEGAN = "began"
"""A file in a job's folder on a node. What has changed after it was written by the job."""
UNFETCHED = "unfetched"
"""A file there for as long as the job's output is not safe. The idle switch and other computers go by it."""
OWN_CHECKPOINTS = f"<{CHECKPOINTS}>"
"""Stands for a node's checkpoints among a result's pending downloads."""
UNMARK_SECONDS = 10


def nodes_with_missing_output(result: JobResult) -> set[str]:
    """Return the ids of the nodes that have logs, downloads or checkpoints which this computer lacks."""
    names = {task.node for task in result.tasks if not task.log_complete} | result.pending_downloads.keys()
    return {node["id"] for node in result.nodes if node["name"] in names}


def nodes_with_misnamed_output(result: JobResult, history: Sequence[JobResult]) -> set[str]:
    """Return the ids of the nodes on which a download that was not found may have another name.

    A later job that gets all its downloads there has put that right, unless it is another cell of a sweep.
    """
    ids = {node["id"] for node in result.nodes} if result.missing_downloads else set()
    for later in history:
        is_later = (later.started or "") > (result.started or "")
        got_all = later.status == "succeeded" and later.downloads and not later.missing_downloads
        if is_later and got_all and later.cell in ({}, result.cell):
            ids -= {node["id"] for node in later.nodes}
    return ids


def marked_jobs(shell: Shell) -> list[str]:
    """Return the jobs whose output the node says is not safe."""
    script = f"cd {shlex.quote(node_folder(shell.node))}/jobs 2>/dev/null && printf '%s\\n' */{UNFETCHED}; :"
    return re.findall(rf"(?m)^(\w[\w-]*)/{UNFETCHED}$", shell.check("look for output", script).decode(errors="replace"))


def unmark_fetched(run: str, jobs: Sequence[str], shells: Sequence[Shell]) -> None:
    """Remove the marks of those jobs whose output is all here, and the spare copies of their checkpoints.

    A mark that stays does no harm to the output, so nothing is raised.
    """
    history = [result for _, result in JobRecord.history(run)]
    cleared = {}
    for result in history:
        if result.job in jobs and result.status != "running":
            holders = nodes_with_missing_output(result) | nodes_with_misnamed_output(result, history)
            cleared[str(result.job)] = {node["id"] for node in result.nodes} - holders

    def unmark(shell: Shell) -> None:
        folders = [shlex.quote(JobFolder(shell, job).path) for job, ids in cleared.items() if shell.node.id in ids]
        paths = [f"{folder}/{name}" for folder in folders for name in (UNFETCHED, f"{SYNC}/copies", f"{SYNC}/spares")]
        if paths:
            shell.check("mark the output as fetched", f"rm -rf {' '.join(paths)}")

    with suppress(LauncherError, Interrupted, TimeoutError):
        in_parallel(unmark, shells, timeout=UNMARK_SECONDS)


def unmigrated_jobs(shell: Shell) -> list[str]:
    """Return the jobs of release 0.1.0 that have checkpoints on the node."""
    script = f"""cd {shlex.quote(node_folder(shell.node))}/jobs 2>/dev/null && for job in *; do
        [ ! -d "$job/{CHECKPOINTS}" ] || [ -e "$job/{BEGAN}" ] || [ -e "$job/{SYNC}" ] || echo "$job/{CHECKPOINTS}"
      done; :"""
    answer = shell.check("look for checkpoints", script).decode(errors="replace")
    return re.findall(rf"(?m)^(\w[\w-]*)/{CHECKPOINTS}$", answer)


def migrate_checkpoints(record: JobRecord, result: JobResult, shells: Sequence[Shell]) -> JobResult:
    """Make the checkpoints of such a job pending downloads, once. The caller holds the record's lock."""
    own = [shell for shell in shells if shell.node.id in {node["id"] for node in result.nodes}]
    holders = [shell for shell, jobs in zip(own, in_parallel(unmigrated_jobs, own), strict=True) if record.job in jobs]
    script = f"mkdir -p {SYNC}"
    # That release collected only worker 0's checkpoints, and only for --output.
    if any(shell.node.name != "worker/0" or not result.output for shell in holders):
        pending = dict(result.pending_downloads)
        for name in (shell.node.name for shell in holders):
            pending[name] = list(dict.fromkeys([*pending.get(name, []), OWN_CHECKPOINTS]))
        record.write(result := replace(result, pending_downloads=pending))
        script = f": >{UNFETCHED} && rm -f {ALL_SENT} && {script}"
    for shell in holders:
        shell.check("mark the checkpoints", f"cd {shlex.quote(JobFolder(shell, record.job).path)} && {script}")
    return result
