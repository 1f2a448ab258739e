"""Write CSV: one tidy table, and the wide ones of Lambda's scripts."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from launcher.reporting.entries import FIELDS
from launcher.reporting.groups import MAPPINGS, MEASURES, SERIES, RepeatGroup, key_of, label
from launcher.reporting.losses import CAUSES
from launcher.reporting.wide_tables import FORMULA, WIDE_HEADER

WIDE_MODELS = ("alexnet", "inception3", "inception4", "resnet152", "resnet50", "vgg16")
WIDE_ROW = [
    name for name in (*SERIES, "ps") if name not in ("model", "batch_size", "precision", "mode", "system", "unit")
]
"""Besides the system. Those that vary go into a row's name, so that no cell mixes unlike results."""
LOSS_COLUMNS = {f"loss_{name}": name for name in (*CAUSES, "confidence")}
TIDY_COLUMNS = (
    *(name for name in FIELDS if name not in ("gpus", "time_use")),
    *("peak_temperature", *MEASURES, *LOSS_COLUMNS),
)


def tidy_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    def cells(row: Mapping[str, Any]) -> list[Any]:
        flat = {
            "failure": row["failure"] and row["failure"]["kind"],
            **{name: " ".join(f"{key}={value}" for key, value in (row[name] or {}).items()) for name in MAPPINGS},
            "throughput_range": " ".join(map(str, row["throughput_range"] or ())),
            "findings": " ".join(dict.fromkeys(finding["kind"] for finding in row["findings"])),
            "peak_temperature": max((gpu.get("peak_temperature") or 0 for gpu in row["gpus"]), default=0) or None,
            **{column: row["losses"] and row["losses"][name] for column, name in LOSS_COLUMNS.items()},
        }
        return [flat[name] if name in flat else row[name] for name in TIDY_COLUMNS]

    return _csv([TIDY_COLUMNS, *map(cells, rows)])


def wide_csvs(groups: Sequence[RepeatGroup]) -> Iterator[tuple[str, str]]:
    """Yield each file's name and text. Of a model that ran with several batch sizes, they hold the fastest."""
    tables = defaultdict(list)
    for group in groups:
        if group.first.model and group.first.devices and group.entries[0].status not in ("skipped", "planned"):
            tables[group.first.mode or "train", group.first.precision or "unknown"].append(group)
    for (mode, precision), members in tables.items():
        models = [*WIDE_MODELS, *sorted({str(group.first.model) for group in members} - set(WIDE_MODELS))]
        rows = sorted(_wide_rows(members).items())
        for what, cell in {"throughput": _throughput, "bs": _batch}.items():
            table: list[list[object]] = [[*WIDE_HEADER, *models]]
            for (name, devices), row in rows:
                cells = [cell(row[model]) if model in row else None for model in models]
                table.append([f"{devices}x {name}" if devices > 1 else name, devices, *cells])
            yield f"tf-{_file_safe(mode)}-{what}-{_file_safe(precision)}.csv", _csv(table)


def _wide_rows(groups: Sequence[RepeatGroup]) -> dict[tuple[str, int], dict[str | None, RepeatGroup]]:
    """Return the fastest group of each model, by the row's name and its number of devices."""
    systems = defaultdict(list)
    for group in sorted(groups, key=lambda group: group.mean or 0):
        systems[group.first.system or "unknown"].append(group)
    rows: dict[tuple[str, int], dict[str | None, RepeatGroup]] = defaultdict(dict)
    for system, own in systems.items():
        # What a run that failed early does not say makes no row of its own.
        names = [name for name in WIDE_ROW if len({key_of(group.first, [name]) for group in own} - {(None,)}) > 1]
        shapes = {(group.first.devices, group.first.workers) for group in own}
        if len(shapes) > len({devices for devices, _ in shapes}):
            names.append("workers")
        for group in own:
            details = label(group.first, names)
            rows[f"{system} ({details})" if details else system, group.first.devices or 1][group.first.model] = group
    return rows


def _throughput(group: RepeatGroup) -> object:
    if not group.mean:
        return "failed" if any(entry.status == "failed" for entry in group.entries) else "incomplete"
    return round(group.mean) if group.mean >= 1 else round(group.mean, 2)


def _batch(group: RepeatGroup) -> object:
    return group.first.global_batch


def _file_safe(word: str) -> str:
    return "".join(filter(str.isalnum, word))


def _csv(rows: Iterable[Iterable[object]]) -> str:
    def inert(cell: object) -> object:
        """Quote a name such as =cmd(), which a spreadsheet would run as a formula."""
        return f"'{cell}" if isinstance(cell, str) and FORMULA.match(cell) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()
