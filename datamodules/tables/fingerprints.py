"""A fingerprint for each row: the hash of Python's `repr` of its parsed values, and its number among equal rows.

Checkpoints know their samples by these, so the text that is hashed must never change. Arrow builds it for speed.
"""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import progress_bar
from datamodules.samples import fingerprints
from datamodules.split import place_among_equals
from datamodules.tables.numbers import reprs

Field = Callable[[np.ndarray], pa.Array]
"""Gives the `repr` of one value for each of some rows."""
_CELLS_AT_ONCE = 2**19


def names_field(keys: Sequence[str], codes: np.ndarray) -> Field:
    """A column of names."""
    texts = pa.array(map(repr, keys), pa.large_string())
    return lambda rows: texts.take(codes[rows]).cast(pa.string())


def numbers_field(values: np.ndarray) -> Field:
    """A column of floats."""
    return lambda rows: reprs(values[rows].astype(np.float64))


def lists_field(values: np.ndarray) -> Field:
    """A list of floats in each row."""
    fields = list(map(numbers_field, values.T))
    return lambda rows: pc.binary_join_element_wise("[", _joined(fields, rows), "]", "")


def _joined(fields: Sequence[Field], rows: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise(*(field(rows) for field in fields), ", ")


def row_fingerprints(fields: Sequence[Field], count: int) -> np.ndarray:
    """Hash every row. Equal rows can be different people, so each keeps an identity of its own."""
    found = _hashed(fields, np.arange(count), np.ones(count, dtype=np.int64))
    ordered = np.sort(found)
    if (ordered[1:] == ordered[:-1]).any():
        earlier = place_among_equals(found)
        copies = np.flatnonzero(earlier)
        found[copies] = _hashed(fields, copies, earlier[copies] + 1)
    return found


def _hashed(fields: Sequence[Field], rows: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    found, size = np.empty(len(rows), dtype=np.int64), max(1000, _CELLS_AT_ONCE // len(fields))
    for start in progress_bar("Fingerprinting rows", " blocks", iterable=range(0, len(rows), size)):
        part = slice(start, start + size)
        copy = pa.array(numbers[part]).cast(pa.string())
        texts = pc.binary_join_element_wise("(", _joined(fields, rows[part]), ") ", copy, "")
        found[part] = fingerprints(texts.cast(pa.binary()).to_pylist())
    return found
