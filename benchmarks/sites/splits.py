"""Which rows are kept, and which of them test."""

import numpy as np
import pandas as pd

from benchmarks.sites.sets import Source

MOST_ROWS, ENOUGH_SITES, TRAINING_SHARE = 5000, 250, 0.8


def positions(source: Source, rows: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """Each row's place between 0 and 1 in its site, or in its site's class: by time if there is one, else by lot.

    Places are evenly spaced from a random start. Cutting them at a share therefore rounds at random, and even sites of
    one row give each side its share on average.
    """
    strata = rows.groupby(["task", "target"] if source.kind == "classes" else "task").ngroup()
    order = pd.Series(rng.permutation(len(rows)), rows.index) if source.time is None else source.time.loc[rows.index]
    rank = order.groupby(strata).rank(method="dense")
    start = rng.random(strata.max() + 1)[strata]
    return (rank - 1 + start) / rank.groupby(strata).transform("max")


def cut(rows: pd.DataFrame, rng: np.random.Generator, limit: int = MOST_ROWS) -> pd.DataFrame:
    """Draw 250 sites, or as many more as it takes to reach `limit` rows, and then that many of their rows."""
    if len(rows) <= limit:
        return rows
    sizes = rows.groupby("task").size()
    total = sizes.iloc[rng.permutation(len(sizes))].cumsum()
    rows = rows[rows["task"].isin(total.index[: max(ENOUGH_SITES, (total < limit).sum() + 1)])]
    return rows.iloc[np.sort(rng.choice(len(rows), limit, replace=False))]


def cut_and_split(source: Source, rng: np.random.Generator, limit: int = MOST_ROWS) -> pd.DataFrame:
    """At most `limit` rows, with the column `split`. A fifth of each site tests."""
    kept = cut(source.rows, rng, limit)
    places = positions(source, kept if source.time is None else source.rows, rng).loc[kept.index]
    sides = np.where(places < TRAINING_SHARE, "train", "test")
    sides[np.flatnonzero(sides == "train")[int(TRAINING_SHARE * limit) :]] = "test"  # what rounding gave too many
    return kept.assign(split=sides)
