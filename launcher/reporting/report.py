"""`report`, and the Report with its table and lists, as text and as a page."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.display import markup
from launcher.display.text import printable, table
from launcher.errors import SettingsError, import_extra
from launcher.reporting.baseline import Change, compare
from launcher.reporting.conclusion import conclusion, dateline
from launcher.reporting.entries import ReportEntry
from launcher.reporting.groups import RepeatGroup, group_entries
from launcher.reporting.losses import LOSSES
from launcher.reporting.sources import Source, SourceReader
from launcher.reporting.spreadsheets import tidy_csv, wide_csvs
from launcher.reporting.table import Table
from launcher.settings.file import FilePath
from launcher.settings.groups import TelemetrySettings
from launcher.state.identity import differences, identity_of
from launcher.state.result import JobResult
from launcher.telemetry.fabric import NO_EFA

if TYPE_CHECKING:
    from launcher.reporting.charts import Chart

MOST_LISTED = 50
ALERTS = ("Notes", "Without a result", "Findings", "Regressions")
GPU_READINGS = {
    "peak_temperature": "up to {:g} °C",
    "utilisation": "{:.0f}% busy",
    "peak_memory_mib": "up to {:,.0f} MiB",
    "power_w": "{:.0f} W",
    "clock_mhz": "{:.0f} MHz",
}


class Report:
    """Measurements side by side. `str()` gives the table; in a notebook it shows its charts too."""

    def __init__(
        self, entries: list[ReportEntry], sources: SourceReader, changes: list[Change], k80: bool, threshold: float
    ) -> None:
        self._entries = entries
        self._sources = sources
        self._changes = changes
        self._k80 = k80
        self._threshold = threshold
        self._groups = group_entries(entries)
        self._runs = [group for group in self._groups if group.first.source != "telemetry"]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Return what `--json` prints: a row for each job or log, with the figures of the repeats that it is among."""
        groups = {id(entry): group for group in self._groups for entry in group.entries}
        return [_row(entry, groups[id(entry)]) for entry in self._entries]

    @property
    def regressions(self) -> list[str]:
        """Return what fails against the baseline: the rows that are worse, missing or too noisy to tell."""
        return [change.message for change in self._changes if change.fails]

    @property
    def notes(self) -> list[str]:
        """Return how names were taken that could have meant something else."""
        return self._sources.notes

    def to_csv(self) -> str:
        return tidy_csv(self.rows)

    def write_csv(self, path: FilePath) -> None:
        write_file(Path(path), self.to_csv().encode())

    def write_lambda_csv(self, folder: FilePath) -> list[Path]:
        """Write the tables of throughput and batch size for each precision, and return the files."""
        return [write_file(Path(folder, name), text.encode()) for name, text in wide_csvs(self._groups)]

    def write_png(self, folder: FilePath) -> list[Path]:
        """Write the charts, and return the files."""
        return [write_file(Path(folder, f"{chart.name}.png"), chart.png) for chart in self._charts]

    def write_html(self, path: FilePath) -> None:
        """Write one page that needs no other file."""
        write_file(Path(path), markup.document("Benchmark report", self._html(self._charts)).encode())

    def __repr__(self) -> str:
        parts = [*self._first_warnings(), "\n".join(filter(None, [self._table.common(), table(self._table.rows())]))]
        for title, lines in self._lists().items():
            parts.append("\n  ".join([f"{title}:", *(line.replace("\n", "\n  ") for line in lines)]))
        return printable("\n\n".join(filter(None, parts)))

    def _repr_html_(self) -> str:
        with suppress(SettingsError):
            return self._html(self._charts)
        return self._html([]) + markup.paragraph("For charts, install matplotlib.", markup.ALERT)

    def _lists(self) -> dict[str, list[str]]:
        """Return the lists that follow the table, by title."""
        names = [(entry, self._name(entry, group)) for group in self._groups for entry in group.entries]
        entries = [entry for entry, _ in names]
        lists = {
            "In full": list(self._table.abbreviations),
            "What differs between the two jobs": list(_differences(self._sources.jobs)),
            "Notes": [*self.notes, *_caveats(self._runs)],
            "Without a result": list(dict.fromkeys(filter(None, starmap(_why_no_result, names)))),
            LOSSES: [_losses(group, self._table.name(group)) for group in self._runs if group.losses],
            "Findings": list(self._findings()),
            "GPU readings": [line for entry in entries if entry.source == "telemetry" for line in _readings(entry)],
            "Against the baseline": [
                f"{change.verdict}: {change.message}" for change in self._changes if not change.fails
            ],
            "Regressions": self.regressions,
        }
        for lines in lists.values():
            if len(lines) > MOST_LISTED:
                lines[MOST_LISTED:] = [f"... and {len(lines) - MOST_LISTED} more"]
        return {title: lines for title, lines in lists.items() if lines}

    def _findings(self) -> Iterator[str]:
        """Yield each row's findings. What its repeats have in common is said once."""
        for group in self._groups:
            for finding in group.scaling_findings:
                yield f"{self._table.name(group)}: {finding.message}"
            lines: dict[tuple[object, ...], str] = {}
            for entry in group.entries:
                name = self._name(entry, group)
                seen: Counter[tuple[str, ...]] = Counter()  # A job may have several on one topic, as for each model.
                for finding in entry.findings:
                    topic = finding.kind, finding.subject, *re.findall(r"^GPU \d+", finding.message)
                    seen[topic] += 1
                    lines.setdefault((name, topic, seen[topic]), f"{name}: {finding.message}")
            yield from lines.values()

    def _first_warnings(self) -> list[str]:
        """Return what must be known before any rate is read."""
        names = [
            self._name(entry, group)
            for group in self._groups
            for entry in group.entries
            if any(finding.kind == NO_EFA for finding in entry.findings)
        ]
        where = "; ".join(dict.fromkeys(names))
        return [f"NCCL fell back from EFA to far slower TCP sockets in: {where}. See the findings."] if names else []

    def _name(self, entry: ReportEntry, group: RepeatGroup) -> str:
        return self._table.name(group) if entry.source in ("job", "table") else entry.path

    def _html(self, charts: Sequence["Chart"]) -> str:
        header, *rows = self._table.rows()
        parts = [
            *(markup.paragraph(text, markup.ALERT) for text in self._first_warnings()),
            *(markup.paragraph(text, markup.BOLD) for text in conclusion(self._runs, self._table, self._changes)),
            markup.paragraph(dateline(self._groups, self._sources.cost_between_jobs)),
            markup.paragraph(f"In all rows: {common}" if (common := self._table.common()) else ""),
            markup.grid(header, rows),
        ]
        pictures = {
            chart.title: [markup.picture(chart.png, chart.title), markup.paragraph(chart.caption)] for chart in charts
        }
        for title, lines in self._lists().items():
            style = markup.ALERT if title in ALERTS else markup.LOG
            parts += [markup.heading(title), *pictures.pop(title, [])]
            parts += [markup.paragraph(line, style) for line in lines]
        for title, picture in pictures.items():
            parts += [markup.heading(title), *picture]
        return markup.page(*parts)

    @cached_property
    def _table(self) -> Table:
        return Table(self._runs)

    @cached_property
    def _charts(self) -> list["Chart"]:
        import_extra("matplotlib", "A chart")
        from launcher.reporting.charts import draw_charts

        return draw_charts(self._groups, self._table, k80=self._k80, thermal_threshold=self._threshold)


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
    sources, earlier = SourceReader(thermal_threshold), SourceReader(None)
    if not (entries := sources.read(paths)):
        raise SettingsError("Name the jobs, sweeps or logs to report.")
    changes = [] if baseline is None else compare(entries, earlier.read(baseline), tolerance)
    sources.notes += earlier.notes
    return Report(entries, sources, changes, k80, thermal_threshold or TelemetrySettings.thermal_threshold)


def _row(entry: ReportEntry, group: RepeatGroup) -> dict[str, Any]:
    row = entry.to_dict()
    row["findings"] += map(asdict, group.scaling_findings)
    return {**row, **group.measures, "losses": group.losses.to_dict() if group.losses else None}


def _losses(group: RepeatGroup, name: str) -> str:
    assert group.losses
    if not group.losses.split:
        return f"{name}: nothing."
    return f"{name}: {group.losses.split} ({group.losses.certainty}).\n  {group.losses.advice}"


def _why_no_result(entry: ReportEntry, name: str) -> str | None:
    if failure := entry.failure:
        text = f"{name}: {failure.message}"
        if entry.source == "job" and entry.path and not entry.path.endswith(".json"):
            text += f" ({entry.path})"
        if failure.lines and failure.kind != "bogus_result":
            text += f"\n  | {failure.lines[-1]}"
        return text
    if entry.status == "incomplete" and entry.source == "log":
        return f"{entry.path}: It ends before a total, and shows no error."
    return None


def _differences(jobs: Sequence[JobResult]) -> Iterator[str]:
    if len(jobs) != 2:
        return
    earlier, later = sorted(jobs, key=lambda job: job.started or "")
    found = differences(identity_of(vars(earlier)), identity_of(vars(later)))
    if found:
        yield f"job: {earlier.job} -> {later.job}"
    for name, values in found.items():
        yield f"{name.lstrip('$')}: {' -> '.join('none' if value is None else str(value) for value in values)}"


def _caveats(groups: Sequence[RepeatGroup]) -> Iterator[str]:
    if any(group.is_ambiguous for group in groups):
        yield (
            "Where the scope is ambiguous, several workers printed a rate, and the row has the first one's. "
            "For the efficiency and the price, launch with --metric_scope."
        )
    if any(group.may_be_unlike for group in groups):
        yield (
            "Some logs have the same banner but very different rates, and are not averaged. "
            "A banner does not show the precision or XLA."
        )


def _readings(entry: ReportEntry) -> Iterator[str]:
    for gpu in entry.gpus:
        known = [entry.system, *(form.format(gpu[name]) for name, form in GPU_READINGS.items() if name in gpu)]
        yield f"{entry.path}, GPU {gpu['number']}: {', '.join(filter(None, known))}"


def write_file(path: Path, content: bytes) -> Path:
    path = path.expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise SettingsError(f"Cannot write {path}: {error.strerror}.") from error
    return path
