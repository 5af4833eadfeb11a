"""Find a table's header, and tell its rows from what stands around them."""

import contextlib
import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError, some
from datamodules.names import name_key
from datamodules.tables.delimited import Grid
from datamodules.tables.table import Table

SEARCHED_ROWS = 50
_DELIMITERS = ",;\t| "
_TOTALS = ("total", "totals", "grand total")
Way = TypeVar("Way")


class NoHeader(DataError):
    """No row holds all the columns that were asked for."""

    def __init__(self, path: Path | str, required: Sequence[str], nearest: Sequence[str]) -> None:
        self.nearest = list(nearest)
        self.absent = [name for name in required if name_key(name) not in map(name_key, nearest)]
        super().__init__(
            f"{path} has no header row with the column {some(self.absent)} (nearest: "
            f"{some(nearest) or 'an empty file'}). Add the header or correct the column's name."
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return DataError, (str(self),)


def first_rows(text: str, delimiters: Iterable[str] = _DELIMITERS) -> dict[str, list[list[str]]]:
    """The rows that a header may be among, under each delimiter."""
    found: dict[str, list[list[str]]] = {}
    for delimiter in delimiters:
        rows = csv.reader(io.StringIO(text[: 2**20], newline=""), delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # the rows up to there are kept
            found.setdefault(delimiter, []).extend(itertools.islice(rows, SEARCHED_ROWS))
    return found


def find_header(path: Path, ways: Mapping[Way, Sequence[Sequence[str]]], required: Sequence[str]) -> tuple[Way, int]:
    """The first delimiter or sheet with a row that holds every required column, and that row's number."""
    wanted = {name_key(name) for name in required}
    nearest: tuple[tuple[int, int], Sequence[str]] = ((0, 0), [])
    for way, rows in ways.items():
        for number, row in enumerate(rows[:SEARCHED_ROWS]):
            found = wanted.intersection(map(name_key, row))
            if found == wanted and any(row):
                return way, number
            if (score := (len(found), 0 if way == " " else len(row))) > nearest[0]:
                nearest = (score, row)
    raise NoHeader(path, required, nearest[1])


def table_under(path: Path, grid: Grid, start: int, delimiter: str = ",", unit: str = "line") -> Table:
    """The table whose header is the row `start`, without blank rows, blank columns and repeats of the header."""
    header = grid.row(start)
    width = max(i for i, name in enumerate(header) if name) + 1
    rows = grid.filled() & (np.arange(len(grid.lines)) > start)
    repeats = np.flatnonzero(rows & pc.equal(grid.columns[width - 1], header[width - 1]).to_numpy()).tolist()
    if repeats := [row for row in repeats if grid.row(row) == header]:
        grid.notes.append(f"The header is repeated on {unit} {grid.lines[repeats[0]]}. Such rows are left out.")
        rows[repeats] = False
    grid.keep(rows)
    if not rows.any():
        raise DataError(f"{path} has a header but no rows. Check the export.")
    if _has_row_names(grid, width):
        header, width = ["", *header], width + 1
    table = Table(path, {}, grid.lines, delimiter, unit, notes=grid.notes)
    if (ragged := (grid.sizes < width) | grid.filled(slice(width, None))).any():
        row = int(ragged.argmax())
        raise table.error(row, f"{grid.sizes[row]} cells under {width} headings. Check its quotes, or remove it.")
    columns = grid.columns[:width]
    grid.columns.clear()
    name_columns(table, header[:width], columns)
    _refuse_totals(table)
    return table


def _has_row_names(grid: Grid, width: int) -> bool:
    """R writes a different name before every row, and no heading above them."""
    if not (grid.sizes > width).all() or not grid.filled(slice(width, width + 1)).any():
        return False
    names = grid.columns[0]
    return len(pc.unique(names)) == len(names) > 1 and bool(grid.filled(slice(1)).all()) and len(set(grid.sizes)) == 1


def _refuse_totals(table: Table) -> None:
    last = [column[-1].as_py() for column in table.data.values()]
    for i, (cell, column) in enumerate(zip(last, table.data.values(), strict=True)):
        alone = cell.casefold().rstrip(":") in _TOTALS and pc.sum(pc.equal(column, cell)).as_py() == 1
        if alone and (i == 0 or "" in last or _is_sum(table)):
            raise table.error(-1, "this looks like a row of totals. Remove it.")


def _is_sum(table: Table) -> bool:
    columns = (values for name in table.columns if (values := table.plain_numbers(name)) is not None)
    return any(values[-1] and np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-3) for values in columns)


def name_columns(table: Table, header: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> None:
    """Give a table its columns. Blank ones and leading row names are dropped, and other nameless ones refused."""
    keys = Counter(map(name_key, header))
    first = True
    for i, (name, column) in enumerate(zip(header, columns, strict=True)):
        if name and keys[name_key(name)] > 1:
            raise DataError(f"{table.path} repeats the heading {name!r}. Rename or remove one of them.")
        if name:
            table.data[name] = column
        elif not pc.any(pc.not_equal(column.cast(pa.string()), "")).as_py():
            continue
        elif first:
            table.notes.append("The first column has no heading. It is taken for the rows' names, and left out.")
        else:
            raise DataError(f"{table.path}: column {i + 1} has values but no heading. Name it or remove it.")
        first = False
