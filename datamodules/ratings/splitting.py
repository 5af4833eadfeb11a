"""Pick, order and halve each user's ratings.

Ratings are sparse matrices of users by items. A stored 0 is a rating, so nothing here may do arithmetic on them.
"""

import hashlib

import numpy as np
from scipy.sparse import csr_array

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
