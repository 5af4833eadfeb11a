"""Ranking items from ratings: the pairwise loss, its codes and decoders, and features made of a user's ratings."""

from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from cross_learning.structured.arrays import as_matrix, as_numpy, check_choice, require_memory
from cross_learning.structured.feedback_arc_set import best_order
from cross_learning.structured.losses import StructuredLoss, Surrogate
from cross_learning.structured.outputs import Codes, PartialCodes, codes_of

Tasks = Literal["items", "pairs"]
Decoder = Literal["feedback_arc_set", "row_sums"]

# An item's mean is shrunk toward the average as if it had this many more ratings there, so that one rating counts less.
PRIOR_RATINGS = 5.0


class PairwiseLoss(StructuredLoss):
    """The rating gaps of the wrongly ordered pairs, as a share of all of a user's gaps. Chance is 0.5.

    `y` is n x items of ratings, NaN where there is none. A prediction lists all item indices, best first.

    Args:
        tasks: With "pairs", each pair of items is a task whose target is the rating difference, as in the paper.
            With "items", a pair's prediction is the difference of two item scores. That has m outputs in place of
            m (m - 1) / 2, and its preferences have no cycles, so that sorting decodes them exactly.
        decoder: How pairs become an order: by a minimum "feedback_arc_set", or by sorting their "row_sums".
        popularity: A score for each item. Only departures from it are regressed, so a strong penalty falls back on
            its order. By default it is estimated from `y`.
    """

    def __init__(self, tasks: Tasks = "items", decoder: Decoder = "feedback_arc_set", popularity: Any = None) -> None:
        check_choice("tasks", tasks, Tasks)
        check_choice("decoder", decoder, Decoder)
        self.tasks, self.decoder, self.popularity = tasks, decoder, popularity

    def __repr__(self) -> str:
        return f"PairwiseLoss(tasks={self.tasks!r}, decoder={self.decoder!r})"

    def check(self, y: Any) -> np.ndarray:
        return as_numpy(as_matrix(y, "y", missing=True))

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        ratings = torch.as_tensor(y, device=device)
        _require_gap(ratings, "y")
        if self.popularity is None:
            effects = item_effects(ratings)
        else:
            effects = as_matrix(as_numpy(self.popularity).reshape(1, -1), "popularity", device)[0]
            if len(effects) != ratings.shape[1]:
                raise ValueError(f"`popularity` has {len(effects)} scores: give {ratings.shape[1]}, one for each item")
        if self.tasks == "items":
            return Surrogate(codes_of(ratings - effects, contrasts=True), effects)
        first, second = torch.triu_indices(len(effects), len(effects), 1, device=device)
        return Surrogate(_pair_codes(ratings - effects, first, second), effects[first] - effects[second])

    def decode(self, scores: Tensor) -> np.ndarray:
        if self.tasks == "items":
            return as_numpy(scores.argsort(dim=1, descending=True, stable=True))
        size = round((1 + (1 + 8 * scores.shape[1]) ** 0.5) / 2)
        first, second = torch.triu_indices(size, size, 1, device=scores.device)
        if self.decoder == "row_sums":
            sums = scores.new_zeros(len(scores), size).index_add_(1, first, scores)
            return as_numpy(sums.index_add_(1, second, -scores).argsort(dim=1, descending=True, stable=True))
        margins = scores.new_zeros(len(scores), size, size)
        margins[:, first, second], margins[:, second, first] = scores, -scores
        return as_numpy(best_order(margins))

    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        ratings, order = as_matrix(y, "y", missing=True), torch.as_tensor(as_numpy(predicted).copy())
        if order.shape != ratings.shape or (order.sort(1).values != torch.arange(ratings.shape[1])).any():
            raise ValueError(f"Each prediction must list the indices of all {ratings.shape[1]} items, best first")
        achieved = _signed_gaps(ratings.gather(1, order.long()))
        possible = _signed_gaps(ratings.sort(dim=1, descending=True).values)
        return as_numpy(torch.where(has_gap(ratings), (1 - achieved / possible) / 2, torch.nan))


class RatingFeatures(TransformerMixin, BaseEstimator):
    """Turns the ratings a user has given (n x m, NaN where there is none) into 2 m + 3 inputs for an estimator.

    They are how far each rating departs from what the item's popularity and the user's generosity predict, which
    items were rated, and three traits: generosity, the size of those departures, and whether they agree with
    popularity. Multiplying or shifting all ratings changes none of them.

    Attributes:
        popularity_: The rating that an average user gives each item.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        ratings = as_matrix(X, "X", missing=True)
        _require_gap(ratings, "X")
        effects = item_effects(ratings)
        level = (ratings - effects).nanmean()
        self.popularity_ = as_numpy(level + effects)
        self.scale_ = float((ratings - effects - level).square().nanmean().sqrt()) or 1.0
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        ratings = as_matrix(X, "X", missing=True)
        if ratings.shape[1] != len(self.popularity_):
            raise ValueError(f"X has {ratings.shape[1]} columns: give {len(self.popularity_)}, one for each item")
        expected, rated = ratings.new_tensor(self.popularity_), ~ratings.isnan()
        count = rated.sum(1, keepdim=True).to(ratings)
        departures = (ratings - expected).nan_to_num() / self.scale_
        # The small constants are pseudo-counts, which keep a user with few ratings near the average.
        generosity = departures.sum(1, keepdim=True) / (count + 1)
        departures = (departures - generosity) * rated
        spread = ((departures.square().sum(1, keepdim=True) + 2) / (count + 2)).sqrt()
        popularity = (expected - expected.mean()) / (float(expected.std()) or 1.0)
        popularity = popularity - (popularity * rated).sum(1, keepdim=True) / count.clamp(min=1)
        damping = (count + 3).rsqrt()
        conformity = (departures * popularity).sum(1, keepdim=True) * damping
        traits = torch.cat([generosity, spread, conformity], dim=1)
        return as_numpy(torch.cat([departures * damping, 0.5 * damping * rated, 0.3 * traits], dim=1))


def item_effects(ratings: Tensor) -> Tensor:
    """Each item's popularity: its mean rating, once the generosity of the users who rated it is taken out."""
    rated = (~ratings.isnan()).to(ratings)
    filled, per_user = ratings.nan_to_num(), rated.sum(1).clamp(min=1)
    counts = rated.sum(0) + PRIOR_RATINGS
    user_sums, item_sums = filled.sum(1), filled.sum(0)
    effects = torch.zeros_like(counts)
    for _ in range(30):
        generosity = (user_sums - rated @ effects) / per_user
        effects = (item_sums - generosity @ rated) / counts
        effects -= effects.mean()
    return effects


def has_gap(ratings: Tensor) -> Tensor:
    """Whether each row holds two different ratings, and so can be ordered wrongly."""
    return ratings.nan_to_num(-torch.inf).amax(1) > ratings.nan_to_num(torch.inf).amin(1)


def _require_gap(ratings: Tensor, name: str) -> None:
    if not has_gap(ratings).any():
        raise ValueError(f"No row of {name} holds two different ratings, so there is no order to learn: add ratings")


def _signed_gaps(ratings: Tensor) -> Tensor:
    """The sum of r_i - r_j over all rated i before j: each rating counts for those after it, against those before."""
    rated = ~ratings.isnan()
    weights = rated.sum(1, keepdim=True) + 1 - 2 * rated.cumsum(1)
    return ((ratings - ratings.nanmean(1, keepdim=True)) * weights).nansum(1)


def _pair_codes(ratings: Tensor, first: Tensor, second: Tensor) -> Codes:
    rated = ~ratings.isnan()
    counts = rated.sum(1)
    entries = int((counts * (counts - 1) // 2).sum())
    what = f"One task for each of {len(first):,} item pairs, with {entries:,} rating differences,"
    require_memory(12 * entries + 400 * len(first), ratings.device, what, "use tasks='items', or keep fewer items")
    if rated.all():
        return Codes(ratings[:, first] - ratings[:, second])
    found, offset = [], 0
    for chunk in rated.split(max(1, 2**24 // len(first))):
        found.append((chunk[:, first] & chunk[:, second]).nonzero() + first.new_tensor([offset, 0]))
        offset += len(chunk)
    rows, pairs = torch.cat(found).T.contiguous()
    differences = ratings[rows, first[pairs]] - ratings[rows, second[pairs]]
    return PartialCodes(rows, pairs, differences, (len(ratings), len(first)))
