"""Split delimited text into cells, with Arrow's CSV parser, and keep each row's line."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from datamodules.errors import DataError

_BLOCK_BYTES = 2**24  # no row may be longer
_QUOTED = rb'"(?:[^"]++|"")*+"'


@dataclass
class Grid:
    """Trimmed text cells, before it is known which row is the header. Short rows are padded with empty cells."""

    columns: list[pa.ChunkedArray]
    sizes: np.ndarray  # how many cells each row really has
    lines: np.ndarray
    notes: list[str] = field(default_factory=list)

    def row(self, number: int) -> list[str]:
        """One row's cells."""
        return [column[number].as_py() for column in self.columns]

    def filled(self, columns: slice = slice(None)) -> np.ndarray:
        """Which rows have anything in the given columns."""
        found = np.zeros(len(self.lines), dtype=bool)
        for column in self.columns[columns]:
            found |= pc.binary_length(column).to_numpy() > 0
        return found

    def keep(self, rows: np.ndarray) -> None:
        """Keep the rows where the mask is true."""
        for i, column in enumerate(self.columns):
            self.columns[i] = select(column, rows)
        self.sizes, self.lines = self.sizes[rows], self.lines[rows]


def select(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """The cells where the mask is true. A run of neighbours is not copied."""
    first, count = int(rows.argmax()) if len(rows) else 0, int(rows.sum())
    return column.slice(first, count) if rows[first : first + count].all() else column.filter(rows)


def text_column(cells: Sequence[str]) -> pa.ChunkedArray:
    """A column of the given texts."""
    return pa.chunked_array([pa.array(cells, pa.string())])


def split_cells(path: Path, data: bytes, delimiter: str, width: int) -> Grid:
    """Split UTF-8 text whose rows mostly have `width` cells.

    The grid has two more columns than that: one for a row name, and one that joins whatever lies beyond.
    """
    data = _without_padding(data, delimiter.encode())
    ragged: dict[int, list[tuple[int, str]]] = defaultdict(list)

    def set_aside(row: Any) -> str:
        ragged[row.actual_columns].append((row.number - 1, row.text))
        return "skip"

    try:
        parts = [_parse(data, delimiter, width, set_aside)]
        for size, rows in ragged.items():
            parts.append(_parse("\n".join(text for _, text in rows).encode(), delimiter, size))
    except pa.ArrowInvalid as error:
        raise DataError(f"{path} has a row of over 16 MB, or a quote that is never closed. Check it.") from error
    sizes = np.concatenate([np.full(len(part[0]), len(part)) for part in parts])
    columns = [
        pa.chunked_array([c for p in parts for c in _column(p, i, width).chunks], pa.string()) for i in range(width + 2)
    ]
    parts.clear()
    order = None
    if ragged:
        numbers = np.array([number for rows in ragged.values() for number, _ in rows])
        order = np.argsort(np.concatenate([np.delete(np.arange(len(sizes)), numbers), numbers]), kind="stable")
        sizes = sizes[order]
    breaks, like_rows = np.zeros(len(sizes), dtype=np.int64), np.zeros(len(sizes), dtype=bool)
    multiline = b'"' in data and _count_lines(data) != len(sizes)
    for i, column in enumerate(columns):
        column = column if order is None else column.take(order)
        if multiline:
            inside = pc.count_substring_regex(column, r"\r\n|\r|\n").to_numpy()
            like_rows |= (inside > 0) & (pc.count_substring(column, delimiter).to_numpy() >= width - 1)
            breaks += inside
        columns[i] = pc.utf8_trim_whitespace(column)
    grid = Grid(columns, sizes, np.arange(1, len(sizes) + 1) + breaks.cumsum() - breaks)
    if like_rows.any():
        _check_quotes(path, data, delimiter.encode(), grid.lines[like_rows], breaks[like_rows])
        grid.notes.append(
            f"A quoted cell on line {grid.lines[like_rows][0]} runs over several lines that look like rows. If they "
            "are rows, remove its quotes."
        )
    return grid


def _parse(data: bytes, delimiter: str, width: int, on_ragged: Any = None) -> list[pa.ChunkedArray]:
    names = [str(i) for i in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(data or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    ).columns


def _column(part: list[pa.ChunkedArray], i: int, width: int) -> pa.ChunkedArray:
    if i >= len(part):
        return pa.chunked_array([pa.repeat("", len(part[0]))])
    return part[i] if i <= width else pc.binary_join_element_wise(*part[i:], "")


def _count_lines(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + lone_returns + (not data.endswith((b"\n", b"\r")))


def _without_padding(data: bytes, delimiter: bytes) -> bytes:
    """Remove the spaces that would hide an opening quote from Arrow, or that it would take for empty cells."""
    start = rb"(?:\A|(?<=[%s\r\n]))" % re.escape(delimiter)
    if delimiter == b" ":
        return re.sub(rb"%s(?:(%s)| +)| +(?=[\r\n]|\Z)" % (start, _QUOTED), rb"\1", data)
    if b'"' in data and b' "' in data:
        return re.sub(rb"%s *+(%s)" % (start, _QUOTED), rb"\1", data)
    return data


def _check_quotes(path: Path, data: bytes, delimiter: bytes, firsts: np.ndarray, breaks: np.ndarray) -> None:
    """Refuse a row of several lines unless its quotes are those of RFC 4180."""
    mark = re.escape(delimiter)
    cell = rb'(?:%s *|(?!")[^%s\r\n]*+)' % (_QUOTED, mark)
    valid, lines = re.compile(rb"%s(?:%s%s)*" % (cell, mark, cell)), data.splitlines()
    for first, more in zip(firsts.tolist(), breaks.tolist(), strict=True):
        if not valid.fullmatch(b"\n".join(lines[first - 1 : first + more])):
            raise DataError(f"{path}, line {first}: a quote is opened here and swallows the rows below. Close it.")
