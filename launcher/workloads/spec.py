"""What a workload tells the registry: all that the rest of the launcher may know without loading it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from launcher.settings.groups import Settings
from launcher.settings.sources import Layer
from launcher.types import Failure, Framework, NodeKind

if TYPE_CHECKING:
    from launcher.state.result import JobResult


class ResultView:
    """How a job's result is shown. It needs only the record, whose settings may be masked or missing."""

    tables_note = ""
    """What to tell the user about the CSV files beside the logs."""
    is_in_reports = True

    def __init__(self, result: "JobResult") -> None:
        self.result = result
        self.settings = result.settings

    @property
    def report_options(self) -> Mapping[str, Any]:
        """The settings that keep jobs apart in a report, each with the value that is not worth showing."""
        have_columns = ("num_workers", "num_ps", "num_gpus", "model", "batch_size", "precision")
        return {name: None for name in self.settings if name not in have_columns}

    def title(self) -> str | None:
        """Return one line that says what ran."""
        return self.result.workload

    def rate_facts(self, usual: dict[str, str]) -> dict[str, str]:
        """Return the lines about the job's rate by label, given the usual ones."""
        return usual

    def more_facts(self) -> dict[str, str]:
        """Return further lines by label, which are shown however the job ended."""
        return {}

    def table(self) -> list[list[str]]:
        """Return the rows, header first, of a table that follows the facts."""
        return []

    def report_fields(self) -> dict[str, Any]:
        """Return the `mode`, `data`, `system`, and further `options` and `variables` of the job's row in a report."""
        return {}


class SweepRules:
    """What a sweep asks about the cells of a workload."""

    def key_extras(self, settings: Settings) -> dict[str, Any]:
        """Return what a cell's stored key holds besides the settings. A change here orphans stored results."""
        return {}

    def skip_reason(self, settings: Settings) -> str | None:
        """Return why the cell is skipped without a launch. Raise SettingsError if it is a mistake."""
        return None

    def skip_reason_after(self, failure: Failure) -> str | None:
        """Return why a cell that ended in this way counts as skipped, and not as failed."""
        return None

    def carry_over(self, settings: Settings, earlier: "JobResult") -> Settings:
        """Return the settings with the choices of the first comparable cell that succeeded."""
        return settings

    def for_trial(self, settings: Settings) -> Settings:
        """Return the settings without those that write files. Raise SettingsError if they give no single rate."""
        return settings

    def for_lambda_config(self, settings: Settings, gpus: int) -> Settings:
        """Return the settings as Lambda's benchmark scripts would run them, on workers with this many GPUs."""
        return settings


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec:
    name: str
    """The value of --workload."""
    workload: str
    """Its Workload class, as `module:Class`. It is imported only when chosen."""
    settings: tuple[type, ...] = ()
    """Its own groups, and TaskSettings if it reads those. The other workloads' settings are refused."""
    framework: Framework = "TensorFlow"
    """What its nodes' image has, if they need one. `ami build --workload` installs it."""
    defaults: Callable[[Mapping[str, Any], NodeKind], dict[str, Any]] = lambda values, node_kind: {}
    complete: Callable[[Settings, bool], Settings] = lambda settings, offline: settings
    """Adds the defaults that depend on the user's files, when a launch is planned. Raises SettingsError."""
    implies: Callable[[Mapping[str, Any]], dict[str, str]] = lambda values: {}
    """Given the values from one source, returns the `workload` if they choose this one. A later entry wins."""
    chosen_with: str = ""
    """How a user asks for it, if not with --workload."""
    settings_in_args: Callable[[Iterable[str]], tuple[Layer, tuple[str, ...]]] | None = None
    """Splits what follows `--` into settings and the program's own flags."""
    cannot_export: Callable[[Settings], list[str]] = lambda settings: []
    """Names what these settings ask for that needs a launcher to follow the job."""
    view: type[ResultView] = ResultView
    sweep_rules: SweepRules = field(default_factory=SweepRules)
