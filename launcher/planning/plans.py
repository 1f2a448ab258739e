"""The first half of a launch: every check that can be made before anything changes."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from launcher.core import Node, plural, split_name
from launcher.errors import SettingsError
from launcher.events import Listener, Note
from launcher.providers.base import Provider, node_names
from launcher.providers.choose import choose_provider
from launcher.settings.groups import MAX_NODES, JobSettings, Settings, changed_settings
from launcher.waiting import Interrupt
from launcher.workloads.base import Workload
from launcher.workloads.cnn import Cnn
from launcher.workloads.tf_cnn_benchmarks import TfCnnBenchmarks

WORKLOADS = {workload.name: workload for workload in (TfCnnBenchmarks, Cnn)}


class Upload(NamedTuple):
    source: Path
    target: str


@dataclass(frozen=True)
class Plan:
    job: JobSettings
    provider: Provider
    workload: Workload
    uploads: list[Upload]
    reused: list[Node]

    @property
    def gpus(self) -> int:
        return sum(slot.gpus for slot in self.workload.slots)


def make_plan(settings: Settings, report: Listener, interrupt: Interrupt) -> Plan:
    if (total := settings.run.num_workers + (settings.run.num_ps or 0)) > MAX_NODES:
        raise SettingsError(f"A run has at most {MAX_NODES} nodes, not {total}. Lower --num_workers or --num_ps.")
    uploads = [_parse_upload(text) for text in settings.job.upload]
    if settings.run.provider == "local":
        settings = _with_absolute_paths(settings)
        if ignored := [*changed_settings(settings.ec2), *changed_settings(settings.access)]:
            report(Note(f"Ignored, because they are for EC2: {', '.join(ignored)}"))
    provider = choose_provider(settings, report, interrupt)
    gpus = provider.gpus_per_worker()
    workload = WORKLOADS[settings.job.workload](settings.run, settings.benchmark, gpus)
    plan = Plan(settings.job, provider, workload, uploads, provider.plan(workload.slots))
    report(Note(_describe_cluster(plan, gpus * settings.run.num_workers)))
    return plan


def _describe_cluster(plan: Plan, gpus_present: int) -> str:
    roles = Counter(split_name(name)[0] for name in node_names(plan.workload.slots))
    nodes = " + ".join(f"{count} ps" if role == "ps" else plural(count, role) for role, count in roles.items())
    unused = f" in use, of {gpus_present}" if gpus_present > plan.gpus else " in total"
    reused = f"; reusing {plural(len(plan.reused), 'node')}" if plan.reused else ""
    return f"Run {plan.provider.run.run} {plan.provider.where}: {nodes}, {plural(plan.gpus, 'GPU')}{unused}{reused}"


def _parse_upload(text: str) -> Upload:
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
