"""`report`: the Report, and the forms that it takes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.display import markup
from launcher.display.text import printable, table
from launcher.errors import SettingsError, import_extra
from launcher.reporting.baseline import Change, compare
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import MEASURES, group_entries
from launcher.reporting.overview import overview
from launcher.reporting.sources import Source, SourceReader
from launcher.reporting.spreadsheets import tidy_csv, wide_csvs
from launcher.settings.file import FilePath
from launcher.settings.groups import TelemetrySettings
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.reporting.charts import Chart

MOST_LISTED = 50


class Report:
    """Measurements side by side. `str()` gives the table; in a notebook it shows its charts too."""

    def __init__(
        self,
        entries: Sequence[ReportEntry],
        changes: Sequence[Change] = (),
        *,
        k80: bool = False,
        thermal_threshold: float | None = None,
    ) -> None:
        self._entries = entries
        self._groups = group_entries(entries)
        self._changes = changes
        self._k80 = k80
        self._threshold = thermal_threshold or TelemetrySettings.thermal_threshold

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return what `--json` prints: a row for each job or log, with the figures of the repeats that it is among."""
        groups = {id(entry): group for group in self._groups for entry in group.entries}
        rows = []
        for entry in self._entries:
            figures = {name: getattr(groups[id(entry)], name) for name in MEASURES}
            rows.append({**entry.to_dict(), **{name: value and round(value, 6) for name, value in figures.items()}})
        return rows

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

    def __str__(self) -> str:
        view = overview(self._groups)
        parts = ["\n".join(filter(None, [view.common, table([view.header, *view.rows])]))]
        for title, lines in self._lists(view.lists):
            parts.append("\n  ".join([f"{title}:", *(line.replace("\n", "\n  ") for line in lines)]))
        return printable("\n\n".join(filter(None, parts)))

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        with suppress(SettingsError):
            return self._html(self._charts)
        return self._html([]) + markup.paragraph("For charts, install matplotlib.", markup.ALERT)

    def _lists(self, lists: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
        others = [f"{verdict}: {message}" for verdict, message in self._changes if verdict != "regression"]
        for title, lines in {**lists, "Against the baseline": others, "Regressions": self.regressions}.items():
            if len(lines) > MOST_LISTED:
                lines = [*lines[:MOST_LISTED], f"... and {len(lines) - MOST_LISTED} more"]
            if lines:
                yield title, lines

    def _html(self, charts: Sequence["Chart"]) -> str:
        view = overview(self._groups)
        costs = [entry.cost for entry in self._entries if entry.cost]
        measured = sum(bool(entry.images_per_sec) for entry in self._entries)
        spent = f"The jobs' instances cost {dollars(sum(costs))}." if costs else "No run has a price."
        found = "" if view.lists["Findings"] else " No findings."
        parts = [
            markup.paragraph(f"{measured} of {plural(len(self._entries), 'run')} gave a rate. {spent}{found}"),
            markup.paragraph(view.common, markup.BOLD),
            markup.grid(view.header, view.rows),
        ]
        for title, lines in self._lists(view.lists):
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
    return Report(entries, changes, k80=k80, thermal_threshold=thermal_threshold)


def _write(path: Path, content: bytes) -> Path:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from error
    return path
