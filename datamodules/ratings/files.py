"""Read ratings: MovieLens, Jester and SUSHI as their owners ship them, and plain tables of user, item and rating."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, some
from datamodules.ratings.ratings import Ratings as Ratings
from datamodules.ratings.triples import Headings, from_triples, read_triples, titles_in
from datamodules.tables import workbooks
from datamodules.tables.headless import read_headless
from datamodules.tables.numbers import is_number
from datamodules.tables.rules import Rules
from datamodules.tables.sources import PARQUET
from datamodules.tables.table import Table
from datamodules.tables.text import Encoding, read_text

Format = Literal["csv", "movielens", "jester", "sushi_scores", "sushi_orders"]

# In a folder, the first pattern that matches a file wins.
_FILE_NAMES: tuple[tuple[str, Format | None], ...] = (
    (r"u\.data", "movielens"),
    (r".*\.score", "sushi_scores"),
    (r".*\.order", "sushi_orders"),
    (r"jester.*\.xls", "jester"),
    (r"u[1-5ab]\.(base|test)", "movielens"),
    (r"(jester.*|ratings)\.(csv|tsv|txt)", None),
    (r"ratings\.(dat|parquet|xlsx|(csv|tsv)\.(gz|bz2|xz|zst))", None),
    (r".*\.(csv|tsv|xls)", None),
    (r".*\.(parquet|xlsx|(csv|tsv)\.(gz|bz2|xz|zst))", None),
)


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


def read_ratings(path: Path, format: Format | None, headings: Headings, rules: Rules, encoding: Encoding) -> Ratings:
    """Read one file. `headings` are those of a plain table."""
    encoding = encoding or rules.reader.encodings
    format = format or _detect_format(path, encoding)
    if format == "csv":
        ratings = read_triples(path, headings, rules, encoding)
    elif format in _READERS:
        ratings = _READERS[format](path, rules, encoding)
    else:
        raise DataError(f"`format` is {format!r}. Give one of {some(['csv', *_READERS])}.")
    if not len(ratings.values):
        raise DataError(f"{path} holds no rating. Check the export.")
    return ratings if headings.time else replace(ratings, read_times=None)


def _detect_format(path: Path, encoding: Encoding) -> Format:
    for pattern, format in _FILE_NAMES:
        if format and re.fullmatch(pattern, path.name.lower()):
            return format
    if path.suffix.lower() == ".xls":
        return "jester"
    if path.suffix.lower() in (*PARQUET, *workbooks.SUFFIXES):
        return "jester" if path.name.lower().startswith("jester") else "csv"
    lines = [line for line in read_text(path, encoding)[: 2**14].splitlines() if line.strip()]
    if path.name.lower().startswith("jester") and not any("item" in line.lower() for line in lines):
        return "jester"
    return "jester" if lines and re.fullmatch(r"[-0-9.,;\s]{100,}", lines[0]) else "csv"


def _movielens(path: Path, rules: Rules, encoding: Encoding) -> Ratings:
    columns = ["user", "item", "rating", "time"]
    table = _table(path, rules, encoding, columns)
    ids = _checked(table, slice(2), lambda ids: (ids >= 0) & (ids % 1 == 0), "a whole number")
    if rules.reader.names_in_context:  # 7.0 is the item 7 of u.item
        table.data |= {name: pa.chunked_array([ids[:, i].astype(np.int64)]) for i, name in enumerate(columns[:2])}
    _checked(table, slice(2, 3), lambda stars: (stars >= 1) & (stars <= 5), "from 1 to 5")
    return replace(from_triples(table, Headings()), titles=titles_in(path.with_name("u.item"), "|"))


def _jester(path: Path, rules: Rules, encoding: Encoding) -> Ratings:
    table = _table(path, rules, encoding)
    if len(table.columns) < 3:
        raise table.error(0, "a Jester row is a count and then a rating per joke. Check the file, or set `format`.")
    _checked(table, slice(1), lambda n: np.isin(n, range(len(table.columns))), "the number of jokes rated")
    expected = "from -10 to 10, or 99 for unrated"
    matrix = _checked(table, slice(1, None), lambda r: (abs(r) <= 10) | (r == 99), expected)
    if path.suffix.lower() == ".xls":  # six digits, as in the fingerprints of stored runs
        values, places = np.unique(matrix, return_inverse=True)
        matrix = np.array([float(f"{value:g}") for value in values])[places].reshape(matrix.shape)
    return _from_matrix(path, matrix, unrated=99, first_item=1, titles={})


def _sushi_scores(path: Path, rules: Rules, encoding: Encoding) -> Ratings:
    table = _table(path, rules, encoding)
    matrix = _checked(table, slice(None), lambda r: np.isin(r, range(-1, 5)), "from 0 to 4, or -1 for unrated")
    titles = titles_in(path.with_name("sushi3.idata"), "\t")
    ratings = _from_matrix(path, matrix, unrated=-1, first_item=0, titles=titles)
    # The owner's current file has a mean of 2.7, and so the inverted one has 1.3.
    if matrix.shape[1] == 100 and len(ratings.values) >= 1000 and (mean := ratings.values.mean()) < 2:
        ratings.notes.append(
            f"The mean score is only {mean:.1f}. In SUSHI files from before 29 December 2015, 0 is the best score, "
            "and the lists would put the least liked first. Download the file again from kamishima.net/sushi."
        )
    return ratings


def _sushi_orders(path: Path, rules: Rules, encoding: Encoding) -> Ratings:
    """An order of k items becomes the ratings k - 1 down to 0."""
    lines = (re.findall(r'[^\s",;|]+', line) for line in read_text(path, encoding).splitlines())
    line, header = next(((n, cells) for n, cells in enumerate(lines, 1) if _mostly_numbers(cells)), (1, []))
    if len(header) != 2 or not re.fullmatch("[0-9]{1,4}", header[0]):
        raise DataError(f"{path}, line {line}: the header, such as '100 1', is missing. Restore it.")
    table, size = _table(path, rules, encoding, skip=line), int(header[0])
    if (length := len(table.columns) - 2) < 2:
        raise table.error(0, "an order is 0, its length, and then item ids. Check the file, or set `format`.")
    _checked(table, slice(1, 2), lambda stated: stated == length, f"the order's length, {length}")
    expected = f"an item id from 0 to {size - 1}"
    orders = _checked(table, slice(2, None), lambda ids: np.isin(ids, range(size)), expected)
    if (repeats := (np.diff(np.sort(orders)) == 0).any(1)).any():
        raise table.error(int(repeats.argmax()), "an item appears twice in this order. Correct or remove the row.")
    matrix = np.full((len(orders), size), -1.0)
    np.put_along_axis(matrix, orders.astype(np.int64), np.arange(length)[::-1], axis=1)
    titles = titles_in(path.with_name("sushi3.idata"), "\t")  # these are set B's names, and set A has other ids
    return _from_matrix(path, matrix, unrated=-1, first_item=0, titles=titles if len(titles) == size else {})


_READERS = {"movielens": _movielens, "jester": _jester, "sushi_scores": _sushi_scores, "sushi_orders": _sushi_orders}


def _mostly_numbers(cells: Sequence[str]) -> bool:
    """Tells a row of data, even a damaged one, from the titles and headings that may stand above it."""
    return 2 * sum(map(is_number, cells)) > sum(map(bool, cells))


def _table(path: Path, rules: Rules, encoding: Encoding, columns: Sequence[str] = (), skip: int = 0) -> Table:
    table = read_headless(path, encoding, _mostly_numbers, columns, skip=skip)
    table.rules = rules
    return table


def _checked(table: Table, columns: slice, valid: Callable, expected: str) -> np.ndarray:
    """Some columns as a matrix of numbers, all of which must be `valid`."""
    names = table.columns[columns]
    values = np.column_stack([table.numbers(name) for name in names])
    if len(invalid := np.argwhere(~valid(values).T)):
        i, row = invalid[0]
        raise table.error(row, f"{values[row, i]:g} in {names[i]!r} should be {expected}. Correct or remove the row.")
    return values


def _from_matrix(path: Path, matrix: np.ndarray, unrated: int, first_item: int, titles: dict[str, str]) -> Ratings:
    users = [str(row) for row in range(1, len(matrix) + 1)]
    items = [str(first_item + column) for column in range(matrix.shape[1])]
    rows, columns = (matrix != unrated).nonzero()
    return Ratings(path, users, items, rows, columns, matrix[rows, columns], numbered=True, titles=titles)
