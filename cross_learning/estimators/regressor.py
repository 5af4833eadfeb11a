"""The estimator for a number."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.base import RegressorMixin

from cross_learning.core.intervals import NO_INTERVALS
from cross_learning.core.predictor import ends_at
from cross_learning.errors import UsageError, require
from cross_learning.estimators.base import TableEstimator
from cross_learning.estimators.frames import heading_of
from datamodules import TableDataModule

_OWN_ARGUMENTS = """
        family: numbers, or counts: whole numbers from 0 up, whose mean is predicted.
        exposure: For counts, the column of X that their mean is proportional to, such as the time at risk.

    Attributes:"""


class CrossLearningRegressor(RegressorMixin, TableEstimator):
    __doc__ = f"{TableEstimator.__doc__}".replace("\n\n    Attributes:", _OWN_ARGUMENTS)
    _task = "regression"

    def __init__(
        self,
        domain: str | int | Sequence[str | int] | None = None,
        *,
        family: Literal["numbers", "counts"] = "numbers",
        exposure: str | int | None = None,
        epsilon: float | str | Mapping[str, float] = "auto",
        val_fraction: float | None = None,
        max_epochs: int | None = None,
        model_options: Mapping[str, Any] | None = None,
        data_options: Mapping[str, Any] | None = None,
        trainer_options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = True,
    ) -> None:
        super().__init__(domain, epsilon=epsilon, val_fraction=val_fraction, max_epochs=max_epochs, verbose=verbose)
        self.model_options, self.data_options, self.trainer_options = model_options, data_options, trainer_options
        self.family, self.exposure, self.random_state = family, exposure, random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"family": "numbers", "exposure": None} | state)  # which release 0.1.0 did not pickle

    def _target_options(self, headings: list[str]) -> dict[str, Any]:
        require(self.family in ("numbers", "counts"), f"`family` is {self.family!r}. Give numbers or counts.")
        exposure = None if self.exposure is None else heading_of(self.exposure, headings, "exposure")
        return {"task": "counts" if self.family == "counts" else self._task, "exposure": exposure}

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

    def predict_interval(self, X: Any, level: float = 0.9) -> np.ndarray:
        """The lower and upper ends of each row's interval, as (rows, 2). It holds a share `level` of new targets."""
        return self.predict_quantiles(X, list(ends_at(level).values()))

    def predict_quantiles(self, X: Any, probabilities: Sequence[float]) -> np.ndarray:
        """The values below which a new target lies with these probabilities, as (rows, probabilities)."""
        wanted = {f"quantile/{i}": float(p) for i, p in enumerate(np.atleast_1d(probabilities))}
        require(wanted, "`probabilities` is empty. Give some, such as [0.1, 0.5, 0.9].")
        columns = self._columns(X, wanted)
        require(all(name in columns and columns[name].dtype != object for name in wanted), NO_INTERVALS)
        return np.column_stack([columns[name] for name in wanted])
