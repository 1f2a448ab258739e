"""From the settings of `recommend` to its shapes, each with the sweep's cell that would be its trial."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from math import prod
from typing import Any

from launcher.concurrency import Interrupt
from launcher.errors import CloudError, LauncherError, Problems, SettingsError
from launcher.events import Alert, Listener, Note
from launcher.planning.load import comparable, listing_several, raw_values, some_values
from launcher.providers.base import NoSuchType
from launcher.providers.registry import PROVIDERS
from launcher.providers.spec import ProviderSpec
from launcher.recommending.shapes import Shape
from launcher.settings.declaration import names_in, schema_of
from launcher.settings.groups import ContainerSettings, RunSettings, Settings
from launcher.settings.recommend import FROM_SWEEPS, LISTED, RecommendSettings
from launcher.settings.sources import Given, from_environment, sweep_variables
from launcher.settings.validation import validate
from launcher.settings.volumes import SHARED_KINDS, volumes_of
from launcher.sweeps.cells import Cell, Expansion, expand, run_name, sweep_rules
from launcher.sweeps.preflight import checked_cells
from launcher.sweeps.runner import Relay

NAME = "recommend"
DEFAULT_WORKERS = [1, 2, 4, 8]
MOST_SHAPES, MOST_PROPOSED = 200, 4
NOT_IN_TRIALS = ("output", "download", "resume")
Lists = dict[str, list[Any]]


@dataclass(frozen=True)
class Choices:
    """The shapes, and what is known of them before any trial."""

    options: RecommendSettings
    launch_keywords: Mapping[str, Any]
    """What the user gave for the training itself."""
    expansion: Expansion
    cells: dict[Shape, Cell]
    """The shapes that pass their checks."""
    asked: list[Shape]
    """Those of them that may be recommended. The others are only there to be tried."""
    refused: dict[Shape, str]

    @property
    def triable(self) -> list[Shape]:
        most = self.options.max_trial_workers
        return [shape for shape in self.cells if not most or shape.num_workers <= most]


def check_choices(keywords: Mapping[str, Any], report: Relay, interrupt: Interrupt) -> Choices:
    """Check every shape. Raise if none can be tried, or if a type does not exist."""
    given = {name: value for name, value in keywords.items() if value is not None}
    options = _options({name: given.pop(name) for name in names_in(RecommendSettings) if name in given})
    for_sweep = {name: given.pop(name) for name in FROM_SWEEPS if name in given}
    known = some_values(given, ["provider", "run", "region", "detach"])
    provider = PROVIDERS[known.get("provider", RunSettings.provider)]
    lists = _lists(given, provider)
    _refuse_unusable(known)
    for_sweep |= {name: value for name, value in given.items() if name not in (*LISTED, *NOT_IN_TRIALS)}
    # The user's own run may have their checkpoints, so the trials get another.
    for_sweep["run"] = run_name(known["run"], [NAME]) if "run" in known else NAME

    asked_workers = lists["num_workers"]
    lists["num_workers"] = _with_sizes_to_try(asked_workers, options.max_trial_workers)
    if provider.proposed_types and "worker_type" not in lists:
        lists["worker_type"] = _propose_types(provider.proposed_types, lists, for_sweep, report, interrupt)
    expansion = _expand(lists, for_sweep)
    cells, errors = _check(expansion, report, interrupt)
    typos = (part for error in errors.values() for part in error.parts or [error] if isinstance(part, NoSuchType))
    Problems(typos).raise_all()
    asked = [shape for shape in cells if shape.num_workers in asked_workers]
    refused = {shape: str(error) for shape, error in errors.items() if shape.num_workers in asked_workers}
    choices = Choices(options, given, expansion, cells, asked, refused)
    if not (asked and choices.triable):
        _raise_smallest(errors)
    _warn_of_writable_files(cells[asked[0]].settings, report)
    return choices


def _options(keywords: Mapping[str, Any]) -> RecommendSettings:
    schema = schema_of([RecommendSettings])
    given = from_environment(schema) | {name: Given(value, "") for name, value in keywords.items()}
    options = RecommendSettings(**validate(schema, given))
    if options.deadline_hours and not options.work:
        raise SettingsError("--deadline_hours needs --work: how many tokens, images or samples there are to train on.")
    return options


def _refuse_unusable(values: Mapping[str, Any]) -> None:
    problems = Problems()
    if values.get("detach"):
        problems.append(
            SettingsError("recommend cannot detach. Run it under tmux; the same command takes it up again.")
        )
    if "region" in listing_several(values):
        problems.append(
            SettingsError(f"recommend searches one region. Give one, as in --region={values['region'][0]}.")
        )
    for name, given in sweep_variables().items():
        if name not in FROM_SWEEPS:
            problems.append(SettingsError(f"{given.origin} is only for `sweep`. Unset it for this command."))
    problems.raise_all()


def _lists(keywords: Mapping[str, Any], provider: ProviderSpec) -> Lists:
    """Return the checked values of each listed setting that is given, from any source."""
    lists: Lists = {"num_workers": DEFAULT_WORKERS}
    for name, (value, origin) in raw_values(keywords, LISTED).items():
        items = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
        texts = [str(item).strip() for item in islice(items, MOST_SHAPES + 1)]
        if not (texts and all(texts)):
            raise SettingsError(f"{name} cannot be {value!r}: write one value, or several as in A,B.")
        try:
            lists[name] = list(dict.fromkeys(comparable(name, Given(text, origin)) for text in texts))
        except SettingsError as error:
            raise SettingsError(f"{error} A list is written as A,B,C.") from error
        if name.endswith("_type") and not provider.has_setting(name):
            raise SettingsError(f"{provider} has no instance types to compare. Leave out --{name}.")
    return lists


def _with_sizes_to_try(workers: Sequence[int], most: int | None) -> list[int]:
    """Add small sizes, if too few of those asked for may be tried to predict the others from."""
    sizes = set(workers)
    if most and max(workers) > most and sum(size <= most for size in workers) < 3:
        sizes |= {most, most // 2, most // 4} - {0}
    return sorted(sizes)


def _propose_types(
    types: Sequence[str], lists: Lists, keywords: Mapping[str, Any], report: Relay, interrupt: Interrupt
) -> list[str]:
    """Return the first few types whose smallest shape passes its checks."""
    smallest = {name: [min(values)] for name, values in lists.items()}
    expansion = _expand({**smallest, "worker_type": list(types)}, keywords)
    cells, errors = _check(expansion, lambda event: None if isinstance(event, Alert) else report(event), interrupt)
    if not cells:
        first = next(iter(errors))
        _raise_smallest({first: errors[first]}, f"None of {', '.join(types)} can be launched. The first of them, ")
    proposed = [name for name in types if any(shape.worker_type == name for shape in cells)][:MOST_PROPOSED]
    allowed = f"Comparing {', '.join(proposed)}, which the region and its quotas allow."
    report.listener(Note(f"{allowed} --worker_type chooses others."))
    return proposed


def _expand(lists: Lists, keywords: Mapping[str, Any]) -> Expansion:
    if prod(map(len, lists.values())) > MOST_SHAPES:
        raise SettingsError(f"The lists make more than {MOST_SHAPES} shapes, which is the limit. Shorten them.")
    rows = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    expansion = expand({"cells": [row | dict.fromkeys(NOT_IN_TRIALS) for row in rows]}, keywords)
    provider = PROVIDERS[expansion.cells[0].settings.run.provider]
    if provider.has_prices and not expansion.options.max_cost:
        raise SettingsError(
            f"On {provider}, recommend needs --max_cost: the most that all its trials may cost, in US dollars.\n"
            "For example, add --max_cost=40. With --dry_run, it then shows the first trials and their price."
        )
    return expansion._replace(cells=[replace(cell, settings=_for_trial(cell.settings)) for cell in expansion.cells])


def _for_trial(settings: Settings) -> Settings:
    """Return the settings with which a program shows its rate as it runs, and cannot overwrite checkpoints."""
    kinds = (*SHARED_KINDS, "host") if settings.of(ContainerSettings).image else SHARED_KINDS
    volumes = [
        volume._replace(is_read_only=True) if volume.kind in kinds else volume for volume in volumes_of(settings)
    ]
    settings = settings.replace(volume=tuple(map(str, volumes)))
    if settings.values()["command"]:  # Or Rich, which draws Lightning's bar, would print it only at the end.
        settings = settings.replace(env=tuple({"TTY_COMPATIBLE": "1", **dict(settings.job.env)}.items()))
    return sweep_rules(settings).for_trial(settings)


def _warn_of_writable_files(settings: Settings, report: Listener) -> None:
    places = [volume.path for volume in volumes_of(settings) if volume.kind == "host" and not volume.is_read_only]
    if not (
        PROVIDERS[settings.run.provider].powers_off or settings.node_kind == "this computer" or settings.job.upload
    ):
        places.append("your home folder on the machines")
    if places and settings.values()["command"]:
        advice = "Press Ctrl-C now if it would overwrite checkpoints there."
        report(Alert(f"Trials run your command as it is, and it can write to {' and '.join(places)}. {advice}"))


def _check(
    expansion: Expansion, report: Listener, interrupt: Interrupt
) -> tuple[dict[Shape, Cell], dict[Shape, LauncherError]]:
    """Return the cells that pass their checks, and the errors of the others. Both have the smallest shape first."""
    refusals: list[tuple[Cell, LauncherError]] = []
    checked = checked_cells(expansion, report, interrupt, refusals=refusals)
    if skipped := next((cell.planned.failure for cell in checked if cell.planned.failure), None):
        raise SettingsError(skipped.message)
    checked.sort(key=lambda cell: len(cell.nodes))
    cells = {_shape_of(cell, cell.planned.settings.get("num_ps")): cell for cell in checked}
    usual_ps = next((shape.num_ps for shape in cells), 0)
    return cells, {_shape_of(cell, usual_ps): error for cell, error in refusals}


def _shape_of(cell: Cell, default_ps: int | None) -> Shape:
    run, values = cell.settings.run, cell.settings.values()
    num_ps = (default_ps or 0) if run.num_ps is None else run.num_ps
    has_types = PROVIDERS[run.provider].has_setting("worker_type")
    worker_type = values["worker_type"] if has_types else None
    ps_type = values["ps_type"] if has_types and num_ps and not run.colocate_ps else None
    return Shape(worker_type, run.num_workers, num_ps, ps_type, run.colocate_ps, cell.planned.hourly_cost)


def _raise_smallest(errors: Mapping[Shape, LauncherError], introduction: str = "") -> None:
    """Raise the error of each type's smallest shape, which its larger ones mostly repeat."""
    smallest: dict[str | None, LauncherError] = {}
    for shape, error in errors.items():
        if shape.worker_type not in smallest:
            is_quota = isinstance(error, CloudError)  # Its message names no type.
            smallest[shape.worker_type] = CloudError(f"{introduction}{shape}: {error}") if is_quota else error
    Problems(smallest.values()).raise_all()
