"""`report`, and the Report with its table and lists, as text and as a page."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.display import markup
from launcher.display.text import printable, table
from launcher.errors import SettingsError, import_extra
from launcher.reporting.baseline import Change, compare
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import SERIES, RepeatGroup, cell_text, columns_of, group_entries, label, rate_name_of
from launcher.reporting.sources import Source, SourceReader
from launcher.reporting.spreadsheets import tidy_csv, wide_csvs
from launcher.settings.file import FilePath
from launcher.settings.groups import TelemetrySettings
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.reporting.charts import Chart

MOST_LISTED = 50
HEADINGS = {"batch_size": "batch", "tensorflow": "TensorFlow", "variable_update": "update", "ps_type": "ps type"}
FIGURES: dict[str, Callable[[RepeatGroup], str | None]] = {
    "stdev": lambda group: None if group.stdev is None else f"{group.stdev:,.2f}",
    "p50 ms": lambda group: f"{value:,.2f}" if (value := group.latency("p50_ms")) else None,
    "p99 ms": lambda group: f"{value:,.2f}" if (value := group.latency("p99_ms")) else None,
    "runs": lambda group: str(group.repeats),
    "speed-up": lambda group: f"{group.speedup:.2f}" if group.speedup else None,
    "efficiency": lambda group: f"{group.efficiency:.0%}" if group.efficiency else None,
    "$/million": lambda group: dollars(price) if (price := group.dollars_per_million_images) else None,
    "note": lambda group: group.outcomes_without_rate,
}
GPU_READINGS = {
    "peak_temperature": "up to {:g} °C",
    "utilisation": "{:.0f}% busy",
    "peak_memory_mib": "up to {:,.0f} MiB",
    "power_w": "{:.0f} W",
    "clock_mhz": "{:.0f} MHz",
}


class Report:
    """Measurements side by side. `str()` gives the table; in a notebook it shows its charts too."""

    def __init__(self, entries: list[ReportEntry], changes: list[Change], k80: bool, thermal_threshold: float) -> None:
        self._entries = entries
        self._changes = changes
        self._k80 = k80
        self._threshold = thermal_threshold
        self._groups = group_entries(entries)
        self._runs = [group for group in self._groups if group.first.source != "telemetry"]
        self._names = columns_of(self._runs)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return what `--json` prints: a row for each job or log, with the figures of the repeats that it is among."""
        measures = {id(entry): group.measures for group in self._groups for entry in group.entries}
        return [{**entry.to_dict(), **measures[id(entry)]} for entry in self._entries]

    @property
    def regressions(self) -> list[str]:
        """Return what has become worse against the baseline."""
        return [message for verdict, message in self._changes if verdict == "regression"]

    def to_csv(self) -> str:
        return tidy_csv(self.rows)

    def write_csv(self, path: FilePath) -> None:
        _write(Path(path), self.to_csv().encode())

    def write_lambda_csv(self, folder: FilePath) -> list[Path]:
        """Write the tables of throughput and batch size for each precision, and return the files."""
        return [_write(Path(folder, name), text.encode()) for name, text in wide_csvs(self._groups)]

    def write_png(self, folder: FilePath) -> list[Path]:
        """Write the charts, and return the files."""
        return [_write(Path(folder, f"{chart.name}.png"), chart.png) for chart in self._charts]

    def write_html(self, path: FilePath) -> None:
        """Write one page that needs no other file."""
        _write(Path(path), markup.document("Benchmark report", self._html(self._charts)).encode())

    def __repr__(self) -> str:
        parts = ["\n".join(filter(None, [self._common(), table(self._table())]))]
        for title, lines in self._lists().items():
            parts.append("\n  ".join([f"{title}:", *(line.replace("\n", "\n  ") for line in lines)]))
        return printable("\n\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        with suppress(SettingsError):
            return self._html(self._charts)
        return self._html([]) + markup.paragraph("For charts, install matplotlib.", markup.ALERT)

    def _common(self) -> str:
        """Return what holds for every row."""
        return label(self._runs[0].first, [name for name in SERIES if name not in self._names]) if self._runs else ""

    def _table(self) -> list[Sequence[str]]:
        """Return the header and the rows, without empty columns."""
        groups = self._runs
        columns = {HEADINGS.get(name, name): [cell_text(group.first, name) for group in groups] for name in self._names}
        columns[rate_name_of(groups)] = [f"{group.mean:,.2f}" if group.mean else "-" for group in groups]
        columns.update((title, [figure(group) or "" for group in groups]) for title, figure in FIGURES.items())
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        return [list(columns), *zip(*columns.values(), strict=True)]

    def _lists(self) -> dict[str, list[str]]:
        """Return the lists that follow the table, by title."""
        entries = [entry for group in self._groups for entry in group.entries]
        lists = {
            "Without a result": list(dict.fromkeys(filter(None, map(self._why_no_result, entries)))),
            "Findings": [f"{self._name(entry)}: {finding.message}" for entry in entries for finding in entry.findings],
            "GPU readings": [line for entry in entries if entry.source == "telemetry" for line in _readings(entry)],
            "Against the baseline": [f"{kind}: {text}" for kind, text in self._changes if kind != "regression"],
            "Regressions": self.regressions,
        }
        for lines in lists.values():
            if len(lines) > MOST_LISTED:
                lines[MOST_LISTED:] = [f"... and {len(lines) - MOST_LISTED} more"]
        return {title: lines for title, lines in lists.items() if lines}

    def _name(self, entry: ReportEntry) -> str:
        return label(entry, self._names) if entry.source in ("job", "table") else entry.path

    def _why_no_result(self, entry: ReportEntry) -> str | None:
        if failure := entry.failure:
            text = f"{self._name(entry)}: {failure.message}"
            if entry.source == "job" and entry.path and not entry.path.endswith(".json"):
                text += f" ({entry.path})"
            if failure.lines and failure.kind != "bogus_result":
                text += f"\n  | {failure.lines[-1]}"
            return text
        if entry.status == "incomplete" and entry.source == "log":
            return f"{entry.path}: It ends before a total, and shows no error."
        return None

    def _html(self, charts: Sequence["Chart"]) -> str:
        header, *rows = self._table()
        costs = [entry.cost for entry in self._entries if entry.cost]
        measured = sum(bool(entry.images_per_sec) for entry in self._entries)
        spent = f"The jobs' instances cost {dollars(sum(costs))}." if costs else "No run has a price."
        found = "" if any(entry.findings for entry in self._entries) else " No findings."
        summary = f"{measured} of {plural(len(self._entries), 'run')} gave a rate. {spent}{found}"
        parts = [markup.paragraph(summary), markup.paragraph(self._common(), markup.BOLD), markup.grid(header, rows)]
        for title, lines in self._lists().items():
            parts += [markup.heading(title), *(markup.paragraph(line, markup.ALERT) for line in lines)]
        for chart in charts:
            picture = markup.picture(chart.png, chart.title)
            parts += [markup.heading(chart.title), picture, markup.paragraph(chart.caption)]
        return markup.page(*parts)

    @cached_property
    def _charts(self) -> list["Chart"]:
        import_extra("matplotlib", "A chart")
        from launcher.reporting.charts import draw_charts

        return draw_charts(self._groups, k80=self._k80, thermal_threshold=self._threshold)


def report(
    *paths: Source,
    baseline: Source | None = None,
    tolerance: float | None = None,
    thermal_threshold: float | None = None,
    k80: bool = False,
) -> Report:
    """Read jobs, sweeps and logs: by path, by the name of a sweep or run, or as the Results that Python has."""
    for name, value in {"tolerance": tolerance, "thermal_threshold": thermal_threshold}.items():
        if value is not None and not (isinstance(value, int | float) and 0 <= value < 1000):
            raise SettingsError(f"{name} cannot be {value!r}: it must be a number from 0 to 1000.")
    if tolerance is not None and baseline is None:
        raise SettingsError("tolerance needs a baseline.")
    if not (entries := SourceReader(thermal_threshold).read(paths)):
        raise SettingsError("Name the jobs, sweeps or logs to report.")
    changes = [] if baseline is None else compare(entries, SourceReader(None).read(baseline), tolerance)
    return Report(entries, changes, k80, thermal_threshold or TelemetrySettings.thermal_threshold)


def _readings(entry: ReportEntry) -> Iterator[str]:
    for gpu in entry.gpus:
        known = [entry.system, *(form.format(gpu[name]) for name, form in GPU_READINGS.items() if name in gpu)]
        yield f"{entry.path}, GPU {gpu['number']}: {', '.join(filter(None, known))}"


def _write(path: Path, content: bytes) -> Path:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from error
    return path
