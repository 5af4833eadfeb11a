"""What every ratings file is read into."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from datamodules.tables.spellings import match_known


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
    notes: list[str] = field(default_factory=list)

    def spelt_as(self, items: Sequence[str]) -> list[str]:
        """The file's items, with an id such as 9.0 spelt as it is among the given ones."""
        renamed = match_known(self.items, items)
        return [renamed.get(item, item) for item in self.items]

    def matrix(self, users: np.ndarray, items: Sequence[str]) -> np.ndarray:
        """Some users' ratings of the named items, NaN where there is none."""
        place = {item: column for column, item in enumerate(items)}
        columns = np.array([place.get(item, -1) for item in self.spelt_as(items)])[self.columns]
        row_of = np.full(len(self.users), -1)
        row_of[users] = np.arange(len(users))
        rows = row_of[self.rows]
        wanted = (rows >= 0) & (columns >= 0)
        matrix = np.full((len(users), len(items)), np.nan)
        matrix[rows[wanted], columns[wanted]] = self.values[wanted]
        return matrix
