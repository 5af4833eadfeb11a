"""Regularization paths: solve for one value of lam after another, each starting from the last solution."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from cross_learning.errors import require
from cross_learning.structured.arrays import check_choice, check_positive
from cross_learning.structured.descent import descent_steps
from cross_learning.structured.kernels import Features, Gram, Inputs
from cross_learning.structured.outputs import Codes, Outputs
from cross_learning.structured.trace_norm import gradient_norm, subspace_rounds, zero_solution

Penalty = Literal["trace_norm", "ridge"]
Solver = Literal["subspace", "descent"]

GRID_POINTS = 40
GRID_RATIO = 10 ** (-4 / 19)  # 20 points span four decades, which is enough for features of like scale
PATIENCE = 3  # an automatic path ends after this many values in a row that validate worse than the best
MAX_ITER = {"subspace": 500, "descent": 50_000, "ridge": 500}


class RankTooSmallWarning(UserWarning):
    """The optimum has a higher rank than the solver was allowed."""


@dataclass
class Fit:
    """The model W = A B' at one lam. Without a `right` factor, `left` is W itself."""

    lam: float
    left: Tensor
    right: Tensor | None
    converged: bool
    certificate: float = math.nan
    rank_limited: bool = False

    def figures(self) -> dict[str, float]:
        """What a path reports of it."""
        return {"regularization": self.lam, "rank": min(self.left.shape), "certificate": self.certificate}

    def warn(self) -> None:
        """Warn if this is not the optimum."""
        if self.rank_limited:
            message = (
                f"Rank {self.left.shape[1]} is too small at regularization {self.lam:.4g} (certificate "
                f"{self.certificate:.3g}, at most 1 at the optimum): raise rank or regularization"
            )
            warnings.warn(message, RankTooSmallWarning, stacklevel=3)
        elif not self.converged:
            message = f"The solver did not converge at regularization {self.lam:.4g}: raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)


class TraceNormPath:
    """Both trace-norm solvers, run until they converge or reach `max_iter`."""

    def __init__(
        self, inputs: Inputs, outputs: Outputs, rank: int | None, solver: Solver, tol: float, max_iter: int | None
    ) -> None:
        self.inputs, self.outputs, self.rank, self.solver, self.tol = inputs, outputs, rank, solver, tol
        self.max_iter = max_iter or MAX_ITER[solver]
        self.solution = zero_solution(inputs, outputs)

    def grid(self) -> list[float]:
        """Down from the smallest lam at which W = 0."""
        top = gradient_norm(self.inputs, self.outputs, zero_solution(self.inputs, self.outputs))
        return _geometric(top, GRID_RATIO)

    def solve(self, lam: float, give_up: Callable[[Fit], bool] | None = None) -> Fit:
        """`give_up` sees the fit after the first round, and may end it there."""
        if self.solver == "descent" and self.rank is not None:
            steps = descent_steps(self.inputs, self.outputs, lam, self.rank, self.tol, self.solution)
        else:
            steps = subspace_rounds(self.inputs, self.outputs, lam, self.rank, self.tol, self.solution)
        for step, found in enumerate(itertools.islice(steps, self.max_iter)):
            if give_up is not None and not step and give_up(Fit(lam, found.left, found.right, False)):
                break
        if math.isnan(found.certificate):
            found.certificate = gradient_norm(self.inputs, self.outputs, found) / lam
        self.solution = found
        # The objective's error is quadratic in the gradient's, so a solver that stops at tol leaves about its root.
        slack = max(0.02, 3 * self.tol**0.5)
        limited = found.converged and found.left.shape[1] == self.rank and found.certificate > 1 + slack
        return Fit(lam, found.left, found.right, found.converged, found.certificate, limited)


class RidgePath:
    """The Hilbert-Schmidt counterpart,  |Phi W - Y|^2 / 2 + lam |W|^2 / 2,  in which tasks share nothing."""

    def __init__(self, inputs: Inputs, outputs: Outputs, tol: float, max_iter: int | None) -> None:
        self.inputs, self.outputs, self.tol, self.max_iter = inputs, outputs, tol, max_iter or MAX_ITER["ridge"]
        if isinstance(outputs, Codes):
            self.spectrum, self.basis = inputs.spectrum()
            self.features = inputs.embed(self.basis).to(outputs.values)
            self.correlation = outputs.transposed_times(outputs.values, self.features)
            self.weights = torch.zeros_like(self.correlation)

    def grid(self) -> list[float]:
        """Down from the inputs' trace. The ratio is squared because this penalty is a squared norm."""
        return _geometric(self.inputs.trace(), GRID_RATIO**2)

    def solve(self, lam: float, give_up: object = None) -> Fit:
        """For outputs known by their Gram matrices, the left factor is (Kx + lam I)^-1 for each task, side by side."""
        if isinstance(self.outputs, Codes):
            return self._conjugate_gradients(self.outputs, lam)
        return Fit(lam, torch.cat([self._inverse(task.rows, lam) for task in self.outputs.tasks], dim=1), None, True)

    def _conjugate_gradients(self, codes: Codes, lam: float) -> Fit:
        """In the eigenbasis of the inputs, until the relative squared residual is below `tol`.

        The preconditioner is exact when all outputs are observed, so one step then gives (Kx + lam I)^-1 Y.
        """

        def hessian_times(weights: Tensor) -> Tensor:
            return codes.transposed_times(codes.sample(self.features, weights), self.features) + lam * weights

        diagonal = codes.observed_share[:, None] * self.spectrum + lam
        target = self.tol * float((self.correlation.square() / diagonal).sum())
        descent = self.correlation - hessian_times(self.weights)
        step = descent / diagonal
        remaining = float((descent * step).sum())
        for _ in range(self.max_iter):
            if remaining <= target:
                break
            change = hessian_times(step)
            length = remaining / float((step * change).sum())
            self.weights += length * step
            descent -= length * change
            previous, remaining = remaining, float((descent.square() / diagonal).sum())
            step = descent / diagonal + remaining / previous * step
        return Fit(lam, self.basis @ self.weights.T, None, remaining <= target)

    def _inverse(self, rows: Tensor, lam: float) -> Tensor:
        matrix = self.inputs.matrix
        observed = matrix[rows]
        system = observed[:, rows] if isinstance(self.inputs, Gram) else observed.T @ observed
        system.diagonal().add_(lam)
        if isinstance(self.inputs, Features):
            return torch.linalg.solve(system, observed.T)
        return matrix.new_zeros(len(matrix), len(rows)).index_copy_(0, rows, torch.linalg.inv(system))


def check_solver(tol: float, max_iter: int | None, rank: int | None = None, solver: Solver = "subspace") -> None:
    check_choice("solver", solver, Solver)
    require(solver != "descent" or rank is not None, "The descent solver needs `rank`: pass rank, or omit `solver`.")
    check_positive("tol", tol)
    for name, value in {"rank": rank, "max_iter": max_iter}.items():
        valid = value is None or (isinstance(value, Integral) and value >= 1)
        require(valid, f"{name} is {value!r}: set `{name}` to a whole number of at least 1.")


def _geometric(top: float, ratio: float) -> list[float]:
    if top <= 0:  # constant inputs or outputs: every lam gives W = 0
        return [1.0]
    return [top * ratio**point for point in range(GRID_POINTS)]
