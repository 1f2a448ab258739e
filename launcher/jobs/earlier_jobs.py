"""Before nodes are used again: stop what earlier jobs left running, and download what nobody has."""

from collections.abc import Sequence

from launcher.concurrency import in_parallel
from launcher.errors import LauncherError, StorageError, command_hint
from launcher.events import Alert
from launcher.jobs.recovery import fetch_missing_logs, open_shells
from launcher.jobs.transfer.downloads import jobs_with_downloads_on
from launcher.planning.plans import Plan
from launcher.remote.job_folder import cancel_jobs
from launcher.remote.shell import Shell
from launcher.types import Node, plural

SPARE_NODE_SECONDS = 20
WOKEN_NODE_SECONDS = 600


def settle_earlier_jobs(plan: Plan, job: str | None, used: Sequence[Shell]) -> None:
    """Leasing has cleared the nodes in use. See to the run's spare ones too, and fetch from all.

    Raises StorageError if `job` could overwrite files that an earlier job has yet to download.
    """
    provider, spare = plan.provider, plan.provider_plan.spare
    run, nodes = provider.run, [shell.node for shell in used]
    _settle(plan, job, used, spare, SPARE_NODE_SECONDS)
    if not job:
        return
    # A job's files are downloaded once all its nodes have said how it ended.
    ids = {node["id"] for result in jobs_with_downloads_on(run, nodes) for node in result.nodes}
    if asleep := [node for node in spare if node.asleep and node.id in ids]:
        plan.report(Alert(f"Starting {plural(len(asleep), 'stopped node')} to download an earlier job's output."))
        awake = [node for node in spare if node not in asleep]
        _settle(plan, job, used, [*awake, *provider.wake(asleep)], WOKEN_NODE_SECONDS)
    if waiting := jobs_with_downloads_on(run, nodes):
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
