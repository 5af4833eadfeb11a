"""Tables with a user and an item in each row, and perhaps a rating and a time."""

import functools
import itertools
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.errors import DataError, some
from datamodules.names import name_key
from datamodules.rating_headings import DEFAULTS, usual_heading
from datamodules.ratings.ratings import Ratings
from datamodules.readers import WESTERN, Reader
from datamodules.tables.dates import read_dates
from datamodules.tables.features import holds_dates
from datamodules.tables.header import NoHeader
from datamodules.tables.headless import read_headless
from datamodules.tables.numbers import is_number
from datamodules.tables.rules import Rules
from datamodules.tables.sources import read_table
from datamodules.tables.spellings import leave_out_missing, read_names
from datamodules.tables.table import Table
from datamodules.tables.text import Encoding, read_text
from datamodules.tables.wild import note_markers


class Headings(NamedTuple):
    """A table's columns. Without a `rating` its rows are clicks, and without a `time` they have no order."""

    user: str = "user"
    item: str = "item"
    rating: str | None = "rating"
    time: str | None = "time"


def read_triples(path: Path, headings: Headings, rules: Rules, encoding: Encoding) -> Ratings:
    """Read a table with the given headings. The default ones may be spelt as they usually are, or be left out."""
    try:
        table = read_table(path, _required(headings), encoding, reader=rules.reader)
    except NoHeader as error:
        table, headings = _read_under_usual_headings(path, headings, encoding, rules.reader, error)
    table.rules = rules
    if headings.rating:
        note_markers(table, headings.rating, table.numbers(headings.rating, allow_missing=True))
    ratings = from_triples(table, headings)
    if title := usual_heading("title", table.columns):
        ratings.titles = dict(zip(table.text(headings.item), table.text(title, allow_empty=True), strict=True))
    ratings.titles = ratings.titles or titles_beside(path)
    return ratings


def _required(headings: Headings) -> list[str]:
    return [name for name in (*headings[:3], headings.time != "time" and headings.time) if name]


def _read_under_usual_headings(
    path: Path, headings: Headings, encoding: Encoding, reader: Reader, error: NoHeader
) -> tuple[Table, Headings]:
    usual = {role: usual_heading(role, error.nearest) for role in DEFAULTS if getattr(headings, role) == role}
    found = Headings(*(usual.get(role) or headings[i] or role for i, role in enumerate(DEFAULTS[:2])))
    found = found._replace(rating=usual.get("rating", headings.rating), time=headings.time)
    cells = _cells(error.nearest)
    if not any(usual.values()) and set(_required(headings)) <= set(DEFAULTS) and _is_row(cells, headings):
        found = headings if len(cells) > 2 else headings._replace(rating=None)
        names = _required(found)
        table = read_headless(path, encoding, lambda row: _is_row(_cells(row), found), [*names, "time"], len(names))
        named = f"The file has no header, so its first {'three' if found.rating else 'two'} columns"
    elif found != headings and (found.rating or set(map(name_key, found[:2])) <= set(map(name_key, error.nearest))):
        table, named = read_table(path, _required(found), encoding, reader=reader), some(list(filter(None, found[:3])))
    else:
        raise error
    if found.rating:
        table.notes.append(f"{named} are read as user, item and rating.")
    else:
        unrated = ", and each row as a click. If a column holds ratings, name it with `rating_column`"
        table.notes.append(f"{named} are read as user and item{unrated if headings.rating else ''}.")
    return table, found


def _cells(row: Sequence[str]) -> list[str]:
    if len(row) == 1:
        row = row[0].split("::" if "::" in row[0] else None)
    return [cell.strip() for cell in row if cell.strip()]


def _is_row(cells: Sequence[str], headings: Headings) -> bool:
    """Whether the cells are data. Two words may as well be an unknown header, so clicks need an id with a digit."""
    if len(cells) == 2 or not headings.rating:
        return len(cells) in (2, 3) and any(character.isdigit() for character in "".join(cells))
    return len(cells) in (3, 4) and is_number(cells[2])


def from_triples(table: Table, headings: Headings) -> Ratings:
    """Rows that lack one of the three are left out, and of a user's ratings of one item the latest counts."""
    for name in headings[:2]:
        leave_out_missing(table, name, "name")
    (users, rows), (items, columns) = _index_ids(table, headings.user), _index_ids(table, headings.item)
    values = table.numbers(headings.rating, allow_missing=True) if headings.rating else np.ones(len(rows))
    if len(rated := np.flatnonzero(~np.isnan(values))) < len(values):
        unrated = len(values) - len(rated)
        table.notes.append(f"{headings.rating!r} is missing in {unrated:,} rows, which count as unrated.")
    _, first, group = np.unique((rows * len(items) + columns)[rated], return_index=True, return_inverse=True)
    kept, time = rated[first], usual_heading("time", table.columns) if headings.time == "time" else headings.time
    if (conflicts := values[rated] != values[kept][group]).any():
        order = rated[np.lexsort((_times(table, time)[rated], group))]
        kept, row = order[np.bincount(group).cumsum() - 1], int(rated[conflicts.argmax()])
        table.notes.append(
            f"User {users[rows[row]]!r} rated item {items[columns[row]]!r} again on {table.place(row)}. Of such "
            f"ratings ({len(rated) - len(kept):,} in all) the {f'latest by {time!r}' if time else 'last in the file'} "
            "counts."
        )
    elif len(kept) < len(rated):
        repeated = "rating" if headings.rating else "user and item"
        table.notes.append(f"{len(rated) - len(kept):,} rows repeat another's {repeated}, and count once.")
    ratings = Ratings(Path(table.path), users, items, rows[kept], columns[kept], values[kept], notes=table.notes)
    ratings.clicks = not headings.rating
    ratings.read_times = functools.partial(_latest_times, table, time, rated, group) if time else None
    return ratings


def _latest_times(table: Table, name: str, rated: np.ndarray, group: np.ndarray) -> np.ndarray:
    """For each group of rows with one user and item."""
    try:
        times = _times(table, name)[rated]
    except DataError as error:
        raise DataError(f"{error} To do without times, set `time_column` to null.") from error
    latest = np.full(group.max() + 1, -np.inf)
    np.maximum.at(latest, group, times)
    return latest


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
    fields = (line.split(delimiter) for line in read_text(path, WESTERN).splitlines())
    return {cells[0].strip(): cells[1].strip() for cells in fields if len(cells) > 1}


def titles_beside(path: Path) -> dict[str, str]:
    """The titles in the item file that the larger MovieLens sets put beside their ratings."""
    for file in (path.with_name("movies.csv"), path.with_name("items.csv")):
        try:
            table = read_table(file, ["title"], WESTERN)
        except DataError:  # titles are optional
            continue
        ids = usual_heading("item", table.columns) or table.columns[0]
        return dict(zip(table.text(ids, allow_empty=True), table.text("title", allow_empty=True), strict=True))
    return titles_in(path.with_name("movies.dat"), "::")
