"""The first half of a launch: every check that can be made before anything changes."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import Problems, SettingsError
from launcher.events import Listener, Note
from launcher.planning import storage, transfers
from launcher.planning.masked_events import masked_events
from launcher.planning.transfers import Transfers
from launcher.planning.upload_contents import upload_alerts
from launcher.providers.base import TASK_PORTS, NoSuchType, Provider, ProviderPlan, node_names
from launcher.providers.registry import choose_provider
from launcher.remote.job_folder import Environment
from launcher.settings.groups import MAX_NODES, ImageSettings, RunSettings, Settings, changed_settings
from launcher.settings.load import stored_values, with_defaults
from launcher.settings.masking import mask
from launcher.state.result import Result
from launcher.types import Node, Slot, is_s3, plural, split_name
from launcher.workloads.base import NodeFacts, Placement, Workload
from launcher.workloads.command.workload import Command
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.tf_cnn_benchmarks.workload import TfCnnBenchmarks
from launcher.workloads.triton.workload import Triton


@dataclass(frozen=True)
class Plan:
    """What a launch would do. The properties and `to_dict` are public; the fields are not."""

    settings: Settings = field(repr=False)
    provider: Provider = field(repr=False)
    workload: Workload = field(repr=False)
    transfers: Transfers = field(repr=False)
    provider_plan: ProviderPlan = field(repr=False)
    began: datetime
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
            if is_s3(self.settings.benchmark.data_dir):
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
    settings = _with_local_files(settings, problems)
    more_uploads: list[str] = []
    with problems.noted():
        _check_workload_choice(settings)
    if run.provider == "local":
        settings = _with_absolute_paths(settings)
    for note in _foreign_settings(settings):
        report(note)
    provider = choose_provider(settings, report, interrupt, began)
    with problems.noted():
        gpus = settings.benchmark.num_gpus or 1  # If the type is wrong, so that the other checks can still run.
        try:
            gpus = provider.gpus_per_worker()
        except NoSuchType as error:
            problems.append(error)
        provider.slots = _nominal_slots(run)
        with problems.noted():
            workload = WORKLOADS[settings.job.workload](settings, gpus)
            provider.slots = workload.slots
            workload.check()
            more_uploads += workload.uploads
        provider_plan = ProviderPlan(reused=[]) if offline else provider.plan()
        storage.check_nodes_have_credentials(settings, provider_plan)
    moved = transfers.plan_transfers(run.run, settings.job, more_uploads, problems)
    with problems.noted():
        for alert in upload_alerts(moved.uploads):
            report(alert)
    problems += [] if offline else storage.bucket_problems(settings, report)
    problems.raise_all()
    plan = Plan(settings, provider, workload, moved, provider_plan, began)
    for event in [] if offline else [Note(_describe_cluster(plan, gpus * run.num_workers)), *provider_plan.remarks]:
        report(event)
    return plan


def data_readers(plan: Plan) -> list[str]:
    """The nodes among which a `data_dir` in S3 is shared out."""
    return [name for name in plan.nodes if split_name(name)[0] != "ps"]


def task_environment(plan: Plan) -> Environment:
    job = plan.settings.job
    return Environment(job.python, job.activate, plan.transfers.workdir, job.env)


def recorded_workload(result: Result) -> Workload:
    """That of a job which has run, to read its logs with."""
    settings = with_defaults(stored_values(result.settings, f"job {result.job}"))
    if result.provider == "kubernetes":
        settings = replace(settings, run=replace(settings.run, provider="kubernetes"))
    if result.workload not in WORKLOADS:
        raise SettingsError(f"Job {result.job} ran the workload {result.workload}, which needs a newer launcher.")
    return WORKLOADS[result.workload](settings, settings.benchmark.num_gpus or 0)


def _foreign_settings(settings: Settings) -> Iterator[Note]:
    ec2 = [*map(changed_settings, (settings.ec2, settings.image, settings.limits, settings.access))]
    given = {
        "ec2": [name for names in ec2 for name in names],
        "hosts": list(changed_settings(settings.hosts)),
        "kubernetes": list(changed_settings(settings.kubernetes)),
    }
    if settings.job.workload == Triton.name:
        given["kubernetes"] = [name for name in given["kubernetes"] if name != "image"]
    borrowed = {"hosts": vars(settings.access), "kubernetes": ("idle_minutes", "max_hours", "wait_for_capacity")}
    for provider, names in given.items():
        ignored = [name for name in names if name not in borrowed.get(settings.run.provider, ())]
        if ignored and provider != settings.run.provider:
            whose = "EC2" if provider == "ec2" else f"--provider={provider}"
            yield Note(f"Ignored, because they are for {whose}: {', '.join(ignored)}")


def _nominal_slots(run: RunSettings) -> list[Slot]:
    counts = {"worker": run.num_workers, "ps": 0 if run.colocate_ps else run.num_ps or 0}
    return [Slot(name=f"{role}/{rank}", node=f"{role}/{rank}") for role in counts for rank in range(counts[role])]


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    roles = Counter(split_name(name)[0] for name in plan.nodes)
    nodes = " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    return f"Run {plan.run} {plan.provider.where}: {nodes}, {plural(plan.gpus, 'GPU')}{unused}{reused}"


def _with_local_files(settings: Settings, problems: Problems) -> Settings:
    """Scripts are read now and paths made absolute, so that the settings mean the same to whoever attaches."""
    job, image = settings.job, settings.image
    with problems.noted():
        job = replace(job, setup=tuple(transfers.script_text("setup", each) for each in job.setup))
    with problems.noted():
        job = replace(job, output=transfers.local_output(job))
    with problems.noted():
        job = replace(job, resume=transfers.local_resume(job))
    with problems.noted():
        image = with_extra_script(image)
    repository, images = map(transfers.local_data, (settings.infer.model_repository, settings.infer.images))
    infer = replace(settings.infer, model_repository=repository, images=images)
    return replace(settings, job=job, image=image, infer=infer)


def with_extra_script(image: ImageSettings) -> ImageSettings:
    return replace(image, extra_script=image.extra_script and transfers.script_text("extra_script", image.extra_script))


def _check_workload_choice(settings: Settings) -> None:
    workload = settings.job.workload
    if workload != Command.name and (unused := list(changed_settings(settings.command))):
        raise SettingsError(f"The {workload} workload does not use {' or '.join(unused)}. That is for --command.")
    if workload != Triton.name and (unused := list(changed_settings(settings.infer))):
        raise SettingsError(f"The {workload} workload does not use {' or '.join(unused)}. That is for `infer`.")
    if settings.benchmark.copies > 1 and settings.job.resume:
        raise SettingsError("Copies keep no checkpoints, so they cannot resume.")
    if workload == TfCnnBenchmarks.name and settings.job.resume:
        raise SettingsError("tf_cnn_benchmarks cannot resume. The cnn workload and commands can.")


def _with_absolute_paths(settings: Settings) -> Settings:
    """Local tasks start in their node's folder, but the user's relative paths start here."""

    def absolute(path: str) -> str:
        return str(Path(path).absolute()) if Path(path).exists() else path

    job, benchmark = settings.job, settings.benchmark
    python = absolute(job.python) if job.python and "/" in job.python else job.python
    return replace(
        settings,
        job=replace(job, python=python, activate=job.activate and absolute(job.activate)),
        benchmark=replace(
            benchmark,
            benchmarks_dir=absolute(benchmark.benchmarks_dir),
            data_dir=benchmark.data_dir and absolute(benchmark.data_dir),
        ),
    )
