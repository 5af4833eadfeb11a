"""Low-rank structured prediction in plain torch.

Each output is encoded as a vector, its *code*. The codes are regressed on the inputs under a trace-norm penalty, and a
predicted code is decoded to the output with the least expected loss. As in the paper, a *task* here is one part of
that regression, such as one item's score. It is not a domain.
"""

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
