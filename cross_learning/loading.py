"""Open a checkpoint as what saved it."""

from pathlib import Path
from typing import Any

from cross_learning.training.checkpoints import ESTIMATOR, KEY, module_of, read_checkpoint


def load(path: str | Path, **options: Any) -> Any:
    """Load a run's checkpoint as its LightningModule, on the CPU and in eval mode, and a saved estimator as itself.

    `options` replace the module's stored ones.
    """
    checkpoint = read_checkpoint(path)
    if ESTIMATOR not in checkpoint[KEY]:
        return module_of(checkpoint, **options)
    from cross_learning.estimators import (
        CrossLearningClassifier,
        CrossLearningRegressor,
    )  # scikit-learn is slow to import

    kind = CrossLearningClassifier if checkpoint[KEY]["spec"]["classes"] else CrossLearningRegressor
    return kind.load(path, **options)
