"""After a job: get what it made off the nodes, and later to the user's `output`."""

from dataclasses import replace

from launcher.errors import LauncherError, NodeError, StorageError
from launcher.events import Alert, Phase
from launcher.jobs.downloads import OWN_CHECKPOINTS, check_downloads, hand_over, with_downloads
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.storage import Storage
from launcher.planning.plans import Plan
from launcher.records.output import S3Refusal, deliver
from launcher.waiting import Interrupted


class Collector:
    def __init__(self, plan: Plan, fleet: Fleet, journal: Journal) -> None:
        self.needs_nodes = False
        """Whether they may hold the only copy of something."""
        self._plan = plan
        self._fleet = fleet
        self._journal = journal
        self._report = plan.provider.report
        self._nodes_sent_all = True

    def collect(self) -> None:
        plan, journal = self._plan, self._journal
        if not (journal.result.tasks and (plan.transfers.downloads or journal.result.output)):
            return
        self._report(Phase("Collecting the results"))
        try:
            self._flush()
            journal.result = with_downloads(journal.record, journal.result, self._fleet.running_shells())
            journal.update(downloads=hand_over(plan, journal.record, journal.result))
            check_downloads(plan, journal.record, journal.result)
        except (LauncherError, Interrupted) as error:
            self.needs_nodes = True
            if plan.settings.job.down:
                self._report(Alert("The nodes are kept despite --down: they may hold the only copy of a result."))
            if isinstance(error, Interrupted):
                raise NodeError("The results were not all collected: a node is out of reach.") from error
            raise

    def deliver(self) -> None:
        output, record = self._plan.settings.job.output, self._journal.record
        try:
            if output:
                deliver(record, output, self._plan.settings.ec2.profile)
        except S3Refusal as error:
            text = f"This computer could not add its files to {output}: {error}.\nThey are in {record.folder}."
            if not self._nodes_sent_all:
                raise StorageError(text) from error
            self._report(Alert(text))  # Only the nodes need access.

    def _flush(self) -> None:
        """What the nodes cannot send to S3 goes by way of this computer, which has their logs already."""
        journal, first = self._journal, self._plan.nodes[0]
        try:
            Storage(self._plan, journal.record).flush(self._fleet.running_shells())
        except (LauncherError, Interrupted) as error:
            self._report(Alert(f"{error}\nFetching the checkpoints to this computer instead.".lstrip()))
            self._nodes_sent_all = False
            pending = journal.result.pending_downloads
            journal.result = replace(
                journal.result, pending_downloads={**pending, first: [*pending.get(first, []), OWN_CHECKPOINTS]}
            )
