"""The estimator for a number."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin

from cross_learning.core.intervals import NO_INTERVALS
from cross_learning.errors import UsageError, require
from cross_learning.estimators.base import TableEstimator
from datamodules import TableDataModule


class CrossLearningRegressor(RegressorMixin, TableEstimator):
    __doc__ = TableEstimator.__doc__
    _task = "regression"

    def _as_cells(self, y: np.ndarray) -> np.ndarray:
        try:
            values = y if y.dtype.kind in "iuf" else y.astype(str if y.dtype.kind in "cmM" else object).astype(float)
        except (TypeError, ValueError) as error:
            raise UsageError(f"y holds no numbers ({error}). For classes use CrossLearningClassifier.") from error
        require(np.isfinite(values).all(), "y contains NaN or infinity. Leave those rows out.")
        return values

    def _read(self, frame: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> tuple[TableDataModule, Any]:
        return TableDataModule(frame.assign(**{options["target"]: self._as_cells(y)}), **options), lambda spec: None

    def predict(self, X: Any) -> np.ndarray:
        """Each row's value, from its site's network or for an unknown site from the central one."""
        return next(iter(self._columns(X).values()))

    def predict_interval(self, X: Any) -> np.ndarray:
        """The lower and upper ends of each row's 90% interval, as (rows, 2)."""
        columns = self._columns(X)
        require("lower" in columns and columns["lower"].dtype != object, NO_INTERVALS)
        return np.column_stack([columns["lower"], columns["upper"]])
