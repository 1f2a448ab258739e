"""Check every cell, before anything is launched."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from launcher.concurrency import Interrupt, Once
from launcher.errors import LauncherError, OverQuota, PassphraseNeeded, Problems, SettingsError
from launcher.events import Alert, Event, Listener, Phase
from launcher.planning.gpus import usable_gpus
from launcher.planning.inputs import job_inputs
from launcher.planning.load import schema
from launcher.planning.plans import make_plan
from launcher.providers.base import node_names
from launcher.providers.registry import PROVIDERS, create_provider
from launcher.settings.declaration import names_in
from launcher.settings.groups import ContainerSettings, Settings
from launcher.state.result import JobResult, without_secrets
from launcher.sweeps.cells import Cell, Expansion, run_name, sweep_rules
from launcher.types import Failure, short_digest
from launcher.workloads.base import Workload
from launcher.workloads.registry import WORKLOADS, create_workload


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
    once = Once()  # The provider is asked once for each shape of cluster, however many cells have it.
    first_images: dict[str, str | None] = {}

    def warn(event: Event) -> None:
        if isinstance(event, Alert):
            report(event)

    def complete(cell: Cell) -> Settings:
        """Let the workload choose its image. A pod keeps its image, so a cell that gets another needs its own run."""
        settings = WORKLOADS[cell.settings.job.workload].complete(cell.settings, offline)
        image = settings.of(ContainerSettings).image
        if settings.node_kind == "container" and first_images.setdefault(cell.run, image) != image:
            return settings.replace(run=run_name(cell.run, [short_digest(str(image), 6)]))
        return settings

    def check(cell: Cell) -> Cell:
        settings, rules = complete(cell), sweep_rules(cell.settings)
        cell = replace(cell, settings=settings)
        shape = cell.run, settings.run.num_workers, settings.task.device, settings.task.num_gpus, settings.job.env
        gpus = once(shape, lambda: create_provider(settings, warn, interrupt).gpus_per_worker())
        gpus = usable_gpus(settings, gpus)
        if expansion.is_lambda_config:
            settings = rules.for_lambda_config(settings, gpus)
        workload = create_workload(settings, gpus)
        planned = JobResult(
            status="planned",
            run=cell.run,
            provider=settings.run.provider,
            workload=workload.name,
            settings=dict(workload.settings),
            gpus=sum(slot.gpus for slot in workload.slots),
        )
        planned = without_secrets(planned, settings.job.env)
        if reason := rules.skip_reason(settings):
            return replace(cell, planned=skipped(planned, reason))
        workload.check()
        plan = once(_plan_key(settings, workload), lambda: make_plan(settings, warn, interrupt, offline=offline))
        if expansion.options.max_cost and plan.hourly_cost is None:
            raise unknown_price(settings.run.provider)
        inputs = once(("inputs", id(plan)), lambda: job_inputs(plan.settings, plan.transfers))
        planned = replace(planned, hourly_cost=plan.hourly_cost, inputs=inputs)
        return replace(cell, settings=settings, nodes=node_names(workload.slots), planned=planned)

    cells, refused = [], defaultdict(list)
    for done, cell in enumerate(expansion.cells):
        report(Phase("Checking the cells", done, len(expansion.cells)))
        try:
            cells.append(check(cell))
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
    Problems(_refusal(why, affected, len(expansion.cells)) for why, affected in refused.items()).raise_all()
    _warn_of_local_variables(cells, report)
    runs = list(dict.fromkeys(cell.run for cell in cells))

    def order(cell: Cell) -> tuple[int, ...]:
        sizes = cell.planned.settings
        return runs.index(cell.run), -len(cell.nodes), -sizes.get("num_workers", 0), -(sizes.get("num_gpus") or 0)

    repeats = expansion.options.runs
    return [_repeat(cell, number + 1, repeats) for cell in sorted(cells, key=order) for number in range(repeats)]


def skipped(planned: JobResult, why: str) -> JobResult:
    return replace(planned, status="skipped", failure=Failure("no_such_model", None, why))


def unknown_price(provider: str) -> SettingsError:
    """Return the refusal of a sweep with `max_cost` whose nodes have no price."""
    if not PROVIDERS[provider].has_prices:
        return SettingsError(f"max_cost cannot be checked: --provider={provider} has no prices. Leave it out.")
    return SettingsError(
        "max_cost cannot be checked, because the price of a node is not known.\n"
        "Try again once prices can be looked up, or leave it out and limit the sweep with --max_hours."
    )


def _plan_key(settings: Settings, workload: Workload) -> Hashable:
    """Return all that planning checks. Of the workload's own settings that is only the paths."""
    own = {name for name in names_in(*WORKLOADS[workload.name].settings) if not schema()[name].path}
    others = tuple(item for item in settings.changed().items() if item[0] not in own)
    needs = tuple((slot.node, slot.gpus, slot.memory_mib) for slot in workload.slots)
    return others, needs, *workload.uploads, *workload.s3_inputs.values()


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


def _repeat(cell: Cell, number: int, runs: int) -> Cell:
    values = {**cell.values, "repeat": number} if runs > 1 else cell.values
    return replace(cell, key=f"{cell.key}-{number}", values=values, planned=replace(cell.planned, cell=values))
