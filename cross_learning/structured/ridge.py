"""The Hilbert-Schmidt counterpart,  |Phi W - Y|^2 / 2 + lam |W|^2 / 2,  in which tasks share nothing."""

import torch
from torch import Tensor

from cross_learning.structured.kernels import Inputs
from cross_learning.structured.outputs import Codes


class RidgeSolver:
    """Conjugate gradients in the eigenbasis of the inputs, each lam starting from the last one's solution.

    The preconditioner is exact when all outputs are observed, so one step then gives (Kx + lam I)^-1 Y.
    """

    def __init__(self, inputs: Inputs, codes: Codes) -> None:
        self.spectrum, self.basis = inputs.spectrum()
        self.features, self.codes = inputs.embed(self.basis).to(codes.values), codes
        self.correlation = codes.transposed_times(codes.values, self.features)
        self.weights = torch.zeros_like(self.correlation)

    def solve(self, lam: float, tol: float, max_iter: int) -> tuple[Tensor, bool]:
        """W as a left factor, and whether the relative squared residual fell below `tol` within `max_iter` steps."""
        diagonal = self.codes.observed_share[:, None] * self.spectrum + lam
        target = tol * float((self.correlation.square() / diagonal).sum())
        descent = self.correlation - self._hessian_times(self.weights, lam)
        step = descent / diagonal
        remaining = float((descent * step).sum())
        for _ in range(max_iter):
            if remaining <= target:
                break
            change = self._hessian_times(step, lam)
            length = remaining / float((step * change).sum())
            self.weights += length * step
            descent -= length * change
            previous, remaining = remaining, float((descent.square() / diagonal).sum())
            step = descent / diagonal + remaining / previous * step
        return self.basis @ self.weights.T, remaining <= target

    def _hessian_times(self, weights: Tensor, lam: float) -> Tensor:
        return self.codes.transposed_times(self.codes.sample(self.features, weights), self.features) + lam * weights
