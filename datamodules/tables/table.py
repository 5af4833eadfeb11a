"""A table's cells by column, whatever file they came from."""

import functools
import itertools
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, some
from datamodules.names import name_key
from datamodules.samples import FREE, STAGE_NAMES
from datamodules.tables import numbers
from datamodules.tables.delimited import select
from datamodules.tables.rules import Rules

_LARGEST = float(np.finfo(np.float32).max)


class Distinct(NamedTuple):
    """A column as its different texts, in the order of their first rows, and each row's index among them."""

    texts: list[str]
    codes: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """How many rows have each text."""
        return np.bincount(self.codes, minlength=len(self.texts))

    def first_row(self, text: str) -> int:
        """Where a text first stands."""
        return int((self.codes == self.texts.index(text)).argmax())


@dataclass
class Table:
    """Columns of trimmed text, or of numbers where the source has types, and each row's place in its file."""

    path: Path | str
    data: dict[str, pa.ChunkedArray]
    lines: np.ndarray
    delimiter: str = ","
    unit: str = "line"  # what `lines` counts
    types: dict[str, str] = field(default_factory=dict)  # "number", "text" or "category", where the source says so
    notes: list[str] = field(default_factory=list)
    files: np.ndarray | None = None  # each row's file or sheet, where there are several
    delimiters: dict[str, str] = field(default_factory=dict)  # of each of those
    zones: dict[str, str] = field(default_factory=dict)  # of the columns of times, where the source names them
    sites: np.ndarray | None = None  # equal for rows that may share a habit of spelling
    rules: Rules = field(default_factory=Rules)
    usual_decimal: str | None = None  # for numbers that nothing else in the file settles
    is_part: bool = False  # of a folder, where options settle only what a file leaves open
    _plain: dict[str, np.ndarray | None] = field(default_factory=dict, repr=False)

    @property
    def columns(self) -> list[str]:
        """The headings."""
        return list(self.data)

    @functools.cached_property
    def _headings(self) -> dict[str, str]:
        return {name_key(heading): heading for heading in self.data}

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._headings

    def __len__(self) -> int:
        return len(self.lines)

    def heading(self, name: str) -> str:
        """A column's heading as it was typed."""
        if name not in self:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are {some(self.columns)}.")
        return self._headings[name_key(name)]

    def type_of(self, name: str) -> str | None:
        """What the source says that a column holds, if anything."""
        return self.types.get(self.heading(name))

    def place(self, row: int) -> str:
        """Where a row stands, for a note."""
        return f"{self.unit} {self.lines[row]}" + ("" if self.files is None else f" of {self.files[row]}")

    def error(self, row: int, message: str) -> DataError:
        """Make an error that points at a row."""
        return DataError(f"{self.path}, {self.place(row)}: {message}")

    def check_rows(self, name: str, valid: np.ndarray, rule: str) -> None:
        """Refuse the first cell of a column that is not valid."""
        if not valid.all():
            raise self.error(row := int(valid.argmin()), f"{name!r} is {self.cell(name, row)}. {rule}")

    def leave_out(self, rows: np.ndarray, reason: str, remedy: str = "") -> None:
        """Drop the rows of a mask, with a note."""
        if rows.all():
            raise DataError(f"{self.path}: every row {reason}. Check the column, and `missing`.")
        if count := int(rows.sum()):
            first = self.place(int(rows.argmax()))
            which = f"1 row ({first}) is" if count == 1 else f"{count:,} rows (the first is {first}) are"
            self.notes.append(f"{which} left out, since {'it' if count == 1 else 'each'} {reason}.{remedy}")
            for heading, column in self.data.items():
                self.data[heading] = select(column, ~rows)
            self.lines, self.files = self.lines[~rows], None if self.files is None else self.files[~rows]
            self.sites = None if self.sites is None else self.sites[~rows]
            self._plain.clear()
            vars(self).pop("by_file", None)

    @functools.cached_property
    def by_file(self) -> list["Table"]:
        """The parts that settle their own conventions."""
        if self.files is None or not self.rules.reader.each_file_settles:
            return []
        ends, parts = [0, *np.flatnonzero(self.files[1:] != self.files[:-1]) + 1, len(self)], []
        for rows in itertools.starmap(slice, itertools.pairwise(ends)):
            file, data = self.files[rows][0], {heading: column[rows] for heading, column in self.data.items()}
            part = Table(Path(self.path, file), data, self.lines[rows], self.delimiters[file], self.unit, self.types)
            part.rules, part.usual_decimal, part.is_part = replace(self.rules, decimal=None), self.rules.decimal, True
            parts.append(part)
        return parts

    def forget_cells(self) -> None:
        """Free the cells' memory. The rows' places can still be named."""
        self.data.clear()
        vars(self).pop("by_file", None)
        self._plain.clear()
        pa.default_memory_pool().release_unused()

    def cells(self, name: str) -> pa.ChunkedArray:
        """A column as text. Typed numbers are spelt as pandas writes them."""
        column = self.data[self.heading(name)]
        if pa.types.is_floating(column.type):
            values = column.to_numpy()
            return pa.chunked_array([pc.if_else(np.isnan(values), "", numbers.reprs(values))])
        return column if column.type == pa.string() else column.cast(pa.string()).fill_null("")

    def cell(self, name: str, row: int) -> str:
        """One cell as text."""
        return str(self.data[self.heading(name)][row].as_py())

    def distinct(self, name: str) -> Distinct:
        """A column's different texts. Work on these is quick, however many rows there are."""
        texts = pc.unique(cells := self.cells(name))
        return Distinct(texts.to_pylist(), pc.index_in(cells, texts).to_numpy())

    def text(self, name: str, allow_empty: bool = False) -> list[str]:
        """A column's cells."""
        cells = self.cells(name).to_pylist()
        if not allow_empty and "" in cells:
            raise self.error(cells.index(""), f"{name!r} is empty. Fill it in or remove the row.")
        return cells

    def among(self, name: str, markers: Collection[str]) -> np.ndarray:
        """Which cells are one of the given lower-case texts."""
        cells = self.cells(name)
        lower = pc.ascii_lower if all(text.isascii() or not text.islower() for text in markers) else pc.utf8_lower
        return pc.is_in(lower(cells), pa.array(list(markers), pa.string())).to_numpy()

    def stages(self, name: str) -> list[int]:
        """Read a column of train, val and test as indices into STAGES. If it is empty throughout, all are FREE."""
        column = self.distinct(name)
        for text in column.texts:
            if text and text.casefold() not in STAGE_NAMES:
                raise self.error(column.first_row(text), f"the split {text!r} is unknown. Write train, val or test.")
        if "" in column.texts and any(column.texts):
            raise self.error(column.first_row(""), "the split is empty here and stated elsewhere. Fill it in.")
        return np.array([STAGE_NAMES.get(text.casefold(), FREE) for text in column.texts])[column.codes].tolist()

    def present(self, name: str) -> pa.ChunkedArray:
        """A column's text, with null for whatever marks a missing number."""
        absent = self.among(name, self.rules.markers("number"))
        return pc.if_else(absent, None, self.cells(name)) if absent.any() else self.cells(name)

    def plain_numbers(self, name: str) -> np.ndarray | None:
        """A column's numbers, NaN where missing, if they need no decision on the decimal mark."""
        if (heading := self.heading(name)) not in self._plain:
            if (column := self.data[heading]).type == pa.string():
                values = numbers.plain(column)  # most columns have no gaps, and need no search for markers
                self._plain[heading] = numbers.plain(self.present(name)) if values is None else values
            else:
                values = column.cast(pa.float64(), safe=False).to_numpy()
                self._plain[heading] = None if np.isnan(values).all() else values
        return self._plain[heading]

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The decimal mark, if the cells that fit only one all fit the same."""
        marks: set[str] = set()
        for heading, column in self.data.items():
            if self.plain_numbers(heading) is None:
                marks |= numbers.marks_shown(self.cells(heading))
            elif "." not in marks and (
                pa.types.is_floating(column.type) or numbers.contains(self.present(heading), ".")
            ):
                marks.add(".")
        return marks.pop() if len(marks) == 1 else None

    def numbers(self, name: str, allow_missing: bool = False) -> np.ndarray:
        """A column as float64, NaN where missing. Unless the rules give it, the decimal mark is read off the cells."""
        if self.by_file and self.type_of(name) != "number":
            return np.concatenate([part.numbers(name, allow_missing) for part in self.by_file])
        decimal = "." if self.type_of(name) == "number" else self.rules.decimal
        values = None if decimal == "," else self.plain_numbers(name)
        values = self._numbers_of_any_spelling(name, decimal) if values is None else values
        if declared := self.rules.missing_numbers:
            values = np.where(np.isin(values, declared), np.nan, values)
        if not allow_missing and (absent := np.isnan(values)).any():
            raise self.error(int(absent.argmax()), f"{name!r} is missing. Fill it in or remove the row.")
        if (huge := np.abs(values) > _LARGEST).any():
            row = int(huge.argmax())
            raise self.error(row, f"{self.cell(name, row)!r} in {name!r} is too large. Correct or rescale it.")
        return values

    def _numbers_of_any_spelling(self, name: str, decimal: str | None) -> np.ndarray:
        cells = self.present(name)
        fits = {mark: numbers.fitting(cells, mark) for mark in decimal or ".,"}
        readings = {mark: numbers.parse(cells, mark) for mark, fitting in fits.items() if fitting.all()}
        if not readings:
            row = int(max(fits.values(), key=np.sum).argmin())
            raise self.error(
                row,
                f"{self.cell(name, row)!r} in {name!r} is not a number like the others. Correct it, or list it under "
                "`missing`.",
            )
        if len(readings) == 2 and (differing := np.abs(readings["."] - readings[","]) > 0).any():
            return readings[self._decimal_mark_for(name, int(differing.argmax()))]
        return next(iter(readings.values()))

    def _decimal_mark_for(self, name: str, row: int) -> str:
        """Decide the decimal mark of a cell such as 1,234 from the numbers in the other columns."""
        if mark := self.decimal_mark or self.usual_decimal:
            return mark
        if "." in (cell := self.cell(name, row)) and self.delimiter != ";":
            return "."
        raise self.error(
            row, f"{cell!r} in {name!r} may hold a decimal or a thousands mark. Set `decimal` to '.' or ','."
        )
