"""Rows as the peers take them. Levels, means and spreads come from the training rows alone."""

import numpy as np
import pandas as pd


def feature_names(rows: pd.DataFrame) -> tuple[list[str], list[str]]:
    """The columns of numbers, and those of categories."""
    names = [name for name in rows.columns if name not in ("task", "target", "split")]
    numeric = [name for name in names if pd.api.types.is_numeric_dtype(rows[name])]
    return numeric, [name for name in names if name not in numeric]


class Encoding:
    """The numbers, then the categories, then the site.

    Args:
        one_hot: Standardise, fill gaps with the mean, and give each level of a category a column. Otherwise numbers
            and gaps stay as they are, and a category is one column of codes.
        site: End with a column of the site's code.
    """

    def __init__(self, train: pd.DataFrame, one_hot: bool, site: bool = True) -> None:
        self._numeric, categories = feature_names(train)
        self._levels = {name: pd.Index(sorted(train[name].dropna().unique())) for name in [*categories, "task"]}
        self._spread_out = categories if one_hot else []
        self._coded = ([] if one_hot else categories) + ["task"] * site
        self._one_hot = one_hot
        self._mean, self._scale = train[self._numeric].mean(), train[self._numeric].std(ddof=0).replace(0, 1)
        first = len(self._numeric) + sum(len(self._levels[name]) for name in self._spread_out)
        self.categorical = list(range(first, first + len(self._coded)))
        self.sites = len(self._levels["task"])

    def codes(self, rows: pd.DataFrame, name: str) -> np.ndarray:
        """A level that training did not show is -1."""
        return self._levels[name].get_indexer(rows[name])

    def __call__(self, rows: pd.DataFrame) -> np.ndarray:
        numbers = rows[self._numeric]
        if self._one_hot:
            numbers = ((numbers - self._mean) / self._scale).fillna(0)
        flags = [self.codes(rows, name)[:, None] == np.arange(len(self._levels[name])) for name in self._spread_out]
        codes = [self.codes(rows, name) for name in self._coded]
        return np.column_stack([numbers.to_numpy(float), *flags, *(np.where(c < 0, np.nan, c) for c in codes)])
