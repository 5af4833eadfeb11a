"""Numbers as people write them, and as Python writes them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_HEAD = 200  # cells that are tried before a whole column is


def _pattern(decimal: str, thousands: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{thousands} '\u2019\u00a0\u202f][0-9]{{3}})+"
    return f"^[-+\u2212]?(?:(?:{grouped}|[0-9]+)(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


_NUMBER = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_ANY_NUMBER = re.compile("|".join(_NUMBER.values()))


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return bool(_ANY_NUMBER.fullmatch(cell))


def all_match(cells: pa.ChunkedArray, pattern: str) -> bool:
    """Whether every cell matches, nulls aside. Most columns that do not are told by their first cells."""
    return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() is not False for part in (cells[:_HEAD], cells))


def contains(cells: pa.ChunkedArray, text: str) -> bool:
    """Whether any cell holds the text."""
    return any(pc.any(pc.match_substring(part, text)).as_py() for part in (cells[:_HEAD], cells))


def plain(cells: pa.ChunkedArray) -> np.ndarray | None:
    """The quick way to read a column, if its numbers are spelt as Python spells them and can mean nothing else."""
    try:
        cells[:_HEAD].cast(pa.float64())
        values = cells.cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None
    if np.isfinite(values).sum() != len(cells) - cells.null_count or cells.null_count == len(cells):
        return None
    return None if contains(cells, ".") and all_match(cells, _NUMBER[","]) else values


def fitting(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """Which cells are numbers under a decimal mark. Nulls count as such."""
    return pc.match_substring_regex(cells, _NUMBER[mark]).fill_null(True).to_numpy()


def parse(cells: pa.ChunkedArray, mark: str) -> np.ndarray:
    """Read cells that all fit the decimal mark."""
    digits = pc.replace_substring_regex(pc.replace_substring(cells, "\u2212", "-"), f"[^-0-9eE{mark}]", "")
    return pc.replace_substring(digits, ",", ".").cast(pa.float64()).to_numpy()


def marks_shown(cells: pa.ChunkedArray) -> set[str]:
    """The decimal marks of the cells that are numbers under only one."""
    cells = cells.filter(pc.or_(pc.match_substring(cells, "."), pc.match_substring(cells, ",")))
    point, comma = fitting(cells, "."), fitting(cells, ",")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


def reprs(values: np.ndarray) -> pa.Array:
    """`repr` of every float. Arrow finds the same digits, and differs only in ".0" and in when it uses exponents."""
    texts, size = pa.array(values).cast(pa.string()), np.abs(values)
    whole, extreme = values == np.floor(values), (size >= 1e9) | ((size < 1e-4) & (size > 0))
    if whole.any():
        texts = pc.replace_with_mask(texts, whole, pc.binary_join_element_wise(texts.filter(whole), ".0", ""))
    if extreme.any():
        texts = pc.replace_with_mask(texts, extreme, pa.array(map(repr, values[extreme].tolist()), pa.string()))
    return texts
