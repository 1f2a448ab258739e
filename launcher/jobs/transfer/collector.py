"""A supervisor's last work on the nodes: get what the job made off them, and see that it is what was asked for."""

from contextlib import suppress
from functools import partial

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import LauncherError, NodeError, NodeLost, Problems, StorageError, command_hint
from launcher.events import Alert, Note, Phase
from launcher.jobs.checkpoints.downloading import describe_folders
from launcher.jobs.checkpoints.sharing import send_the_rest
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.termination import how_to_find_output
from launcher.jobs.transfer.downloads import Downloads, fetch_downloads, shown
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.unfetched import migrate_checkpoints, unmark_fetched
from launcher.planning.plans import Plan
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.settings.volumes import SHARED_KINDS, volumes_of
from launcher.state.job_record import JobRecord
from launcher.state.result import JobResult
from launcher.workloads.base import CHECKPOINTS


def collect_output(plan: Plan, fleet: Fleet, journal: Journal, *, took_over: bool) -> None:
    """Download what the job made, and raise StorageError if some of it is missing."""
    record, problems = journal.record, Problems()
    if not journal.result.tasks:
        return
    record.check_lock()
    shells = fleet.running_shells()
    if journal.result.pending_downloads or journal.result.output or took_over:
        plan.report(Phase("Collecting the results"))
        _fetch(plan, journal, shells, problems, took_over=took_over)
        _tell_where_files_are(plan, record, journal.result)
    misnamed = [earlier.job for earlier, result in JobRecord.history(record.run) if result.missing_downloads]
    unmark_fetched(record.run, [record.job, *misnamed], shells)
    problems.raise_all(StorageError)
    _check_downloads(plan, record, journal.result)


def _fetch(plan: Plan, journal: Journal, shells: list[Shell], problems: Problems, *, took_over: bool) -> None:
    def fetch_sidecar_logs(shell: Shell) -> None:
        """Fetch the logs that say why a copy was not made. Nothing follows them during the job."""
        with suppress(LauncherError):
            fetch_logs(record, JobFolder(shell, record.job))

    record = journal.record
    for send in (partial(send_the_rest, plan, record, journal.result.attempts), S3Sync(plan, record).flush):
        try:
            send(shells)
        except (LauncherError, Interrupted) as error:
            plan.report(Alert(f"{error}\nWhat is not in S3 goes there by way of this computer.".lstrip()))
    try:
        # Before the downloads, which keep a node that stops meanwhile.
        if journal.result.output or len(plan.checkpoint_nodes) > 1:
            in_parallel(fetch_sidecar_logs, shells)
        if took_over:
            with problems.noted(), suppress(NodeLost):
                journal.result = migrate_checkpoints(record, journal.result, shells)
        journal.result = fetch_downloads(record, journal.result, shells, problems)
    except Interrupted as error:
        raise NodeError("The results were not all collected: a node is out of reach.") from error
    journal.update()


def _tell_where_files_are(plan: Plan, record: JobRecord, result: JobResult) -> None:
    for event in describe_folders(record, result.output):
        plan.report(event)
    shared = [volume for volume in volumes_of(plan.settings) if volume.kind in SHARED_KINDS and not volume.is_read_only]
    if shared and not result.output and (record.folder / CHECKPOINTS).exists():
        plan.report(Note(f"To keep checkpoints on the volume, and copy none: --output={shared[0].path}/output"))
    if (record.folder / "replaced").exists():
        plan.report(Note(f"The local files that downloads replaced are in {record.folder / 'replaced'}"))
    for edit in (path for path in result.downloads if f".local-{record.job}" in path):
        plan.report(Alert(f"A download replaced a file that you changed during the job. Yours is kept as {edit}"))


def _check_downloads(plan: Plan, record: JobRecord, result: JobResult) -> None:
    if result.pending_downloads and result.status == "succeeded":
        raise StorageError(f"{', '.join(result.pending_downloads)} was lost before its results could be fetched.")
    downloads = Downloads(record)
    for remote, local in plan.transfers.downloads:
        if remote not in downloads.written or remote in result.missing_downloads:
            continue
        found = [path for node in downloads.written[remote] for path in downloads.matches(node, remote)]
        has_files = any(path.is_file() for match in found for path in [match, *match.rglob("*")])
        unchanged = f" {local} is unchanged; the copy is in {record.folder / 'downloads'}" if local else ""
        if not found:
            plan.report(Alert(f"No node has a file to download at {shown(remote)}."))
        elif has_files and not any(downloads.written[remote].values()):
            older = f"The download {shown(remote)} is older than this job, which did not write it."
            plan.report(Alert(older + unchanged))
        elif local and result.status != "succeeded":
            plan.report(Alert(f"The job did not succeed, so{unchanged}"))
    if result.missing_downloads:
        what = "This cell wrote nothing" if result.cell else "No node has a file"
        text = f"{what} to download at {', '.join(map(shown, result.missing_downloads))}."
        if plan.settings.job.down:
            text += " The nodes are kept despite --down, in case it is elsewhere."
        raise StorageError(
            f"{text}\n{how_to_find_output(result)}\n"
            f"To give it up and end the nodes: {command_hint('terminate', f'--run={record.run}', '--force')}"
        )
