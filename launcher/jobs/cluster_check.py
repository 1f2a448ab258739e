"""--check: test a job's nodes once they are set up, with the tasks and rules of `launcher check`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from launcher.errors import JobCancelled, JobFailed, NodeError, NodeLost, NodeUnfit
from launcher.events import Alert, Note
from launcher.jobs.attempt import Attempt, TaskPolicy
from launcher.jobs.fleet import Fleet
from launcher.jobs.journal import Journal
from launcher.jobs.transfer.s3_sync import setup_step_name
from launcher.planning.plans import Plan, task_environment
from launcher.providers.base import TaskNetwork
from launcher.remote import files
from launcher.remote.job_folder import Environment
from launcher.state.result import JobResult
from launcher.types import Failure, Finding, Node, Slot, gpus_seen, plural, split_name
from launcher.workloads.base import NodeFacts, Placement
from launcher.workloads.check import SILENT_SECONDS, describe_all_reduce
from launcher.workloads.check.log import BAD_NODE, CheckLog
from launcher.workloads.check.workload import Check, judge_logs, settling_task

SETTLE_SECONDS = 120


class BadNodes(NodeUnfit):
    """The check before a job has failed."""

    kind = BAD_NODE
    task: str | None = None
    nodes: Sequence[Node] = ()
    """There are none if other nodes would do no better."""

    @property
    def failure(self) -> Failure:
        return Failure(self.kind, self.task, str(self))


def check_nodes(fleet: Fleet, journal: Journal, network: TaskNetwork) -> None:
    """Check the fleet's nodes and record what they measured. Raise BadNodes if the job must not run on them."""
    plan, number = fleet.plan, len(journal.result.retried) + 1
    if not plan.settings.job.check:
        return
    check = Check(plan.settings.replace(device=None, num_gpus=None), gpus=0)
    archive = files.archive_of(check.preparation().files)
    fleet.run_parallel(lambda lease: files.unpack(lease.folder.shell, lease.path, archive), [*fleet.leases.values()])
    placements = _placements(fleet, network)
    _let_settle(fleet, journal, number, placements)
    environment = _environment(plan, [placed.slot.name for placed in placements])
    policy = TaskPolicy(
        "Checking the nodes", check.reader, environment, SILENT_SECONDS, network.prefix, True, has_ranks=False
    )
    attempt = Attempt(number, plan, policy, check.tasks(placements), fleet.leases, journal.record)
    plan.report(Note(f"Logs of the check: {journal.record.folder}/attempt-{number}/check_*"))
    try:
        attempt.run(lambda: None, lambda _: False)
    except JobFailed as error:
        if isinstance(error, JobCancelled) or error.failure.kind != BAD_NODE:  # The rules name a node that hangs too.
            raise
    outcome = judge_logs(follower.reader for follower in attempt.followers if isinstance(follower.reader, CheckLog))
    journal.update(check=outcome.to_dict(), findings=outcome.findings)
    if failure := outcome.failure:
        bad = BadNodes(failure.message)
        bad.task = failure.task
        bad.nodes = [] if outcome.has_cluster_fault else [node for node in fleet.nodes if node.name in outcome.states]
        raise bad
    lines = [f"The check of {plural(len(placements), 'node')} has passed."]
    if outcome.all_reduce:
        lines.append(f"The all-reduce had {describe_all_reduce(outcome.all_reduce)}.")
    plan.report(Note("\n".join([" ".join(lines), *(f"  Skipped: {line}" for line in outcome.skipped)])))
    for finding in outcome.findings:
        plan.report(Alert(finding.message))


def with_unreachable_node(result: JobResult, plan: Plan) -> JobResult:
    """Add a finding to a check that has failed because the launcher itself lost a node, which no log can show."""
    failure = result.failure
    if not (isinstance(plan.workload, Check) and failure and failure.kind in (NodeError.kind, NodeLost.kind)):
        return result
    named = [name for name in dict.fromkeys(re.findall(r"\w+/\d+", failure.message)) if name in plan.nodes]
    return replace(result, findings=[Finding("unreachable_node", name, failure.message) for name in named])


def _let_settle(fleet: Fleet, journal: Journal, number: int, placements: Sequence[Placement]) -> None:
    """Wait until each node has written out what was installed, and has started the job's Python once.

    Without that, a new node among warm ones would seem to have a slow disk, or come too late to meet its peers.
    """
    tasks = [settling_task(setup_step_name("settle", placed.slot.node), placed) for placed in placements]
    environment = _environment(fleet.plan, [task.name for task in tasks])
    policy = TaskPolicy(
        "Letting the nodes settle", lambda task: CheckLog(task, task), environment, SETTLE_SECONDS, (), True, False
    )
    try:
        Attempt(number, fleet.plan, policy, tasks, fleet.leases, journal.record).run(lambda: None, lambda _: False)
    except JobFailed as error:
        if isinstance(error, JobCancelled):  # Whatever else is wrong, the check names it.
            raise


def _placements(fleet: Fleet, network: TaskNetwork) -> list[Placement]:
    """Return a placement on each node, the workers first. No node has been probed yet, as a bad one would fail that."""
    plan, placements = fleet.plan, []
    nodes = sorted(fleet.nodes, key=lambda node: split_name(node.name)[0] != "worker")
    for node, port in zip(nodes, network.ports(len(nodes)), strict=True):
        gpus = gpus_seen(plan.workload.slots, node.name)
        facts = NodeFacts(
            address=str(node.private_address),
            home="",
            folder=fleet.leases[node.name].path,
            python="python",
            versions={},
            hardware={"baseline_gbit": plan.provider_plan.baseline_gbit.get(node.type)},
            efa_interfaces=node.efa_interfaces,
        )
        slot = Slot(name=setup_step_name("check", node.name), node=node.name, gpus=gpus)
        placements.append(Placement(slot=slot, node=facts, port=port))
    return placements


def _environment(plan: Plan, tasks: Sequence[str]) -> Environment:
    """Return the job's own environment, with its image if all its tasks run there."""
    environment = task_environment(plan)
    container = environment.container
    return replace(
        environment, container=replace(container, tasks=tasks) if container and container.has_setup else None
    )
