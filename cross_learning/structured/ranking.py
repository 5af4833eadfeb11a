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
from cross_learning.structured.sparse import SparseMatrix, offsets_of, side_by_side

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

    def check(self, y: Any) -> Any:
        return y if isinstance(y, SparseMatrix) else as_numpy(as_matrix(y, "y", missing=True))

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        ratings = _sparse_ratings(y, "y", device)
        _require_gap(ratings, "y")
        if self.popularity is None:
            effects = item_effects(ratings)
        else:
            effects = as_matrix(as_numpy(self.popularity).reshape(1, -1), "popularity", device)[0]
            if len(effects) != ratings.shape[1]:
                raise ValueError(f"`popularity` has {len(effects)} scores: give {ratings.shape[1]}, one for each item")
        departures = ratings.with_values(ratings.values - effects[ratings.columns])
        if self.tasks == "items":
            return Surrogate(_item_codes(departures), effects)
        first, second = torch.triu_indices(len(effects), len(effects), 1, device=device)
        return Surrogate(_pair_codes(departures.dense(torch.nan), first, second), effects[first] - effects[second])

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
        rated = SparseMatrix.from_ratings(ratings)
        return as_numpy(losses_of_scores(-order.argsort(1)[rated.rows, rated.columns], rated))

    def evaluate(self, predictor: Any, inputs: Any, y: Any) -> np.ndarray:
        ratings = _sparse_ratings(y, "y", inputs.device)
        if self.tasks == "pairs":
            return super().evaluate(predictor, inputs, ratings.dense(torch.nan))
        return as_numpy(losses_of_scores(predictor.scores_at(inputs, ratings), ratings))


class RatingFeatures(TransformerMixin, BaseEstimator):
    """Turns the ratings a user has given (n x m, NaN where there is none) into 2 m + 3 inputs for an estimator.

    They are how far each rating departs from what the item's popularity and the user's generosity predict, which
    items were rated, and three traits: generosity, the size of those departures, and whether they agree with
    popularity. Multiplying or shifting all ratings changes none of them.

    Attributes:
        popularity_: The rating that an average user gives each item.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        ratings = _sparse_ratings(X, "X")
        _require_gap(ratings, "X")
        effects = item_effects(ratings)
        departures = ratings.values - effects[ratings.columns]
        self.popularity_ = as_numpy(departures.mean() + effects)
        self.scale_ = float(departures.std(correction=0)) or 1.0
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return as_numpy(self.sparse_transform(_sparse_ratings(X, "X")).dense())

    def sparse_transform(self, ratings: SparseMatrix) -> SparseMatrix:
        if ratings.width != len(self.popularity_):
            raise ValueError(f"X has {ratings.width} columns: give {len(self.popularity_)}, one for each item")
        expected, rows, count = ratings.values.new_tensor(self.popularity_), ratings.rows, ratings.counts.double()
        departures = (ratings.values - expected[ratings.columns]) / self.scale_
        # The small constants are pseudo-counts, which keep a user with few ratings near the average.
        generosity = ratings.row_sums(departures) / (count + 1)
        departures = departures - generosity[rows]
        spread = ((ratings.row_sums(departures.square()) + 2) / (count + 2)).sqrt()
        popularity = ((expected - expected.mean()) / (float(expected.std()) or 1.0))[ratings.columns]
        popularity = popularity - (ratings.row_sums(popularity) / count.clamp(min=1))[rows]
        damping = (count + 3).rsqrt()
        conformity = ratings.row_sums(departures * popularity) * damping
        traits = SparseMatrix.from_ratings(0.3 * torch.stack([generosity, spread, conformity], dim=1))
        return side_by_side([*map(ratings.with_values, (departures * damping[rows], 0.5 * damping[rows])), traits])


def item_effects(ratings: SparseMatrix) -> Tensor:
    """Each item's popularity: its mean rating, once the generosity of the users who rated it is taken out."""
    rated, per_user = ratings.with_values(torch.ones_like(ratings.values)), ratings.counts.clamp(min=1)
    counts = rated.column_sums(rated.values) + PRIOR_RATINGS
    user_sums, item_sums = ratings.row_sums(ratings.values), ratings.column_sums(ratings.values)
    effects = torch.zeros_like(counts)
    for _ in range(30):
        generosity = (user_sums - rated @ effects) / per_user
        effects = (item_sums - rated.T @ generosity) / counts
        effects -= effects.mean()
    return effects


def has_gap(ratings: SparseMatrix) -> Tensor:
    """Whether each row holds two different ratings, and so can be ordered wrongly."""
    return ratings.row_sums((ratings.values != ratings.values[ratings.offsets[ratings.rows]]).double()) > 0


def losses_of_scores(scores: Tensor, ratings: SparseMatrix) -> Tensor:
    """Each user's pairwise loss, given a score for each rating. NaN for a user without a gap."""
    achieved, possible = (_signed_gaps(ratings, each) for each in (ratings.places(scores), ratings.places_by_value))
    return torch.where(has_gap(ratings), (1 - achieved / possible) / 2, torch.nan)


def _signed_gaps(ratings: SparseMatrix, places: Tensor) -> Tensor:
    """The sum of r_i - r_j over all rated i before j: each rating counts for those after it, against those before."""
    centred = ratings.values - (ratings.row_sums(ratings.values) / ratings.counts)[ratings.rows]
    return ratings.row_sums(centred * (ratings.counts[ratings.rows] - 1 - 2 * places))


def _sparse_ratings(ratings: Any, name: str, device: torch.device | str = "cpu") -> SparseMatrix:
    if isinstance(ratings, SparseMatrix):
        return ratings
    return SparseMatrix.from_ratings(as_matrix(ratings, name, device, missing=True))


def _require_gap(ratings: SparseMatrix, name: str) -> None:
    if not has_gap(ratings).any():
        raise ValueError(f"No row of {name} holds two different ratings, so there is no order to learn: add ratings")


def _item_codes(ratings: SparseMatrix) -> Codes:
    if len(ratings.values) == len(ratings) * ratings.width:
        return codes_of(ratings.dense(), contrasts=True)
    return PartialCodes(ratings, contrasts=True)


def _pair_codes(ratings: Tensor, first: Tensor, second: Tensor) -> Codes:
    rated = ~ratings.isnan()
    counts = rated.sum(1)
    pairs_per_row = counts * (counts - 1) // 2
    entries = int(pairs_per_row.sum())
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
    return PartialCodes(SparseMatrix(offsets_of(pairs_per_row), pairs, differences, len(first)))
