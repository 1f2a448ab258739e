"""Checkpoints that release 0.1.0 left on nodes. It collected only worker 0's, and only for `--output`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

from launcher.concurrency import in_parallel
from launcher.jobs.transfer.downloads import OWN_CHECKPOINTS
from launcher.jobs.transfer.unfetched import BEGAN, UNFETCHED
from launcher.payload.checkpoints.merging import CHECKPOINTS, SYNC
from launcher.remote.job_folder import JobFolder, node_folder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult


def unmigrated_jobs(shell: Shell) -> list[str]:
    """Return the jobs of that release which have checkpoints on this node."""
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
    if any(shell.node.name != "worker/0" or not result.output for shell in holders):
        pending = dict(result.pending_downloads)
        for name in (shell.node.name for shell in holders):
            pending[name] = list(dict.fromkeys([*pending.get(name, []), OWN_CHECKPOINTS]))
        record.write(result := replace(result, pending_downloads=pending))
        script = f": >{UNFETCHED} && rm -f pushed-all && {script}"
    for shell in holders:
        shell.check("mark the checkpoints", f"cd {shlex.quote(JobFolder(shell, record.job).path)} && {script}")
    return result
