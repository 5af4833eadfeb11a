"""Ratings with a user, an item and a rating in each row."""

import itertools
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from datamodules.errors import DataError, some
from datamodules.names import name_key
from datamodules.rating_headings import DEFAULTS, usual_heading
from datamodules.ratings.ratings import Ratings
from datamodules.tables.dates import read_dates
from datamodules.tables.features import holds_dates
from datamodules.tables.header import NoHeader
from datamodules.tables.headless import read_headless
from datamodules.tables.numbers import is_number
from datamodules.tables.rules import Rules
from datamodules.tables.sources import read_table
from datamodules.tables.spellings import leave_out_missing, read_names
from datamodules.tables.table import Table
from datamodules.tables.text import read_text
from datamodules.tables.wild import note_markers


def read_triples(path: Path, columns: Sequence[str], rules: Rules, encoding: str | None) -> Ratings:
    """Read a table with the given headings. The default ones may be spelt as they usually are, or be left out."""
    try:
        table = read_table(path, columns, encoding)
    except NoHeader as error:
        found = [
            (name == role and usual_heading(role, error.nearest)) or name
            for name, role in zip(columns, DEFAULTS, strict=True)
        ]
        if found != list(columns):
            table, columns = read_table(path, found, encoding), found
        elif tuple(columns) == DEFAULTS and _is_rating(error.nearest):
            table = read_headless(path, encoding, _is_rating, [*DEFAULTS, "time"], fewest=3)
        else:
            raise
        named = "The file has no header, so its first three columns" if found == list(DEFAULTS) else some(found)
        table.notes.append(f"{named} are read as user, item and rating.")
    table.rules = rules
    note_markers(table, columns[2], table.numbers(columns[2], allow_missing=True))
    ratings = from_triples(table, columns)
    if title := usual_heading("title", table.columns):
        ratings.titles = dict(zip(table.text(columns[1]), table.text(title, allow_empty=True), strict=True))
    ratings.titles = ratings.titles or titles_beside(path)
    return ratings


def _is_rating(cells: Sequence[str]) -> bool:
    if len(cells) == 1:
        cells = cells[0].split("::" if "::" in cells[0] else None)
    cells = [cell.strip() for cell in cells if cell.strip()]
    return len(cells) in (3, 4) and is_number(cells[2])


def from_triples(table: Table, names: Sequence[str]) -> Ratings:
    """Rows that lack one of the three are left out, and of a user's ratings of one item the latest counts."""
    for name in names[:2]:
        leave_out_missing(table, name, "name")
    (users, rows), (items, columns) = _index_ids(table, names[0]), _index_ids(table, names[1])
    values, pairs = table.numbers(names[2], allow_missing=True), rows * len(items) + columns
    if len(rated := np.flatnonzero(~np.isnan(values))) < len(values):
        table.notes.append(f"{names[2]!r} is missing in {len(values) - len(rated):,} rows, which count as unrated.")
    _, first, group = np.unique(pairs[rated], return_index=True, return_inverse=True)
    kept = rated[first]
    if (conflicts := values[rated] != values[kept][group]).any():
        time = usual_heading("time", table.columns)
        order = rated[np.lexsort((_times(table, time)[rated], group))]
        kept, row = order[np.bincount(group).cumsum() - 1], int(rated[conflicts.argmax()])
        table.notes.append(
            f"User {users[rows[row]]!r} rated item {items[columns[row]]!r} again on {table.place(row)}. Of such "
            f"ratings ({len(rated) - len(kept):,} in all) the {f'latest by {time!r}' if time else 'last in the file'} "
            "counts."
        )
    elif len(kept) < len(rated):
        table.notes.append(f"{len(rated) - len(kept):,} rows repeat another's rating, and count once.")
    return Ratings(Path(table.path), users, items, rows[kept], columns[kept], values[kept], notes=table.notes)


def _times(table: Table, name: str | None) -> np.ndarray:
    if name is None:
        return np.zeros(len(table))
    times = read_dates(table, name)[0] if holds_dates(table, name) else table.numbers(name, allow_missing=True)
    return np.nan_to_num(times, nan=-np.inf)


def _index_ids(table: Table, column: str) -> tuple[list[str], np.ndarray]:
    """The distinct ids in natural order. Unlike class names they keep their case, since generated ids depend on it."""
    ids = read_names(table, column, "name", fold=lambda cell: " ".join(unicodedata.normalize("NFC", cell).split()))
    if alike := next((pair for pair in itertools.pairwise(ids.keys) if name_key(pair[0]) == name_key(pair[1])), None):
        message = f"{table.path}: {some(alike)} in {column!r} count as two. If they are one, spell them alike."
        warnings.warn(message, stacklevel=1)
    return ids.keys, ids.codes.astype(np.int64)


def titles_in(path: Path, delimiter: str) -> dict[str, str]:
    """The first two fields of each line of an optional item file."""
    if not path.is_file():
        return {}
    fields = (line.split(delimiter) for line in read_text(path).text.splitlines())
    return {cells[0].strip(): cells[1].strip() for cells in fields if len(cells) > 1}


def titles_beside(path: Path) -> dict[str, str]:
    """The titles in the item file that the larger MovieLens sets put beside their ratings."""
    for file in (path.with_name("movies.csv"), path.with_name("items.csv")):
        try:
            table = read_table(file, ["title"])
        except DataError:  # titles are optional
            continue
        ids = usual_heading("item", table.columns) or table.columns[0]
        return dict(zip(table.text(ids, allow_empty=True), table.text("title", allow_empty=True), strict=True))
    return titles_in(path.with_name("movies.dat"), "::")
