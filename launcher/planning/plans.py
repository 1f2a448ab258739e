"""The first half of a launch: every check that can be made before anything changes."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import Problems, SettingsError
from launcher.events import Listener, Note
from launcher.planning import storage, transfers
from launcher.planning.load import stored_values, with_defaults
from launcher.planning.local_files import with_local_files
from launcher.planning.masked_events import masked_events
from launcher.planning.transfers import Transfers
from launcher.planning.upload_contents import upload_alerts
from launcher.providers.base import TASK_PORTS, NoSuchType, Provider, ProviderPlan, node_names
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.remote.job_folder import Environment
from launcher.settings.declaration import changed_settings, names_in
from launcher.settings.groups import MAX_NODES, RunSettings, Settings
from launcher.settings.masking import mask
from launcher.state.result import JobResult
from launcher.types import Node, Slot, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Workload
from launcher.workloads.registry import WORKLOADS, create_workload


@dataclass(frozen=True)
class Plan:
    """What a launch would do. The properties and `to_dict` are public; the fields are not."""

    settings: Settings = field(repr=False)
    provider: Provider = field(repr=False)
    workload: Workload = field(repr=False)
    transfers: Transfers = field(repr=False)
    provider_plan: ProviderPlan = field(repr=False)
    began: datetime
    report: Listener = field(repr=False)
    interrupt: Interrupt = field(repr=False)
    cell: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @property
    def run(self) -> str:
        return self.settings.run.run

    @property
    def nodes(self) -> list[str]:
        """The names of the job's nodes."""
        return node_names(self.workload.slots)

    @property
    def reused(self) -> list[Node]:
        return self.provider_plan.reused

    @property
    def gpus(self) -> int:
        return sum(slot.gpus for slot in self.workload.slots)

    @property
    def hourly_cost(self) -> float | None:
        return self.provider_plan.hourly_cost

    @property
    def ps_ceiling(self) -> float | None:
        return self.provider_plan.ps_ceiling

    @property
    def requests(self) -> list[dict[str, Any]]:
        return self.provider_plan.requests

    @property
    def commands(self) -> dict[str, str]:
        """Each task's command line. What only a running node can tell stands in angle brackets."""

        def placement(slot: Slot) -> Placement:
            python = self.settings.job.python or "<python>"
            facts = NodeFacts(
                address=f"<{slot.node}>",
                home="<home>",
                folder="<job>",
                python=python,
                versions={},
                has_output=bool(self.settings.job.output),
            )
            if self.workload.staged_data:
                facts = replace(facts, staged_data="<data>")
            return Placement(slot=slot, node=facts, port=TASK_PORTS[self.workload.slots.index(slot)])

        lines = {}
        for task in self.workload.tasks([placement(slot) for slot in self.workload.slots]):
            words = [*(f"{name}={value}" for name, value in task.env.items()), *task.argv]
            lines[task.name] = shlex.join(mask(word, self.settings.job.env) for word in words)
        return lines

    def to_dict(self) -> dict[str, Any]:
        """The document that `plan --json` prints."""
        names = ("run", "nodes", "gpus", "hourly_cost", "ps_ceiling", "requests", "commands")
        return {**{name: getattr(self, name) for name in names}, "reused": [node.id for node in self.reused]}


def make_plan(settings: Settings, report: Listener, interrupt: Interrupt, *, offline: bool = False) -> Plan:
    """Raises all problems at once. One that is made `offline` asks neither the provider nor S3."""
    run, began, problems = settings.run, datetime.now(timezone.utc), Problems()
    report = masked_events(report, settings.job.env)
    if (total := run.num_workers + (0 if run.colocate_ps else run.num_ps or 0)) > MAX_NODES:
        raise SettingsError(f"A run has at most {MAX_NODES} nodes, not {total}. Lower --num_workers or --num_ps.")
    settings = with_local_files(settings, problems)
    more_uploads: list[str] = []
    urls = storage.s3_urls(settings, {})
    with problems.noted():
        _check_workload_choice(settings)
    for note in _foreign_settings(settings):
        report(note)
    provider = create_provider(settings, report, interrupt, began)
    with problems.noted():
        gpus = settings.task.num_gpus or 1  # If the type is wrong, so that the other checks can still run.
        try:
            gpus = provider.gpus_per_worker()
        except NoSuchType as error:
            problems.append(error)
        slots: Sequence[Slot] = _nominal_slots(run)
        with problems.noted():
            workload = create_workload(settings, gpus)
            slots = workload.slots
            urls = storage.s3_urls(settings, workload.s3_inputs)
            workload.check()
            more_uploads += workload.uploads
        provider_plan = ProviderPlan(slots=slots, reused=[]) if offline else provider.plan(slots)
        storage.check_nodes_have_credentials(settings, urls, provider_plan)
    moved = transfers.plan_transfers(run.run, settings.job, more_uploads, problems)
    with problems.noted():
        for alert in upload_alerts(moved.uploads):
            report(alert)
    problems += [] if offline else storage.bucket_problems(settings, urls, report)
    problems.raise_all()
    plan = Plan(settings, provider, workload, moved, provider_plan, began, report, interrupt)
    for event in [] if offline else [Note(_describe_cluster(plan, gpus * run.num_workers)), *provider_plan.remarks]:
        report(event)
    return plan


def data_readers(plan: Plan) -> list[str]:
    """The nodes among which a `data_dir` in S3 is shared out."""
    return [name for name in plan.nodes if split_name(name)[0] != "ps"]


def task_environment(plan: Plan) -> Environment:
    job = plan.settings.job
    return Environment(job.python, job.activate, plan.transfers.workdir, job.env)


def recorded_workload(result: JobResult) -> Workload:
    """That of a job which has run, to read its logs with."""
    if result.workload not in WORKLOADS:
        raise SettingsError(f"Job {result.job} ran the workload {result.workload}, which needs a newer launcher.")
    settings = with_defaults(stored_values(result.settings, f"job {result.job}")).replace(workload=result.workload)
    if provider := PROVIDERS.get(str(result.provider)):
        settings = replace(settings, node_kind=provider.node_kind)
    return create_workload(settings, settings.task.num_gpus or 0)


def _foreign_settings(settings: Settings) -> Iterator[Note]:
    """Name the settings that were given, and that only another provider honours."""
    used = names_in(*PROVIDERS[settings.run.provider].settings, *WORKLOADS[settings.job.workload].settings)
    unused = settings.changed().keys() - set(used)
    for provider in PROVIDERS.values():
        if ignored := [name for name in names_in(*provider.settings) if name in unused]:
            unused -= set(ignored)
            yield Note(f"Ignored, because they are for {provider}: {', '.join(ignored)}")


def _nominal_slots(run: RunSettings) -> list[Slot]:
    counts = {"worker": run.num_workers, "ps": 0 if run.colocate_ps else run.num_ps or 0}
    return [Slot(name=f"{role}/{rank}", node=f"{role}/{rank}") for role in counts for rank in range(counts[role])]


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    roles = Counter(split_name(name)[0] for name in plan.nodes)
    nodes = " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    return f"Run {plan.run} {plan.provider.location()}: {nodes}, {plural(plan.gpus, 'GPU')}{unused}{reused}"


def _check_workload_choice(settings: Settings) -> None:
    chosen = settings.job.workload
    for other in WORKLOADS.values():
        if other.name != chosen and other.chosen_with and (unused := changed_settings(settings.of(other.settings[0]))):
            raise SettingsError(
                f"The {chosen} workload does not use {' or '.join(unused)}. That is for {other.chosen_with}."
            )
