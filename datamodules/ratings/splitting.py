"""Split each user's ratings: into random halves, or into the earliest, the next and the latest.

Ratings are sparse matrices of users by items. A stored 0 is a rating, so nothing here may do arithmetic on them.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from datamodules.ratings.ratings import Ratings
from datamodules.samples import STAGES

DRAWS = 2**22  # random numbers held at a time


def fingerprint(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "big", signed=True)


def rows_of(ratings: csr_array) -> np.ndarray:
    return np.repeat(np.arange(ratings.shape[0]), np.diff(ratings.indptr))


def select(ratings: csr_array, kept: np.ndarray) -> csr_array:
    """The ratings that a mask over the stored ones keeps."""
    offsets = np.r_[0, kept.cumsum()][ratings.indptr]
    return csr_array((ratings.data[kept], ratings.indices[kept], offsets), shape=ratings.shape)


def dense(ratings: csr_array) -> np.ndarray:
    """With NaN where there is no rating."""
    matrix = np.full(ratings.shape, np.nan)
    matrix[rows_of(ratings), ratings.indices] = ratings.data
    return matrix


def halve(ratings: csr_array, random: np.random.Generator) -> tuple[csr_array, csr_array]:
    """Split each row's ratings at random between two matrices. With an odd number, the second gets one more."""
    (height, width), rows = ratings.shape, rows_of(ratings)
    keys, step = np.empty(ratings.nnz), max(1, DRAWS // width)
    # A number is drawn for unrated cells too, a few rows at a time, because the halves of stored runs depend on it.
    for start in range(0, height, step):
        stop = min(start + step, height)
        part = slice(ratings.indptr[start], ratings.indptr[stop])
        keys[part] = random.random((stop - start, width))[rows[part] - start, ratings.indices[part]]
    first = places_in_rows(ratings, keys) < np.diff(ratings.indptr)[rows] // 2
    return select(ratings, first), select(ratings, ~first)


def places_in_rows(ratings: csr_array, *keys: np.ndarray) -> np.ndarray:
    """Each rating's place within its row, counted from 0, by the first key and then by the next."""
    rows, places = rows_of(ratings), np.empty(ratings.nnz, dtype=np.int64)
    places[np.lexsort((*reversed(keys), rows))] = np.arange(ratings.nnz) - ratings.indptr[rows]
    return places


class Histories:
    """The split within each user: the earliest items train, the next validate, and the latest test.

    Equal times, and all items of a file without times, are in an order that the seed and the names decide.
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
