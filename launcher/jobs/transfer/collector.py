"""A supervisor's last work on the nodes: get what the job made off them, and see that it is what was asked for."""

from collections.abc import Callable
from contextlib import suppress

from launcher.concurrency import Interrupted, in_parallel
from launcher.errors import LauncherError, NodeError, NodeLost, Problems, StorageError, command_hint
from launcher.events import Alert, Note, Phase
from launcher.jobs.checkpoints.downloading import describe_folders
from launcher.jobs.checkpoints.migration import migrate_checkpoints
from launcher.jobs.checkpoints.sharing import send_the_rest
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.recovery import fetch_logs
from launcher.jobs.termination import how_to_find_output
from launcher.jobs.transfer.downloads import Downloads, fetch_downloads, shown
from launcher.jobs.transfer.s3_sync import S3Sync
from launcher.jobs.transfer.unfetched import unmark_fetched
from launcher.planning.plans import Plan
from launcher.remote.job_folder import JobFolder
from launcher.remote.shell import Shell
from launcher.state.job_record import JobRecord


class Collector:
    def __init__(self, plan: Plan, fleet: Fleet, journal: Journal) -> None:
        self._plan = plan
        self._fleet = fleet
        self._journal = journal
        self._report = plan.report

    def collect(self, *, took_over: bool) -> None:
        record, problems = self._journal.record, Problems()
        if not self._journal.result.tasks:
            return
        record.check_lock()
        self._fetch(problems, took_over=took_over)
        misnamed = [earlier.job for earlier, result in JobRecord.history(record.run) if result.missing_downloads]
        unmark_fetched(record.run, [record.job, *misnamed], self._fleet.running_shells())
        problems.raise_all(StorageError)
        self._check()

    def _fetch(self, problems: Problems, *, took_over: bool) -> None:
        journal, plan, shells = self._journal, self._plan, self._fleet.running_shells()
        if not (journal.result.pending_downloads or journal.result.output or took_over):
            return
        self._report(Phase("Collecting the results"))
        self._try_s3(lambda: send_the_rest(plan, journal.record, journal.result.attempts, shells))
        self._try_s3(lambda: S3Sync(plan, journal.record).flush(shells))
        try:
            # Before the downloads, which keep a node that stops meanwhile.
            if journal.result.output or len(plan.workload.preparation().checkpoint_nodes) > 1:
                in_parallel(self._fetch_sidecar_logs, shells)
            if took_over:
                with problems.noted(), suppress(NodeLost):
                    journal.note_result(migrate_checkpoints(journal.record, journal.result, shells))
            journal.note_result(fetch_downloads(journal.record, journal.result, shells, problems))
        except Interrupted as error:
            raise NodeError("The results were not all collected: a node is out of reach.") from error
        journal.update()
        self._tell_where_files_are()

    def _fetch_sidecar_logs(self, shell: Shell) -> None:
        """Fetch the logs that say why a copy was not made. Nothing follows them during the job."""
        record = self._journal.record
        with suppress(LauncherError):
            fetch_logs(record, JobFolder(shell, record.job))

    def _try_s3(self, send: Callable[[], None]) -> None:
        try:
            send()
        except (LauncherError, Interrupted) as error:
            self._report(Alert(f"{error}\nWhat is not in S3 goes there by way of this computer.".lstrip()))

    def _tell_where_files_are(self) -> None:
        folder = self._journal.record.folder
        for event in describe_folders(self._journal.record, self._journal.result.output):
            self._report(event)
        if (folder / "replaced").exists():
            self._report(Note(f"The local files that downloads replaced are in {folder / 'replaced'}"))
        for edit in (path for path in self._journal.result.downloads if f".local-{folder.name}" in path):
            self._report(Alert(f"A download replaced a file that you changed during the job. Yours is kept as {edit}"))

    def _check(self) -> None:
        record, result = self._journal.record, self._journal.result
        if result.pending_downloads and result.status == "succeeded":
            raise StorageError(f"{', '.join(result.pending_downloads)} was lost before its results could be fetched.")
        downloads = Downloads(record)
        for remote, local in self._plan.transfers.downloads:
            if remote not in downloads.written or remote in result.missing_downloads:
                continue
            found = [path for node in downloads.written[remote] for path in downloads.matches(node, remote)]
            has_files = any(path.is_file() for match in found for path in [match, *match.rglob("*")])
            unchanged = f" {local} is unchanged; the copy is in {record.folder / 'downloads'}" if local else ""
            if not found:
                self._report(Alert(f"No node has a file to download at {shown(remote)}."))
            elif has_files and not any(downloads.written[remote].values()):
                older = f"The download {shown(remote)} is older than this job, which did not write it."
                self._report(Alert(older + unchanged))
            elif local and result.status != "succeeded":
                self._report(Alert(f"The job did not succeed, so{unchanged}"))
        if result.missing_downloads:
            what = "This cell wrote nothing" if result.cell else "No node has a file"
            text = f"{what} to download at {', '.join(map(shown, result.missing_downloads))}."
            if self._plan.settings.job.down:
                text += " The nodes are kept despite --down, in case it is elsewhere."
            raise StorageError(
                f"{text}\n{how_to_find_output(result)}\n"
                f"To give it up and end the nodes: {command_hint('terminate', f'--run={record.run}', '--force')}"
            )
