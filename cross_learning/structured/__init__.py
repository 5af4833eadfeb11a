"""Low-rank structured prediction in plain torch: regress codes of the outputs under a trace norm, then decode."""

from cross_learning.structured.estimators import RidgeEstimator, TraceNormEstimator
from cross_learning.structured.losses import CandidateLoss, F1Loss, HammingLoss, ZeroOneLoss
from cross_learning.structured.path import RankTooSmallWarning
from cross_learning.structured.ranking import PairwiseLoss, RatingFeatures
from cross_learning.structured.weights import fit_weights

__all__ = [
    "CandidateLoss",
    "F1Loss",
    "HammingLoss",
    "PairwiseLoss",
    "RankTooSmallWarning",
    "RatingFeatures",
    "RidgeEstimator",
    "TraceNormEstimator",
    "ZeroOneLoss",
    "fit_weights",
]
