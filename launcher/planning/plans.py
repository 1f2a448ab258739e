"""The first half of a launch: every check that can be made before anything changes."""

import html
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import Problems, SettingsError
from launcher.events import Alert, Event, Listener, Note
from launcher.planning import storage, transfers
from launcher.planning.load import stored_values, with_defaults
from launcher.planning.local_files import with_local_files
from launcher.planning.transfers import Transfers
from launcher.planning.upload_contents import upload_alerts
from launcher.providers.base import TASK_PORTS, NoSuchType, Provider, ProviderPlan, node_names
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.remote.job_folder import Environment
from launcher.settings.declaration import changed_settings, names_in
from launcher.settings.groups import COMMON_GROUPS, MAX_NODES, RunSettings, Settings
from launcher.settings.masking import Variables, mask
from launcher.state.result import JobResult
from launcher.types import Node, Slot, dollars, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Workload
from launcher.workloads.registry import WORKLOADS, create_workload


@dataclass(frozen=True, repr=False)
class Plan:
    """What a launch would do. The properties and `to_dict` are public; the fields are not."""

    settings: Settings
    provider: Provider
    workload: Workload
    transfers: Transfers
    provider_plan: ProviderPlan
    began: datetime
    report: Listener
    interrupt: Interrupt
    cell: Mapping[str, Any] = field(default_factory=dict)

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
        job = self.settings.job
        placements = []
        for index, slot in enumerate(self.workload.slots):
            node = NodeFacts(
                address=f"<{slot.node}>",
                home="<home>",
                folder="<job>",
                python=job.python or "<python>",
                versions={},
                staged_data="<data>" if self.workload.staged_data else None,
                has_output=bool(job.output),
            )
            placements.append(Placement(slot=slot, node=node, port=TASK_PORTS[index]))
        lines = {}
        for task in self.workload.tasks(placements):
            words = [*(f"{name}={value}" for name, value in task.env.items()), *task.argv]
            lines[task.name] = shlex.join(mask(word, job.env) for word in words)
        return lines

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `plan --json` prints."""
        names = ("run", "nodes", "gpus", "hourly_cost", "ps_ceiling", "requests", "commands")
        return {**{name: getattr(self, name) for name in names}, "reused": [node.id for node in self.reused]}

    def __repr__(self) -> str:
        cost = f", {dollars(self.hourly_cost)} an hour" if self.hourly_cost else ""
        return (
            f"<Plan of run {self.run}: {_count_nodes(self)}, {plural(self.gpus, 'GPU')}{cost}; {self.workload.summary}>"
        )

    def _repr_html_(self) -> str:
        facts = {
            "run": f"{self.run} {self.provider.location()}",
            "workload": self.workload.summary,
            "nodes": _count_nodes(self),
            "reused": ", ".join(node.name for node in self.reused),
            "GPUs": str(self.gpus),
            "cost": self.hourly_cost and f"{dollars(self.hourly_cost)} an hour",
            "ps ceiling": self.ps_ceiling and f"{self.ps_ceiling:,.0f} images/sec",
        }
        rows = [
            f'<tr><th>{label}</th><td style="text-align:left">{html.escape(fact)}</td></tr>'
            for label, fact in facts.items()
            if fact
        ]
        # Without these classes, MathJax takes what stands between two dollar signs for a formula.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def make_plan(settings: Settings, report: Listener, interrupt: Interrupt, *, offline: bool = False) -> Plan:
    """Check a launch, and raise all its problems at once. With `offline`, ask neither the provider nor S3."""
    run = settings.run
    began = datetime.now(timezone.utc)
    problems = Problems()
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
    if not offline:
        problems += storage.bucket_problems(settings, urls, report)
    problems.raise_all()
    plan = Plan(settings, provider, workload, moved, provider_plan, began, report, interrupt)
    if not offline:
        report(Note(_describe_cluster(plan, gpus * run.num_workers)))
        for remark in provider_plan.remarks:
            report(remark)
    return plan


def masked_events(report: Listener, env: Variables) -> Listener:
    """Return a listener that masks secrets in notes and alerts. A task's own output is passed on as its log has it."""

    def report_masked(event: Event) -> None:
        report(replace(event, text=mask(event.text, env)) if isinstance(event, Note | Alert) else event)

    return report_masked


def data_readers(plan: Plan) -> list[str]:
    """Return the nodes among which the staged data is shared out."""
    return [name for name in plan.nodes if split_name(name)[0] != "ps"]


def task_environment(plan: Plan) -> Environment:
    job = plan.settings.job
    return Environment(job.python, job.activate, plan.transfers.workdir, job.env)


def recorded_workload(result: JobResult) -> Workload:
    """Return the workload of a job that has run, to read its logs with."""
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
    """Return the slots to check the provider with when the workload's own settings are wrong."""
    counts = {"worker": run.num_workers, "ps": 0 if run.colocate_ps else run.num_ps or 0}
    return [Slot(name=f"{role}/{rank}", node=f"{role}/{rank}") for role in counts for rank in range(counts[role])]


def _count_nodes(plan: Plan) -> str:
    roles = Counter(split_name(name)[0] for name in plan.nodes)
    return " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    return (
        f"Run {plan.run} {plan.provider.location()}: {_count_nodes(plan)}, {plural(plan.gpus, 'GPU')}{unused}{reused}"
    )


def _check_workload_choice(settings: Settings) -> None:
    """Refuse the settings that only another workload reads."""
    chosen = WORKLOADS[settings.job.workload]
    for other in WORKLOADS.values():
        groups = [group for group in other.settings if group not in (*COMMON_GROUPS, *chosen.settings)]
        if unused := [name for group in groups for name in changed_settings(settings.of(group))]:
            hint = other.chosen_with or f"--workload={other.name}"
            raise SettingsError(f"The {chosen.name} workload does not use {' or '.join(unused)}. That is for {hint}.")
