"""Open whatever holds a table: a DataFrame, delimited text, Parquet, a workbook, or a folder of such files."""

import contextlib
import dataclasses
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from datamodules.archives import open_zip
from datamodules.errors import DataError, some
from datamodules.names import name_key
from datamodules.readers import TODAY, Reader
from datamodules.tables import numbers, workbooks
from datamodules.tables.delimited import split_cells
from datamodules.tables.frames import from_frame, read_parquet
from datamodules.tables.header import NoHeader, find_header, first_rows, table_under
from datamodules.tables.table import Table
from datamodules.tables.text import Encoding, files_in_zip, plain_name, read_text

Source: TypeAlias = str | Path | pd.DataFrame
PARQUET = (".parquet", ".pq")
_SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data", *PARQUET, *workbooks.SUFFIXES)
_ASIDE = re.compile(r"(\.|~\$).*|_[^.=]*|(readme|licen[cs]e)(([-_. ].*)?\.(txt|md))?", re.IGNORECASE)
_LOGS = {"Delta": "_delta_log", "Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}


def is_table(path: Path) -> bool:
    """Whether a path looks like a table, or like a folder with nothing but files of which some are tables."""
    if path.is_dir():
        entries = _entries(path)
        return bool(_log_in(path)) or (not any(map(Path.is_dir, entries)) and any(map(is_table, entries)))
    if path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with contextlib.suppress(zipfile.BadZipFile), open_zip(path) as archive:
            return len(names := files_in_zip(archive)) == 1 and Path(names[0]).suffix.lower() in _SUFFIXES
    return plain_name(path).suffix.lower() in _SUFFIXES


def read_table(
    source: Source,
    required: Sequence[str],
    encoding: Encoding = None,
    domain: str | None = None,
    reader: Reader = TODAY,
) -> Table:
    """Read the table whose header holds the required columns.

    In a folder, or a workbook of several sheets, the names of the files or sheets stand in for an absent `domain`.
    """
    if isinstance(source, pd.DataFrame):
        return from_frame(source, required)
    if (path := Path(source)).is_dir():
        return _read_folder(path, required, encoding, domain, reader)
    if not path.is_file():
        raise DataError(f"{path} is not a file. Check the path.")
    if path.suffix.lower() in PARQUET:
        return read_parquet(path, required, reader)
    if path.suffix.lower() in workbooks.SUFFIXES and not _is_text(path):
        return _read_workbook(path, required, domain, reader)
    text = read_text(path, encoding or reader.encodings)
    rows = first_rows(text)
    delimiter, start = find_header(path, rows, required)
    data = text.encode(errors="replace")
    del text
    grid = split_cells(path, data, delimiter, len(rows[delimiter][start]))
    return table_under(path, grid, start, delimiter)


def _is_text(path: Path) -> bool:
    """Some programs give delimited text the name of a workbook."""
    with path.open("rb") as file:
        return not file.read(4).startswith((b"PK", b"\xd0\xcf"))


def _without(domain: str | None, required: Sequence[str]) -> list[str]:
    return [name for name in required if domain is None or name_key(name) != name_key(domain)]


def _read_workbook(path: Path, required: Sequence[str], domain: str | None, reader: Reader) -> Table:
    sheets, parts = workbooks.read_sheets(path, reader.whole_sources), {}
    for name, sheet in sheets.items() if domain and len(sheets) > 1 else ():
        with contextlib.suppress(NoHeader):
            parts[name] = workbooks.table_in(path, {name: sheet}, _without(domain, required))[1]
    if domain and len(parts) > 1 and not any(domain in part for part in parts.values()):
        table, used = _joined(path, parts, list(parts), domain), list(parts)
    else:
        name, table = workbooks.table_in(path, sheets, required)
        used = [name]
    if others := [name for name in sheets if name not in used]:
        table.notes.append(f"The sheet {some(used)} is read, and {some(others)} is not.")
    return table


def _entries(folder: Path) -> list[Path]:
    """What a folder and its partitions hold. Spark and Arrow write a folder for each value of a column: site=north."""
    found = []
    for entry in sorted(folder.iterdir()):
        if not _ASIDE.fullmatch(entry.name):
            found += _entries(entry) if entry.is_dir() and "=" in entry.name else [entry]
    return found


def _log_in(folder: Path) -> str | None:
    return next((name for name, pattern in _LOGS.items() if any(folder.glob(pattern))), None)


def _partition(file: Path) -> dict[str, str]:
    """The cells that a file's folders stand for. They stay text, so that site=007 keeps its zeros."""
    keys = dict.fromkeys((folder.partition("=")[0] for folder in file.parent.parts), pa.string())
    parsed = pyarrow.dataset.HivePartitioning(pa.schema(keys)).parse(f"/{file.as_posix()}")
    return {key: value or "" for key, value in pyarrow.dataset.get_partition_keys(parsed).items()}


def _read_folder(
    folder: Path, required: Sequence[str], encoding: Encoding, domain: str | None, reader: Reader
) -> Table:
    entries = _entries(folder)
    if not reader.whole_sources:
        entries = [entry for entry in entries if not re.match("(?i)_|readme|licen[cs]e", entry.name)]
    elif log := _log_in(folder) or _log_in(folder.parent):
        raise DataError(f"{folder} belongs to a {log} table, whose log says which files count. Export it as Parquet.")
    elif inner := [entry.name for entry in entries if entry.is_dir() and is_table(entry)]:
        raise DataError(f"{folder} has tables in {some(inner)}. Move them up or away, or name it like site=north.")
    if not (files := [entry for entry in entries if entry.is_file() and is_table(entry)]):
        raise DataError(f"{folder} holds no CSV, Parquet or Excel file. Give a table, or a folder with one per domain.")
    parts, partitioned = {}, any(file.parent != folder for file in files)
    for file in files:
        cells = _partition(file.relative_to(folder))
        cells = {key: cells[key] for key in cells if reader.whole_sources or not _without(domain, [key])}
        given = set(map(name_key, cells))
        wanted = [
            name for name in (required if partitioned else _without(domain, required)) if name_key(name) not in given
        ]
        part = read_table(file, wanted, encoding, reader=reader)
        stated = {key: pa.chunked_array([pa.repeat(cell, len(part))]) for key, cell in cells.items() if key not in part}
        parts[str(file.relative_to(folder))] = dataclasses.replace(part, data=part.data | stated)
    table = _joined(folder, parts, [plain_name(file).stem for file in files], None if partitioned else domain)
    if others := [entry.name for entry in entries if entry not in files]:
        table.notes.append(f"{some(others)} in the folder is no table, and is not read.")
    return table


def _joined(path: Path, parts: dict[str, Table], names: list[str], domain: str | None) -> Table:
    """The rows of several tables in one, with the columns matched by name."""
    tables = list(parts.values())
    lines, sizes = np.concatenate([part.lines for part in tables]), list(map(len, tables))
    files = np.repeat(np.array(list(parts), dtype=object), sizes)
    table = Table(path, {}, lines, tables[0].delimiter, tables[0].unit, files=files)
    table.delimiters = {file: part.delimiter for file, part in parts.items()}
    table.zones = {heading: zone for part in tables for heading, zone in part.zones.items()}
    table.notes = list(dict.fromkeys(note for part in tables for note in part.notes))
    headings = {name_key(heading): heading for part in reversed(tables) for heading in part.columns}
    if domain:
        headings.setdefault(name_key(domain), domain)
    mixed_marks = any(part.decimal_mark != "," for part in tables)
    for key, heading in headings.items():
        is_domain, chunks = domain is not None and key == name_key(domain), []
        for name, part in zip(names, tables, strict=True):
            if heading not in part:
                chunks.append(pa.repeat(name if is_domain else "", len(part)))
            elif mixed_marks and part.decimal_mark == "," and numbers.fitting(part.present(heading), ",").all():
                chunks += pc.replace_substring(pc.replace_substring(part.cells(heading), ".", ""), ",", ".").chunks
            else:
                chunks += part.cells(heading).chunks
        table.data[heading] = pa.chunked_array(chunks, pa.string())
        types = {part.type_of(heading) for part in tables if heading in part} or {"text"}
        if len(types) == 1 and (kind := types.pop()):
            table.types[heading] = kind
        if lacking := [file for file, part in parts.items() if heading not in part]:
            outcome = "are named after the file or sheet" if is_domain else "count as missing"
            table.notes.append(f"There is no column {heading!r} in {some(lacking, 3)}, so its cells {outcome}.")
    return table
