"""What stored runs need in order to keep their rows, columns and split: how each earlier reader differs from today's.

The code that reads and splits holds today's rules. Where an earlier reader lacked one, it asks a `Reader`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError

LATEST = 3
UNICODE = ("utf_8", "utf_16", "utf_32")
WESTERN = (*UNICODE, "cp1252")


class Reader(NamedTuple):
    """Which rules apply. The defaults are today's."""

    version: int = LATEST
    # Since the second reader
    all_markers: bool = True  # of missing cells, as SAS and databases write them; and any at all among sites
    merges_whole_numbers: bool = True  # 7 and 7.0
    classes_as_typed: bool = True
    finds_identifiers: bool = True  # and codes, and columns of train and test
    finds_wild_cells: bool = True
    # Since the third
    encodings: tuple[str, ...] = UNICODE
    whole_sources: bool = True  # all files and partitions of a folder, merged cells, and whole numbers beside gaps
    each_file_settles: bool = True  # its decimal mark and order of dates
    names_in_context: bool = True  # NA among codes, case that matters, and True beside 1
    classes_by_value: bool = True
    finds_row_numbers: bool = True
    finds_compact_dates: bool = True
    date_settings: Mapping[str, Any] = {}  # in place of the zone and the century that a column shows
    finds_real_extremes: bool = True
    precision: type = np.float64  # in which fingerprints and scaling tell numbers apart
    finds_copies: bool = True
    splits_all_domains_as_one: bool = True  # with one cut-off in time, and folds that are even in each class
    quotas: Callable[[np.ndarray, float, np.ndarray], np.ndarray] | None = None  # in place of the split's own


def _quotas_within_domains(sizes: np.ndarray, fraction: float, ties: np.ndarray) -> np.ndarray:
    """Round `fraction * sizes` (domains x strata) by largest remainder, leaving one sample of each behind."""
    quotas = np.floor(sizes * fraction + 1e-9).astype(np.int64)
    may_grow = quotas + 1 < sizes
    order = np.lexsort((ties, np.round(quotas - sizes * fraction, 9), ~may_grow))
    short = (sizes.sum(axis=1) * fraction + 0.5).astype(np.int64) - quotas.sum(axis=1)
    return quotas + (may_grow & (order.argsort(axis=1) < short[:, None]))


TODAY = Reader()
_FIRST = Reader(
    1,
    **{name: False for name, default in Reader._field_defaults.items() if default is True},
    encodings=WESTERN,
    date_settings={"zone": "UTC", "latest": None},
    precision=np.float32,
    quotas=_quotas_within_domains,
)
_SECOND = _FIRST._replace(
    version=2,
    all_markers=True,
    merges_whole_numbers=True,
    classes_as_typed=True,
    finds_identifiers=True,
    finds_wild_cells=True,
)


def reader_numbered(version: int) -> Reader:
    """The reader that the option `reader` names."""
    if version not in range(1, LATEST + 1):
        raise DataError(f"`reader` is {version}. Give 1 to {LATEST}, or upgrade cross-learning.")
    return (_FIRST, _SECOND, TODAY)[version - 1]


def version_in(spec: Mapping[str, Any]) -> int:
    """The reader of a model's training data."""
    return (spec.get("reading") or {}).get("version", 1)
