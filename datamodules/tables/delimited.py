"""Read CSV files as spreadsheets and people really write them."""

import codecs
import contextlib
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from datamodules.errors import DataError, some
from datamodules.names import MISSING, name_key
from datamodules.samples import FREE, STAGE_NAMES

MAX_BYTES = 2**30
_TOTALS = ("total", "totals", "grand total")
_HEADER_SEARCH = 50
_BOMS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def _number_pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019\u00a0\u202f][0-9]{{3}})+"
    return re.compile(
        rf"[-+\u2212]?(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    )


_PLAIN_CHARACTERS = re.compile(r"[-+0-9.eE]+")
_NUMBER = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return any(pattern.fullmatch(cell) for pattern in _NUMBER.values())


def _to_float(cell: str, decimal: str) -> float | None:
    if not _NUMBER[decimal].fullmatch(cell):
        return None
    return float(re.sub(rf"[^-0-9eE{decimal}]", "", cell.replace("\u2212", "-")).replace(",", "."))


@dataclass
class Table:
    """Cells as trimmed text, with each row's line in the file."""

    path: Path
    columns: list[str]
    rows: list[list[str]]
    lines: list[int]
    delimiter: str
    usual_decimal: str | None = None  # for numbers that nothing else in the file settles
    _plain: dict[str, np.ndarray | None] = field(default_factory=dict, repr=False)

    @functools.cached_property
    def _positions(self) -> dict[str, int]:
        return {name_key(column): position for position, column in enumerate(self.columns)}

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if the cells that fit only one all fit the same."""
        marks = set()
        for name in self.columns:
            if self.plain_numbers(name) is not None:
                marks |= {"."} if any("." in cell for cell in self.text(name, allow_empty=True)) else set()
                continue
            for cell in {cell for cell in self.text(name, allow_empty=True) if "." in cell or "," in cell}:
                if len(fitting := [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]) == 1:
                    marks.add(fitting[0])
        return marks.pop() if len(marks) == 1 else None

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._positions

    def error(self, row: int, message: str) -> DataError:
        """Make an error that points at a row."""
        return DataError(f"{self.path}, line {self.lines[row]}: {message}")

    def text(self, name: str, allow_empty: bool = False) -> list[str]:
        """Return a column's cells."""
        if name not in self:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are {some(self.columns)}.")
        position = self._positions[name_key(name)]
        cells = [row[position] for row in self.rows]
        if not allow_empty and "" in cells:
            raise self.error(cells.index(""), f"{name!r} is empty. Fill it in or remove the row.")
        return cells

    def stages(self, name: str) -> list[int]:
        """Read a column of train, val and test as indices into STAGES. If it is empty throughout, all are FREE."""
        cells = self.text(name, allow_empty=True)
        for row, cell in enumerate(cells):
            if cell and cell.casefold() not in STAGE_NAMES:
                raise self.error(row, f"the split {cell!r} is unknown. Write train, val or test.")
        if "" in cells and any(cells):
            raise self.error(cells.index(""), "the split is empty here and stated elsewhere. Fill it in.")
        return [STAGE_NAMES.get(cell.casefold(), FREE) for cell in cells]

    def plain_numbers(self, name: str) -> np.ndarray | None:
        """The quick way to read a column, if its numbers are spelt as Python spells them and can mean nothing else."""
        if name not in self._plain:
            cells, self._plain[name] = self.text(name, allow_empty=True), None
            known = [cell.casefold() not in MISSING for cell in cells]
            cells = list(itertools.compress(cells, known))
            text = "".join(cells)
            if _PLAIN_CHARACTERS.fullmatch(text) and not ("." in text and all(map(_NUMBER[","].fullmatch, cells))):
                with contextlib.suppress(ValueError):
                    values = np.full(len(known), np.nan)
                    values[np.array(known)] = list(map(float, cells))
                    self._plain[name] = values
        return self._plain[name]

    def numbers(self, name: str, decimal: str | None = None, allow_missing: bool = False) -> np.ndarray:
        """Return a column as float64, NaN where missing. Unless given, the decimal mark is read off the cells."""
        values = None if decimal == "," else self.plain_numbers(name)
        if values is None or (not allow_missing and np.isnan(values).any()):
            values = self._numbers_of_any_spelling(name, decimal, allow_missing)
        if (huge := np.abs(values) > np.finfo(np.float32).max).any():
            cell = self.text(name, allow_empty=True)[row := int(huge.argmax())]
            raise self.error(row, f"{cell!r} in {name!r} is too large. Rescale it.")
        return values

    def _numbers_of_any_spelling(self, name: str, decimal: str | None, allow_missing: bool) -> np.ndarray:
        cells = self.text(name, allow_empty=allow_missing)
        distinct = [cell for cell in dict.fromkeys(cells) if not (allow_missing and cell.casefold() in MISSING)]
        readings = {mark: {cell: _to_float(cell, mark) for cell in distinct} for mark in decimal or ".,"}
        whole = [mark for mark, reading in readings.items() if None not in reading.values()]
        if not whole:
            best = min(readings.values(), key=lambda reading: list(reading.values()).count(None))
            cell = next(cell for cell, value in best.items() if value is None)
            raise self.error(cells.index(cell), f"{cell!r} in {name!r} is not a number like the others. Correct it.")
        mark = whole[0]
        if len(whole) == 2 and readings["."] != readings[","]:
            cell = next(cell for cell in distinct if readings["."][cell] != readings[","][cell])
            mark = self._decimal_mark_for(cell, name, cells.index(cell))
        return np.array([readings[mark].get(cell, np.nan) for cell in cells], dtype=np.float64)

    def _decimal_mark_for(self, cell: str, name: str, row: int) -> str:
        """Decide the decimal mark of a cell such as 1,234 from the numbers in the other columns."""
        if mark := self.decimal_mark or self.usual_decimal:
            return mark
        if "." in cell and self.delimiter != ";":
            return "."
        raise self.error(
            row, f"{cell!r} in {name!r} may hold a decimal or a thousands mark. Set decimal to '.' or ','."
        )


def decode(path: Path, encoding: str | None = None) -> str:
    """Read a text file: Unicode with or without a BOM, or else Windows-1252."""
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of 1 GiB. Load it yourself and pass it to DomainDataModule.")
    raw = path.read_bytes()
    encoding = encoding or next((name for bom, name in _BOMS if raw.startswith(bom)), None)
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            text = raw.decode(candidate)
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text:
            return text.removeprefix("\ufeff").removesuffix("\x1a")
    raise DataError(f"{path} is not text in {encoding or 'UTF-8 or Windows-1252'}. Save it as CSV in UTF-8.")


def _find_header(text: str, path: Path, required: Sequence[str]) -> tuple[str, int]:
    """Return the delimiter, and the number of the first record that holds every required column."""
    wanted = {name_key(name) for name in required}
    nearest: tuple[tuple[int, int], list[str]] = ((0, 0), [])
    for delimiter in ",;\t|":
        records = csv.reader(io.StringIO(text[: 2**20], newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            for number, record in enumerate(itertools.islice(records, _HEADER_SEARCH)):
                found = wanted.intersection(map(name_key, record))
                if found == wanted:
                    return delimiter, number
                if (score := (len(found), len(record))) > nearest[0]:
                    nearest = (score, record)
        except csv.Error:
            continue
    absent = [name for name in required if name_key(name) not in map(name_key, nearest[1])]
    raise DataError(
        f"{path} has no header row with the column {some(absent)} (nearest: {some(nearest[1]) or 'an empty file'}). "
        "Add the header or correct the column's name."
    )


def read_table(path: str | Path | pd.DataFrame, required: Sequence[str], encoding: str | None = None) -> Table:
    """Read the table whose header holds the required columns, passing over titles, blank rows and blank columns."""
    if isinstance(path, pd.DataFrame):
        text, path = path.to_csv(index=False), Path("The DataFrame")
    else:
        text = decode(path := Path(path), encoding)
    delimiter, start = _find_header(text, path, required)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    table = Table(path, [], [], [], delimiter)
    try:
        header = [cell.strip() for cell in next(itertools.islice(reader, start, None))]
        width = max(i for i, name in enumerate(header) if name) + 1
        line = reader.line_num
        for record in reader:
            first, line, cells = line + 1, reader.line_num, [cell.strip() for cell in record]
            if not any(cells) or cells == header:
                continue
            table.rows.append(cells[:width])
            table.lines.append(first)
            if len(cells) < width or any(cells[width:]):
                raise table.error(-1, f"{len(cells)} cells under {width} headings. Check its quotes, or remove it.")
            if line > first and any(cell.count(delimiter) >= width - 1 for cell in cells if "\n" in cell):
                raise table.error(-1, "a quote is opened here and swallows the rows below. Close it.")
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num}: {error}. Check the quotes above it.") from error
    if not table.rows:
        raise DataError(f"{path} has a header but no rows. Check the export.")
    totals = [i for i, cell in enumerate(table.rows[-1]) if cell.casefold().rstrip(":") in _TOTALS]
    if any(all(row[i] != table.rows[-1][i] for row in table.rows[:-1]) for i in totals):
        raise table.error(-1, "this looks like a row of totals. Remove it.")
    _name_columns(table, header[:width])
    return table


def _name_columns(table: Table, header: list[str]) -> None:
    """Drop unnamed columns that are blank or a leading row index, and refuse other nameless or repeated ones."""
    for i, name in enumerate(header):
        if not name and any(row[i] and not (i == 0 and row[i].isdigit()) for row in table.rows):
            raise DataError(f"{table.path}: column {i + 1} has values but no heading. Name it or remove it.")
    table.columns = [name for name in header if name]
    if len(table.columns) < len(header):
        table.rows = [list(itertools.compress(row, header)) for row in table.rows]
    keys = Counter(map(name_key, table.columns))
    if repeated := [name for name in table.columns if keys[name_key(name)] > 1]:
        raise DataError(f"{table.path} repeats the heading {repeated[0]!r}. Rename or remove one of them.")
