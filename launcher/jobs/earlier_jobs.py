"""Before nodes are used again: stop what earlier jobs left running, and download what nobody has."""

from collections.abc import Sequence

from launcher.concurrency import in_parallel
from launcher.errors import LauncherError, StorageError, command_hint
from launcher.events import Alert
from launcher.jobs.recovery import fetch_missing_logs, open_shells, wake_nodes
from launcher.jobs.transfer.downloads import jobs_with_downloads_on
from launcher.planning.plans import Plan
from launcher.remote.job_folder import cancel_jobs
from launcher.remote.shell import Shell
from launcher.types import Node

SPARE_NODE_SECONDS = 20
WOKEN_NODE_SECONDS = 600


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
    provider = plan.provider

    def clear(shells: list[Shell]) -> None:
        in_parallel(lambda shell: shell.connect(), shells)
        provider.set_limits(shells)
        if job:
            cancel_jobs(shells)

    try:
        with open_shells(provider, spare) as shells:
            in_parallel(clear, [shells], fail_fast=plan.interrupt, timeout=seconds)
            fetch_missing_logs(provider, provider.run, [*used, *shells])
    except (LauncherError, TimeoutError) as error:
        cause = str(error) or "A node that this job does not use is out of reach."
        plan.report(Alert(f"An earlier job may have left tasks or unfetched output. {cause}"))
