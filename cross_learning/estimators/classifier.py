"""The estimator for classes."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from cross_learning.errors import require
from cross_learning.estimators import labels
from cross_learning.estimators.base import TableEstimator
from datamodules import TableDataModule
from datamodules.errors import some


class CrossLearningClassifier(ClassifierMixin, TableEstimator):
    __doc__ = f"{TableEstimator.__doc__}    classes_: The labels, sorted, in the type that `fit` got them.\n"
    _task = "classification"

    def _read(self, frame: pd.DataFrame, y: np.ndarray, options: dict[str, Any]) -> tuple[TableDataModule, Any]:
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        require(len(classes) > 1, f"y has only one class, {some(list(classes))}. Give rows of two or more.")
        for numbered in (False, True):
            names = labels.names_for(classes, numbered)
            data = TableDataModule(frame.assign(**{options["target"]: np.array(names, object)[indices]}), **options)
            if (places := labels.places_among(data.spec["classes"], names)) is not None:
                break
        require(places, "A class of y is only in rows that have no `domain`. Name their site, or leave them out.")
        assert places is not None
        own = data.spec["classes"]
        data.adopt({**data.spec, "classes": [own[place] for place in np.argsort(places)]})  # the order of `classes_`
        return data, lambda spec: labels.to_stored(classes[[places[own.index(name)] for name in spec["classes"]]])

    def _take(self, checkpoint: dict[str, Any], unstored: dict[str, Any], module: Any = None) -> None:
        super()._take(checkpoint, unstored, module)
        self._labels = labels.from_stored(self._about["labels"], self.module_.spec.classes)  # in the model's order
        self.classes_ = np.sort(self._labels)

    def _as_cells(self, y: np.ndarray) -> np.ndarray:
        places = pd.Index(self._labels).get_indexer(pd.Index(y))
        require(
            (places >= 0).all(),
            f"The model has no class {some(list(pd.unique(y[places < 0])))}; it has {some(list(self.classes_))}. "
            "Correct the label or its type, or fit a new model.",
        )
        return np.array(self.module_.spec.classes, dtype=object)[places]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each row's probabilities, in the order of `classes_`."""
        columns = self._columns(X)
        names = [f"probability/{self.module_.spec.classes[place]}" for place in np.argsort(self._labels)]
        require(set(names) <= set(columns), "This model's `target` decodes no probability for each class. Use predict.")
        return np.column_stack([columns[name] for name in names])

    def predict(self, X: Any) -> np.ndarray:
        """Each row's label, from its site's network or for an unknown site from the central one."""
        names = next(iter(self._columns(X).values()))
        places = pd.Index(self.module_.spec.classes).get_indexer(names)
        require((places >= 0).all(), "The first column that this model's `target` decodes is no class. Make it one.")
        return self._labels[places]
