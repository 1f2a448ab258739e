"""Read the wide CSV tables of Lambda's scripts, also as spreadsheets save them in any country."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from launcher.errors import SettingsError
from launcher.reporting.bare_logs import read_text
from launcher.reporting.entries import ReportEntry, with_rate
from launcher.types import IMAGES, Failure, Rate

WIDE_HEADER = ("name_gpu", "num_gpu")
HEADER_LINE = re.compile(r'(?im)^[,;\t]* *"?name_gpu"? *([,;\t|]) *"?num_gpus?\b')
FILE_NAME = re.compile(r"(?i)tf[-_ ](train|inference)[-_ ](throughput|bs)[-_ ]((?:b?f|fp|int)\d+|[a-z]+)")
"""It is searched for, because browsers and file managers add to a name, as in `Copy of NAME (1).csv`."""
FORMULA = re.compile(r"'* *[=+\-@\t\r]")
"""A text that starts like this is written with a ' before it, or a spreadsheet would run it."""
SPELLINGS = {
    ".": re.compile(r"(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?"),
    ",": re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?"),
}
"""How a number looks, by its decimal mark."""
GROUPING_SPACE = re.compile(r"(?<=\d)[ '\u00a0\u202f\u2019](?=\d{3}\b)")


def is_wide_table(text: str) -> bool:
    return bool(HEADER_LINE.search(text, 0, 4096))


def parse_wide(path: Path, text: str) -> Iterator[ReportEntry]:
    """Parse a table of throughput, with the table of batch sizes beside it if there is one, or the latter alone."""
    named = FILE_NAME.search(path.name)
    is_of_batches = bool(named and named[2].lower() == "bs")
    rows = list(_cells(path, text))
    sizes = dict(rows) if is_of_batches else {}
    batches = path.with_name(re.sub("(?i)(?<=[-_ ])throughput(?=[-_ ])", "bs", path.name))
    if batches != path and batches.exists():
        sizes = dict(_cells(batches, read_text(batches)))
    for (system, devices, model), cell in rows:
        size = sizes.get((system, devices, model))
        whole = int(size) if size and isinstance(size, float) else None
        entry = ReportEntry(
            path=str(path),
            source="table",
            status="incomplete",
            model=model,
            precision=named[3].lower() if named else None,
            mode=named[1].lower() if named else None,
            system=re.sub(rf"\b{devices}x ", "", system),
            devices=devices,
            global_batch=whole,
            batch_size=whole and whole // devices,
        )
        if is_of_batches:
            yield entry
        elif cell and isinstance(cell, float):
            yield with_rate(entry, Rate(value=cell, unit=IMAGES))
        else:
            yield replace(entry, status="failed", failure=Failure("bogus_result", None, f"The table says {cell or 0}."))


def _cells(path: Path, text: str) -> Iterator[tuple[tuple[str, int, str], float | str]]:
    """Yield each cell with its system, devices and model. It is a number, or a word such as `failed`."""
    if not (header := HEADER_LINE.search(text)):
        raise SettingsError(f"{path} has no header that starts with {','.join(WIDE_HEADER)}.")
    try:
        table = list(csv.reader(io.StringIO(text[header.start() :]), delimiter=header[1], skipinitialspace=True))
    except csv.Error as error:
        raise SettingsError(f"Cannot read {path} as CSV: {error}.") from error
    first = next(index for index, name in enumerate(table[0]) if WIDE_HEADER[0] in name.lower())
    (_, _, *models), *rows = ([_unguarded(cell.strip()) for cell in row[first:]] for row in table)
    rows = [[row[0], *(GROUPING_SPACE.sub("", cell) for cell in row[1:])] for row in rows if any(row[1:])]
    mark = _decimal_mark(path, [cell for row in rows for cell in row[1:]], header[1])
    for system, count, *cells in rows:
        if system.lower() == WIDE_HEADER[0]:
            raise SettingsError(f"{path} holds a second table. Save each table as a file of its own.")
        devices = _value(count, mark)
        if not (isinstance(devices, float) and devices >= 1 and devices.is_integer()):
            raise SettingsError(f"{path}: num_gpu of {system} is {count!r}, but must be a whole number from 1.")
        if any(cell and not model for model, cell in zip_longest(models, cells)):
            advice = "A comma in a number or a name needs quotes around it."
            raise SettingsError(f"{path}: the row of {system} has more cells than the header has names. {advice}")
        for model, cell in zip(models, cells, strict=False):
            if cell:
                yield (system, int(devices), model), _value(cell, mark)


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell


def _decimal_mark(path: Path, cells: Sequence[str], delimiter: str) -> str:
    """Return the mark with which all numbers in the table make sense."""
    numbers = [cell for cell in cells if re.match(r"[-+.,]?\d", cell)]
    marks = [mark for mark, spelling in SPELLINGS.items() if all(map(spelling.fullmatch, numbers))]
    if not marks:
        odd = [cell for cell in numbers if not any(spelling.fullmatch(cell) for spelling in SPELLINGS.values())]
        why = f"{odd[0]!r} is not a plain number" if odd else "some numbers have a decimal point and some a comma"
        raise SettingsError(f"{path}: {why}. Write numbers as 5665 or 426.5.")
    separated = [cell for cell in numbers if not cell.isdecimal()]
    # Only where the decimal mark is a point do spreadsheets put commas between cells.
    if len(marks) > 1 and separated and delimiter != ",":
        whole = re.sub(r"\D", "", separated[0])
        raise SettingsError(
            f"{path}: {separated[0]} is ambiguous, as it may be a decimal or mean {whole}. "
            "Save the table without thousands separators, or with commas between its cells."
        )
    return marks[0]


def _value(cell: str, mark: str) -> float | str:
    if not SPELLINGS[mark].fullmatch(cell):
        return cell
    return float(re.sub(rf"[^\d{mark}]", "", cell).replace(mark, "."))
