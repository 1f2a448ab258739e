"""The first half of a launch: every check that can be made before anything changes."""

import shlex
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from launcher.core import Node, Slot, plural, split_name
from launcher.errors import Problems, SettingsError
from launcher.events import Listener, Note
from launcher.providers.base import TASK_PORTS, NoSuchType, Offer, Provider, node_names
from launcher.providers.choose import choose_provider
from launcher.records.result import Result
from launcher.settings.groups import MAX_NODES, RunSettings, Settings, changed_settings
from launcher.settings.load import stored_values, with_defaults
from launcher.waiting import Interrupt
from launcher.workloads.base import NodeFacts, Seat, Workload
from launcher.workloads.cnn import Cnn
from launcher.workloads.tf_cnn_benchmarks import TfCnnBenchmarks

WORKLOADS = {workload.name: workload for workload in (TfCnnBenchmarks, Cnn)}


class Upload(NamedTuple):
    source: Path
    target: str


@dataclass(frozen=True)
class Plan:
    """What a launch would do. The properties and `to_dict` are public; the fields are not."""

    settings: Settings = field(repr=False)
    provider: Provider = field(repr=False)
    workload: Workload = field(repr=False)
    uploads: list[Upload] = field(repr=False)
    offer: Offer = field(repr=False)
    began: datetime

    @property
    def run(self) -> str:
        return self.settings.run.run

    @property
    def nodes(self) -> list[str]:
        """The names of the job's nodes."""
        return node_names(self.workload.slots)

    @property
    def reused(self) -> list[Node]:
        return self.offer.reused

    @property
    def gpus(self) -> int:
        return sum(slot.gpus for slot in self.workload.slots)

    @property
    def hourly_cost(self) -> float | None:
        return self.offer.hourly_cost

    @property
    def ps_ceiling(self) -> float | None:
        return self.offer.ps_ceiling

    @property
    def requests(self) -> list[dict[str, Any]]:
        return self.offer.requests

    @property
    def commands(self) -> dict[str, str]:
        """Each task's command line. What only a running node can tell stands in angle brackets."""

        def seat(slot: Slot) -> Seat:
            python = self.settings.job.python or "<python>"
            facts = NodeFacts(address=f"<{slot.node}>", home="<home>", folder="<job>", python=python, versions={})
            return Seat(slot=slot, node=facts, port=TASK_PORTS[self.workload.slots.index(slot)])

        return {
            task.name: shlex.join([*(f"{name}={value}" for name, value in task.env.items()), *task.argv])
            for task in self.workload.tasks([seat(slot) for slot in self.workload.slots])
        }

    def to_dict(self) -> dict[str, Any]:
        """The document that `plan --json` prints."""
        names = ("run", "nodes", "gpus", "hourly_cost", "ps_ceiling", "requests", "commands")
        return {**{name: getattr(self, name) for name in names}, "reused": [node.id for node in self.reused]}


def make_plan(settings: Settings, report: Listener, interrupt: Interrupt) -> Plan:
    """Raises all problems at once."""
    run, began, problems = settings.run, datetime.now(timezone.utc), Problems()
    if (total := run.num_workers + (0 if run.colocate_ps else run.num_ps or 0)) > MAX_NODES:
        raise SettingsError(f"A run has at most {MAX_NODES} nodes, not {total}. Lower --num_workers or --num_ps.")
    uploads = []
    for text in settings.job.upload:
        with problems.noted():
            uploads.append(parse_upload(text))
    if run.provider == "local":
        settings = _with_absolute_paths(settings)
    for whose, groups in _foreign_groups(settings).items():
        if ignored := [name for group in groups for name in changed_settings(group)]:
            report(Note(f"Ignored, because they are for {whose}: {', '.join(ignored)}"))
    provider = choose_provider(settings, report, interrupt, began)
    with problems.noted():
        gpus = settings.benchmark.num_gpus or 1  # If the type is wrong, so that the other checks can still run.
        try:
            gpus = provider.gpus_per_worker()
        except NoSuchType as error:
            problems.append(error)
        provider.slots = _nominal_slots(run)
        with problems.noted():
            workload = WORKLOADS[settings.job.workload](run, settings.benchmark, gpus)
            provider.slots = workload.slots
            uploads += map(parse_upload, workload.uploads)
        offer = provider.plan()
    problems.raise_all()
    plan = Plan(settings, provider, workload, uploads, offer, began)
    for event in [Note(_describe_cluster(plan, gpus * run.num_workers)), *offer.remarks]:
        report(event)
    return plan


def recorded_workload(result: Result) -> Workload:
    """That of a job which has run, to read its logs with."""
    settings = with_defaults(stored_values(result.settings, f"job {result.job}"))
    if result.workload not in WORKLOADS:
        raise SettingsError(f"Job {result.job} ran the workload {result.workload}, which needs a newer launcher.")
    return WORKLOADS[result.workload](settings.run, settings.benchmark, settings.benchmark.num_gpus or 0)


def _foreign_groups(settings: Settings) -> dict[str, list[Any]]:
    """By the provider that they are for."""
    name = settings.run.provider
    ec2 = [] if name == "ec2" else [settings.ec2, settings.limits, *[settings.access] * (name == "local")]
    return {"EC2": ec2, "--provider=hosts": [] if name == "hosts" else [settings.hosts]}


def _nominal_slots(run: RunSettings) -> list[Slot]:
    counts = {"worker": run.num_workers, "ps": 0 if run.colocate_ps else run.num_ps or 0}
    return [Slot(name=f"{role}/{rank}", node=f"{role}/{rank}") for role in counts for rank in range(counts[role])]


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    roles = Counter(split_name(name)[0] for name in plan.nodes)
    nodes = " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    return f"Run {plan.run} {plan.provider.where}: {nodes}, {plural(plan.gpus, 'GPU')}{unused}{reused}"


def parse_upload(text: str) -> Upload:
    source, _, target = text.rpartition(":")
    if not (source and target):
        raise SettingsError(f"upload={text} must have the form LOCAL:REMOTE, such as ./code:~/code.")
    path = Path(source).expanduser().resolve()
    if not (path.is_file() or path.is_dir()):
        raise SettingsError(f"upload={text}: there is no file or folder {path}.")
    return Upload(path, target)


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
