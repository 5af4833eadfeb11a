"""The input side of a surrogate problem: explicit features, or a Gram matrix.

A model is W = A B'. Its *left factor* is A itself for explicit features Phi, and the M of A = Phi' M where only
K = Phi Phi' is known. The two classes here hide that difference from the solvers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from cross_learning.structured.sparse import SparseMatrix

# An eigenvalue below this share of the trace is rounding error in float64.
NEGLIGIBLE = 1e-12


@dataclass
class Features:
    """An n x d feature matrix. Every operation is linear in n."""

    matrix: Tensor

    def trace(self) -> float:
        return float(torch.linalg.vector_norm(self.matrix)) ** 2

    def embed(self, left: Tensor) -> Tensor:
        """P = Phi A, the samples' low-rank representation."""
        return self.matrix @ left

    def combine(self, weights: Tensor) -> Tensor:
        """The left factor of Phi' weights."""
        return self.matrix.T @ weights

    def gram_times(self, left: Tensor, embedded: Tensor) -> Tensor:
        """G, such that other' G is the inner product of two left factors in feature space."""
        return left

    def spectrum(self) -> tuple[Tensor, Tensor]:
        """The Gram matrix's positive eigenvalues, and orthonormal left factors that diagonalise it."""
        rows, columns = self.matrix.shape
        if columns <= rows:
            return positive_eigenpairs(self.matrix.T @ self.matrix)
        _, singular, vectors = torch.linalg.svd(self.matrix, full_matrices=False)
        keep = singular**2 > NEGLIGIBLE * self.trace()
        return singular[keep] ** 2, vectors[keep].T


class SparseFeatures(Features):
    """Sparse features minus their mean, which is subtracted from each product so that they stay sparse.

    `matrix` only tells their shape, type and device, so they are not for `Subspace.whole`. Products are rounded to
    `dtype`.
    """

    def __init__(self, sparse: SparseMatrix, dtype: torch.dtype) -> None:
        super().__init__(sparse.values.new_zeros(()).expand(sparse.shape))
        self.sparse = sparse.with_values(sparse.values.to(dtype))
        self.mean = sparse.column_sums(sparse.values) / len(sparse)

    def trace(self) -> float:
        return float(self.sparse.values.double().square().sum() - len(self.sparse) * self.mean.square().sum())

    def embed(self, left: Tensor) -> Tensor:
        return (self.sparse @ left).double().sub_(self.mean @ left)

    def combine(self, weights: Tensor) -> Tensor:
        return (self.sparse.T @ weights).double().addr_(self.mean, weights.sum(0).double(), alpha=-1)

    def spectrum(self) -> tuple[Tensor, Tensor]:
        return Features(self.sparse.dense().double().sub_(self.mean)).spectrum()


@dataclass
class Gram:
    """An n x n kernel matrix, with the methods of `Features`."""

    matrix: Tensor

    def trace(self) -> float:
        return float(self.matrix.trace())

    def embed(self, left: Tensor) -> Tensor:
        # The matrix is symmetric, and BLAS is nearly twice as fast with the thin operand first.
        return (left.T @ self.matrix).T

    def combine(self, weights: Tensor) -> Tensor:
        return weights

    def gram_times(self, left: Tensor, embedded: Tensor) -> Tensor:
        return embedded

    def spectrum(self) -> tuple[Tensor, Tensor]:
        values, vectors = positive_eigenpairs(self.matrix)
        return values, vectors / values.sqrt()


Inputs = Features | Gram


class Subspace:
    """A growing orthonormal set of directions in feature space: `basis` as left factors, `image` = Phi basis."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self.basis = inputs.matrix.new_zeros(inputs.matrix.shape[1], 0)
        self.image = inputs.matrix.new_zeros(inputs.matrix.shape[0], 0)
        self._trace = self._uncovered = inputs.trace()
        self._floor = 100 * NEGLIGIBLE * (self._trace if isinstance(inputs, Gram) else 1.0)

    @classmethod
    def whole(cls, inputs: Inputs) -> "Subspace":
        """A subspace that holds all the samples."""
        space = cls(inputs)
        rows, columns = inputs.matrix.shape
        if columns < rows:
            space.basis, space.image = torch.eye(columns).to(inputs.matrix), inputs.matrix
        else:
            space.basis = inputs.spectrum()[1]
            space.image = inputs.embed(space.basis)
        return space

    def coordinates(self, left: Tensor) -> Tensor:
        """The coefficients of a left factor's projection on the basis."""
        return self.inputs.gram_times(self.basis, self.image).T @ left

    def extend(self, directions: Tensor) -> Tensor:
        """Append what is new in some left factors, for one product with the matrix. Returns the new image columns."""
        if not directions.shape[1] or abs(self._uncovered) <= NEGLIGIBLE * self._trace:
            return self.image[:, :0]  # a matrix of low rank is soon covered, and then needs no more products
        for _ in range(2):  # one Gram-Schmidt pass loses orthogonality on nearly dependent directions
            directions = directions / directions.square().sum(0).sqrt().clamp(min=1e-150)
            directions = directions - self.basis @ self.coordinates(directions)
        image = self.inputs.embed(directions)
        values, vectors = torch.linalg.eigh(directions.T @ self.inputs.gram_times(directions, image))
        keep = values > self._floor
        whiten = vectors[:, keep] / values[keep].sqrt()
        image = image @ whiten
        self._uncovered -= float(image.square().sum())
        self.basis = torch.cat([self.basis, directions @ whiten], dim=1)
        self.image = torch.cat([self.image, image], dim=1)
        return image


def positive_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a positive semidefinite matrix that are not rounding error, ascending, with their vectors."""
    values, vectors = torch.linalg.eigh(matrix)
    keep = values > NEGLIGIBLE * matrix.trace()
    return values[keep], vectors[:, keep]


def gaussian_kernel(first: Tensor, second: Tensor, gamma: float) -> Tensor:
    """exp(-gamma |x - z|^2) between all rows, computed in place in the one matrix that is returned."""
    origin = second.mean(0)  # distances from products cancel badly far from the origin
    first, second = first - origin, second - origin
    distances = (first @ second.T).mul_(-2).add_(first.square().sum(1, keepdim=True)).add_(second.square().sum(1))
    return distances.clamp_(min=0).mul_(-gamma).exp_()


def center_gram_(gram: Tensor) -> Tensor:
    """Move the features' mean to the origin, in place. Returns the column means the matrix had."""
    means = gram.mean(0)
    gram.sub_(means).sub_(means[:, None]).add_(means.mean())
    return means


def check_gram(gram: Tensor, name: str) -> None:
    """Refuse a matrix that cannot be a kernel's, from a few products with it rather than a decomposition."""
    if gram.ndim != 2 or gram.shape[0] != gram.shape[1] or not len(gram):
        raise ValueError(f"{name} must be a square kernel matrix, but its shape is {tuple(gram.shape)}")
    blocks = [random_like(gram, len(gram), 4)]
    for _ in range(4):
        blocks.append(torch.linalg.qr(gram @ blocks[-1]).Q)
    if not blocks[-1].isfinite().all() or not gram.sum().isfinite():
        raise ValueError(f"{name} holds NaN or infinite values: remove or impute them")
    probes = torch.linalg.qr(torch.cat(blocks, dim=1)).Q
    small = probes.T @ gram @ probes
    slack = 1e-4 * small.norm()  # leaves room for a matrix computed in float32
    if (small - small.T).norm() > slack or torch.linalg.eigvalsh(small)[0] < -slack:
        raise ValueError(f"{name} is not symmetric positive semidefinite: pass similarities, not distances")


def random_like(reference: Tensor, rows: int, columns: int, seed: int = 0) -> Tensor:
    """Standard normal numbers that are the same on every device and leave the global generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, columns, generator=generator).to(reference)
