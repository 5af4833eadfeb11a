"""The surrogate problem from kernel matrices alone, as the paper states it: nothing is centred or selected."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cross_learning.structured.arrays import as_matrix, as_numpy, check_choice, check_positive, require_memory
from cross_learning.structured.kernels import Gram, check_gram
from cross_learning.structured.outputs import OutputGrams, Task
from cross_learning.structured.path import Penalty, RidgePath, Solver, TraceNormPath, check_solver


@dataclass
class Weights:
    """The weighting function alpha(x) = N M' v_x. `certificate` is NaN for ridge, which has no `right` factor N."""

    left: Tensor
    right: Tensor | None
    certificate: float

    def __call__(self, kernel_rows: Any) -> Tensor:
        """alpha for each row k(x, x_1), ..., k(x, x_n): a column for each sample of each task, task after task."""
        rows = as_matrix(kernel_rows, "kernel_rows", self.left.device)
        if rows.shape[1] != len(self.left):
            raise ValueError(f"`kernel_rows` has {rows.shape[1]} columns: give {len(self.left)}, one for each sample")
        return rows @ self.left if self.right is None else rows @ self.left @ self.right.T


def fit_weights(
    input_gram: Any,
    output_grams: Any,
    regularization: float,
    *,
    rows: Sequence[Any] | None = None,
    penalty: Penalty = "trace_norm",
    rank: int | None = None,
    solver: Solver = "subspace",
    tol: float = 1e-6,
    max_iter: int | None = None,
) -> Weights:
    """Learn alpha, with which  argmin_y sum_i alpha_i(x) loss(y, y_i)  is the prediction for any loss.

    Args:
        input_gram: Kx, n x n. The work is done on its device.
        output_grams: Ky, n x n; or, with `rows`, one matrix for each task, between the outputs that it has.
        regularization: lam.
        rows: For each task, the indices of the samples on which its output was observed.
        penalty, rank, solver, tol, max_iter: As in `TraceNormEstimator`; ridge uses none of the last four.
    """
    check_positive("regularization", regularization)
    check_choice("penalty", penalty, Penalty)
    check_solver(tol, max_iter, rank, solver)
    device = input_gram.device if isinstance(input_gram, Tensor) else torch.device("cpu")
    inputs = Gram(as_matrix(input_gram, "input_gram", device))
    check_gram(inputs.matrix, "input_gram")
    size = len(inputs.matrix)
    if rows is None:
        rows, output_grams = [range(size)], [output_grams]
    if len(rows) != len(output_grams) or not len(rows):
        raise ValueError(f"`output_grams` has {len(output_grams)} entries and `rows` {len(rows)}: give one per task")
    tasks = [_task(number, *pair, size, device) for number, pair in enumerate(zip(rows, output_grams, strict=True))]
    outputs = OutputGrams(tasks)
    if penalty == "ridge":
        what = f"Ridge on {size:,} samples and {outputs.width:,} outputs"
        require_memory(size * (2 * outputs.width + 3 * size), device, what, "use the trace norm, or fewer samples")
        fit = RidgePath(inputs, outputs, tol, max_iter).solve(regularization)
    else:
        fit = TraceNormPath(inputs, outputs, rank, solver, tol, max_iter).solve(regularization)
    fit.warn()
    return Weights(fit.left, fit.right, fit.certificate)


def _task(number: int, rows: Any, gram: Any, size: int, device: torch.device) -> Task:
    name, indices = f"The output Gram matrix of task {number}", as_numpy(rows)
    matrix = as_matrix(gram, name, device)
    check_gram(matrix, name)
    valid = indices.ndim == 1 and indices.dtype.kind in "iu" and ((indices >= 0) & (indices < size)).all()
    if not valid or len(indices) != len(matrix) or len(set(indices.tolist())) != len(indices):
        raise ValueError(f"{name} has {len(matrix)} rows: it needs as many different sample indices below {size}")
    return Task(torch.tensor(indices.tolist(), device=device), matrix)
