"""The trace-norm problem on few explicit features, by alternating ridge regressions.

    minimise  |Z W - Y|^2 / 2 + lam |W|_*,     W = U diag(sigma) V' = A B',  A = U sqrt(sigma),  B = V sqrt(sigma)

A sweep moves B, A and sigma in turn. Sigma needs a move of its own: the ridge steps only rescale a singular value, so
they would need very many sweeps to raise or remove a small one.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from cross_learning.structured.kernels import positive_eigenpairs
from cross_learning.structured.outputs import Codes, PartialCodes


class AlternatingRidge(ABC):
    """The state of one such problem. U is kept in the eigenbasis of Z'Z, whose eigenvalues are `spectrum`."""

    u: Tensor
    sigma: Tensor
    v: Tensor
    max_sweeps: int  # in one round, before the subspace grows again

    def __init__(self, features: Tensor, lam: float, left: Tensor, right: Tensor) -> None:
        self.lam = lam
        self.spectrum, self.eigenvectors = positive_eigenpairs((features.T @ features).double())
        self._balance(self.eigenvectors.T @ left, right)

    @abstractmethod
    def gain(self) -> float:
        """How far the objective is below its value at W = 0."""

    @abstractmethod
    def sweep(self) -> None: ...

    @abstractmethod
    def _negative_gradient(self) -> Tensor:
        """Z'(Y - Z W), in the eigenbasis."""

    def factors(self) -> tuple[Tensor, Tensor]:
        """A and B, balanced: A'A = B'B = diag(sigma)."""
        root = self.sigma.sqrt()
        return self.eigenvectors @ (self.u * root), self.v * root

    def grow(self, max_new: int, look_ahead: int) -> tuple[float, Tensor]:
        """Add up to `max_new` directions in which the objective falls, for the next sweep to give them weight.

        Returns the operator norm of the squared error's gradient, and the next `look_ahead` right singular vectors
        of that gradient outside the model's directions.
        """
        descent = self._negative_gradient()
        smaller = descent if descent.shape[0] < descent.shape[1] else descent.T
        norm = float(torch.linalg.eigvalsh(smaller @ smaller.T)[-1:].sum().sqrt())
        descent = descent - self.u @ (self.u.T @ descent)
        descent = descent - (descent @ self.v) @ self.v.T
        u, strength, v = _top_singular(descent, max_new + look_ahead)
        added = int((strength[:max_new] > self.lam).sum())
        self.u, self.v = torch.cat([self.u, u[:, :added]], dim=1), torch.cat([self.v, v[:, :added]], dim=1)
        self.sigma = torch.nn.functional.pad(self.sigma, (0, added))
        return norm, v[:, added : added + look_ahead]

    def _balance(self, left: Tensor, right: Tensor) -> None:
        orthonormal, triangle = torch.linalg.qr(right)
        self.u, sigma, vt = torch.linalg.svd(left @ triangle.T, full_matrices=False)
        self.v = orthonormal @ vt.T
        self._set_sigma(sigma)

    def _set_sigma(self, sigma: Tensor) -> None:
        self.sigma = sigma
        if not (keep := sigma > 0).all():
            self.u, self.sigma, self.v = self.u[:, keep], sigma[keep], self.v[:, keep]


class CompleteOutputs(AlternatingRidge):
    """Only Z'Z and Z'Y matter, so a sweep does not touch the samples, and each move is its block's exact minimiser."""

    max_sweeps = 40

    def __init__(self, features: Tensor, codes: Codes, lam: float, left: Tensor, right: Tensor) -> None:
        super().__init__(features, lam, left, right)
        self.correlation = self.eigenvectors.T @ (features.T @ codes.values)

    def gain(self) -> float:
        slope, curvature = self._along_sigma()
        return _dot(self.sigma, slope - curvature * self.sigma / 2)

    def sweep(self) -> None:
        self._set_sigma(torch.div(*self._along_sigma()))
        left = self.u * self.sigma.sqrt()
        system = left.T @ (self.spectrum[:, None] * left)
        system.diagonal().add_(self.lam)
        right = torch.linalg.solve(system, left.T @ self.correlation).T
        values, vectors = torch.linalg.eigh(right.T @ right)
        right = right @ vectors
        self._balance(self.correlation @ right / (self.spectrum[:, None] * values.clamp(min=0) + self.lam), right)

    def _negative_gradient(self) -> Tensor:
        return self.correlation - (self.spectrum[:, None] * self.u * self.sigma) @ self.v.T

    def _along_sigma(self) -> tuple[Tensor, Tensor]:
        """The gain is a sum of one parabola for each singular value. Returns their slopes at 0 and curvatures."""
        return (self.correlation @ self.v * self.u).sum(0) - self.lam, self.spectrum @ self.u.square()


class MissingOutputs(AlternatingRidge):
    """Each move is the Newton step for outputs that are missing regardless of the inputs, with an exact line search."""

    max_sweeps = 12

    def __init__(self, features: Tensor, codes: Codes, lam: float, left: Tensor, right: Tensor) -> None:
        self.features, self.codes = features.to(codes.values), codes
        super().__init__(self.features, lam, left, right)
        self.residual = codes.values - codes.sample(self.features @ left.to(codes.values), right)

    def gain(self) -> float:
        predicted = self.codes.values - self.residual
        return float(predicted.mul_(self.codes.values + self.residual).sum()) / 2 - self.lam * float(self.sigma.sum())

    def sweep(self) -> None:
        embedded = self._move_sigma(self._embed(self.u))
        if len(self.sigma):
            root = self.sigma.sqrt()
            right = self._move_right(embedded * root.to(embedded), self.v * root)
            self._balance(self._move_left(self.u * root, right), right)

    def _negative_gradient(self) -> Tensor:
        return (self.codes.transposed_times(self.residual, self.features) @ self.eigenvectors).T

    def _embed(self, left: Tensor) -> Tensor:
        return self.features @ (self.eigenvectors @ left).to(self.features)

    def _move_sigma(self, embedded: Tensor) -> Tensor:
        slope = (self.codes.transposed_times(self.residual, embedded) * self.v).sum(0) - self.lam
        curvature = (self.spectrum @ self.u.square()) * (self.codes.observed_share @ self.v.square())
        step = torch.maximum(slope / curvature.clamp(min=1e-300), -self.sigma)
        change = self.codes.sample(embedded, self.v * step)
        length = min(1.0, _ratio(_dot(slope, step), _dot(change, change)))
        self.residual.sub_(change, alpha=length)
        sigma = self.sigma + length * step
        self._set_sigma(sigma)
        return embedded if (sigma > 0).all() else embedded[:, sigma > 0]

    def _move_right(self, embedded: Tensor, right: Tensor) -> Tensor:
        descent = self.codes.transposed_times(self.residual, embedded) - self.lam * right
        values, vectors = torch.linalg.eigh((embedded.T @ embedded).double())
        step = (descent @ vectors / (self.codes.observed_share[:, None] * values.clamp(min=0) + self.lam)) @ vectors.T
        return right + self._line_search(descent, step, self.codes.sample(embedded, step))

    def _move_left(self, left: Tensor, right: Tensor) -> Tensor:
        toward = (self.codes.times(self.residual, right).T @ self.features).double()
        descent = (toward @ self.eigenvectors).T - self.lam * left
        values, vectors = torch.linalg.eigh(right.T @ (self.codes.observed_share[:, None] * right))
        step = (descent @ vectors / (self.spectrum[:, None] * values.clamp(min=0) + self.lam)) @ vectors.T
        return left + self._line_search(descent, step, self.codes.sample(self._embed(step), right))

    def _line_search(self, descent: Tensor, step: Tensor, change: Tensor) -> Tensor:
        """The best multiple of a step that changes the predictions by `change`. Updates the residual."""
        length = _ratio(_dot(descent, step), _dot(change, change) + self.lam * _dot(step, step))
        self.residual.sub_(change, alpha=length)
        return length * step


def alternating_ridge(features: Tensor, codes: Codes, lam: float, left: Tensor, right: Tensor) -> AlternatingRidge:
    """The solver for these codes, starting from W = left right'."""
    return (MissingOutputs if isinstance(codes, PartialCodes) else CompleteOutputs)(features, codes, lam, left, right)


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
