"""Every check on every cell, before anything is launched."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError, PassphraseNeeded, Problems, SettingsError
from launcher.events import Alert, Event, Listener, Phase
from launcher.planning.plans import make_plan
from launcher.providers.base import node_names
from launcher.providers.kubernetes.settings import KubernetesSettings
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.settings.groups import Settings
from launcher.settings.sources import did_you_mean
from launcher.state.result import JobResult, without_secrets
from launcher.sweeps.cells import Cell, Expansion
from launcher.types import Failure
from launcher.workloads.benchmark.model_names import MODELS, has_model
from launcher.workloads.benchmark.settings import BenchmarkSettings, names_a_file
from launcher.workloads.command.settings import CommandSettings
from launcher.workloads.registry import create_workload


def checked_cells(expansion: Expansion, report: Listener, interrupt: Interrupt, *, offline: bool = False) -> list[Cell]:
    """With their repeats, in the order in which they run: cluster by cluster, and in each the largest first."""
    checker, cells, refused = _Checker(report, interrupt, expansion.is_lambdas, offline), [], defaultdict(list)
    for done, cell in enumerate(expansion.cells):
        report(Phase("Checking the cells", done, len(expansion.cells)))
        try:
            cells.append(checked := checker.check(cell))
            if expansion.options.max_cost and checked.nodes and checked.unrun.hourly_cost is None:
                raise unknown_price(cell.settings.run.provider)
        except PassphraseNeeded:
            raise
        except SettingsError as error:
            for part in error.parts or [error]:
                refused[str(part)].append(cell)
    Problems(_refusal(why, each, len(expansion.cells)) for why, each in refused.items()).raise_all()
    for alert in _variables_left_behind(cells):
        report(alert)
    runs = list(dict.fromkeys(cell.run for cell in cells))
    cells.sort(
        key=lambda cell: (
            runs.index(cell.run),
            -len(cell.nodes),
            -cell.unrun.settings.get("num_workers", 0),
            -(cell.unrun.settings.get("num_gpus") or 0),
        )
    )
    return [
        _repeated(cell, number, expansion.options.runs)
        for cell in cells
        for number in range(1, expansion.options.runs + 1)
    ]


def skipped(unrun: JobResult, why: str) -> JobResult:
    return replace(unrun, status="skipped", failure=Failure("no_such_model", None, why))


def unknown_price(provider: str) -> SettingsError:
    """The refusal of a sweep with `max_cost` whose nodes have no price."""
    if not PROVIDERS[provider].has_prices:
        return SettingsError(f"max_cost cannot be checked: --provider={provider} has no prices. Leave it out.")
    return SettingsError(
        "max_cost cannot be checked, because the price of a node is not known.\n"
        "Try again once AWS gives prices, or leave it out and limit the sweep with --max_hours."
    )


class _Checker:
    """Asks the provider once for each shape of cluster, however many cells have it."""

    def __init__(self, report: Listener, interrupt: Interrupt, is_lambdas: bool, offline: bool) -> None:
        self._offline = offline
        self._report = report
        self._interrupt = interrupt
        self._is_lambdas = is_lambdas
        self._answers: dict[Any, Any] = {}

    def check(self, cell: Cell) -> Cell:
        settings = cell.settings
        asked, name = settings.of(BenchmarkSettings), settings.job.workload
        gpus = self._once(
            (cell.run, settings.run.num_workers, asked.device, asked.num_gpus),
            lambda: create_provider(settings, self._warn, self._interrupt).gpus_per_worker(),
        )
        if self._is_lambdas and name == "tf_cnn_benchmarks":
            settings = _as_lambda_runs_it(settings, on_gpu=gpus > 0 and asked.device != "cpu")
        workload = create_workload(settings, gpus)
        unrun = JobResult(
            status="planned",
            run=cell.run,
            provider=settings.run.provider,
            workload=name,
            settings=dict(workload.settings),
            gpus=sum(slot.gpus for slot in workload.slots),
        )
        unrun = without_secrets(unrun, settings.job.env)
        if name in MODELS and asked.model and not names_a_file(asked.model) and not has_model(name, asked.model):
            return replace(cell, unrun=skipped(unrun, _why_lacking(name, asked.model)))
        workload.check()
        needs = tuple((slot.node, slot.gpus, slot.memory_mib) for slot in workload.slots)
        others = (
            settings.run,
            settings.of(KubernetesSettings),
            settings.job,
            settings.limits,
            settings.of(CommandSettings),
            asked.data_dir,
            asked.copies,
        )
        ask = partial(make_plan, settings, self._warn, self._interrupt, offline=self._offline)
        plan = self._once((needs, *others, *workload.uploads), ask)
        unrun = replace(unrun, hourly_cost=plan.hourly_cost)
        return replace(cell, settings=settings, nodes=node_names(workload.slots), unrun=unrun)

    def _once(self, key: Any, ask: Any) -> Any:
        if key not in self._answers:
            try:
                self._answers[key] = ask()
            except LauncherError as error:
                self._answers[key] = error
        if isinstance(answer := self._answers[key], LauncherError):
            raise answer
        return answer

    def _warn(self, event: Event) -> None:
        if isinstance(event, Alert):
            self._report(event)


def _why_lacking(workload: str, model: str) -> str:
    if not (others := [name for name in MODELS if has_model(name, model)]):
        raise SettingsError(f"No workload has a model {model}.{did_you_mean(model, sorted(MODELS[workload]))}")
    return f"The {workload} workload has no model {model}; {others[0]} has."


def _as_lambda_runs_it(settings: Settings, *, on_gpu: bool) -> Settings:
    asked = settings.of(BenchmarkSettings)
    flags = ["--all_reduce_spec=nccl"] * (on_gpu and asked.variable_update == "replicated")
    flags += ["--nodistort_color_in_yiq"] * asked.distortions
    data_name = asked.data_name or ("coco" if asked.model == "ssd300" else "imagenet" if asked.data_dir else None)
    return settings.replace(data_name=data_name, workload_args=(*flags, *asked.workload_args))


def _refusal(why: str, cells: Sequence[Cell], total: int) -> SettingsError:
    if len(cells) == total:
        return SettingsError(why)
    return SettingsError(f"{cells[0]}{f' and {len(cells) - 1} more' * (len(cells) > 1)}: {why}")


def _variables_left_behind(cells: Sequence[Cell]) -> Iterator[Alert]:
    """Lambda's scripts, for one, are told to use XLA by such a variable."""
    passed = {name for cell in cells for name, _ in cell.settings.job.env}
    left = sorted(name for name in os.environ if name.startswith("TF_") and name not in passed)
    if left and any(cell.settings.node_kind != "this computer" for cell in cells):
        flags = " ".join(f"--env={name}" for name in left)
        yield Alert(f"Set here, but not on the nodes: {', '.join(left)}. To pass that on, add {flags}")


def _repeated(cell: Cell, number: int, runs: int) -> Cell:
    values = {**cell.values, **({"repeat": number} if runs > 1 else {})}
    return replace(cell, key=f"{cell.key}-{number}", values=values, unrun=replace(cell.unrun, cell=values))
