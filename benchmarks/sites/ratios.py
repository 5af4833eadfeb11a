"""Ratios of test errors, with intervals from a paired bootstrap over test rows."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.sites.files import Result

DRAWS = 2000


@dataclass(frozen=True)
class Ratio:
    value: float
    draws: np.ndarray

    @property
    def interval(self) -> tuple[float, float]:
        """Of 95%."""
        low, high = np.quantile(self.draws, [0.025, 0.975])
        return float(low), float(high)

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.3f} [{low:.3f}, {high:.3f}]"


def ratio(name: str, pairs: Sequence[tuple[Result, Result]]) -> Ratio | None:
    """The first results' mean test error over the seconds', on one set, with one pair per split.

    Splits overlap, so a draw resamples the set's distinct test rows once, and a row has the same weight in every split
    that tests it. The interval covers the luck of the test rows, taken as independent, and not that of training.
    """
    if not pairs:
        return None
    if any(first["test_rows"] != second["test_rows"] for first, second in pairs):
        raise ValueError(f"Two methods were tested on different rows of {name}.")
    rows = np.unique(np.concatenate([first["test_rows"] for first, _ in pairs]))
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    weights = np.vstack([np.ones(len(rows)), rng.exponential(size=(DRAWS, len(rows)))])  # the Bayesian bootstrap
    errors = np.zeros((len(weights), 2))
    for first, second in pairs:
        own = weights[:, np.searchsorted(rows, first["test_rows"])]
        errors += own @ np.column_stack([first["test_losses"], second["test_losses"]]) / own.sum(1, keepdims=True)
    ratios = errors[:, 0] / errors[:, 1]
    return Ratio(float(ratios[0]), ratios[1:])


def geometric_mean(ratios: Iterable[Ratio | None]) -> Ratio | None:
    """Over the sets that have a ratio."""
    if not (present := [entry for entry in ratios if entry]):
        return None
    value = np.exp(np.mean([np.log(entry.value) for entry in present]))
    return Ratio(float(value), np.exp(np.mean([np.log(entry.draws) for entry in present], axis=0)))
