"""Both penalties in closed form, where the outputs are the inputs:  minimise |Z W - Z|^2 / 2 + penalty.

With Z'Z = V diag(e) V', the optimum is W = V diag(f) V'. The trace norm has f = max(1 - lam / e, 0), and ridge has
f = e / (e + lam). So one decomposition gives the whole path, and the trace norm needs only the eigenvalues above lam.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from cross_learning.structured.kernels import NEGLIGIBLE
from cross_learning.structured.path import Fit

WHOLE = 2000  # up to this many rows or columns, a dense decomposition is faster than Lanczos
FIRST_BLOCK = 64
MAX_RANK = 1024


class Reconstruction:
    """The problem for a sparse Z. Eigenpairs are computed as they are needed."""

    def __init__(self, matrix: csr_array) -> None:
        self._wide = matrix.shape[0] < matrix.shape[1]
        self._tall = matrix.T.tocsr() if self._wide else matrix
        self._values = self._vectors = torch.empty(0)
        self._complete = False

    def eigenvalue(self, index: int) -> float:
        """Counted from 0 for the largest. With this lam, the trace norm's optimum has the rank `index`."""
        if index >= len(self._values) and not self._complete:
            self._decompose(max(index + 1, min(2 * len(self._values), MAX_RANK + 1), FIRST_BLOCK + 1))
        return float(self._values[index]) if index < len(self._values) else 0.0

    def trace_norm(self, lam: float, rank: int | None = None) -> Fit:
        used, limit = 0, rank or MAX_RANK
        while used < limit and self.eigenvalue(used) > lam:
            used += 1
        certificate = max(self.eigenvalue(used) / lam, float(used > 0)) if lam else 1.0
        vectors = self._vectors[:, :used].clone()
        return Fit(lam, vectors * (1 - lam / self._values[:used]), vectors, True, certificate, certificate > 1.02)

    def ridge(self, lam: float) -> Fit:
        if not self._complete:
            self._decompose(self._tall.shape[1])
        return Fit(lam, self._vectors * (self._values / (self._values + lam)), self._vectors, True)

    def _decompose(self, count: int) -> None:
        """Find at least `count` eigenpairs, through the Gram matrix of the shorter side."""
        tall, size = self._tall, self._tall.shape[1]
        self._complete = size <= max(WHOLE, 3 * count)
        if self._complete:
            values, vectors = torch.linalg.eigh(torch.from_numpy((tall.T @ tall).toarray()))
        else:
            gram = LinearOperator((size, size), lambda vector: tall.T @ (tall @ vector), dtype=float)
            start = np.random.default_rng(0).normal(size=size)
            values, vectors = map(torch.from_numpy, eigsh(gram, count, v0=start, tol=1e-6))
        order: Tensor = values.argsort(descending=True)[: int((values > NEGLIGIBLE * values.sum()).sum())]
        self._values, self._vectors = values[order], vectors[:, order]
        if self._wide:
            self._vectors = torch.from_numpy(tall @ self._vectors.numpy()).div_(self._values.sqrt())
