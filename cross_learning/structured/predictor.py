"""A fitted surrogate regression: all that is needed to score new inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cross_learning.structured.kernels import gaussian_kernel
from cross_learning.structured.losses import StructuredLoss
from cross_learning.structured.sparse import SparseMatrix

CHUNK = 2**22  # numbers in the widest intermediate, so that memory does not grow with the number of inputs


@dataclass
class Predictor:
    """scores(x) = design(x) left right' + offset.

    The design is x itself, or its Gaussian kernel with the `anchors` where there are some. No `right` means identity.
    """

    left: Tensor
    right: Tensor | None
    offset: Tensor
    anchors: Tensor | None = None
    gamma: float = 0.0

    def to(self, device: torch.device) -> "Predictor":
        right, anchors = (None if matrix is None else matrix.to(device) for matrix in (self.right, self.anchors))
        return Predictor(self.left.to(device), right, self.offset.to(device), anchors, self.gamma)

    def scores(self, inputs: Tensor | SparseMatrix) -> Iterator[Tensor]:
        """The estimated codes, some rows at a time."""
        for chunk in inputs.split(max(1, CHUNK // max(len(self.left), len(self.offset)))):
            if self.anchors is not None:
                chunk = gaussian_kernel(chunk if isinstance(chunk, Tensor) else chunk.dense(), self.anchors, self.gamma)
            embedded = chunk @ self.left
            yield (embedded if self.right is None else embedded @ self.right.T).add_(self.offset)

    def scores_at(self, inputs: Tensor | SparseMatrix, cells: SparseMatrix) -> Tensor:
        """The estimated codes in the stored places of `cells`."""
        if self.anchors is None and self.right is not None:
            return cells.sample(inputs @ self.left, self.right) + self.offset[cells.columns]
        blocks = cells.split(max(1, CHUNK // max(len(self.left), len(self.offset))))
        return torch.cat([scores[at.rows, at.columns] for scores, at in zip(self.scores(inputs), blocks, strict=True)])

    def predict(self, inputs: Tensor | SparseMatrix, loss: StructuredLoss) -> np.ndarray:
        return np.concatenate([loss.decode(scores) for scores in self.scores(inputs)])
