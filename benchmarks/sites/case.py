"""The rows that every method gets, and the measure of its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from benchmarks.sites.files import write

Predictor = Callable[[pd.DataFrame], np.ndarray]
"""From rows to standardised values, or to one column of probabilities per class."""


@dataclass(frozen=True)
class Case:
    """`rows` has the columns `task`, the features, `target` and `split`. Regression has no `classes`."""

    rows: pd.DataFrame
    classes: tuple[str, ...] = ()
    mean: float = 0.0
    scale: float = 1.0

    @classmethod
    def of(cls, rows: pd.DataFrame, classification: bool) -> Self:
        if classification:
            return cls(rows, tuple(sorted(rows["target"].unique())))
        targets = rows["target"][rows["split"] == "train"]
        return cls(rows, mean=float(targets.mean()), scale=float(targets.std(ddof=0)))

    def side(self, split: str) -> pd.DataFrame:
        return self.rows[self.rows["split"] == split]

    def labels(self, rows: pd.DataFrame) -> np.ndarray:
        """Class numbers, or standardised values."""
        if self.classes:
            return pd.Index(self.classes).get_indexer(rows["target"])
        return (rows["target"].to_numpy() - self.mean) / self.scale

    def losses(self, rows: pd.DataFrame, predictions: np.ndarray) -> np.ndarray:
        if self.classes:
            return -np.log(predictions[np.arange(len(rows)), self.labels(rows)].clip(1e-7))
        return (predictions - self.labels(rows)) ** 2

    def score(self, val: np.ndarray, test: np.ndarray) -> dict[str, Any]:
        """The part of a result that follows from the predictions for the validation and the test rows."""
        rows = self.side("test")
        losses = self.losses(rows, test)
        return {
            "validation": float(self.losses(self.side("val"), val).mean()),
            "test": float(losses.mean()),
            "test_rows": rows.index.tolist(),
            "test_losses": losses.tolist(),
        }


def keep(rows: pd.DataFrame, path: Path) -> None:
    """Write a case once. Later runs must arrive at the same rows, or their results would not be comparable."""
    text = rows.to_csv(index=False, lineterminator="\n")
    if not path.exists():
        write(path, text)
    elif path.read_text(encoding="utf-8") != text:
        raise ValueError(f"{path} holds other rows than this data and this code give. Use a new WORK folder.")
