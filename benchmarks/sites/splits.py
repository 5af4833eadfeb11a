"""Which rows train, validate and test."""

import numpy as np
import pandas as pd

from benchmarks.sites.sets import Source

MAX_ROWS = 4000


def positions(source: Source, rows: pd.DataFrame, rng: np.random.Generator) -> pd.Series:
    """Each row's place between 0 and 1 in its site, or in its site's class: by time if there is one, else by lot.

    Places are evenly spaced from a random start. Cutting them at a share therefore rounds at random, and even sites of
    two rows give each side its share on average.
    """
    strata = rows.groupby(["task", "target"] if source.classification else "task").ngroup()
    order = pd.Series(rng.permutation(len(rows)), rows.index) if source.time is None else source.time.loc[rows.index]
    rank = order.groupby(strata).rank(method="dense")
    start = rng.random(strata.max() + 1)[strata]
    return (rank - 1 + start) / rank.groupby(strata).transform("max")


def assign(rows: pd.DataFrame, places: pd.Series, train: float, val: float) -> pd.DataFrame:
    """Add the column `split`. The first row of every site trains."""
    places = places.loc[rows.index]
    trains = (places < train) | (places == places.groupby(rows["task"]).transform("min"))
    return rows.assign(split=np.select([trains, places < train + val], ["train", "val"], "test"))


def cut(source: Source, rows: pd.DataFrame, rng: np.random.Generator, limit: int) -> pd.DataFrame:
    if len(rows) <= limit:
        return rows
    if source.whole_sites:
        sizes = rows.groupby("task").size()
        total = sizes.iloc[rng.permutation(len(sizes))].cumsum()
        return rows[rows["task"].isin(total.index[total <= limit])]
    return rows.iloc[np.sort(rng.choice(len(rows), limit, replace=False))]


def cut_and_split(source: Source, rows: pd.DataFrame, rng: np.random.Generator, limit: int = MAX_ROWS) -> pd.DataFrame:
    """At most `limit` rows, 64/16/20 per site. Where time counts, the borders are drawn before the cut."""
    kept = cut(source, rows, rng, limit)
    return assign(kept, positions(source, kept if source.time is None else rows, rng), 0.64, 0.16)
