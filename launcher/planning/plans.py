"""The first half of a launch: every check that can be made before anything changes."""

import html
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import partial
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import Problems, SettingsError
from launcher.events import Alert, Event, Listener, Note
from launcher.planning.candidate_table import candidate_table
from launcher.planning.environments import check_image, job_environment, node_slots
from launcher.planning.gpus import usable_gpus
from launcher.planning.load import stored_values, with_defaults
from launcher.planning.local_files import with_local_files
from launcher.planning.transfers import Transfers, plan_transfers
from launcher.planning.upload_contents import upload_alerts
from launcher.planning.volume_paths import shared_checkpoints
from launcher.providers.base import TASK_PORTS, NoSuchType, Provider, ProviderPlan, node_names
from launcher.providers.lookups import AFRESH, Lookups
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.remote.job_folder import Environment
from launcher.settings.declaration import names_in
from launcher.settings.groups import COMMON_GROUPS, MAX_NODES, ContainerSettings, Settings, TaskSettings
from launcher.settings.masking import mask
from launcher.state.output import S3Error, s3_client, split_url
from launcher.state.result import JobResult
from launcher.types import Node, Slot, dollars, is_s3, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Workload
from launcher.workloads.registry import WORKLOADS, create_workload


@dataclass(frozen=True, repr=False)
class Plan:
    """What a launch would do. The properties, `candidates` and `to_dict` are public; the other fields are not."""

    settings: Settings
    provider: Provider
    workload: Workload
    transfers: Transfers
    provider_plan: ProviderPlan
    began: datetime
    report: Listener
    interrupt: Interrupt
    cell: Mapping[str, Any] = field(default_factory=dict)
    candidates: list[dict[str, Any]] = field(default_factory=list)
    """If the launch has a choice of types or regions, each candidate as in a result. This is the plan of one."""
    is_trial: bool = False
    """A trial is stopped once its rate is steady, and its checkpoints are not kept."""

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
    def checkpoint_nodes(self) -> list[str]:
        """The nodes whose checkpoints are shared and saved."""
        return [] if self.is_trial else list(self.workload.preparation().checkpoint_nodes)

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
    def summary(self) -> str:
        """What the job runs, and in which image if that is not the workload's own choice."""
        is_in_image = all(slot.in_container for slot in self.provider_plan.slots)
        image = self.settings.of(ContainerSettings).image
        return f"{self.workload.summary}, in {image}" if is_in_image else self.workload.summary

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
                shared_checkpoints=shared_checkpoints(self.settings, "<job>"),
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
        names = ("run", "nodes", "gpus", "hourly_cost", "ps_ceiling", "requests", "commands", "candidates")
        return {**{name: getattr(self, name) for name in names}, "reused": [node.id for node in self.reused]}

    def __repr__(self) -> str:
        cost = f", {dollars(self.hourly_cost)} an hour" if self.hourly_cost else ""
        size = f"{_count_nodes(self)}, {plural(self.gpus, 'GPU')}"
        return f"<Plan of run {self.run}: {size}{cost}; {self.summary}>"

    def _repr_html_(self) -> str:
        facts = {
            "run": f"{self.run} {self.provider.location()}",
            "workload": self.summary,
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
        if self.candidates:
            table = html.escape(candidate_table(self.candidates))
            rows.append(f'<tr><th>candidates</th><td style="text-align:left"><pre>{table}</pre></td></tr>')
        # Without these classes, MathJax takes what stands between two dollar signs for a formula.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'


def make_plan(
    settings: Settings,
    report: Listener,
    interrupt: Interrupt,
    *,
    offline: bool = False,
    began: datetime | None = None,
    lookups: Lookups = AFRESH,
) -> Plan:
    """Check a launch, and raise all its problems at once. With `offline`, ask neither the provider nor S3.

    A plan that was made with `lookups` that remember must not be carried out.
    """

    def report_masked(event: Event) -> None:  # A task's own output is passed on as its log has it.
        report(replace(event, text=mask(event.text, settings.job.env)) if isinstance(event, Note | Alert) else event)

    run = settings.run
    began = began or datetime.now(timezone.utc)
    problems = Problems()
    # These stand in for the workload's own if its settings are wrong, so that the other checks can still run.
    slots: Sequence[Slot] = run.worker_slots() + run.ps_slots()
    s3_inputs: Mapping[str, str] = {}
    more_uploads: Sequence[str] = ()
    if (total := len(node_names(slots))) > MAX_NODES:
        raise SettingsError(f"A run has at most {MAX_NODES} nodes, not {total}. Lower --num_workers or --num_ps.")
    settings = with_local_files(settings, problems)
    with problems.noted():
        _check_workload_choice(settings)
    with problems.noted():
        settings = WORKLOADS[settings.job.workload].complete(settings, offline)
    for note in _foreign_settings(settings):
        report_masked(note)
    provider = create_provider(settings, report_masked, interrupt, began, lookups)
    with problems.noted():
        gpus = settings.task.num_gpus or 1  # If the type is wrong, so that the other checks can still run.
        try:
            gpus = provider.gpus_per_worker()
        except NoSuchType as error:
            problems.append(error)
        with problems.noted():
            workload = create_workload(settings, usable_gpus(settings, gpus))
            slots = node_slots(settings, workload, provider)
            if settings.job.check and run.num_workers > 1:  # The check's all-reduce opens ports of its own choice.
                slots = [replace(slot, may_listen=True) for slot in slots]
            s3_inputs = workload.s3_inputs
            workload.check()
            more_uploads = workload.uploads
            check_image(settings, slots, lookups)
        provider_plan = ProviderPlan(slots=slots, reused=[]) if offline else provider.plan(slots)
        _check_node_credentials(settings, _s3_urls(settings, s3_inputs), provider_plan)
    transfers = plan_transfers(run.run, settings.job, more_uploads, problems)
    with problems.noted():
        for alert in lookups.get(("alerts", *transfers.uploads), partial(upload_alerts, transfers.uploads)):
            report_masked(alert)
    if not offline:
        for name, url in _s3_urls(settings, s3_inputs).items():
            with problems.noted():
                lookups.get((name, url, settings.aws), partial(_check_bucket, settings, name, url, report_masked))
    problems.raise_all()
    plan = Plan(settings, provider, workload, transfers, provider_plan, began, report_masked, interrupt)
    if not offline:
        for event in (Note(_describe_cluster(plan, gpus * run.num_workers)), *provider_plan.remarks):
            report_masked(event)
    return plan


def data_readers(plan: Plan) -> list[str]:
    """Return the nodes among which the staged data is shared out."""
    return [name for name in plan.nodes if split_name(name)[0] != "ps"]


def task_environment(plan: Plan) -> Environment:
    return job_environment(plan.settings, plan.workload, plan.provider_plan.slots, plan.transfers)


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
    unused = settings.changed().keys() - {*used, *names_in(ContainerSettings)}
    for provider in PROVIDERS.values():
        if ignored := [name for name in names_in(*provider.settings) if name in unused]:
            unused -= set(ignored)
            yield Note(f"Ignored, because they are for {provider}: {', '.join(ignored)}")


def _count_nodes(plan: Plan) -> str:
    roles = Counter(split_name(name)[0] for name in plan.nodes)
    return " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    size = f"{_count_nodes(plan)}, {plural(plan.gpus, 'GPU')}"
    return f"Run {plan.run} {plan.provider.location()}: {size}{unused}{reused}"


def _check_workload_choice(settings: Settings) -> None:
    """Refuse the settings that only another workload reads."""
    chosen = WORKLOADS[settings.job.workload]
    shared = [group for group in COMMON_GROUPS if group is not TaskSettings]
    foreign = settings.changed().keys() - set(names_in(*shared, *chosen.settings))
    for other in WORKLOADS.values():
        if unused := [name for name in names_in(*other.settings) if name in foreign]:
            hint = other.chosen_with or f"--workload={other.name}"
            raise SettingsError(f"The {chosen.name} workload does not use {' or '.join(unused)}. That is for {hint}.")


def _s3_urls(settings: Settings, workload_inputs: Mapping[str, str]) -> dict[str, str]:
    """Return all that the job reads from or writes to S3, by the name that messages give it."""
    job = settings.job
    given = {"data_dir": settings.task.data_dir, **workload_inputs, "output": job.output, "resume": job.resume}
    return {name: url for name, url in given.items() if url and is_s3(url)}


def _check_node_credentials(settings: Settings, urls: Mapping[str, str], provider_plan: ProviderPlan) -> None:
    has_keys = any(name.startswith("AWS_") for name, _ in settings.job.env)
    if provider_plan.no_s3_access and urls and not has_keys:
        raise SettingsError(
            f"The nodes need access to {' and '.join(urls.values())}, and your credentials are never copied to them.\n"
            f"{provider_plan.no_s3_access}"
        )


def _check_bucket(settings: Settings, name: str, url: str, report: Listener) -> None:
    """Check what can be seen from this computer before a node bills. The nodes check their own access."""
    bucket, prefix = split_url(f"{url.rstrip('/')}/checkpoints" if name == "resume" else url)
    # A job that lost its first node may have only the nodes' own copies.
    searched = prefix.removesuffix("s/") if name == "resume" else prefix
    try:
        with s3_client(settings.aws.profile, settings.aws.region) as client:
            is_empty = not client.list_objects_v2(Bucket=bucket, Prefix=searched, MaxKeys=1).get("Contents")
        if is_empty and name != "output":
            raise SettingsError(f"{name}={url}: there is nothing under s3://{bucket}/{prefix}.")
    except S3Error as error:
        if error.code in ("NoSuchBucket", "InvalidBucketName", "ParamValidationError"):
            raise SettingsError(f"{name}={url}: there is no bucket {bucket!r}.") from error
        report(Note(f"{url} is left for the nodes to check. From this computer: {error}."))
