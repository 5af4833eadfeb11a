"""The objective `top_n`: list the items that a user will take up or like.

The input and the output are both the set of a user's items, so the regression has a closed form. Its penalty keeps it
from copying the input, and what it predicts for the other items ranks them.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from cross_learning.errors import require
from cross_learning.structured.arrays import check_positive, require_memory
from cross_learning.structured.path import PATIENCE, Fit, check_solver
from cross_learning.structured.predictor import CHUNK, Predictor
from cross_learning.structured.ranker import Batch, Ranker, sparse_in
from cross_learning.structured.reconstruction import MAX_RANK, WHOLE, Reconstruction
from cross_learning.structured.sparse import SparseMatrix, offsets_of

TOP = 10  # the length at which lists are scored
DAMPING = 0.25  # an entry is divided by this power of its user's and its item's counts, so that the busiest weigh less
HALF_LIVES = (math.inf, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0)  # an item's weight halves with so many later ones
RANKS = sorted({round(2 ** (power / 2)) for power in range(2 * MAX_RANK.bit_length() - 1)})
RIDGE_SHARES = [2.0**-power for power in range(-2, 12)]  # of the largest eigenvalue
VALIDATION_USERS = 5000
MAX_RIDGE_SIDE = 5000  # ridge needs every eigenvalue, at a cost of the cube of the fewer of users and items
_UNUSED = {"kernel": "linear", "gamma": None, "tasks": "items", "solver": "subspace"}


class TopNRanker(Ranker):
    """Chooses lam and the half-life by NDCG on the validation items, and then fits again with those included."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__(options)
        for name, default in _UNUSED.items():
            require(options[name] == default, f"The objective top_n is linear, with a closed form. Omit `{name}`.")
        for lam in self._given_lams():
            check_positive("regularization", lam)
        check_solver(options["tol"], options["max_iter"], options["rank"])
        self.half_life, self._counts = math.inf, torch.empty(0)
        self.validated: dict[str, float] = {}
        """The figures of the chosen setting, from before the validation items were fitted."""

    def _given_lams(self) -> list[float]:
        given = self.options["regularization"]
        return [] if given is None else np.unique(given)[::-1].tolist() or [given]

    def check_size(self, size: Mapping[str, int], device: torch.device) -> None:
        users, items, ridge = size["examples"], size["items"], self.options["penalty"] == "ridge"
        side = min(users, items)
        require(
            not ridge or side <= MAX_RIDGE_SIDE,
            f"Ridge takes at most {MAX_RIDGE_SIDE:,} users or as many items, and there are {users:,} and {items:,}. "
            "Keep the default `penalty`, or lower `max_items`.",
        )
        rank = side if ridge or side <= WHOLE else min(side, self.options["rank"] or MAX_RANK)
        numbers = 20 * size["ratings"] + rank * (4 * side + 6 * items)
        require_memory(numbers, "cpu", f"A fit of {users:,} users and {items:,} items", "")

    def fit(self, batch: Batch, device: torch.device, progress: Callable[[dict[str, float]], None]) -> None:
        self.path, self.validated, self.half_life = [], {}, math.inf
        val = batch["validation"]
        scored = np.flatnonzero(self._liked(sparse_in(val, "held_out")).counts.numpy())
        require(
            len(scored) or not self.chooses_regularization,
            "No user has a validation item to choose on. Give users with 3 or more items, raise `val_fraction`"
            f"{'' if self.options['min_rating'] is None else ', lower `min_rating`'}, or set `regularization`.",
        )
        setting = self._select(val, scored, progress) if len(scored) else self._given_lams()[0]
        fit = self._adopt(*self._problem(sparse_in(batch, "ratings")), setting)
        fit.warn()
        self.chosen = fit.figures() | {"half_life": self.half_life}

    def _select(self, val: Batch, scored: np.ndarray, progress: Callable[[dict[str, float]], None]) -> float:
        """The best of `_settings`. Keeps its half-life and its figures."""
        problem, scales = self._problem(sparse_in(val, "known"))
        users = scored[:: math.ceil(len(scored) / VALIDATION_USERS)]
        sample = {name: matrix[users] for name, matrix in val.items()}
        known, times, held_out = (sparse_in(sample, name) for name in ("known", "times", "held_out"))
        inputs = {half_life: self._inputs(known, times, half_life) for half_life in HALF_LIVES[: None if times else 1]}
        liked, best = self._liked(held_out), -1.0
        for step, setting in enumerate(self._settings(problem)):
            fit = self._adopt(problem, scales, setting)
            gains = {life: float(recall_and_ndcg(self._lists(x, known), liked)[1].mean()) for life, x in inputs.items()}
            half_life = max(gains, key=gains.__getitem__)
            self.path.append(fit.figures() | {"half_life": half_life, f"validation_ndcg_at_{TOP}": gains[half_life]})
            progress(self.path[-1])
            if gains[half_life] > best:
                best, best_step, chosen, self.half_life = gains[half_life], step, setting, half_life
            # The first few settings differ little, so noise among them must not end the path.
            if step >= max(best_step, PATIENCE) + PATIENCE and not self._given_lams():
                break
        self._adopt(problem, scales, chosen)
        figures = self.metrics(known, times, held_out)
        self.validated = {name: float(values.mean()) for name, values in figures.items()} | {"users": len(users)}
        return chosen

    def _settings(self, problem: Reconstruction) -> Iterator[float]:
        """Values of lam, or on the trace norm's own path the ranks, each of which stands for an eigenvalue."""
        if self._given_lams():
            yield from self._given_lams()
        elif self.options["penalty"] == "ridge":
            problem.ridge(1.0)  # finds all eigenvalues at once
            yield from (share * problem.eigenvalue(0) for share in RIDGE_SHARES)
        else:
            for rank in sorted({min(rank, self.options["rank"] or MAX_RANK) for rank in RANKS}):
                yield rank
                if not problem.eigenvalue(rank + 1):  # with lam 0, the model would copy its input
                    return

    def _problem(self, ratings: SparseMatrix) -> tuple[Reconstruction, Tensor]:
        """Z has unit norm, so that lam means the same for more or less data. Also returns the items' scales."""
        liked = self._liked(ratings)
        require(len(liked.values), f"No training rating is {self.options['min_rating']} or more. Lower `min_rating`.")
        self._counts = liked.column_sums(liked.values)
        scales = self._counts.clamp(min=1) ** -DAMPING
        values = scales[liked.columns] * liked.counts[liked.rows].double() ** -DAMPING
        arrays = (values / values.norm(), liked.columns, liked.offsets)
        return Reconstruction(csr_array(tuple(array.numpy() for array in arrays), shape=liked.shape)), scales[:, None]

    def _adopt(self, problem: Reconstruction, scales: Tensor, setting: float) -> Fit:
        """Solve for a setting, and predict with that from now on."""
        if self.options["penalty"] == "ridge":
            fit = problem.ridge(setting)
        else:
            lam = setting if self._given_lams() else problem.eigenvalue(int(setting))
            fit = problem.trace_norm(lam, self.options["rank"])
        assert fit.right is not None
        # The offset only orders what the model cannot, such as all items for a user who has none that it knows.
        self.predictor = Predictor(scales * fit.left, fit.right / scales, 1e-9 * self._counts / self._counts.max())
        return fit

    def _liked(self, ratings: SparseMatrix) -> SparseMatrix:
        """1 for each item that counts."""
        kept = ratings.values >= (-math.inf if self.options["min_rating"] is None else self.options["min_rating"])
        offsets, columns = offsets_of(kept)[ratings.offsets], ratings.columns[kept]
        return SparseMatrix(offsets, columns, torch.ones_like(columns, dtype=torch.float64), ratings.width)

    def _inputs(self, known: SparseMatrix, times: SparseMatrix | None, half_life: float) -> SparseMatrix:
        liked = self._liked(known)
        if times is None or half_life == math.inf:
            return liked
        if self.options["min_rating"] is not None:
            return recent(liked.with_values(times.values[known.values >= self.options["min_rating"]]), half_life)
        return recent(times, half_life)

    def _lists(self, inputs: SparseMatrix, known: SparseMatrix) -> Tensor:
        size = max(1, CHUNK // known.width)
        blocks = zip(inputs.split(size), known.split(size), strict=True)
        return torch.cat([best_items(self._scores(block), TOP, skipped) for block, skipped in blocks])

    def _scores(self, inputs: SparseMatrix) -> Tensor:
        assert self.predictor is not None
        scores = list(self.predictor.to(inputs.device).scores(inputs))
        return scores[0] if len(scores) == 1 else torch.cat(scores)

    def scores(self, known: SparseMatrix, times: SparseMatrix | None) -> Tensor:
        return self._scores(self._inputs(known, times, self.half_life))

    def metrics(self, known: SparseMatrix, times: SparseMatrix | None, held_out: SparseMatrix) -> dict[str, Tensor]:
        size, counts = max(1, CHUNK // known.width), self._counts.to(known.device)
        # No two counts are equal after this, which spares every list a search through the ties.
        distinct = -counts.argsort(descending=True, stable=True).argsort().double()
        lists = {
            "": self._lists(self._inputs(known, times, self.half_life), known),
            "_popularity": torch.cat([best_items(distinct.repeat(len(k), 1), TOP, k) for k in known.split(size)]),
        }
        return {
            f"{name}_at_{TOP}{ending}": values
            for ending, listed in lists.items()
            for name, values in zip(("recall", "ndcg"), recall_and_ndcg(listed, self._liked(held_out)), strict=True)
        }

    def state(self) -> dict[str, Any]:
        return {"half_life": self.half_life, "counts": self._counts, "validated": self.validated}

    def load(self, state: Mapping[str, Any]) -> None:
        self.half_life, self._counts, self.validated = state["half_life"], state["counts"].cpu(), state["validated"]


def recent(times: SparseMatrix, half_life: float) -> SparseMatrix:
    """Weights that halve with every `half_life` later items of the user. Equal times share their mean place."""
    later, earlier = times.places(times.values), times.places(-times.values)
    # Both orders break ties by column, so what that adds to the one it takes from the other.
    ages = (later + times.counts[times.rows] - 1 - earlier).double() / 2
    youngest = ages.new_zeros(len(times)).scatter_reduce_(0, times.rows, ages, "amin", include_self=False)
    return times.with_values(0.5 ** ((ages - youngest[times.rows]) / half_life))


def best_items(scores: Tensor, top: int | None, skipped: SparseMatrix | None = None) -> Tensor:
    """The columns of each row's `top` scores, and -1 where only `skipped` ones are left. Ties go by column.

    Overwrites the skipped scores.
    """
    if skipped is not None:
        scores[skipped.rows, skipped.columns] = -torch.inf
    if top is None or top >= scores.shape[1]:
        order = scores.argsort(dim=1, descending=True, stable=True)
    else:
        values, order = scores.topk(top + 1)
        tied = (values[:, 1:] == values[:, :-1]).any(1)  # topk does not say which of equal scores comes first
        order = order[:, :top]
        order[tied] = scores[tied].argsort(dim=1, descending=True, stable=True)[:, :top]
    return order.masked_fill(scores.gather(1, order) == -torch.inf, -1)


def recall_and_ndcg(lists: Tensor, held_out: SparseMatrix) -> tuple[Tensor, Tensor]:
    """For each user, as shares of what the best list of `TOP` items would get. NaN without a held-out item."""
    hits = (lists[held_out.rows, :TOP] == held_out.columns[:, None]).double()
    discounts = 1 / torch.arange(2, TOP + 2).to(hits).log2()
    possible = held_out.counts.clamp(max=TOP)
    ideal = torch.nn.functional.pad(discounts.cumsum(0), (1, 0))[possible]
    return held_out.row_sums(hits.sum(1)) / possible, held_out.row_sums(hits @ discounts[: hits.shape[1]]) / ideal
