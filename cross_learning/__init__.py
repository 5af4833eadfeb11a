"""A network per domain, kept close to a central one: everything between one pooled model and one model each."""

from cross_learning.errors import TrainingError, UsageError
from cross_learning.modules.baselines import Agnostic, Consensus, FineTuning, SharedTrunk
from cross_learning.modules.functional import FunctionalCrossLearning
from cross_learning.modules.low_rank import LowRankStructuredPrediction
from cross_learning.modules.parametric import ParametricCrossLearning
from cross_learning.modules.stored import load
from cross_learning.saving import RunCheckpoints

__all__ = [
    "Agnostic",
    "Consensus",
    "FineTuning",
    "FunctionalCrossLearning",
    "LowRankStructuredPrediction",
    "ParametricCrossLearning",
    "RunCheckpoints",
    "SharedTrunk",
    "TrainingError",
    "UsageError",
    "load",
]
