"""CSV: one tidy table, and the wide ones of Lambda's scripts."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from launcher.reporting.entries import FIELDS
from launcher.reporting.groups import MEASURES, Group, key_of, label
from launcher.reporting.lambda_files import WIDE_HEADER

WIDE_MODELS = ("alexnet", "inception3", "inception4", "resnet152", "resnet50", "vgg16")
WIDE_ROW = ("workload", "data", "distortions", "options", "tensorflow", "revision", "variable_update", "ps_type", "ps")
"""Besides the system. Those that vary go into a row's name, so that no cell mixes unlike results."""
TIDY_COLUMNS = (*(name for name in FIELDS if name != "gpus"), "peak_temperature", *MEASURES)


def tidy_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    def cells(row: Mapping[str, Any]) -> list[Any]:
        flat = {
            "failure": row["failure"] and row["failure"]["kind"],
            "options": " ".join(f"{name}={value}" for name, value in row["options"].items()),
            "findings": " ".join(dict.fromkeys(each["kind"] for each in row["findings"])),
            "peak_temperature": max((gpu.get("peak_temperature") or 0 for gpu in row["gpus"]), default=0) or None,
        }
        return [flat[name] if name in flat else row[name] for name in TIDY_COLUMNS]

    return _csv([TIDY_COLUMNS, *map(cells, rows)])


def wide_csvs(groups: Sequence[Group]) -> Iterator[tuple[str, str]]:
    """Each file's name and text. Of a model that ran with several batch sizes, they hold the fastest."""
    tables = defaultdict(list)
    for group in groups:
        if group.first.model and group.first.devices and group.entries[0].status not in ("skipped", "planned"):
            tables[group.first.mode or "train", group.first.precision or "unknown"].append(group)
    for (mode, precision), members in tables.items():
        models = [*WIDE_MODELS, *sorted({str(each.first.model) for each in members} - set(WIDE_MODELS))]
        systems = defaultdict(list)
        for group in sorted(members, key=lambda each: each.mean or 0):
            systems[group.first.system or "unknown"].append(group)
        rows: dict[tuple[str, int], dict[str | None, Group]] = defaultdict(dict)
        for system, own in systems.items():
            # What a run that failed early does not say makes no row of its own.
            names = [name for name in WIDE_ROW if len({key_of(each.first, [name]) for each in own} - {(None,)}) > 1]
            shapes = {(each.first.devices, each.first.workers) for each in own}
            names += ["workers"] * (len(shapes) > len(dict(shapes)))
            for group in own:
                details = label(group.first, names)
                rows[system + f" ({details})" * bool(details), group.first.devices or 1][group.first.model] = group
        for what, cell in {"throughput": _throughput, "bs": _batch}.items():
            body = [
                [
                    f"{devices}x " * (devices > 1) + name,
                    devices,
                    *(row.get(model) and cell(row[model]) for model in models),
                ]
                for (name, devices), row in sorted(rows.items())
            ]
            yield f"tf-{_file_safe(mode)}-{what}-{_file_safe(precision)}.csv", _csv([[*WIDE_HEADER, *models], *body])


def _throughput(group: Group) -> object:
    if not group.mean:
        return "failed" if any(each.status == "failed" for each in group.entries) else "incomplete"
    return round(group.mean) if group.mean >= 1 else round(group.mean, 2)


def _batch(group: Group) -> object:
    return group.first.global_batch


def _file_safe(word: str) -> str:
    return "".join(filter(str.isalnum, word))


def _csv(rows: Iterable[Iterable[object]]) -> str:
    def inert(cell: object) -> object:
        """A spreadsheet would run a name such as =cmd() as a formula."""
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r")) else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()
