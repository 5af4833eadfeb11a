"""The split within each user: the earliest items train, the next validate, and the latest test."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from datamodules.ratings.ratings import Ratings
from datamodules.ratings.splitting import fingerprint, places_in_rows, rows_of, select
from datamodules.samples import STAGES


class Histories:
    """Equal times, and all items of a file without times, are in an order that the seed and the names decide.

    The held-out shares are rounded up, but every user keeps an item to train on.
    """

    def __init__(
        self, ratings: Ratings, users: np.ndarray, seed: int, val_fraction: float, test_fraction: float
    ) -> None:
        self.users, self._items = users, ratings.items
        self._names = [ratings.users[user] for user in users]
        self._all = ratings.sparse(users, ratings.items)
        self._times = ratings.sparse(users, ratings.items, ratings.read_times()) if ratings.read_times else None
        keys = [self._hashes(f"{seed}:")] if self._times is None else [self._times.data, self._hashes(f"{seed}:")]
        places, counts, rows = places_in_rows(self._all, *keys), np.diff(self._all.indptr), rows_of(self._all)
        val, test = (np.ceil(np.round(fraction * counts, 6)) for fraction in (val_fraction, test_fraction))
        starts = (np.maximum(counts - held_out, 1)[rows] for held_out in (val + test, test))
        self._stages: np.ndarray = np.array([places >= start for start in starts]).sum(0, dtype=np.int8)

    def _hashes(self, salt: str) -> np.ndarray:
        """A hash of each rating's user and item."""
        users, items = (
            np.array([fingerprint(f"{salt}{role}:{name}".encode()) for name in names], dtype=np.int64)
            for role, names in (("user", self._names), ("item", self._items))
        )
        return (users[rows_of(self._all)] | 1) * (items[self._all.indices] | 1)  # wraps around, as a hash should

    def fingerprints(self, stage: str) -> np.ndarray:
        return self._hashes("")[self._stages == STAGES.index(stage)]

    def fitted_columns(self) -> np.ndarray:
        """The item of every rating that is not kept for testing."""
        return self._all.indices[self._stages < STAGES.index("test")]

    def examples(self, stage: str, items: Sequence[str]) -> dict[str, csr_array]:
        """What is `known` before a stage, its `times` if there are any, and the stage's own `held_out` ratings.

        Those have further columns after the given items, so that an item which a model cannot list counts as missed.
        """
        place = {item: column for column, item in enumerate(self._items)}
        columns = np.array([place[item] for item in items])
        others = np.setdiff1d(np.arange(len(self._items)), columns)
        earlier = self._stages < STAGES.index(stage)
        found = {
            "known": select(self._all, earlier)[:, columns],
            "held_out": select(self._all, self._stages == STAGES.index(stage))[:, np.r_[columns, others]],
        }
        return found if self._times is None else found | {"times": select(self._times, earlier)[:, columns]}
