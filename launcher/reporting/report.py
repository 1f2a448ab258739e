"""`report`: the Report, and the forms that it takes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.display import markup
from launcher.display.text import printable, table
from launcher.errors import SettingsError, import_extra
from launcher.reporting.baseline import Change, compare
from launcher.reporting.entries import Entry
from launcher.reporting.groups import MEASURES, group_entries
from launcher.reporting.job_entries import job_entries
from launcher.reporting.overview import overview
from launcher.reporting.sources import Reader
from launcher.reporting.spreadsheets import tidy_csv, wide_csvs
from launcher.settings.groups import TelemetrySettings
from launcher.state.result import JobResult
from launcher.types import dollars, plural

if TYPE_CHECKING:
    from launcher.reporting.charts import Chart

FilePath = str | os.PathLike[str]
Source = FilePath | JobResult | Iterable["Source"]
MOST_LISTED = 50


class Report:
    """Measurements side by side. `str()` gives the table; in a notebook it shows its charts too."""

    def __init__(
        self,
        entries: Sequence[Entry],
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
        """What `--json` prints: one for each job or log, with the figures of the repeats that it belongs to."""
        return list(self._rows())

    @property
    def regressions(self) -> list[str]:
        """Against the baseline."""
        return [each.message for each in self._changes if each.verdict == "regression"]

    def to_csv(self) -> str:
        return tidy_csv(self._rows())

    def write_csv(self, path: FilePath) -> None:
        _write(Path(path), self.to_csv().encode())

    def write_lambda_csv(self, folder: FilePath) -> list[Path]:
        """Throughput and batch size for each precision. Returns the files."""
        return [_write(Path(folder, name), text.encode()) for name, text in wide_csvs(self._groups)]

    def write_png(self, folder: FilePath) -> list[Path]:
        """Returns the files."""
        return [_write(Path(folder, f"{chart.name}.png"), chart.png) for chart in self._charts]

    def write_html(self, path: FilePath) -> None:
        """One page that needs no other file."""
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

    def _rows(self) -> Iterator[dict[str, Any]]:
        groups = {id(entry): group for group in self._groups for entry in group.entries}
        for entry in self._entries:
            figures = {name: getattr(groups[id(entry)], name) for name in MEASURES}
            yield {**entry.to_dict(), **{name: value and round(value, 6) for name, value in figures.items()}}

    def _lists(self, lists: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
        others = [f"{each.verdict}: {each.message}" for each in self._changes if each.verdict != "regression"]
        for title, lines in {**lists, "Against the baseline": others, "Regressions": self.regressions}.items():
            if more := max(len(lines) - MOST_LISTED, 0):
                lines = [*lines[:MOST_LISTED], f"... and {more} more"]
            if lines:
                yield title, lines

    def _html(self, charts: Sequence["Chart"]) -> str:
        view, costs = overview(self._groups), [each.cost for each in self._entries if each.cost]
        measured = sum(bool(each.images_per_sec) for each in self._entries)
        spent = f"The jobs' instances cost {dollars(sum(costs))}." if costs else "No run has a price."
        found = "" if "Findings" in view.lists else " No findings."
        parts = [
            markup.paragraph(f"{measured} of {plural(len(self._entries), 'run')} gave a rate. {spent}{found}"),
            markup.paragraph(view.common, markup.BOLD),
            markup.grid(view.header, view.rows),
        ]
        for title, lines in self._lists(view.lists):
            parts += [markup.heading(title), *(markup.paragraph(line, markup.ALERT) for line in lines)]
        for chart in charts:
            parts += [
                markup.heading(chart.title),
                markup.picture(chart.png, chart.title),
                markup.paragraph(chart.caption),
            ]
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
    if not (entries := list(_read(paths, Reader(thermal_threshold), thermal_threshold))):
        raise SettingsError("Name the jobs, sweeps or logs to report.")
    changes = [] if baseline is None else compare(entries, list(_read(baseline, Reader(None), None)), tolerance)
    return Report(entries, changes, k80=k80, thermal_threshold=thermal_threshold)


def _read(source: Source, reader: Reader, threshold: float | None) -> Iterator[Entry]:
    if isinstance(source, JobResult):
        folder = Path(source.tasks[0].log).parents[2] if source.tasks else ""
        yield from job_entries(folder, source, threshold)
    elif isinstance(source, str | os.PathLike):
        yield from reader.read(source)
    elif isinstance(source, Iterable):
        for each in source:
            yield from _read(each, reader, threshold)
    else:
        raise SettingsError(f"A report reads paths and Results, not {source!r}.")


def _write(path: Path, content: bytes) -> Path:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from error
    return path
