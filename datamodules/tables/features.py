"""Decide what each column of a table is: a number, a category, a date, or no feature at all."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from datamodules.errors import Aside, DataError
from datamodules.names import name_key
from datamodules.samples import STAGE_NAMES
from datamodules.tables import dates, wild
from datamodules.tables.numbers import all_match, is_number
from datamodules.tables.spellings import are_truths, read_names
from datamodules.tables.table import Table
from datamodules.tables.texts import looks_like_prose

_SAMPLE = 5000  # cells that decide the kind of a longer column
_DECORATED = re.compile(r"[(]?[-+<>~]?\s?[$€£¥']?\s?[-+]?[0-9][0-9.,\s]*([%$€£¥)-]|\s[A-Za-z]{1,3})?")
_NAMELESS = re.compile(r"unnamed:_[0-9]+(\.[0-9]+)?|\.\.\.[0-9]+|_index_level_[0-9]+_")
_INDEX = re.compile(r"index|idx|level_0|row[_.]?(id|names?|no|num|number)?|obs|_n_|#|(.*[_.])?id")
_COUNTER = re.compile(rf"{_INDEX.pattern}|(s[lr]?[._]*)?(no|nr)\.?|serial|seq|record|line")
_POSTCODE = re.compile(r"(.*_)?(zip(_?code|5)?|post(al)?_?code|plz|fips)")
_REMEDY = "list the column under `ignore` or `categorical`."


@dataclass
class Feature:
    """A column that has been read."""

    heading: str
    kind: str
    values: np.ndarray  # floats with NaN where missing, or each row's index among `keys`
    keys: list[str] = field(default_factory=list)
    spellings: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # under which dates were read
    role: str | None = None  # group, exposure or time


def _mostly(table: Table, name: str, test: Callable[[str], Any]) -> bool:
    cells = table.present(name).drop_null()
    if len(cells) > _SAMPLE:
        cells = cells.take(np.linspace(0, len(cells) - 1, _SAMPLE).astype(np.int64))
    counts = cells.value_counts().to_pylist()
    return 2 * sum(entry["counts"] for entry in counts if test(entry["values"])) > len(cells)


def holds_numbers(table: Table, name: str) -> bool:
    """Whether a column is meant as numbers. One that is mostly so is, and `Table.numbers` then names its bad cell."""
    if table.plain_numbers(name) is not None:
        return True
    if are_truths(table.present(name).drop_null().unique()[:20].to_pylist()):
        return False
    return _mostly(table, name, lambda cell: is_number(cell) or _DECORATED.fullmatch(cell))


def holds_dates(table: Table, name: str) -> bool:
    """Whether a column is meant as dates."""
    numbers = table.plain_numbers(name)
    if numbers is not None and np.fmax.reduce(numbers) < 19e6:
        return False
    compact = table.rules.reader.finds_compact_dates
    return _mostly(table, name, lambda cell: dates.is_date(cell) or (compact and dates.is_compact_date(cell)))


def is_typed_as_names(table: Table, name: str) -> bool:
    """Whether the source's type makes a column categories. Numbers that a marker has turned into text are not."""
    if table.type_of(name) != "text":
        return table.type_of(name) == "category"
    if all_match(table.cells(name), r"^[-+0-9.eE]*[0-9]$|^$"):
        return True
    return not all(map(is_number, table.present(name).drop_null().unique().to_pylist()))


def _has_leading_zeros(table: Table, name: str) -> bool:
    if table.type_of(name) == "number" or not all_match(table.cells(name)[:1], r"^[^.]*$|^\.$"):
        return False
    cells = table.present(name)
    return all_match(cells, r"^[0-9]+(-[0-9]{4})?$") and not all_match(cells, r"^0$|^[1-9]")


def _all_differ(values: np.ndarray | None) -> bool:
    """Whether these are whole numbers, no two of them equal."""
    if values is None or not all((part == np.floor(part)).all() for part in (values[:100], values)):
        return False
    return len(np.unique(values)) == len(values)


def _numbers_rows(table: Table, name: str) -> bool:
    """Whether whole numbers count the rows, in any order and with gaps. Under a telling heading, also site by site."""
    if (values := table.plain_numbers(name)) is None or len(table) <= 10 or holds_dates(table, name):
        return False
    counted = values[known := ~np.isnan(values)]
    if table.sites is not None and _COUNTER.fullmatch(name_key(name)):
        counted = counted - counted.min() + table.sites[known] * (np.ptp(counted) + 1)
    elif np.ptp(counted) >= len(table) * (2 if len(table) > 30 else 1):  # few amounts may all differ by chance
        return False
    return known.mean() > 0.9 and _all_differ(counted)


def why_no_feature(table: Table, name: str) -> str | None:
    """The note on a column that numbers the rows or states a split, and None for any other."""
    key, values = name_key(name), table.plain_numbers(name)
    if values is None:
        words = {text.casefold() for text in table.cells(name).unique()[:20].to_pylist()} - {""}
        if words <= STAGE_NAMES.keys() and len(stages := {STAGE_NAMES[word] for word in words}) > 1 and 0 in stages:
            return f"{name!r} holds words such as train and test, and is left out. To split by it, set `split`."
    if _NAMELESS.fullmatch(key):
        is_index = name == table.columns[0] or _all_differ(values) or not any(table.distinct(name).texts)
    elif name == "X" == table.columns[0]:  # what R's read.csv calls the row numbers that its write.csv wrote
        is_index = values is not None and _all_differ(values) and bool((np.diff(values) > 0).all() and values[0] == 1)
    else:
        named = bool(_INDEX.fullmatch(key) or re.search("[a-z](Id|ID)$", name))
        is_index = len(table) > 10 and _all_differ(values) and (named or _has_leading_zeros(table, name))
    is_index = is_index or (table.rules.reader.finds_row_numbers and _numbers_rows(table, name))
    if is_index and not _POSTCODE.fullmatch(key):
        return f"{name!r} only identifies the rows, and is left out. To use it, list it under `numeric`."
    return None


def read_feature(table: Table, name: str, kind: str, trained: dict[str, Any] | None = None) -> Feature:
    """Read a column of a known kind. `trained` is its entry in a model's encoding."""
    heading, trained = table.heading(name), trained or {}
    if trained.get("role") == "exposure":
        values = table.numbers(heading)
        table.check_rows(heading, values > 0, "An exposure must be above zero. Correct it, or remove the row.")
        return Feature(heading, kind, np.log(values))
    if kind == "category":
        names = read_names(table, heading, "category", trained.get("categories", ()))
        return Feature(heading, kind, names.codes, names.keys, names.spellings)
    if kind == "date":
        days, settings = dates.read_dates(table, heading, trained)
        return Feature(heading, kind, days, settings=settings)
    values = table.numbers(heading, allow_missing=True)
    wild.note_markers(table, heading, values)
    return Feature(heading, kind, values)


def guess_feature(table: Table, name: str, is_time: bool = False) -> Feature:
    """Read a column whose kind was not stated, refusing one that is neither numbers, dates nor categories."""
    kind, is_code = _guess_kind(table, name)
    if is_time and kind == "category":
        kind, is_code = "number" if holds_numbers(table, name) else "date", False
    try:
        feature = read_feature(table, name, kind)
    except DataError as error:
        raise DataError(f"{error} Or {_REMEDY}") from error
    if kind == "date":
        first, last = (dates.written(end.reduce(feature.values)) for end in (np.fmin, np.fmax))
        order = {None: "", True: ", with the day first", False: ", with the month first"}[feature.settings["day_first"]]
        hint = "" if is_time else " To test on the latest rows, name it as `time`."
        table.notes.append(Aside(f"{name!r} is read as dates from {first} to {last}{order}.{hint}"))
    elif is_code:
        table.notes.append(
            f"{name!r} looks like codes, and is read as categories. For amounts, list it under `numeric`."
        )
    elif kind == "category" and table.type_of(name) != "category":
        _check_categories(table, name, len(feature.keys))
    return feature


def _check_categories(table: Table, name: str, count: int) -> None:
    """Refuse a column in which nearly all cells differ, and point out one that holds sentences."""
    prose = count > min(20, len(table) // 2) and looks_like_prose(table.distinct(name).texts)
    if count > max(20, len(table) * (0.5 if prose else 0.9)):
        raise DataError(
            f"{table.path}: {name!r} holds free text. To learn from it, list it under `text`; or else under `ignore`."
            if prose
            else f"{table.path}: {name!r} has {count} different texts, like an identifier. Remove it, or {_REMEDY} "
            "If they are words to learn from, list it under `text`."
        )
    if prose:
        table.notes.append(f"{name!r} is read as categories. To learn from its words, list it under `text`.")


def _are_levels(table: Table, name: str) -> bool:
    """Whether a few numbers stand beside words that recur, as the steps of a scale do. A slip does not recur."""
    if table.plain_numbers(name) is not None or len(counts := table.present(name).drop_null().value_counts()) > 20:
        return False
    levels = [level for level in counts.to_pylist() if level["counts"] >= 3]
    return any(not is_number(level["values"]) and not _DECORATED.fullmatch(level["values"]) for level in levels)


def _guess_kind(table: Table, name: str) -> tuple[str, bool]:
    """The kind, and whether the column is categories only because its numbers look like codes."""
    if table.type_of(name) == "category":
        return "category", False
    if holds_dates(table, name):
        return "date", False
    if not holds_numbers(table, name) or _are_levels(table, name):
        return "category", False
    postcode = _POSTCODE.fullmatch(name_key(name)) and all_match(table.present(name), r"^[0-9]+(\.0|[- ][0-9]+)?$")
    if table.rules.reader.finds_identifiers and (postcode or _has_leading_zeros(table, name)):
        return "category", True
    return "category" if is_typed_as_names(table, name) else "number", False
