"""The default solver of  |Phi W - Y|^2 / 2 + lam |W|_*,  and the certificate of a solution.

The solver restricts W to a subspace of the inputs, solves that small problem by alternating ridge regressions, adds
the gradient's directions to the subspace, and repeats. A round costs one thin product with each kernel matrix, as one
step of gradient descent does, but a handful of rounds is enough.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cross_learning.structured.alternating import AlternatingRidge, alternating_ridge
from cross_learning.structured.kernels import Inputs, Subspace, random_like
from cross_learning.structured.outputs import Outputs, OutputSubspace

SMALL = 512  # up to this many features or samples, the subspace is the whole space from the start
FIRST_BLOCK = 20
LOOK_AHEAD = 20  # directions followed beyond the model's own, which is how the certificate finds a missing one
RESTART_ROUNDS = 8  # then a large subspace shrinks to the model's directions, so that rounds stay cheap


@dataclass
class Solution:
    """W = A B', as a left and a right factor.

    `gain` is how far the objective is below its value at W = 0. `certificate` is the operator norm of the squared
    error's gradient divided by lam: a stationary point is the global optimum when that is at most 1. `converged` is
    false when the solver ran out of iterations.
    """

    left: Tensor
    right: Tensor
    gain: float = 0.0
    certificate: float = torch.nan
    converged: bool = False


def zero_solution(inputs: Inputs, outputs: Outputs) -> Solution:
    return Solution(inputs.matrix.new_zeros(inputs.matrix.shape[1], 0), inputs.matrix.new_zeros(outputs.width, 0))


def subspace_rounds(
    inputs: Inputs, outputs: Outputs, lam: float, rank: int | None, tol: float, start: Solution
) -> Iterator[Solution]:
    """Yield the solution after each round, until one improves the gain by less than `tol` of it."""
    if min(inputs.matrix.shape) <= SMALL:
        yield from _whole_space_rounds(inputs, outputs, lam, rank, tol, start)
        return
    left, right = start.left, start.right
    probes = random_like(left, len(inputs.matrix), _max_new(left.shape[1], rank) + LOOK_AHEAD)
    output_space = OutputSubspace(outputs, right)
    codes = output_space.extend(probes)
    directions = inputs.combine(codes.error_gram_times(inputs.embed(left), output_space.coordinates(right), probes))
    previous_norm = -1.0
    while True:
        space, directions = Subspace(inputs), torch.cat([left, directions], dim=1)
        for rounds in itertools.count():
            if rounds >= RESTART_ROUNDS and space.basis.shape[1] > SMALL // 2:
                output_space = OutputSubspace(outputs, right)
                break
            codes = output_space.extend(space.extend(directions))
            small = alternating_ridge(space.image, codes, lam, space.coordinates(left), output_space.coordinates(right))
            norm, ahead, stalled = _improve(small, rank, tol)
            a, b = small.factors()
            left, right = space.basis @ a, output_space.lift(b)
            # A direction that the model lacks shows in the gradient's norm before it shows in the gain.
            converged = stalled and previous_norm >= 0 and norm <= previous_norm * (1 + tol**0.5)
            yield Solution(left, right, small.gain(), norm / lam, converged)
            if converged:
                return
            previous_norm = norm
            residual = codes.values - codes.sample(space.image @ a, b)
            directions = inputs.combine(codes.times(residual, torch.cat([b, ahead], dim=1)))
            directions[:, : b.shape[1]] -= lam * left


def _whole_space_rounds(
    inputs: Inputs, outputs: Outputs, lam: float, rank: int | None, tol: float, start: Solution
) -> Iterator[Solution]:
    space, output_space = Subspace.whole(inputs), OutputSubspace(outputs, start.right)
    codes = output_space.extend(space.image)
    small = alternating_ridge(
        space.image, codes, lam, space.coordinates(start.left), output_space.coordinates(start.right)
    )
    converged = False
    while not converged:
        norm, _, converged = _improve(small, rank, tol)
        a, b = small.factors()
        yield Solution(space.basis @ a, output_space.lift(b), small.gain(), norm / lam, converged)


def _max_new(used: int, rank: int | None) -> int:
    """How many directions a round may add. At most doubling the rank keeps a poor early guess cheap."""
    limit = max(FIRST_BLOCK, used)
    return limit if rank is None else min(limit, rank - used)


def _improve(small: AlternatingRidge, rank: int | None, tol: float) -> tuple[float, Tensor, bool]:
    """One round on the small problem. Returns what `grow` found, and whether the round gained next to nothing."""
    before = gain = small.gain()
    norm, ahead = small.grow(_max_new(len(small.sigma), rank), LOOK_AHEAD)
    for _ in range(small.max_sweeps):
        small.sweep()
        previous, gain = gain, small.gain()
        # The next round changes the problem, so there is no point in solving this one to the last digit.
        if gain - previous <= max(0.01 * (gain - before), 0.1 * tol * gain):
            break
    return norm, ahead, gain - before <= tol * abs(gain)


def gradient_norm(inputs: Inputs, outputs: Outputs, solution: Solution) -> float:
    """The operator norm of Phi'(Phi W - Y), by block Lanczos on kernel products alone.

    At W = 0 this is the lam from which W = 0 is optimal. Elsewhere, divided by lam, it is the certificate.
    """
    embedded, space = inputs.embed(solution.left), Subspace(inputs)
    block = random_like(embedded, len(embedded), 8)
    products, top = embedded[:, :0], 0.0
    for _ in range(50):
        image = space.extend(inputs.combine(block))
        if not image.shape[1]:
            break
        block = outputs.error_gram_times(embedded, solution.right, image).to(image)
        products = torch.cat([products, block], dim=1)
        previous, top = top, float(torch.linalg.eigvalsh(space.image.T @ products)[-1])
        if top - previous <= 1e-7 * top:
            break
    return max(top, 0.0) ** 0.5
