"""Read ratings: MovieLens 100k, Jester and SUSHI as their owners ship them, and a plain user,item,rating CSV."""

import csv
import io
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np

from datamodules.errors import DataError, some
from datamodules.names import index_names
from datamodules.tables.delimited import Table, decode, is_number, read_table

Format = Literal["csv", "movielens", "jester", "sushi_scores", "sushi_orders"]

# In a folder, the first pattern that matches a file wins.
_FILE_NAMES: tuple[tuple[str, Format | None], ...] = (
    (r"u\.data", "movielens"),
    (r".*\.score", "sushi_scores"),
    (r".*\.order", "sushi_orders"),
    (r"jester.*\.xls", "jester"),
    (r"u[1-5ab]\.(base|test)", "movielens"),
    (r"(jester.*|ratings)\.(csv|tsv|txt)", None),
    (r".*\.(csv|tsv|xls)", None),
)


@dataclass
class Ratings:
    """User `rows[k]` gave item `columns[k]` the rating `values[k]`.

    Where a file names no users, they are `numbered` by row from 1.
    """

    path: Path
    users: list[str]
    items: list[str]
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    numbered: bool = False
    titles: dict[str, str] = field(default_factory=dict)

    def matrix(self, users: np.ndarray, items: Sequence[str]) -> np.ndarray:
        """Some users' ratings of the named items, NaN where there is none."""
        place = {item: column for column, item in enumerate(items)}
        columns = np.array([place.get(item, -1) for item in self.items])[self.columns]
        row_of = np.full(len(self.users), -1)
        row_of[users] = np.arange(len(users))
        rows = row_of[self.rows]
        wanted = (rows >= 0) & (columns >= 0)
        matrix = np.full((len(users), len(items)), np.nan)
        matrix[rows[wanted], columns[wanted]] = self.values[wanted]
        return matrix


def find_ratings(root: Path) -> Path:
    """The ratings file that `root` is, holds, or holds one folder down."""
    if root.is_file():
        return root
    if not root.is_dir():
        raise DataError(f"{root} does not exist. Give a ratings file, or the folder that holds it.")
    files = sorted([*root.glob("*"), *root.glob("*/*")])
    files = [file for file in files if file.is_file() and not re.match(r"\.|~\$", file.name)]
    for pattern, _ in _FILE_NAMES:
        found = [file for file in files if re.fullmatch(pattern, file.name.lower())]
        if len(found) == 1:
            return found[0]
        if found:
            names = [file.relative_to(root) for file in found]
            raise DataError(f"{root} holds several ratings files: {some(names)}. Give the path of one.")
    raise DataError(f"{root} holds no u.data, .score, .order, .xls or .csv file. Give the ratings file's own path.")


def read_ratings(
    path: Path,
    format: Format | None = None,
    columns: Sequence[str] = ("user", "item", "rating"),
    decimal: str | None = None,
    encoding: str | None = None,
) -> Ratings:
    """Read one file. `columns` are the headings of a plain CSV."""
    format = format or _detect_format(path, encoding)
    if format == "csv":
        table = read_table(path, columns, encoding)
        ratings = _from_triples(table, columns, table.numbers(columns[2], decimal, allow_missing=True))
    elif format in _READERS:
        ratings = _READERS[format](path, decimal, encoding)
    else:
        raise DataError(f"`format` is {format!r}. Give one of {some(['csv', *_READERS])}.")
    if not len(ratings.values):
        raise DataError(f"{path} holds no rating. Check the export.")
    return ratings


def _detect_format(path: Path, encoding: str | None) -> Format:
    for pattern, format in _FILE_NAMES:
        if format and re.fullmatch(pattern, path.name.lower()):
            return format
    if path.suffix.lower() == ".xls":
        return "jester"
    lines = [line for line in decode(path, encoding)[: 2**14].splitlines() if line.strip()]
    if path.name.lower().startswith("jester") and not any("item" in line.lower() for line in lines):
        return "jester"
    return "jester" if lines and re.fullmatch(r"[-0-9.,;\s]{100,}", lines[0]) else "csv"


def _movielens(path: Path, decimal: str | None, encoding: str | None) -> Ratings:
    columns = ["user", "item", "rating", "time"]
    table = _table(path, _records(path, encoding), columns)
    _checked(table, slice(2), decimal, lambda ids: (ids >= 0) & (ids % 1 == 0), "a whole number")
    values = _checked(table, slice(2, 3), decimal, lambda stars: (stars >= 1) & (stars <= 5), "from 1 to 5")
    return replace(_from_triples(table, columns, values[:, 0]), titles=_titles(path.with_name("u.item"), "|"))


def _jester(path: Path, decimal: str | None, encoding: str | None) -> Ratings:
    table = _table(path, _sheet(path) if path.suffix.lower() == ".xls" else _records(path, encoding))
    if len(table.columns) < 3:
        raise table.error(0, "a Jester row is a count and then a rating per joke. Check the file, or set `format`.")
    _checked(table, slice(1), decimal, lambda n: np.isin(n, range(len(table.columns))), "the number of jokes rated")
    expected = "from -10 to 10, or 99 for unrated"
    matrix = _checked(table, slice(1, None), decimal, lambda r: (abs(r) <= 10) | (r == 99), expected)
    return _from_matrix(path, matrix, unrated=99, first_item=1, titles={})


def _sushi_scores(path: Path, decimal: str | None, encoding: str | None) -> Ratings:
    table = _table(path, _records(path, encoding))
    matrix = _checked(table, slice(None), decimal, lambda r: np.isin(r, range(-1, 5)), "from 0 to 4, or -1 for unrated")
    return _from_matrix(path, matrix, unrated=-1, first_item=0, titles=_titles(path.with_name("sushi3.idata"), "\t"))


def _sushi_orders(path: Path, decimal: str | None, encoding: str | None) -> Ratings:
    """An order of k items becomes the ratings k - 1 down to 0."""
    (line, header), *records = _records(path, encoding)
    header = [cell for cell in header if cell]
    if len(header) != 2 or not re.fullmatch("[0-9]{1,4}", header[0]):
        raise DataError(f"{path}, line {line}: the header, such as '100 1', is missing. Restore it.")
    table, size = _table(path, records), int(header[0])
    if (length := len(table.columns) - 2) < 2:
        raise table.error(0, "an order is 0, its length, and then item ids. Check the file, or set `format`.")
    _checked(table, slice(1, 2), decimal, lambda stated: stated == length, f"the order's length, {length}")
    expected = f"an item id from 0 to {size - 1}"
    orders = _checked(table, slice(2, None), decimal, lambda ids: np.isin(ids, range(size)), expected)
    if (repeats := (np.diff(np.sort(orders)) == 0).any(1)).any():
        raise table.error(int(repeats.argmax()), "an item appears twice in this order. Correct or remove the row.")
    matrix = np.full((len(orders), size), -1.0)
    np.put_along_axis(matrix, orders.astype(np.int64), np.arange(length)[::-1], axis=1)
    titles = _titles(path.with_name("sushi3.idata"), "\t")  # these are set B's names, and set A has other ids
    return _from_matrix(path, matrix, unrated=-1, first_item=0, titles=titles if len(titles) == size else {})


_READERS = {"movielens": _movielens, "jester": _jester, "sushi_scores": _sushi_scores, "sushi_orders": _sushi_orders}


def _records(path: Path, encoding: str | None) -> list[tuple[int, list[str]]]:
    """The numbered lines of a file without a header, from the first row of numbers on."""
    lines = list(enumerate(decode(path, encoding).splitlines(), start=1))
    start = next((i for i, (_, line) in enumerate(lines) if _mostly_numbers(re.split(r'[\s",;|]+', line))), None)
    if start is None:
        raise DataError(f"{path} holds no row of numbers. Check the file, or set `format`.")
    delimiter = next((mark for mark in ";\t|," if mark in lines[start][1].strip()), " ")
    records = []
    for number, line in lines[start:]:
        try:
            cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error as error:
            raise DataError(f"{path}, line {number}: {error}. Correct or remove the row.") from error
        records.append((number, [cell.strip() for cell in cells]))
    return records


def _mostly_numbers(cells: list[str]) -> bool:
    """Tells a row of data, even a damaged one, from the titles and headings that may stand above it."""
    return 2 * sum(map(is_number, cells)) > sum(map(bool, cells))


def _sheet(path: Path) -> list[tuple[int, list[str]]]:
    try:
        import xlrd
    except ImportError:
        raise DataError(f"Reading {path} needs xlrd. Run pip install xlrd, or save the sheet as CSV.") from None
    try:
        sheet = xlrd.open_workbook(path, logfile=io.StringIO()).sheet_by_index(0)
    except PermissionError:
        raise
    except Exception as error:  # xlrd reports damage with whatever error its parser happens to meet
        raise DataError(f"{path} is not a readable .xls file ({error}). Get it again, or save it as CSV.") from error
    rows = (sheet.row_values(row) for row in range(sheet.nrows))
    return [(n, [f"{v:g}" if isinstance(v, float) else str(v).strip() for v in row]) for n, row in enumerate(rows, 1)]


def _table(path: Path, records: Iterable[tuple[int, list[str]]], columns: list[str] | None = None) -> Table:
    """Rows of one width: that of `columns`, or else the commonest."""
    table = Table(path, columns or [], [], [], ",")
    for line, cells in records:
        while cells and not cells[-1]:
            cells.pop()
        if cells and (table.rows or _mostly_numbers(cells)):
            table.rows.append(cells)
            table.lines.append(line)
    if not table.rows:
        raise DataError(f"{path} holds no row of numbers. Check the file, or set `format`.")
    while not any(cells[0] for cells in table.rows):
        table.rows = [cells[1:] for cells in table.rows]
    width = len(columns) if columns else Counter(map(len, table.rows)).most_common(1)[0][0]
    table.columns = columns or [f"column {number}" for number in range(1, width + 1)]
    for row, cells in enumerate(table.rows):
        if len(cells) != width:
            raise table.error(row, f"{len(cells)} values where {width} are expected. Correct or remove the row.")
    return table


def _checked(table: Table, columns: slice, decimal: str | None, valid: Callable, expected: str) -> np.ndarray:
    """Some columns as a matrix of numbers, all of which must be `valid`."""
    names = table.columns[columns]
    values = np.column_stack([table.numbers(name, decimal) for name in names])
    if len(invalid := np.argwhere(~valid(values).T)):
        i, row = invalid[0]
        raise table.error(row, f"{values[row, i]:g} in {names[i]!r} should be {expected}. Correct or remove the row.")
    return values


def _from_matrix(path: Path, matrix: np.ndarray, unrated: int, first_item: int, titles: dict[str, str]) -> Ratings:
    users = [str(row) for row in range(1, len(matrix) + 1)]
    items = [str(first_item + column) for column in range(matrix.shape[1])]
    rows, columns = (matrix != unrated).nonzero()
    return Ratings(path, users, items, rows, columns, matrix[rows, columns], numbered=True, titles=titles)


def _from_triples(table: Table, names: Sequence[str], values: np.ndarray) -> Ratings:
    """A row without a rating is skipped, and one that repeats another counts once."""
    (users, rows), (items, columns) = _index_ids(table, names[0]), _index_ids(table, names[1])
    rated = np.flatnonzero(~np.isnan(values))
    _, first, group = np.unique((rows * len(items) + columns)[rated], return_index=True, return_inverse=True)
    kept = rated[first]
    if (conflicts := values[rated] != values[kept][group]).any():
        row, earlier = int(rated[conflicts.argmax()]), kept[group[conflicts.argmax()]]
        pair = f"user {users[rows[row]]!r} gave item {items[columns[row]]!r}"
        raise table.error(row, f"{pair} another rating on line {table.lines[earlier]}. Keep one of the two.")
    return Ratings(table.path, users, items, rows[kept], columns[kept], values[kept])


def _index_ids(table: Table, column: str) -> tuple[list[str], np.ndarray]:
    """The distinct ids in natural order. Unlike class names they keep their case, since generated ids depend on it."""
    cells = table.text(column)
    spelling = {cell: " ".join(unicodedata.normalize("NFC", cell).split()) for cell in set(cells)}
    distinct = list(set(spelling.values()))
    ordered = sorted(zip(index_names(distinct)[1], distinct, strict=True))
    if alike := next(((a, b) for (i, a), (j, b) in itertools.pairwise(ordered) if i == j), None):
        message = f"{table.path}: {some(alike)} in {column!r} count as two. If they are one, spell them alike."
        warnings.warn(message, stacklevel=1)
    place = {name: index for index, (_, name) in enumerate(ordered)}
    return list(place), np.array([place[spelling[cell]] for cell in cells], dtype=np.int64)


def _titles(path: Path, delimiter: str) -> dict[str, str]:
    """The first two fields of an optional item file."""
    if not path.is_file():
        return {}
    fields = (line.split(delimiter) for line in decode(path).splitlines())
    return {cells[0].strip(): cells[1].strip() for cells in fields if len(cells) > 1}
