"""scikit-learn's interface to the same module, data and preset that the command uses for a table."""

from cross_learning.estimators.classifier import CrossLearningClassifier
from cross_learning.estimators.regressor import CrossLearningRegressor

__all__ = ["CrossLearningClassifier", "CrossLearningRegressor"]
