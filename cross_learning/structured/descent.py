"""Algorithm 1 of "Leveraging Low-Rank Relations between Surrogate Tasks in Structured Prediction": the reference.

It is gradient descent on  |Phi A B' - Y|^2 / 2 + lam (|A|^2 + |B|^2) / 2.  With A = Phi' M and B = Y' N:

    P = Kx M,  Q = Ky N,     M <- M - step (P N'Q - Q + lam M),     N <- N - step (N P'P - P + lam N)
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from cross_learning.structured.kernels import Inputs, random_like
from cross_learning.structured.outputs import Codes, Outputs
from cross_learning.structured.trace_norm import Solution, gradient_norm, zero_solution

WINDOW = 100  # progress is judged over this many steps, since a single step makes little


@dataclass
class Point:
    """Two factors, how far the objective there is below its value at W = 0, and its gradient in each factor."""

    left: Tensor
    right: Tensor
    gain: float
    toward_left: Tensor
    toward_right: Tensor


def evaluate(inputs: Inputs, outputs: Outputs, lam: float, left: Tensor, right: Tensor) -> Point:
    """One thin product with each kernel matrix; everything else is n x r or r x r."""
    embedded, gram_right = inputs.embed(left), outputs.gram_times(right)
    error, gradient_p, gradient_n = outputs.squared_error(embedded, right, gram_right)
    penalty = float((left * inputs.gram_times(left, embedded)).sum() + (right * gram_right).sum()) / 2
    toward_left = inputs.combine(gradient_p) + lam * left
    return Point(left, right, -error - lam * penalty, toward_left, gradient_n + lam * right)


def descent_steps(
    inputs: Inputs, outputs: Outputs, lam: float, rank: int, tol: float, start: Solution, step: float | None = None
) -> Iterator[Solution]:
    """Yield the solution after each step, until `WINDOW` of them improve the gain by less than `tol` of it.

    Without a `step`, it starts at 1 / (lam + the gradient's norm at W = 0), which is the inverse curvature there,
    and shrinks whenever it would raise the objective. A given step is kept as it is.
    """
    lam_max = gradient_norm(inputs, outputs, zero_solution(inputs, outputs))
    automatic, step = step is None, step or 1 / (lam + lam_max)
    point = evaluate(inputs, outputs, lam, *_initial_factors(inputs, outputs, rank, start, lam_max))
    scale = lam_max**2 / max(inputs.trace(), 1e-300)  # a lower bound on twice the gain without a penalty
    gains = [point.gain]
    while True:
        left, right = point.left - step * point.toward_left, point.right - step * point.toward_right
        moved = evaluate(inputs, outputs, lam, left, right)
        if automatic and not moved.gain >= point.gain - 1e-12 * max(abs(point.gain), scale):
            step *= 0.8
            continue
        point = moved
        gains.append(point.gain)
        converged = len(gains) > WINDOW and abs(point.gain - gains[-1 - WINDOW]) <= tol * max(point.gain, tol * scale)
        yield Solution(point.left, point.right, point.gain, converged=converged)
        if converged:
            return


def _initial_factors(
    inputs: Inputs, outputs: Outputs, rank: int, start: Solution, lam_max: float
) -> tuple[Tensor, Tensor]:
    """The start plus small random factors: a column that is zero in both is a saddle that descent never leaves."""
    noise = random_like(start.left, len(inputs.matrix), rank, seed=1)
    left, right = inputs.combine(noise), random_like(noise, outputs.width, rank, seed=2)
    if isinstance(outputs, Codes):
        right = outputs.transposed_times(outputs.values, random_like(noise, len(noise), rank, seed=2))
    size = 0.1 * (lam_max / max(inputs.trace(), 1e-300)) ** 0.5
    factors = []
    for factor, gram_factor, warm in (
        (left, inputs.gram_times(left, inputs.embed(left)), start.left),
        (right, outputs.gram_times(right), start.right),
    ):
        norms = (factor * gram_factor).sum(0).clamp(min=1e-300).sqrt()
        factors.append(size * factor / norms + torch.nn.functional.pad(warm, (0, rank - warm.shape[1])))
    return factors[0], factors[1]
