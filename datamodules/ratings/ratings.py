"""What every ratings file is read into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from datamodules.tables.spellings import match_known


@dataclass
class Ratings:
    """User `rows[k]` gave item `columns[k]` the rating `values[k]`.

    Where a file names no users, they are `numbered` by row from 1. Where it has no ratings, as with `clicks`, every
    value is 1. `read_times` gives each rating's time, and is called only where needed, since dates can be wrong.
    """

    path: Path
    users: list[str]
    items: list[str]
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    numbered: bool = False
    titles: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    clicks: bool = False
    read_times: Callable[[], np.ndarray] | None = None

    def spelt_as(self, items: Sequence[str]) -> list[str]:
        """The file's items, with an id such as 9.0 spelt as it is among the given ones."""
        renamed = match_known(self.items, items)
        return [renamed.get(item, item) for item in self.items]

    def sparse(self, users: np.ndarray, items: Sequence[str], values: np.ndarray | None = None) -> csr_array:
        """Some users' ratings of the named items, or in their places other `values`, such as their times."""
        place = {item: column for column, item in enumerate(items)}
        columns = np.array([place.get(item, -1) for item in self.spelt_as(items)])[self.columns]
        row_of = np.full(len(self.users), -1)
        row_of[users] = np.arange(len(users))
        rows = row_of[self.rows]
        wanted = np.flatnonzero((rows >= 0) & (columns >= 0))
        # Two spellings may name one of the items. Then the later one counts.
        cells, last = np.unique((rows[wanted] * len(items) + columns[wanted])[::-1], return_index=True)
        offsets = np.searchsorted(cells, np.arange(len(users) + 1) * len(items))
        kept = (self.values if values is None else values)[wanted[::-1][last]]
        return csr_array((kept.astype(float), cells % len(items), offsets), shape=(len(users), len(items)))
