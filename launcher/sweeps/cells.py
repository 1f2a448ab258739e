"""Expand a sweep's file and flags into its cells, each with all its settings."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from launcher.errors import Problems, SettingsError
from launcher.planning.load import CellLoader, comparable, schema
from launcher.providers.registry import PROVIDERS
from launcher.settings.declaration import Pairs, names_in, schema_of
from launcher.settings.groups import LimitSettings, Settings, SweepSettings
from launcher.settings.masking import mask, mask_settings
from launcher.settings.sources import Given, Layer, sweep_variables
from launcher.settings.validation import validate
from launcher.state.result import JobResult
from launcher.state.sweep_record import EnvDigests, SweepRecord
from launcher.sweeps.keys import SAME_FOR_ALL, Changes, cell_key, digest_envs, digests_to_store
from launcher.sweeps.matrix import MOST_CELLS, NOT_GIVEN, PARAMETER, Matrix, SweepSource, read_matrix
from launcher.types import short_digest
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.spec import SweepRules

SIZES = ("num_workers", "num_ps", "num_gpus", "repeat")
PART_OF_A_POD = ("device", "num_gpus", "gpu_fraction", "copies")
NOT_CHECKED = JobResult(status="planned")


@dataclass(frozen=True, kw_only=True)
class Cell:
    key: str
    """A digest of all that decides its result."""
    values: dict[str, Any]
    """What sets it apart."""
    settings: Settings
    nodes: list[str] = field(default_factory=list)
    planned: JobResult = field(default_factory=lambda: NOT_CHECKED)
    """Its result until it has a job."""

    @property
    def run(self) -> str:
        return self.settings.run.run

    @cached_property
    def kind(self) -> str:
        """Return a name that it shares with its repeats, and with the same work on a cluster of another size."""
        return describe_values({name: value for name, value in self.values.items() if name not in SIZES})

    def __str__(self) -> str:
        return describe_values(self.values) or "the only cell"


class Expansion(NamedTuple):
    name: str
    options: SweepSettings
    cells: list[Cell]
    """Without repeats."""
    is_lambda_config: bool
    env_digests: EnvDigests | None


def sweep_rules(settings: Settings) -> SweepRules:
    return WORKLOADS[settings.job.workload].sweep_rules


def describe_values(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={'none' if value is None else value}" for name, value in values.items())


def expand(source: SweepSource, keywords: Mapping[str, Any]) -> Expansion:
    """Load each cell's settings. Flags beat a cell's own values, then come the environment and the rest of the file."""
    keywords = {name: value for name, value in keywords.items() if value is not None}
    own = {name: Given(keywords.pop(name), "") for name in names_in(SweepSettings) if name in keywords}
    matrix, stem = read_matrix(source, keywords)
    in_file = {{"repeats": "runs"}.get(name, name): given for name, given in matrix.options.items()}
    options = SweepSettings(**validate(schema_of([SweepSettings]), {**in_file, **sweep_variables(), **own}))
    if matrix.is_lambda_config or options.min_gpus or options.max_gpus:
        _add_gpu_counts(matrix, options)
    default_name = run_name(stem if stem.startswith("sweep") else f"sweep-{stem}", [])
    common = {name: given for name, given in matrix.common.items() if given.value is not None}
    common.setdefault("run", Given(default_name, ""))
    flags = {name: Given(value, "") for name, value in keywords.items()}
    if "params" in flags:  # Each replaces only the file's parameter of its own name.
        given_params = comparable("params", flags.pop("params"))
        flags.update((PARAMETER + name, Given(value, "")) for name, value in given_params)
        del keywords["params"]
    layers = list(matrix.cells(flags))
    if not layers:
        raise SettingsError("The exclusions leave no cell.")
    if (count := len(layers) * options.runs) > MOST_CELLS:
        raise SettingsError(f"The sweep has {count:,} runs, and at most {MOST_CELLS:,} are allowed.")
    loaded = _load(layers, common, flags, CellLoader(keywords, _settings_in(common), matrix.files))
    if any(settings.job.detach for settings in loaded):
        raise SettingsError("A sweep cannot detach. Run it under tmux or nohup; the same command takes it up again.")
    name = loaded[0].run.run
    env_digests, to_store = _env_digests(name, loaded, is_dry_run=options.dry_run)
    cells = {cell.key: cell for cell in _cells(matrix, layers, loaded, env_digests)}
    return Expansion(name, options, list(cells.values()), matrix.is_lambda_config, to_store)


def _load(layers: list[Layer], common: Layer, flags: Layer, loader: CellLoader) -> list[Settings]:
    problems, loaded = Problems(), []
    common_params, given_params = _params_in(common), _params_in(flags)
    for layer in layers:
        params = {**common_params, **_params_in(layer), **given_params}
        with problems.noted():
            present = {name: text for name, text in params.items() if text is not None}
            loaded.append(loader.load(_settings_in(layer), present))
    problems.raise_all()
    return loaded


def _settings_in(layer: Layer) -> Layer:
    return {name: given for name, given in layer.items() if not name.startswith(PARAMETER)}


def _params_in(layer: Layer) -> dict[str, str | None]:
    return {name.removeprefix(PARAMETER): given.value for name, given in layer.items() if name.startswith(PARAMETER)}


def _env_digests(name: str, loaded: list[Settings], *, is_dry_run: bool) -> tuple[dict[Pairs, str], EnvDigests | None]:
    """Return what stands for each value of `env` in the keys, and what the sweep's record is to keep of that."""
    envs = list(dict.fromkeys(settings.job.env for settings in loaded if settings.job.env))
    if not envs:
        return {}, None
    record = SweepRecord.named(name)
    if is_dry_run and not record.folder.exists():  # No key is looked up or stored, so they only have to differ.
        return {env: str(number) for number, env in enumerate(envs)}, None
    digests = digest_envs(envs, record.env_digests)
    return dict(zip(envs, digests, strict=True)), digests_to_store(envs, digests)


def _add_gpu_counts(matrix: Matrix, options: SweepSettings) -> None:
    fewest = options.min_gpus or 1
    if fewest > (most := options.max_gpus or fewest):
        raise SettingsError(f"min_gpus={fewest} is above max_gpus={most}.")
    if any("num_gpus" in choice for axis in matrix.axes for choice in axis):
        raise SettingsError("The file has num_gpus among its cells. Leave that out, or --min_gpus and --max_gpus.")
    matrix.axes.insert(0, [{"num_gpus": Given(count, "")} for count in range(most, fewest - 1, -1)])


def _cells(
    matrix: Matrix, layers: list[Layer], loaded: list[Settings], env_digests: Mapping[Pairs, str]
) -> Iterator[Cell]:
    names = dict.fromkeys(name for layer in layers for name in layer)
    table = [{name: matrix.value_of(name, layer.get(name, NOT_GIVEN)) for name in names} for layer in layers]
    distinct = {name: list(dict.fromkeys(row[name] for row in table)) for name in names}
    for name in SAME_FOR_ALL:
        if len(distinct.get(name, [])) > 1:
            raise SettingsError(f"{name} must be the same for all cells.")

    # Cells that differ in these cannot share nodes.
    provider_groups = [group for provider in PROVIDERS.values() for group in provider.settings]
    cluster_settings = {"provider", *names_in(*provider_groups)} - set(names_in(LimitSettings))
    env = list(dict.fromkeys(variable for variables in env_digests for variable in variables))

    def shown(name: str, value: Any, number: str) -> Any:
        if name.startswith(PARAMETER):
            return _shown_parameter(value and mask(value, env))
        if schema()[name].secret:
            return number
        if isinstance(value, tuple):
            value = " ".join(part if isinstance(part, str) else "=".join(part) for part in value)
        masked = mask_settings({name: value}, env)[name]
        # The number tells apart values that differ only in a credential.
        return value if masked == value else f"{masked} {number}"

    varied = {
        name: {value: shown(name, value, f"#{number}") for number, value in enumerate(values, 1)}
        for name, values in distinct.items()
        if len(values) > 1
    }
    shown_names = list(map(_shown_name, varied))
    pod_settings, changes = cluster_settings.union(PART_OF_A_POD), Changes()
    for row, settings in zip(table, loaded, strict=True):
        values = {name: shown_values[row[name]] for name, shown_values in varied.items()}
        separating = pod_settings if settings.node_kind == "container" else cluster_settings
        suffixes = [value for name, value in values.items() if name in separating]
        yield Cell(
            key=cell_key(settings, changes, varied, env_digests),
            values=dict(zip(shown_names, values.values(), strict=True)),
            settings=settings.replace(run=run_name(settings.run.run, suffixes)) if suffixes else settings,
        )


def _shown_name(name: str) -> str:
    """Return a parameter's own name, unless a setting has that too."""
    own = name.removeprefix(PARAMETER)
    return name if own in schema() or own == "repeat" else own


def _shown_parameter(text: str | None) -> str | int | None:
    return int(text) if text and re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text


def run_name(name: str, suffixes: list[Any]) -> str:
    whole = "-".join(map(str, [name, *suffixes]))
    safe = re.sub(r"[^A-Za-z0-9._-]+", "-", whole)
    if safe == whole and len(safe) <= 64:
        return safe
    return f"{safe[:57]}-{short_digest(whole, 6)}"
