"""The objective `pairwise`: order items by the ratings that a user would give them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from cross_learning.errors import require
from cross_learning.structured.arrays import require_memory
from cross_learning.structured.estimators import RidgeEstimator, SurrogateEstimator, TraceNormEstimator
from cross_learning.structured.ranker import Batch, Ranker, sparse_in
from cross_learning.structured.ranking import PairwiseLoss, RatingFeatures, has_gap, losses_of_scores
from cross_learning.structured.sparse import SparseMatrix

MAX_DENSE_CELLS = 10**8  # examples times items, for the options that need dense features or ratings


class PairwiseRanker(Ranker):
    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        require(options["min_rating"] is None, "`min_rating` is for top-N lists. Omit it, or set `objective` top_n.")
        self._features, self._tasks = RatingFeatures(), options["tasks"]
        self._estimator(self._loss).check_options()

    @property
    def _loss(self) -> PairwiseLoss:
        return PairwiseLoss(self._tasks, self.options["decoder"], getattr(self._features, "popularity_", None))

    def _estimator(self, loss: PairwiseLoss) -> SurrogateEstimator:
        options = {name: self.options[name] for name in ("kernel", "gamma", "regularization", "tol", "max_iter")}
        if self.options["penalty"] == "ridge":
            return RidgeEstimator(loss, **options)
        return TraceNormEstimator(loss, rank=self.options["rank"], solver=self.options["solver"], **options)

    def check_size(self, size: Mapping[str, int], device: torch.device) -> None:
        examples, items, options = size["examples"], size["items"], self.options
        sparse = {"penalty": "trace_norm", "kernel": "linear", "tasks": "items"}
        dense = [f"`{name}`" for name, value in sparse.items() if options[name] != value]
        require(
            not dense or examples * items <= MAX_DENSE_CELLS,
            f"{examples:,} examples of {items:,} items are over the limit of {MAX_DENSE_CELLS:,} cells. Keep the "
            f"default {' and '.join(dense)}, or lower `max_items`, `max_users` or `halvings`.",
        )
        # The factors are rounded up from measured peaks. Most of it is the solver's subspace, in several copies.
        numbers = 25 * size["ratings"] + min(items, 500) * (8 * examples + 8 * items)
        what = f"A fit of {examples:,} examples of {items:,} items"
        numbers += 8 * examples * items if dense else 0
        if options["penalty"] == "ridge":
            numbers += (4 * min(examples, 2 * items) + 2 * items) * (items + min(examples, 2 * items))
        if options["tasks"] == "pairs":
            numbers += 12 * size["pairs"] + 200 * items**2
        if options["kernel"] == "gaussian":
            numbers += (5 if options["penalty"] == "ridge" else 2) * examples**2
            what = f"The gaussian kernel of {examples:,} samples"
        require_memory(numbers, device, what, "")

    def fit(self, batch: Batch, device: torch.device, progress: Callable[[dict[str, float]], None]) -> None:
        val = batch["validation"] if self.chooses_regularization else None
        require(
            val is not None or not self.chooses_regularization,
            "There are no validation users to choose on. Raise `val_fraction`, or set `regularization`.",
        )
        stages = {"training": batch} if val is None else {"training": batch, "validation": val}
        held_out = {stage: sparse_in(examples, "held_out", device) for stage, examples in stages.items()}
        for stage, ratings in held_out.items():
            require(
                bool(has_gap(ratings).any()),
                f"No {stage} user has two different ratings in a half of theirs, so there is no order to learn from. "
                "Give users with 3 or more ratings that are not all alike, or set `objective` top_n.",
            )
        self._features.fit(sparse_in(batch, "ratings", device))
        self._tasks = self.options["tasks"]
        train, *validation = (
            (self._features.sparse_transform(sparse_in(examples, "known", device)), held_out[stage])
            for stage, examples in stages.items()
        )
        estimator = self._estimator(self._loss).fit(*train, validation[0] if validation else None, progress=progress)
        self.predictor, self.path = estimator.predictor_, estimator.path_
        self.chosen = {name: getattr(estimator, f"{name}_") for name in ("regularization", "rank", "certificate")}

    def scores(self, known: SparseMatrix, times: SparseMatrix | None) -> Tensor:
        assert self.predictor is not None
        predictor, inputs = self.predictor.to(known.device), self._features.sparse_transform(known)
        if self._tasks == "items":
            return torch.cat(list(predictor.scores(inputs)))
        return -torch.as_tensor(predictor.predict(inputs, self._loss), device=known.device).argsort(1).double()

    def metrics(self, known: SparseMatrix, times: SparseMatrix | None, held_out: SparseMatrix) -> dict[str, Tensor]:
        personal = self.scores(known, times)[held_out.rows, held_out.columns]
        popular = personal.new_tensor(self._features.popularity_)[held_out.columns]
        return {
            "pairwise_loss": losses_of_scores(personal, held_out),
            "pairwise_loss_popularity": losses_of_scores(popular, held_out),
        }

    def state(self) -> dict[str, Any]:
        features = self._features
        return {"tasks": self._tasks, "popularity": torch.tensor(features.popularity_), "scale": features.scale_}

    def load(self, state: Mapping[str, Any]) -> None:
        self._tasks = state["tasks"]
        self._features.popularity_, self._features.scale_ = state["popularity"].cpu().numpy(), state["scale"]
