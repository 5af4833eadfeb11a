"""The rows that every method gets, and the measure of its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import kl_div

Predictor = Callable[[pd.DataFrame], np.ndarray]
"""From rows to values, or to one column of probabilities per class."""


@dataclass(frozen=True)
class Case:
    """`rows` has the columns `task`, the features, `target` and `split`. Counts may have an `exposure`."""

    rows: pd.DataFrame
    kind: str = "numbers"

    @cached_property
    def classes(self) -> pd.Index:
        return pd.Index(sorted(self.rows["target"].unique()) if self.kind == "classes" else [])

    def side(self, split: str) -> pd.DataFrame:
        return self.rows[self.rows["split"] == split].drop(columns="split")

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """Class numbers, or values."""
        return self.classes.get_indexer(rows["target"]) if self.kind == "classes" else rows["target"].to_numpy(float)

    def losses(self, rows: pd.DataFrame, predictions: np.ndarray) -> np.ndarray:
        """The log loss, the Poisson deviance or the squared error."""
        labels = self.labels(rows)
        if self.kind == "classes":
            return -np.log(predictions[np.arange(len(rows)), labels].clip(1e-7))
        return 2 * kl_div(labels, predictions.clip(1e-7)) if self.kind == "counts" else (predictions - labels) ** 2

    def score(self, predictions: np.ndarray) -> dict[str, Any]:
        """The part of a result that follows from the predictions for the test rows."""
        losses = self.losses(rows := self.side("test"), predictions)
        return {"test": float(losses.mean()), "test_rows": rows.index.tolist(), "test_losses": losses.tolist()}
