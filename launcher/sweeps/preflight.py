"""Check every cell, before anything is launched."""

import math
import os
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import LauncherError, OverQuota, PassphraseNeeded, Problems, SettingsError
from launcher.events import Alert, Event, Listener, Phase
from launcher.planning.gpus import usable_gpus
from launcher.planning.inputs import job_inputs
from launcher.planning.load import schema
from launcher.planning.plans import make_plan
from launcher.providers.base import node_names
from launcher.providers.lookups import Lookups
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.settings.declaration import names_in
from launcher.settings.groups import ContainerSettings, Settings
from launcher.settings.masking import mask_settings
from launcher.state.identity import Inputs
from launcher.state.result import JobResult
from launcher.sweeps.cells import Cell, Expansion, run_name, sweep_rules
from launcher.sweeps.keys import Changes
from launcher.types import Failure, Slot, short_digest
from launcher.workloads.base import Workload
from launcher.workloads.registry import WORKLOADS, create_workload

MOST_UPDATES = 25
"""Of the progress. Showing one takes longer than checking a cell."""


def checked_cells(
    expansion: Expansion,
    report: Listener,
    interrupt: Interrupt,
    *,
    offline: bool = False,
    refusals: list[tuple[Cell, LauncherError]] | None = None,
) -> list[Cell]:
    """Return the cells and their repeats in the order in which they run: by cluster, and the largest first.

    A cell with wrong settings or too little quota is added to `refusals`. Without that list, it raises.
    """
    checker, total = _Checker(expansion, report, interrupt, offline=offline), len(expansion.cells)
    cells, refused = [], defaultdict(list)
    for done, cell in enumerate(expansion.cells):
        if done % math.ceil(total / MOST_UPDATES) == 0:
            report(Phase("Checking the cells", done, total))
        try:
            cells += checker.repeats_of(cell)
        except PassphraseNeeded:
            raise
        except LauncherError as error:
            parts = error.parts or [error]
            if refusals is not None and all(isinstance(part, SettingsError | OverQuota) for part in parts):
                refusals.append((cell, error))
            elif isinstance(error, SettingsError):
                for part in parts:
                    refused[str(part)].append(cell)
            else:
                raise
    Problems(_refusal(why, affected, total) for why, affected in refused.items()).raise_all()
    _warn_of_local_variables(cells, report)
    runs = {run: place for place, run in enumerate(dict.fromkeys(cell.run for cell in cells))}

    def order(cell: Cell) -> tuple[int, ...]:
        sizes = cell.planned.settings
        return runs[cell.run], -len(cell.nodes), -sizes.get("num_workers", 0), -(sizes.get("num_gpus") or 0)

    return sorted(cells, key=order)


class _Checker:
    """Checks one cell after another. Cells that are alike share a plan, and all share the answers to look-ups."""

    def __init__(self, expansion: Expansion, report: Listener, interrupt: Interrupt, *, offline: bool) -> None:
        self._expansion = expansion
        self._report = report
        self._interrupt = interrupt
        self._offline = offline
        self._lookups = Lookups(remembers=True)
        self._changes = Changes()
        self._first_images: dict[str, str | None] = {}

    def repeats_of(self, cell: Cell) -> list[Cell]:
        """Check the cell, and return each repeat of it with its nodes and its planned result."""
        settings, rules = self._complete(cell), sweep_rules(cell.settings)
        gpus = self._gpus_per_worker(settings)
        if self._expansion.is_lambda_config:
            settings = rules.for_lambda_config(settings, gpus)
        workload = create_workload(settings, gpus)
        slots, nodes = workload.slots, []
        planned: dict[str, Any] = {
            "status": "planned",
            "run": settings.run.run,
            "provider": settings.run.provider,
            "workload": workload.name,
            "settings": workload.settings,
            "gpus": sum(slot.gpus for slot in slots),
        }
        if settings.job.env:  # As in a job's result, the credentials in URLs go first.
            planned["settings"] = mask_settings(mask_settings(planned["settings"]), settings.job.env)
        if reason := rules.skip_reason(settings):
            planned.update(status="skipped", failure=_no_such_model(reason))
        else:
            workload.check()
            key = _plan_key(self._changes.of(settings), workload, slots)
            planned["hourly_cost"], planned["inputs"] = self._lookups.get(key, lambda: self._plan(settings))
            nodes = node_names(slots)
        runs, repeats = self._expansion.options.runs, []
        for number in range(1, runs + 1):
            values = {**cell.values, "repeat": number} if runs > 1 else cell.values
            result = JobResult(**planned, cell=values)
            repeats.append(
                Cell(key=f"{cell.key}-{number}", values=values, settings=settings, nodes=nodes, planned=result)
            )
        return repeats

    def _complete(self, cell: Cell) -> Settings:
        """Let the workload choose its image. A pod keeps its image, so a cell that gets another needs its own run."""
        settings = WORKLOADS[cell.settings.job.workload].complete(cell.settings, self._offline)
        if settings.node_kind == "container":
            image = settings.of(ContainerSettings).image
            if self._first_images.setdefault(cell.run, image) != image:
                return settings.replace(run=run_name(cell.run, [short_digest(str(image), 6)]))
        return settings

    def _gpus_per_worker(self, settings: Settings) -> int:
        def ask() -> int:
            return create_provider(settings, self._warn, self._interrupt, lookups=self._lookups).gpus_per_worker()

        run, task = settings.run, settings.task
        shape = "GPUs per worker", run.run, run.num_workers, task.device, task.num_gpus, settings.job.env
        return usable_gpus(settings, self._lookups.get(shape, ask))

    def _plan(self, settings: Settings) -> tuple[float | None, Inputs]:
        """Return the cost of an hour, and the inputs."""
        plan = make_plan(settings, self._warn, self._interrupt, offline=self._offline, lookups=self._lookups)
        if self._expansion.options.max_cost and plan.hourly_cost is None:
            raise unknown_price(settings.run.provider)
        return plan.hourly_cost, job_inputs(plan.settings, plan.transfers, self._lookups)

    def _warn(self, event: Event) -> None:
        if isinstance(event, Alert):
            self._report(event)


def skipped(planned: JobResult, why: str) -> JobResult:
    return replace(planned, status="skipped", failure=_no_such_model(why))


def _no_such_model(why: str) -> Failure:
    return Failure("no_such_model", None, why)


def unknown_price(provider: str) -> SettingsError:
    """Return the refusal of a sweep with `max_cost` whose nodes have no price."""
    if not PROVIDERS[provider].has_prices:
        return SettingsError(f"max_cost cannot be checked: --provider={provider} has no prices. Leave it out.")
    return SettingsError(
        "max_cost cannot be checked, because the price of a node is not known.\n"
        "Try again once prices can be looked up, or leave it out and limit the sweep with --max_hours."
    )


def _plan_key(changed: Mapping[str, Any], workload: Workload, slots: Sequence[Slot]) -> Hashable:
    """Return all that planning checks. Of the workload's own settings that is only the paths."""
    own = _unplanned_names(WORKLOADS[workload.name].settings)
    others = tuple(item for item in changed.items() if item[0] not in own)
    needs = tuple((slot.node, slot.gpus, slot.memory_mib) for slot in slots)
    return "plan", others, needs, *workload.uploads, *workload.s3_inputs.values()


@cache
def _unplanned_names(groups: tuple[type, ...]) -> set[str]:
    return {name for name in names_in(*groups) if not schema()[name].path}


def _refusal(why: str, cells: Sequence[Cell], total: int) -> SettingsError:
    if len(cells) == total:
        return SettingsError(why)
    more = f" and {len(cells) - 1} more" if len(cells) > 1 else ""
    return SettingsError(f"{cells[0]}{more}: {why}")


def _warn_of_local_variables(cells: Sequence[Cell], report: Listener) -> None:
    """Name the TF_ variables that the nodes will lack. Users of Lambda's scripts turn on XLA with one."""
    passed = {name for cell in cells for name, _ in cell.settings.job.env}
    left = sorted(name for name in os.environ if name.startswith("TF_") and name not in passed)
    if left and any(cell.settings.node_kind != "this computer" for cell in cells):
        flags = " ".join(f"--env={name}" for name in left)
        report(Alert(f"Set here, but not on the nodes: {', '.join(left)}. To pass that on, add {flags}"))
