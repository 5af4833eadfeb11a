"""A network per domain, kept close to a central one: everything between one pooled model and one model each."""

import importlib
from typing import TYPE_CHECKING, Any

from cross_learning.errors import TrainingError, UsageError

if TYPE_CHECKING:
    from cross_learning.core import Epoch, Method, Metric, Step, SummedMetric, Target, TaskNetworks
    from cross_learning.estimators import CrossLearningClassifier, CrossLearningRegressor
    from cross_learning.loading import load
    from cross_learning.structured.module import LowRankStructuredPrediction
    from cross_learning.training import (
        Agnostic,
        Consensus,
        CrossLearning,
        FineTuning,
        FunctionalCrossLearning,
        ParametricCrossLearning,
        RunCheckpoints,
        SharedTrunk,
    )

__all__ = [
    "Agnostic",
    "Consensus",
    "CrossLearning",
    "CrossLearningClassifier",
    "CrossLearningRegressor",
    "Epoch",
    "FineTuning",
    "FunctionalCrossLearning",
    "LowRankStructuredPrediction",
    "Method",
    "Metric",
    "ParametricCrossLearning",
    "RunCheckpoints",
    "SharedTrunk",
    "Step",
    "SummedMetric",
    "Target",
    "TaskNetworks",
    "TrainingError",
    "UsageError",
    "load",
]
_HOMES = {"CrossLearningClassifier": "estimators", "CrossLearningRegressor": "estimators", "load": "loading"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `cross-learning --help` does not wait for torch."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    for package in ("core", "training", "structured.module") if name in __all__ else ():
        if hasattr(module := importlib.import_module(f"{__name__}.{package}"), name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
