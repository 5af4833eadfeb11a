"""Find the rows that must stay on one side of the split, because scoring one after training on another is no test."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from datamodules.tables.table import Distinct

_BEYOND_CHANCE = 20  # a row is copied if it comes this many times as often as its cells would bring about
_BEYOND_TWINS = 10  # and if the table has this many times the repeats that rows with equal features would
_COMMON_TEXT = 0.1  # a text in a larger share of the rows is a stock phrase


def _kinds(columns: Iterable[np.ndarray]) -> np.ndarray:
    """A number for each row, equal where all its cells are."""
    return pd.factorize(pd.util.hash_pandas_object(pd.DataFrame(dict(enumerate(columns)), copy=False), index=False))[0]


def _counts(column: np.ndarray) -> np.ndarray:
    """For each cell, how many are equal to it."""
    codes = pd.factorize(column, use_na_sentinel=False)[0]
    return np.bincount(codes)[codes]


def _links(kinds: np.ndarray, linked: np.ndarray) -> np.ndarray:
    return np.where(linked, kinds, -1 - np.arange(len(kinds)))


def copied_rows(domains: np.ndarray, features: Sequence[np.ndarray], targets: np.ndarray) -> Iterator[np.ndarray]:
    """Labels that are equal for copies, across sites and within them.

    Coarse columns repeat by chance, and keeping such rows together would bias the scores the other way. Columns that
    depend on each other make that look unlikely, but then many rows also have a twin with another target.
    """
    count, inputs, answers = len(domains), _kinds(features), _kinds(targets.reshape(len(domains), -1).T)
    if _kinds([inputs, answers]).max() + 1 == count:
        return
    chance = sum(np.log(_counts(column) / count) for column in (*features, answers))
    for sites in (np.zeros_like(domains), domains):
        repeats = _counts(kinds := _kinds([sites, inputs, answers]))
        twins, agreement = _counts(_kinds([sites, inputs])) > repeats, (_counts(answers) - repeats).mean() / count
        copied = (repeats > 1) & (repeats > _BEYOND_CHANCE * _counts(sites) * np.exp(chance))
        if copied.any() and (repeats > 1).sum() * (1 - agreement) > _BEYOND_TWINS * twins.sum() * agreement:
            yield _links(kinds, copied)


def equal_texts(columns: Sequence[Distinct]) -> Iterator[np.ndarray]:
    """Labels that are equal for rows with the same texts, whatever their case and spacing."""
    folded = [np.array([" ".join(text.casefold().split()) for text in c.texts], object)[c.codes] for c in columns]
    if folded:
        repeats, written = _counts(kinds := _kinds(folded)), np.any([column != "" for column in folded], axis=0)
        if (linked := written & (repeats > 1) & (repeats <= max(2, _COMMON_TEXT * len(kinds)))).any():
            yield _links(kinds, linked)
