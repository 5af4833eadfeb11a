"""The output side of a surrogate problem: explicit codes, codes with missing entries, or one Gram matrix per task.

The *right factor* of W = A B' is B itself for explicit codes Y. Where only K_t = Y_t Y_t' is known, it is the N_t of
B_t = Y_t' N_t, stacked over the tasks.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cross_learning.structured.kernels import Gram, Subspace
from cross_learning.structured.sparse import SparseMatrix

# Above this share of observed entries, a dense matrix product is faster than a sparse one.
DENSE_SHARE = 0.1


class Codes:
    """An n x D matrix of output codes, all of them observed."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.width = values.shape[1]
        self.observed_share = values.new_ones(self.width)

    def sample(self, embedded: Tensor, right: Tensor) -> Tensor:
        """The predictions P B', laid out like `values`."""
        return embedded @ right.T

    def times(self, values: Tensor, right: Tensor) -> Tensor:
        """R B, for a matrix R laid out like `values`."""
        return values @ right

    def transposed_times(self, values: Tensor, embedded: Tensor) -> Tensor:
        """R' P, for a matrix R laid out like `values`."""
        return values.T @ embedded

    def gram_times(self, right: Tensor) -> Tensor:
        """Q, such that other' Q is the inner product of two right factors in code space."""
        return right

    def squared_error(self, embedded: Tensor, right: Tensor, gram_right: Tensor) -> tuple[float, Tensor, Tensor]:
        """(|P B' - Y|^2 - |Y|^2) / 2, its gradient in P, and its gradient in B as a right factor."""
        predicted = self.sample(embedded, right)
        error = predicted - self.values
        value = float((predicted * (predicted / 2 - self.values)).sum())
        return value, self.times(error, right), self.transposed_times(error, embedded)

    def error_gram_times(self, embedded: Tensor, right: Tensor, block: Tensor) -> Tensor:
        """R R' block, for the error R = P B' - Y."""
        error = self.sample(embedded, right) - self.values
        return self.times(error, self.transposed_times(error, block))


class PartialCodes(Codes):
    """The observed `cells` of an n x D matrix. Each column is a task with its own samples.

    With `contrasts`, only differences within a row count: the mean of a row's observed entries is subtracted from
    its codes and predictions. A row with k entries then costs its squared error over all pairs, divided by k.
    """

    def __init__(self, cells: SparseMatrix, contrasts: bool = False) -> None:
        self.cells, self.width, self.contrasts = cells, cells.width, contrasts
        self.observed_share = cells.column_sums(torch.ones_like(cells.values)) / len(cells)
        self.values = self._contrast(cells.values.clone())
        self._dense = len(cells.values) > DENSE_SHARE * len(cells) * cells.width
        if self._dense:
            self._flat, self._scattered = cells.rows * cells.width + cells.columns, self.values.new_zeros(cells.shape)

    def in_single_precision(self) -> "PartialCodes":
        """Sparse codes whose products are rounded to float32, which makes them about four times as fast.

        Whatever has a row for each sample is then float32 too, and factors stay float64.
        """
        rounded = copy.copy(self)
        rounded.values = self.values if self._dense else self.values.float()
        return rounded

    def sample(self, embedded: Tensor, right: Tensor) -> Tensor:
        if self._dense:
            return self._contrast((embedded @ right.T).view(-1).index_select(0, self._flat))
        return self._contrast(self.cells.sample(embedded.to(self.values), right.to(self.values)))

    def times(self, values: Tensor, right: Tensor) -> Tensor:
        if self._dense:
            return self._scatter(values) @ right
        return self.cells.with_values(values) @ right

    def transposed_times(self, values: Tensor, embedded: Tensor) -> Tensor:
        if self._dense:
            return self._scatter(values).T @ embedded
        return (self.cells.T.with_values(values.index_select(0, self.cells.by_column)) @ embedded).double()

    def _scatter(self, values: Tensor) -> Tensor:
        self._scattered.view(-1).scatter_(0, self._flat, values)
        return self._scattered

    def _contrast(self, values: Tensor) -> Tensor:
        """In place."""
        if not self.contrasts:
            return values
        means = self.cells.row_sums(values) / self.cells.counts.clamp(min=1)
        return values.sub_(means.index_select(0, self.cells.rows))


def codes_of(matrix: Tensor, contrasts: bool = False) -> Codes:
    """The codes in a dense matrix where NaN marks a missing output."""
    if matrix.isnan().any():
        return PartialCodes(SparseMatrix.from_ratings(matrix), contrasts)
    # With complete rows, the best predictions of centred codes are centred already.
    return Codes(matrix - matrix.mean(1, keepdim=True) if contrasts else matrix)


@dataclass
class Task:
    """The samples on which a task was observed, and the Gram matrix of its outputs there."""

    rows: Tensor
    gram: Tensor


class OutputGrams:
    """Outputs known only through inner products, so their codes may have infinite dimension."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self.tasks = tasks
        self.width = sum(len(task.rows) for task in tasks)

    def split(self, right: Tensor) -> tuple[Tensor, ...]:
        return right.split([len(task.rows) for task in self.tasks])

    def gram_times(self, right: Tensor) -> Tensor:
        """Q_t = K_t N_t, stacked."""
        return torch.cat([Gram(task.gram).embed(n) for task, n in zip(self.tasks, self.split(right), strict=True)])

    def squared_error(self, embedded: Tensor, right: Tensor, gram_right: Tensor) -> tuple[float, Tensor, Tensor]:
        """As in `Codes`. The gradients are P_t N_t'Q_t - Q_t, added into the task's rows, and N_t P_t'P_t - P_t."""
        value, gradient_p, gradient_n = 0.0, torch.zeros_like(embedded), []
        for task, n, q in zip(self.tasks, self.split(right), self.split(gram_right), strict=True):
            p = embedded[task.rows]
            pp, nq = p.T @ p, n.T @ q
            value += float((pp * nq).sum() / 2 - (p * q).sum())
            gradient_p.index_add_(0, task.rows, p @ nq - q)
            gradient_n.append(n @ pp - p)
        return value, gradient_p, torch.cat(gradient_n)

    def error_gram_times(self, embedded: Tensor, right: Tensor, block: Tensor) -> Tensor:
        """The sum over tasks of E_t K_t E_t' block, with E_t = P_t N_t' - I."""
        total = torch.zeros_like(block)
        for task, n in zip(self.tasks, self.split(right), strict=True):
            p, z = embedded[task.rows], block[task.rows]
            through = Gram(task.gram).embed(n @ (p.T @ z) - z)
            total.index_add_(0, task.rows, p @ (n.T @ through) - through)
        return total


Outputs = Codes | OutputGrams


class OutputSubspace:
    """Finite codes that stand in for the outputs, exactly, for every model whose inputs lie in a given subspace.

    With Z the samples' coordinates in that subspace, task t matters only along the directions Y_t' Z_t.
    """

    def __init__(self, outputs: Outputs, right: Tensor) -> None:
        self.outputs = outputs
        self._spaces: list[Subspace] = []
        if isinstance(outputs, OutputGrams):
            self._spaces = [Subspace(Gram(task.gram)) for task in outputs.tasks]
            for space, n in zip(self._spaces, outputs.split(right), strict=True):
                space.extend(n)

    def extend(self, image: Tensor) -> Codes:
        """Cover some more columns of Z, and return the codes."""
        if isinstance(self.outputs, Codes):
            return self.outputs
        if len(self._spaces) == 1 and len(rows := self.outputs.tasks[0].rows) == len(image):
            self._spaces[0].extend(image[rows])
            return Codes(self._spaces[0].image[rows.argsort()])
        blocks = []
        for space, task in zip(self._spaces, self.outputs.tasks, strict=True):
            space.extend(image[task.rows])
            blocks.append(image.new_full((len(image), space.image.shape[1]), torch.nan))
            blocks[-1][task.rows] = space.image
        return codes_of(torch.cat(blocks, dim=1))

    def coordinates(self, right: Tensor) -> Tensor:
        """From a right factor of the outputs to one of the codes."""
        if isinstance(self.outputs, Codes):
            return right
        return torch.cat([s.coordinates(n) for s, n in zip(self._spaces, self.outputs.split(right), strict=True)])

    def lift(self, right: Tensor) -> Tensor:
        """From a right factor of the codes to one of the outputs."""
        if isinstance(self.outputs, Codes):
            return right
        parts = right.split([space.basis.shape[1] for space in self._spaces])
        return torch.cat([space.basis @ part for space, part in zip(self._spaces, parts, strict=True)])
