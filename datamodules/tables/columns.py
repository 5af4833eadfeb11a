"""Turn a table's columns into network inputs.

An encoding, `spec["columns"]`, is a list of builtins with one entry per column, in the order of the inputs. It travels
in the checkpoint and says all that is needed to encode raw cells. Every entry has:

    name        the heading, folded by `names.name_key`
    heading     the heading as it was typed
    kind        "number", "category" or "date"
    missing     the texts that mean a missing cell, in lower case

A number gives one input, the number itself:

    mean, std   for standardising, which the network does; `mean` also fills missing cells
    missing_numbers   numbers that mean a missing cell, such as -9999
    range       [least, greatest] of the ordinary training cells
    limits      [low, high] or None; a cell below low becomes range[0], and one above high becomes range[1]

A category gives one input for each of `categories`: 1 for the cell's own, and all 0 if it was never seen.

    categories  folded names; "" stands for a missing cell, and is there only if training had one
    spellings   {text as typed in training: its category}, for readers that cannot fold text
    rare        how many categories were left out, if there were too many

A date is read as days since 1970-01-01 (UTC, with the time of day as a fraction), and gives one input for each part:

    parts       [{"period", "wave", "mean", "std"}]. With period None the input is the days themselves. Otherwise it
                is wave ("sin" or "cos") of 2 pi days / period. A missing date gives each part's mean.
    day_first   whether 01/02/2020 is the first of February; None where training had no such dates

Older checkpoints hold only `name` with `mean` and `std`, or `name` with `categories` and `rare`. `completed` fills in
the rest.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from datamodules.errors import DataError, some
from datamodules.names import MISSING, index_names, name_key
from datamodules.samples import Chunks
from datamodules.tables.delimited import Table, is_number, read_table

Encoding = list[dict[str, Any]]
Values = dict[str, np.ndarray]
MAX_CATEGORIES = 1000
KEPT_CATEGORIES = 255  # of a column that has more than MAX_CATEGORIES
_ROWS_PER_CHUNK = 1024
_DATE = re.compile(r"[0-9]{1,4}[-/. ]\w{1,9}[-/. ][0-9]{1,4}([ T].*)?|\w{3,9}\.? [0-9]{1,2},? [0-9]{4}")
_DECORATED = re.compile(r"[(]?[-+<>~]?\s?[$€£¥']?\s?[-+]?[0-9][0-9.,\s]*([%$€£¥)-]|\s[A-Za-z]{1,3})?")
_ABSENT = MISSING - {"none"}  # which is an ordinary category


def holds_numbers(table: Table, name: str) -> bool:
    """Whether a column is meant as numbers. One that is mostly so is, and `Table.numbers` then names its bad cell."""
    if table.plain_numbers(name) is not None:
        return True
    cells = [cell for cell in table.text(name, allow_empty=True) if cell.casefold() not in MISSING]
    numeric = {cell: is_number(cell) or bool(_DECORATED.fullmatch(cell)) for cell in set(cells)}
    return 2 * sum(numeric[cell] for cell in cells) > len(cells)


def read_values(table: Table, name: str, numeric: bool, decimal: str | None) -> np.ndarray:
    """Read a column as floats with NaN, or as category keys with "", for missing cells."""
    if numeric:
        return table.numbers(name, decimal, allow_missing=True)
    cells = table.text(name, allow_empty=True)
    keys = {cell: "" if cell.casefold() in _ABSENT else name_key(cell) for cell in set(cells)}
    return np.array([keys[cell] for cell in cells], dtype=object)


def read_feature(table: Table, name: str, decimal: str | None) -> np.ndarray:
    """Read a column whose kind was not stated, refusing those that are neither numbers nor categories."""
    remedy = "List the column under ignore or categorical"
    texts = Counter(table.text(name, allow_empty=True) if table.plain_numbers(name) is None else [])
    if 2 * sum(count for cell, count in texts.items() if _DATE.fullmatch(cell) and not is_number(cell)) > texts.total():
        raise DataError(f"{table.path}: {name!r} holds dates. {remedy}, or turn it into numbers.")
    numeric = holds_numbers(table, name)
    try:
        values = read_values(table, name, numeric, decimal)
    except DataError as error:
        raise DataError(f"{error} Or {remedy.lower()}.") from error
    if not numeric and (distinct := len(set(values))) > max(20, len(values) // 2):
        raise DataError(f"{table.path}: {name!r} has {distinct} different texts, like an identifier. {remedy}.")
    return values


def fit_encoding(values: Values, rows: np.ndarray) -> Encoding:
    """Find each column's scaling or categories from the given rows alone."""
    encoding: Encoding = []
    for name, column in values.items():
        if column.dtype.kind == "f":
            known = column[rows][~np.isnan(column[rows])]
            mean, std = (known.mean(), known.std()) if len(known) else (0, 0)
            encoding.append({"name": name, "mean": float(mean), "std": float(std) if std > 1e-7 * abs(mean) else 1.0})
        else:
            categories, indices = index_names(column[rows].tolist())
            encoding.append({"name": name, "categories": categories})
            if len(categories) > MAX_CATEGORIES:
                kept = np.sort(np.argsort(-np.bincount(indices), kind="stable")[:KEPT_CATEGORIES])
                encoding[-1] |= {"categories": [categories[i] for i in kept], "rare": len(categories) - len(kept)}
    return encoding


def encode(values: Values, encoding: Encoding) -> np.ndarray:
    """Lay out numbers as they are, the mean where missing, and categories one-hot, all zero where unseen."""
    starts = np.cumsum([0, *(len(column.get("categories", [None])) for column in encoding)])
    inputs = np.zeros((len(values[encoding[0]["name"]]), starts[-1]), dtype=np.float32)
    for column, start in zip(encoding, starts, strict=False):
        cells = values[column["name"]]
        if "categories" in column:
            place = {category: i for i, category in enumerate(column["categories"])}
            places = np.array([place.get(cell, -1) for cell in cells])
            inputs[places >= 0, start + places[places >= 0]] = 1
        else:
            inputs[:, start] = np.where(np.isnan(cells), column["mean"], cells)
    return inputs


def levels(values: Values, encoding: Encoding, rows: np.ndarray) -> list[int]:
    """For every encoded input, how many different values it has in the given rows."""
    found: list[int] = []
    for column in encoding:
        if "categories" in column:
            found += [2] * len(column["categories"])
        else:
            found.append(len(np.unique(values[column["name"]][rows])))
    return found


def read_rows(path: Path | pd.DataFrame, spec: dict[str, Any], decimal: str | None, text_encoding: str | None) -> Chunks:
    """Read a table's rows for prediction, encoded as the training rows were."""
    encoding = spec["columns"]
    table = read_table(path, [column["name"] for column in encoding], text_encoding)
    table.usual_decimal = spec["decimal"]
    values = {column["name"]: read_values(table, column["name"], "mean" in column, decimal) for column in encoding}
    for column in encoding:
        if "categories" in column and (new := sorted(set(values[column["name"]]) - set(column["categories"]))):
            seen = "saw too rarely or never" if "rare" in column else "never saw"
            logging.getLogger(__name__).warning("%r has %s, which training %s.", column["name"], some(new), seen)
    inputs = torch.from_numpy(encode(values, encoding))
    domains = table.text(spec["domain_column"], allow_empty=True) if spec["domain_column"] in table else None
    for start in range(0, len(inputs), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        yield [str(row + 1) for row in range(len(inputs))[rows]], domains and domains[rows], inputs[rows]


def scaling(encoding: Encoding, key: str, for_categories: float) -> Sequence[float]:
    """The mean or std of every encoded input."""
    return [column.get(key, for_categories) for column in encoding for _ in column.get("categories", [None])]


def completed(encoding: Encoding) -> Encoding:
    """An encoding with every key, also if it comes from an older checkpoint."""
    full = []
    for column in encoding:
        if "categories" in column:
            spellings = {category: category for category in column["categories"]}
            defaults = {"kind": "category", "missing": sorted(_ABSENT), "spellings": spellings}
        else:
            defaults = {"kind": "number", "missing": sorted(MISSING), "missing_numbers": [], "limits": None}
        full.append({"heading": column["name"]} | defaults | column)
    return full
