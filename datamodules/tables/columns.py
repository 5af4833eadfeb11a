"""Turn a table's columns into network inputs.

An encoding, `spec["columns"]`, is a list of builtins with one entry per column, in the order of the inputs. It travels
in the checkpoint and says all that is needed to encode raw cells. Every entry has:

    name        the heading, folded by `names.name_key`
    heading     the heading as it was typed
    kind        "number", "category" or "date"
    missing     the texts that mean a missing cell, in lower case
    role        only for the time; for an exposure, whose number is its logarithm; and for a further group

A number gives one input, the number itself less any `offset`:

    offset      only where the numbers differ in digits that float32 would lose
    mean, std   of the input, for standardising, which the network does; `mean` also fills missing cells
    missing_numbers   numbers that mean a missing cell, such as -9999
    range       [least, greatest] of the ordinary training cells
    limits      [low, high] or None; a cell below low becomes range[0], and one above high becomes range[1]

A category gives one input for each of `categories`: 1 for the cell's own, and all 0 if it was never seen.

    categories  folded names; "" stands for a missing cell, and is there only if training had one
    spellings   {text as typed in training: its category}, for readers that cannot fold text
    rare        how many categories were left out, if there were too many

A group gives one input in their place, however many categories it has: the category's number from 1, or else 0.

A date is read as days since 1970-01-01 (UTC, with the time of day as a fraction), and gives one input for each part:

    parts       [{"period", "wave", "mean", "std"}]. With period None the input is the days themselves. Otherwise it
                is wave ("sin" or "cos") of 2 pi days / period. A missing date gives each part's mean.
                The days may have an `offset` too.
    day_first   whether 01/02/2020 is the first of February; None where training had no such dates
    zone        of a time that names none; None where training had none, so that the clock's time counts
    latest      the last day that a year of two digits can mean

Older checkpoints hold only `name` with `mean` and `std`, or `name` with `categories` and `rare`. `completed` fills in
the rest.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from datamodules.readers import Reader, reader_numbered
from datamodules.tables import dates, wild
from datamodules.tables.features import Feature
from datamodules.tables.rules import Role, Rules

Encoding = list[dict[str, Any]]
Features = Mapping[str, Feature]
MAX_CATEGORIES = 1000
KEPT_CATEGORIES = 255  # of a column that has more than MAX_CATEGORIES
_MOST_LEVELS = 100
_FAR = 1e4  # numbers whose mean is this many deviations have only a thousand steps of float32 in each
_ROWS_AT_ONCE = 8192  # so that the rows being filled stay in the processor's cache


def completed(encoding: Encoding) -> Encoding:
    """An encoding with every key, also if it comes from an older checkpoint."""
    full, rules = [], Rules(reader_numbered(1))
    for column in encoding:
        if "kind" not in column:
            kind: Role = "category" if "categories" in column else "number"
            spellings = {category: category for category in column.get("categories", ())}
            own: Any = {"spellings": spellings} if kind == "category" else {"missing_numbers": [], "limits": None}
            column = {"kind": kind, "missing": sorted(rules.markers(kind)), **own, **column}
        full.append({"heading": column["name"]} | column)
    return full


def fit_encoding(features: Features, rows: np.ndarray, rules: Rules, clip_wild: bool) -> Encoding:
    """Find each column's scaling or categories from the given rows alone."""
    encoding: Encoding = []
    for name, feature in features.items():
        markers = sorted(rules.markers("category" if feature.kind == "category" else "number"))
        column: dict[str, Any] = {"name": name, "heading": feature.heading, "kind": feature.kind, "missing": markers}
        values = feature.values[rows]
        column |= {"role": feature.role} if feature.role else {}
        if feature.kind == "category":
            column |= _fit_categories(feature, values)
            column["missing"] = sorted(set(markers) - {key.casefold() for key in feature.keys if key})
        elif feature.kind == "date":
            days = values[~np.isnan(values)]
            parts = [part | _scaling(dates.part_of(days, part), rules.reader) for part in dates.parts_for(days)]
            column |= {"parts": parts} | feature.settings
        else:
            column |= _fit_number(values[~np.isnan(values)], clip_wild and feature.role != "exposure", rules.reader)
            column |= {"missing_numbers": rules.missing_numbers}
        encoding.append(column)
    return encoding


def _scaling(values: np.ndarray, reader: Reader) -> dict[str, float]:
    mean, std = (float(values.mean()), float(values.std())) if len(values) else (0.0, 0.0)
    exact = reader.precision == np.float64
    std = std if std > (1e-14 if exact else 1e-7) * abs(mean) else 1.0
    return {"offset": mean, "mean": 0.0, "std": std} if exact and abs(mean) > _FAR * std else {"mean": mean, "std": std}


def _fit_number(values: np.ndarray, clip_wild: bool, reader: Reader) -> dict[str, Any]:
    low, high, certain = wild.ordinary_range(values, reader)
    ends = [float(values.min()), float(values.max())] if len(values) else [0.0, 0.0]
    if not (certain and clip_wild and reader.finds_wild_cells):
        return _scaling(values, reader) | {"range": ends, "limits": None}
    if [low, high] != ends:
        values = values[(values >= low) & (values <= high)]
    return _scaling(values, reader) | {"range": [low, high], "limits": wild.limits_of(low, high)}


def _fit_categories(feature: Feature, codes: np.ndarray) -> dict[str, Any]:
    counts = np.bincount(codes)
    kept, rare = np.flatnonzero(counts), {}
    if feature.role == "group":
        kept = kept[[feature.keys[i] != "" for i in kept]]
    elif len(kept) > MAX_CATEGORIES:
        rare = {"rare": len(kept) - KEPT_CATEGORIES}
        kept = np.sort(np.argsort(-counts, kind="stable")[:KEPT_CATEGORIES])
    categories = [feature.keys[i] for i in kept]
    known = set(categories)
    spellings = {text: key for text, key in feature.spellings.items() if key in known}
    return {"categories": categories, "spellings": spellings} | rare


def inputs_of(column: dict[str, Any]) -> list[dict[str, Any]]:
    """The mean and std of each input that a column gives."""
    if "categories" in column:
        return [{"mean": 0.0, "std": 1.0}] * (1 if column.get("role") == "group" else len(column["categories"]))
    return column.get("parts", [column])


def wild_cells(values: np.ndarray, column: dict[str, Any]) -> np.ndarray:
    """Which of a column's numbers lie beyond its limits."""
    low, high = column.get("limits") or (-np.inf, np.inf)
    return (values < low) | (values > high)


def _numbers(values: np.ndarray, column: dict[str, Any]) -> Iterator[np.ndarray]:
    if "parts" in column:
        yield from (dates.part_of(values, part) for part in column["parts"])
    elif (beyond := wild_cells(values, column)).any():
        yield np.where(beyond, values.clip(*column["range"]), values)
    else:
        yield values


def encode_in_chunks(features: Features, encoding: Encoding, count: int, size: int) -> Iterator[np.ndarray]:
    """Lay out numbers as they are, the mean where missing, and categories one-hot, all zero where unseen."""
    starts = np.cumsum([0, *(len(inputs_of(column)) for column in encoding)])
    places = {}
    for column in encoding:
        place = {category: i for i, category in enumerate(column.get("categories", ()))}
        places[column["name"]] = np.array([place.get(key, -1) for key in features[column["name"]].keys], dtype=int)
    for first in range(0, count, size):
        inputs = np.zeros((min(size, count - first), starts[-1]), dtype=np.float32)
        for column, start in zip(encoding, starts, strict=False):
            cells = features[column["name"]].values[first : first + size]
            if "categories" in column:
                own = places[column["name"]][cells]
                if column.get("role") == "group":
                    inputs[:, start] = own + 1
                else:
                    inputs[own >= 0, start + own[own >= 0]] = 1
                continue
            for i, (values, scaling) in enumerate(zip(_numbers(cells, column), inputs_of(column), strict=True)):
                inputs[:, start + i] = np.where(np.isnan(values), scaling["mean"], values - scaling.get("offset", 0))
        yield inputs


def encode(features: Features, encoding: Encoding, count: int) -> np.ndarray:
    """The inputs of all `count` rows."""
    shape = (count, sum(len(inputs_of(column)) for column in encoding))
    inputs = np.empty(shape, dtype=np.float32)
    for i, chunk in enumerate(encode_in_chunks(features, encoding, count, _ROWS_AT_ONCE)):
        inputs[i * _ROWS_AT_ONCE : (i + 1) * _ROWS_AT_ONCE] = chunk
    return inputs


def levels(features: Features, encoding: Encoding, rows: np.ndarray) -> list[int]:
    """For every encoded input, how many different values it has in the given rows, up to 100."""
    found: list[int] = []
    rows = np.sort(rows)
    for column in encoding:
        if "categories" in column:
            found += [2] * len(inputs_of(column))
        else:
            found += map(_count_levels, _numbers(features[column["name"]].values[rows], column))
    return found


def _count_levels(values: np.ndarray) -> int:
    plenty = len(np.unique(values[:1000])) >= _MOST_LEVELS
    return _MOST_LEVELS if plenty else min(len(np.unique(values)), _MOST_LEVELS)
