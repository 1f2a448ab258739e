"""End a job's nodes that failed --check or have a faulty GPU, so that its next attempt gets others."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from launcher.errors import CloudError, JobFailed, NodeReclaimed, RunBusy, SettingsError
from launcher.events import Alert
from launcher.jobs.checkpoints.sharing import Rescued
from launcher.jobs.cluster_check import BadNodes
from launcher.jobs.fleet import Fleet
from launcher.jobs.gpu_faults import GpuFault
from launcher.jobs.journal import Journal
from launcher.jobs.rescue import rescue_nodes
from launcher.jobs.retries import earns_retry
from launcher.providers.base import TaskNetwork
from launcher.types import Failure, Node

MOST_AFTER_CHECKS = 2
"""How often a job may have nodes replaced that failed --check."""


class Replacement:
    """Each method either ends the nodes, once their output is safe, or raises the error that fails the job."""

    def __init__(self, fleet: Fleet, journal: Journal, why_no_retry: str) -> None:
        self.rescued: Rescued | None = None
        """Where the checkpoints are, if nodes have been replaced since the last attempt."""
        self._fleet = fleet
        self._journal = journal
        self._why_no_retry = why_no_retry

    def after_check(self, bad: BadNodes, network: TaskNetwork, used: Collection[str]) -> None:
        """`used` has the ids of the nodes on which the job's last attempt ran."""
        if why_not := self._why_not_after_check(bad):
            bad.reword(lambda text: f"{text}\n{why_not}")
            raise bad
        self._fleet.plan.report(Alert(f"{bad}\nReplacing {_names(bad.nodes)}.", repeats=True))
        # The record knows pending output by a node's name, which a new node has taken over without that output.
        unused = {node.id for node in bad.nodes} - set(used)
        self._journal.update(nodes=[node for node in self._journal.result.nodes if node["id"] not in unused])
        if problem := self._retire(bad.nodes, [node for node in bad.nodes if node.id in used], network, bad.failure):
            raise JobFailed(replace(bad.failure, message=f"{bad}\n{problem}"))

    def after_gpu_fault(self, fault: GpuFault, network: TaskNetwork) -> None:
        plan = self._fleet.plan
        if not (why_not := self._why_not_after_gpu_fault(fault)):
            number = len(self._journal.result.retried) + 1
            plan.report(Alert(f"Attempt {number} failed: {fault}\nReplacing {_names(fault.nodes)}.", repeats=True))
            self._journal.begin("setup")
            why_not = self._retire(fault.nodes, fault.nodes, network, fault.failure)
        if why_not:
            are_ended_anyway = plan.provider.replaces_nodes and plan.settings.job.down
            advice = plan.provider.how_to_replace(fault.nodes) if fault.nodes and not are_ended_anyway else ""
            message = f"{fault.failure.message}\nThe job is not retried. {why_not}\n{advice}"
            raise JobFailed(replace(fault.failure, message=message.rstrip()))

    def _why_not_after_check(self, bad: BadNodes) -> str | None:
        plan = self._fleet.plan
        if not bad.nodes:
            return "Other nodes would do no better, so none is replaced."
        if not plan.provider.replaces_nodes:
            return "This provider cannot replace a node."
        if sum(failure.kind == bad.kind for failure in self._journal.result.retried) >= MOST_AFTER_CHECKS:
            return f"Bad nodes have been replaced {MOST_AFTER_CHECKS} times, which is the limit."
        if len(bad.nodes) > max(2, len(plan.nodes) // 2):
            return "More than half of the nodes are bad, so they probably share a cause. None is replaced."
        return None

    def _why_not_after_gpu_fault(self, fault: GpuFault) -> str | None:
        plan = self._fleet.plan
        if not fault.nodes:
            return "No log tells which node has that GPU. Look for an Xid in `sudo dmesg` on each machine."
        if not plan.provider.replaces_nodes:
            return "This provider cannot give it another machine."
        if not earns_retry([*self._journal.result.retried, fault.failure], plan.settings.job):
            return "It has no attempt left (--max_attempts)."
        return self._why_no_retry

    def _retire(
        self, nodes: Sequence[Node], with_output: Sequence[Node], network: TaskNetwork, failure: Failure
    ) -> str | None:
        """End the nodes and record the failure, or return why they could not be ended."""
        fleet, journal = self._fleet, self._journal
        try:
            if with_output:
                rescued = rescue_nodes(fleet, journal, network, with_output)
                self.rescued = "here" if self.rescued == "here" else rescued  # No task has run since the last rescue.
            fleet.retire(nodes)
        except RunBusy:
            raise
        except (CloudError, SettingsError) as error:
            if not self._were_reclaimed(nodes):
                return f"{_names(nodes)} could not be replaced. {error}"
        journal.note_survivors(fleet.nodes)
        journal.begin("boot")
        journal.update(retried=[*journal.result.retried, failure])
        return None

    def _were_reclaimed(self, nodes: Sequence[Node]) -> bool:
        """Return whether the provider has taken these nodes meanwhile, so that the job goes on as after any loss."""
        with suppress(CloudError):
            losses = self._fleet.drop_lost()
            are_gone = not {node.id for node in nodes} & {node.id for node in self._fleet.nodes}
            return bool(losses) and are_gone and all(isinstance(loss, NodeReclaimed) for loss in losses)
        return False


def _names(nodes: Sequence[Node]) -> str:
    return ", ".join(f"{node.name} ({node.id})" for node in nodes)
