"""Tables without a header, whose columns are known by their places."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from datamodules.errors import DataError
from datamodules.tables import workbooks
from datamodules.tables.delimited import Grid, split_cells
from datamodules.tables.header import first_rows
from datamodules.tables.table import Table
from datamodules.tables.text import Encoding, read_text

IsData = Callable[[Sequence[str]], bool]


def read_headless(
    path: Path, encoding: Encoding, is_data: IsData, columns: Sequence[str] = (), fewest: int = 0, skip: int = 0
) -> Table:
    """Read rows of one width, from the first row of data after `skip` lines.

    The width is the commonest. Given `columns`, it is from `fewest` of them to all, and by default all.
    """
    if path.suffix.lower() in workbooks.SUFFIXES:
        grid = workbooks.grid_of(next(iter(workbooks.read_sheets(path).values()), []))
        start = next((row for row in range(len(grid.lines)) if is_data(grid.row(row))), len(grid.lines))
        grid.keep(np.arange(len(grid.lines)) >= start)
    else:
        grid = _split(path, encoding, is_data, skip)
    grid.keep(grid.filled())
    if not len(grid.lines):
        raise DataError(f"{path} holds no row of numbers. Check the file, or set `format`.")
    while not grid.filled(slice(1)).any():
        del grid.columns[0]
    sizes = np.zeros(len(grid.lines), dtype=np.int64)
    for i in range(len(grid.columns)):
        sizes[grid.filled(slice(i, i + 1))] = i + 1
    width = Counter(sizes.tolist()).most_common(1)[0][0]
    width = int(np.clip(width, fewest or len(columns), len(columns))) if columns else width
    names = columns[:width] or [f"column {number}" for number in range(1, width + 1)]
    table = Table(path, dict(zip(names, grid.columns, strict=False)), grid.lines, notes=grid.notes)
    if (ragged := sizes != width).any():
        row = int(ragged.argmax())
        raise table.error(row, f"{sizes[row]} values where {width} are expected. Correct or remove the row.")
    return table


def _split(path: Path, encoding: Encoding, is_data: IsData, skip: int) -> Grid:
    lines = read_text(path, encoding).replace("::", "\t").splitlines()
    for start in range(skip, len(lines)):
        delimiter = next((mark for mark in ";\t|," if mark in lines[start].strip()), " ")
        split_up = [[cell.strip() for cell in row] for row in first_rows(lines[start], delimiter)[delimiter]]
        if any(map(is_data, [*split_up, re.split(r'[\s",;|]+', lines[start])])):
            text = "\n".join(lines[start:])
            width = max(map(len, first_rows(text, delimiter)[delimiter]), default=1)
            grid = split_cells(path, text.encode(errors="replace"), delimiter, width)
            return Grid(grid.columns, grid.sizes, grid.lines + start, grid.notes)
    return Grid([], np.zeros(0), np.zeros(0))
