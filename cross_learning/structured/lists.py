"""Lists of each user's best items, and how many of the held-out ones they hold."""

import torch
from torch import Tensor

from cross_learning.structured.sparse import SparseMatrix

TOP = 10  # the length at which lists are scored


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
