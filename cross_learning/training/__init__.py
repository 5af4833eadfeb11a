"""The LightningModule, its ready-made forms, and its checkpoints."""

from cross_learning.training.callbacks import RunCheckpoints
from cross_learning.training.checkpoints import load
from cross_learning.training.named import (
    Agnostic,
    Consensus,
    CrossLearning,
    FineTuning,
    FunctionalCrossLearning,
    ParametricCrossLearning,
    SharedTrunk,
)

__all__ = [
    "Agnostic",
    "Consensus",
    "CrossLearning",
    "FineTuning",
    "FunctionalCrossLearning",
    "ParametricCrossLearning",
    "RunCheckpoints",
    "SharedTrunk",
    "load",
]
