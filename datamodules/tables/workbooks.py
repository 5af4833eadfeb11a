"""Spreadsheets: Excel's formats and OpenDocument."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import python_calamine

from datamodules.archives import open_zip
from datamodules.errors import DataError
from datamodules.tables.delimited import Grid, text_column
from datamodules.tables.header import SEARCHED_ROWS, find_header, table_under
from datamodules.tables.table import Table
from datamodules.tables.text import check_size

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
Sheet = list[list[Any]]


def read_sheets(path: Path, fill_merged: bool = False) -> dict[str, Sheet]:
    """The rows of every visible sheet that has any, from its first row on."""
    try:
        if zipfile.is_zipfile(path):
            with open_zip(path) as archive:
                check_size(path, sum(entry.file_size for entry in archive.infolist()))
        with path.open("rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        shown = [s.name for s in book.sheets_metadata if s.visible == python_calamine.SheetVisibleEnum.Visible]
        sheets = {name: _rows(book.get_sheet_by_name(name), fill_merged) for name in shown}
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} is not a readable {path.suffix} file ({error}). Save it as CSV.") from error
    return {name: rows for name, rows in sheets.items() if rows}


def _rows(sheet: python_calamine.CalamineSheet, fill_merged: bool) -> Sheet:
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in (sheet.merged_cell_ranges or ()) if fill_merged else ():
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _text(value: Any) -> str:
    if isinstance(value, float):  # a spreadsheet has no other numbers, and shows 1.0 as 1
        return repr(value).removesuffix(".0")
    return str(value).strip()


def grid_of(sheet: Sheet) -> Grid:
    """A sheet's cells as text."""
    columns = [text_column(list(map(_text, column))) for column in zip(*sheet, strict=True)]
    return Grid(columns, np.full(len(sheet), len(columns)), np.arange(1, len(sheet) + 1))


def table_in(path: Path, sheets: dict[str, Sheet], required: Sequence[str]) -> tuple[str, Table]:
    """The name and the table of the first sheet that has the required columns."""
    heads = {name: [list(map(_text, row)) for row in rows[:SEARCHED_ROWS]] for name, rows in sheets.items()}
    name, start = find_header(path, heads, required)
    table = table_under(path, grid_of(sheets[name]), start, unit="row")
    for i, heading in enumerate(heads[name][start]):
        if any(isinstance(row[i], float) and row[i] % 1 for row in sheets[name][start + 1 :]):
            table.types[heading] = "number"  # so its decimal mark is the point that we have written
    return name, table
