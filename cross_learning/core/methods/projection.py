"""The Euclidean projection onto {|theta_t - theta_g| <= epsilon_t for all t}.

Given the centre g, each task moves to the nearest point of its ball, so g minimises the strongly convex

    F(g) = |g - a_g|^2 + sum_t max(0, |a_t - g| - epsilon_t)^2,

where a is the point to project. The minimiser is a_g + sum_t c_t (a_t - a_g). Newton's method finds the T numbers c
from the Gram matrix of the differences, so the weights are read twice however many iterations it takes.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from cross_learning.core.ranks import sum_over_ranks

_ITERATIONS = 30
_ITERATIONS_UNCHECKED = 12
_TOLERANCE = 1e-7


def solve(gram: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
    """Return c, and for each task the share of its way to the new centre that it must go."""
    identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
    lengths = 0.5 ** torch.arange(10, dtype=gram.dtype, device=gram.device)[:, None]
    c, tiny = gram.new_zeros(len(gram)), torch.finfo(gram.dtype).tiny

    def measure(c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For one c or a stack of them: |g - a_g|^2, every |a_t - g|, and the shares."""
        pull = c @ gram
        moved = (pull * c).sum(-1, keepdim=True)
        radii = (gram.diagonal() - 2 * pull + moved).clamp_min(tiny).sqrt()
        return moved, radii, (1 - epsilon / radii).clamp_min(0)

    # Testing for convergence would stall an accelerator, so there the count is fixed.
    checked = gram.device.type == "cpu"
    _, radii, shares = measure(c)
    for _ in range(_ITERATIONS if checked else _ITERATIONS_UNCHECKED):
        gradient = c * (1 + shares.sum()) - shares
        if checked and gradient.abs().max() <= _TOLERANCE * shares.max():
            break
        spokes = identity - c  # row t: a_t - g
        curvature = torch.where(shares > 0, epsilon / radii**3, 0)
        hessian = (1 + shares.sum()) * identity + spokes.T @ (curvature[:, None] * spokes) @ gram
        candidates = c - lengths * torch.linalg.solve_ex(hessian, gradient).result
        moved, all_radii, all_shares = measure(candidates)
        best = (moved[:, 0] + (all_radii * all_shares).square().sum(-1)).argmin(keepdim=True)
        c, radii, shares = (values.index_select(0, best)[0] for values in (candidates, all_radii, all_shares))
    return c, shares


def _gram(rows: Tensor, owners: list[int], own: list[int]) -> Tensor:
    """The inner products of all ranks' rows, of which a rank holds only one more than its own at a time."""
    products, received = rows.new_zeros(len(owners), len(owners)), torch.empty_like(rows[0])
    for t, owner in enumerate(owners):
        dist.broadcast(row := rows[own.index(t)] if t in own else received, owner)
        products[own, t] = rows @ row
    return sum_over_ranks(products)


def project(
    offsets: Tensor, epsilon: Tensor, fixed_centre: bool = False, owners: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    """Given the rows a_t - a_g, return what to add to the tasks' weights, and to the centre's.

    The iteration runs in the dtype of `epsilon`. Tasks inside their ball get exactly 0. With `owners`, each task's
    rank, the rows and their moves are only this rank's.
    """
    own: Any = [t for t, owner in enumerate(owners) if owner == dist.get_rank()] if owners else slice(None)
    if fixed_centre:
        shares = (1 - epsilon[own] / offsets.norm(dim=1)).clamp_min(0).to(offsets.dtype)
        return -offsets * shares[:, None], torch.zeros_like(offsets[0])
    gram = _gram(offsets, owners, own) if owners else offsets @ offsets.T
    c, shares = (values[own].to(offsets.dtype) for values in solve(gram.to(epsilon.dtype), epsilon))
    shift = sum_over_ranks(c @ offsets) if owners else c @ offsets
    return (shift - offsets).mul_(shares[:, None]), shift
