"""A supervisor's last work on the nodes: get what the job made off them, and see that it is what was asked for."""

from datetime import datetime
from pathlib import Path

from launcher.errors import LauncherError, NodeError, Problems, StorageError, command_hint
from launcher.events import Alert, Phase
from launcher.jobs.downloads import copies, fetch_downloads
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.storage import Storage
from launcher.planning.plans import Plan
from launcher.waiting import Interrupted

CLOCK_SLACK_SECONDS = 2


class Collector:
    def __init__(self, plan: Plan, fleet: Fleet, journal: Journal) -> None:
        self.needs_nodes = False
        """Whether a download may lie on them under another name."""
        self._plan = plan
        self._fleet = fleet
        self._journal = journal
        self._report = plan.provider.report

    def collect(self) -> None:
        journal, problems = self._journal, Problems()
        if not (journal.result.tasks and (journal.result.pending_downloads or journal.result.output)):
            return
        self._report(Phase("Collecting the results"))
        try:
            Storage(self._plan, journal.record).flush(self._fleet.running_shells())
        except (LauncherError, Interrupted) as error:
            self._report(Alert(f"{error}\nWhat is not in S3 goes there by way of this computer.".lstrip()))
        try:
            journal.result = fetch_downloads(journal.record, journal.result, self._fleet.running_shells(), problems)
        except Interrupted as error:
            raise NodeError("The results were not all collected: a node is out of reach.") from error
        journal.update()
        problems.raise_all(StorageError)
        self._check()

    def _check(self) -> None:
        record, result = self._journal.record, self._journal.result
        if result.pending_downloads and result.status == "succeeded":
            raise StorageError(f"{', '.join(result.pending_downloads)} was lost before its results could be fetched.")
        began = datetime.fromisoformat(str(result.started)).timestamp() - CLOCK_SLACK_SECONDS
        missing = []
        for remote, _ in self._plan.transfers.downloads:
            shown, found = (
                remote.replace("/./", "/"),
                [path for paths in copies(record, result, remote) for path in paths],
            )
            if not found:
                missing.append(shown)
            elif all(_last_changed(path) < began for path in found):
                self._report(Alert(f"The download {shown} is older than this job, which did not write it."))
        text = f"No node has a file to download at {', '.join(missing)}."
        if missing and result.status == "succeeded":
            self.needs_nodes = True
            kept = " The nodes are kept despite --down, in case it is elsewhere." * self._plan.settings.job.down
            raise StorageError(
                f"{text}{kept}\nLook for it with {command_hint('ssh', record.run)}, and fetch it with another job: "
                "--command=true --download=PATH, where PATH starts in the node's home."
            )
        if missing:
            self._report(Alert(text))


def _last_changed(path: Path) -> float:
    return max((each.stat().st_mtime for each in (path, *path.rglob("*")) if each.is_file()), default=0)
