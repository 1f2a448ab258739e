"""Expand a sweep's file and flags into its cells, each with all its settings."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from launcher.errors import Problems, SettingsError
from launcher.planning.load import comparable, load_settings, schema
from launcher.providers.registry import PROVIDERS
from launcher.settings.declaration import names_in, schema_of
from launcher.settings.groups import AccessSettings, LimitSettings, Settings, SweepSettings, TelemetrySettings
from launcher.settings.masking import mask, mask_settings
from launcher.settings.sources import Given, Layer, sweep_variables
from launcher.settings.validation import validate
from launcher.state.result import JobResult
from launcher.sweeps.matrix import MOST_CELLS, NOT_GIVEN, PARAMETER, Matrix, SweepSource, read_matrix, value_of
from launcher.types import short_digest
from launcher.workloads.registry import WORKLOADS
from launcher.workloads.spec import SweepRules

SAME_FOR_ALL = ("run", "owner", "down", "quiet")
SIZES = ("num_workers", "num_ps", "num_gpus", "repeat")
PART_OF_A_POD = ("device", "num_gpus", "gpu_fraction", "copies")
NOT_IN_KEY = {*SAME_FOR_ALL, *names_in(LimitSettings, AccessSettings, TelemetrySettings)}
NOT_IN_KEY |= {"key_name", "security_group", "tags", "output", "profile", "allow_open_ports"}
NOT_IN_KEY |= {"max_attempts", "max_interruptions", "start_timeout", "stall_timeout", "check"}
"""These do not affect a result, so a sweep can resume with other values."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    key: str
    """A digest of all that decides its result."""
    values: dict[str, Any]
    """What sets it apart."""
    settings: Settings
    nodes: list[str] = field(default_factory=list)
    planned: JobResult = field(default_factory=lambda: JobResult(status="planned"))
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
    problems, loaded = Problems(), []
    for layer in layers:
        with problems.noted():
            settings = load_settings(keywords, below=_settings_in(common), above=_settings_in(layer))
            settings = _with_params(settings, {**common, **layer, **flags})
            loaded.append(replace(settings, files=(*settings.files, *matrix.files)))
    problems.raise_all()
    if any(settings.job.detach for settings in loaded):
        raise SettingsError("A sweep cannot detach. Run it under tmux or nohup; the same command takes it up again.")
    cells = {cell.key: cell for cell in _cells(layers, loaded)}
    return Expansion(loaded[0].run.run, options, list(cells.values()), matrix.is_lambda_config)


def _settings_in(layer: Layer) -> Layer:
    return {name: given for name, given in layer.items() if not name.startswith(PARAMETER)}


def _with_params(settings: Settings, layer: Layer) -> Settings:
    """Add the layer's parameters to the setting `params`."""
    params = dict(settings.values()["params"])
    for name, given in layer.items():
        if name.startswith(PARAMETER) and given.value is not None:
            params[name.removeprefix(PARAMETER)] = given.value
    return settings.replace(params=tuple(sorted(params.items())))


def _add_gpu_counts(matrix: Matrix, options: SweepSettings) -> None:
    fewest = options.min_gpus or 1
    if fewest > (most := options.max_gpus or fewest):
        raise SettingsError(f"min_gpus={fewest} is above max_gpus={most}.")
    if any("num_gpus" in choice for axis in matrix.axes for choice in axis):
        raise SettingsError("The file has num_gpus among its cells. Leave that out, or --min_gpus and --max_gpus.")
    matrix.axes.insert(0, [{"num_gpus": Given(count, "")} for count in range(most, fewest - 1, -1)])


def _cells(layers: list[Layer], loaded: list[Settings]) -> Iterator[Cell]:
    names = dict.fromkeys(name for layer in layers for name in layer)
    table = [{name: value_of(name, layer.get(name, NOT_GIVEN)) for name in names} for layer in layers]
    distinct = {name: list(dict.fromkeys(row[name] for row in table)) for name in names}
    for name in SAME_FOR_ALL:
        if len(distinct.get(name, [])) > 1:
            raise SettingsError(f"{name} must be the same for all cells.")

    # Cells that differ in these cannot share nodes.
    provider_groups = [group for provider in PROVIDERS.values() for group in provider.settings]
    cluster_settings = {"provider", *names_in(*provider_groups)} - set(names_in(LimitSettings))
    env = list(dict.fromkeys(variable for settings in loaded for variable in settings.job.env))

    def shown(name: str, value: Any) -> Any:
        number = f"#{distinct[name].index(value) + 1}"
        if name.startswith(PARAMETER):
            return _shown_parameter(value and mask(value, env))
        if schema()[name].secret:
            return number
        if isinstance(value, tuple):
            value = " ".join(part if isinstance(part, str) else "=".join(part) for part in value)
        masked = mask_settings({name: value}, env)[name]
        # The number tells apart values that differ only in a credential.
        return value if masked == value else f"{masked} {number}"

    for row, settings in zip(table, loaded, strict=True):
        values = {name: shown(name, value) for name, value in row.items() if len(distinct[name]) > 1}
        separating = cluster_settings.union(PART_OF_A_POD) if settings.node_kind == "container" else cluster_settings
        run = run_name(settings.run.run, [value for name, value in values.items() if name in separating])
        key = _key(settings, values)
        values = {_shown_name(name): value for name, value in values.items()}
        yield Cell(key=key, values=values, settings=settings.replace(run=run))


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


def _key(settings: Settings, values: Mapping[str, Any]) -> str:
    """Digest the settings that are not at their default, so that the key stays when a release adds a setting."""
    changed = {**sweep_rules(settings).key_extras(settings), **settings.changed()}
    deciding = {name: value for name, value in changed.items() if name not in NOT_IN_KEY or name in values}
    if deciding.get("placement_group") is False:  # Stored keys leave it out, because it was their default.
        del deciding["placement_group"]
    if "env" in deciding:
        deciding["env"] = _slow_digest(json.dumps(deciding["env"]))
    if settings.job.upload or settings.job.setup:
        deciding["folder"] = str(Path.cwd())
    return short_digest(json.dumps(deciding, sort_keys=True), 16)


@cache
def _slow_digest(secret: str) -> str:
    """Digest slowly, so that whoever reads the key cannot guess a password."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"launcher sweep", 600_000).hex()
