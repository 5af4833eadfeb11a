"""The trace-norm problem on few explicit features, by alternating ridge regressions.

    minimise  |Z W - Y|^2 / 2 + lam |W|_*,     W = U diag(sigma) V' = A B',  A = U sqrt(sigma),  B = V sqrt(sigma)

A sweep moves sigma, then B, then A. Each move is the Newton step for outputs that are missing independently of the
inputs, followed by an exact line search. With all outputs seen it is the block's exact minimiser.
"""

import torch
from torch import Tensor

from cross_learning.structured.kernels import positive_eigenpairs
from cross_learning.structured.outputs import Codes, PartialCodes


class AlternatingRidge:
    """The state of one such problem, from the starting point `left @ right.T`."""

    u: Tensor
    sigma: Tensor
    v: Tensor

    def __init__(self, features: Tensor, codes: Codes, lam: float, left: Tensor, right: Tensor) -> None:
        self.lam = lam
        self.spectrum, self.eigenvectors = positive_eigenpairs(features.T @ features)
        if not isinstance(codes, PartialCodes):
            # Only Z'Z and Z'Y matter, so as many rows as features can stand in for all the samples.
            root = self.spectrum.sqrt()
            codes = Codes((self.eigenvectors / root).T @ (features.T @ codes.values))
            features = (self.eigenvectors * root).T
        self.features, self.codes = features, codes
        self._balance(left, right)
        self.residual = codes.values - codes.sample(features @ left, right)

    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B, balanced: A'A = B'B = diag(sigma)."""
        root = self.sigma.sqrt()
        return self.u * root, self.v * root

    def gain(self) -> float:
        """How far the objective is below its value at W = 0."""
        values = self.codes.values
        return float(_dot(values - self.residual, values + self.residual) / 2 - self.lam * self.sigma.sum())

    def grow(self, room: int, look_ahead: int) -> tuple[float, Tensor]:
        """Open up to `room` directions in which the objective falls, for the next sweep to give them weight.

        Returns the operator norm of the misfit's gradient, and the right singular vectors of that gradient outside
        the model's directions, the strongest `look_ahead` of those left unopened.
        """
        gradient = self.codes.transposed_times(self.residual, self.features).T
        norm = float(_top_singular(gradient, 1)[1].sum())
        gradient = gradient - self.u @ (self.u.T @ gradient)
        gradient = gradient - (gradient @ self.v) @ self.v.T
        u, strength, v = _top_singular(gradient, room + look_ahead)
        opened = int((strength[:room] > self.lam).sum())
        self.u, self.v = torch.cat([self.u, u[:, :opened]], dim=1), torch.cat([self.v, v[:, :opened]], dim=1)
        self.sigma = torch.nn.functional.pad(self.sigma, (0, opened))
        return norm, v[:, opened : opened + look_ahead]

    def sweep(self) -> None:
        embedded = self._move_sigma(self.features @ self.u)
        if len(self.sigma):
            left, right = self.factors()
            right = self._move_right(embedded * self.sigma.sqrt(), right)
            self._balance(self._move_left(left, right), right)

    def _move_sigma(self, embedded: Tensor) -> Tensor:
        """Ridge steps only rescale a singular value, so they would take forever to raise or to remove a small one."""
        codes = self.codes
        slope = (codes.transposed_times(self.residual, embedded) * self.v).sum(0) - self.lam
        curvature = embedded.square().sum(0) * (codes.seen_share @ self.v.square())
        step = torch.maximum(slope / curvature.clamp(min=1e-300), -self.sigma)
        change = codes.sample(embedded, self.v * step)
        length = min(1.0, _ratio(_dot(slope, step), _dot(change, change)) * (1 + 1e-9))
        self.residual.sub_(change, alpha=length)
        sigma = self.sigma + length * step
        keep = sigma > 0
        self.u, self.sigma, self.v = self.u[:, keep], sigma[keep], self.v[:, keep]
        return embedded[:, keep]

    def _move_right(self, embedded: Tensor, right: Tensor) -> Tensor:
        descent = self.codes.transposed_times(self.residual, embedded) - self.lam * right
        values, vectors = torch.linalg.eigh(embedded.T @ embedded)
        step = (descent @ vectors / (self.codes.seen_share[:, None] * values + self.lam)) @ vectors.T
        return right + self._search(descent, step, self.codes.sample(embedded, step))

    def _move_left(self, left: Tensor, right: Tensor) -> Tensor:
        descent = self.features.T @ self.codes.times(self.residual, right) - self.lam * left
        values, vectors = torch.linalg.eigh(right.T @ (self.codes.seen_share[:, None] * right))
        rotated = self.eigenvectors.T @ descent @ vectors
        step = self.eigenvectors @ (rotated / (self.spectrum[:, None] * values + self.lam)) @ vectors.T
        return left + self._search(descent, step, self.codes.sample(self.features @ step, right))

    def _search(self, descent: Tensor, step: Tensor, change: Tensor) -> Tensor:
        """The best multiple of a step that changes the predictions by `change`. Updates the residual."""
        length = _ratio(_dot(descent, step), _dot(change, change) + self.lam * _dot(step, step))
        self.residual.sub_(change, alpha=length)
        return length * step

    def _balance(self, left: Tensor, right: Tensor) -> None:
        (q_left, r_left), (q_right, r_right) = torch.linalg.qr(left), torch.linalg.qr(right)
        u, sigma, vt = torch.linalg.svd(r_left @ r_right.T, full_matrices=False)
        keep = sigma > 1e-14 * sigma.sum()
        self.u, self.sigma, self.v = q_left @ u[:, keep], sigma[keep], q_right @ vt[keep].T


def _top_singular(matrix: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """At most `count` leading singular triplets, through the smaller Gram matrix, which is faster than an SVD."""
    if matrix.shape[0] > matrix.shape[1]:
        v, singular, u = _top_singular(matrix.T, count)
        return u, singular, v
    values, vectors = positive_eigenpairs(matrix @ matrix.T)
    singular, u = values.flip(0)[:count].sqrt(), vectors.flip(1)[:, :count]
    return u, singular, matrix.T @ u / singular


def _dot(first: Tensor, second: Tensor) -> float:
    return float(first.reshape(-1) @ second.reshape(-1))


def _ratio(slope: float, curvature: float) -> float:
    return slope / curvature if curvature > 0 else 0.0
