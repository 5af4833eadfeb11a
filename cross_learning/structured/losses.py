"""Losses for classes, label sets and arbitrary outputs, each with the code and the decoder that belong to it.

Every loss here is linear in a code of the true output. Regressing that code therefore estimates the expected loss of
each prediction, and the decoder returns  argmin_y sum_i alpha_i(x) loss(y, y_i)  exactly.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cross_learning.structured.arrays import as_matrix, as_numpy, require_memory
from cross_learning.structured.kernels import center_gram_, check_gram
from cross_learning.structured.outputs import OutputGrams, Outputs, Task, codes_of


@dataclass
class Surrogate:
    """What to regress. The decoder gets `offset` + the regression's output, which `readout` maps first if given."""

    outputs: Outputs
    offset: Tensor
    readout: Tensor | None = None


class StructuredLoss(ABC):
    """A loss, the code of its outputs, and its decoder."""

    def check(self, y: Any) -> np.ndarray:
        """The outputs as an array with one entry or row per sample."""
        return as_numpy(y)

    @abstractmethod
    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        """The centred codes of the training outputs. Remembers what `decode` needs to know of them."""

    @abstractmethod
    def decode(self, scores: Tensor) -> np.ndarray:
        """The prediction with the least expected loss, for each row of estimated codes."""

    @abstractmethod
    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        """Each sample's loss; NaN for a sample that cannot be scored."""

    def evaluate(self, predictor: Any, inputs: Any, y: Any) -> np.ndarray:
        """Each sample's loss under a fitted `Predictor`."""
        return self(predictor.predict(inputs, self), y)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ZeroOneLoss(StructuredLoss):
    """Multiclass classification. `y` holds one label per sample, of any type that sorts."""

    def check(self, y: Any) -> np.ndarray:
        y = as_numpy(y)
        if y.ndim != 1:
            raise ValueError(
                f"ZeroOneLoss takes one label per sample, but y has shape {y.shape}: "
                "for a matrix, pass loss=HammingLoss(), F1Loss() or PairwiseLoss()"
            )
        if any(label is None or label != label for label in y.tolist()):
            raise ValueError("y holds a missing label: drop the samples that have none")
        if y.dtype.kind == "f" and (y != y.round()).any():
            raise ValueError("y holds fractions, which are not class labels: for ordered values, use CandidateLoss")
        return y

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        self.classes_, indices = np.unique(y, return_inverse=True)
        return _centered(torch.nn.functional.one_hot(torch.as_tensor(indices, device=device)).double())

    def decode(self, scores: Tensor) -> np.ndarray:
        return self.classes_[as_numpy(scores.argmax(1))]

    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        return (as_numpy(predicted) != self.check(y)).astype(float)


class HammingLoss(StructuredLoss):
    """The share of wrong labels. `y` is n x labels of 0 and 1, with NaN where a label is unknown."""

    def check(self, y: Any) -> np.ndarray:
        return _label_matrix(y, missing=True)

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        return _centered(torch.as_tensor(y, device=device))

    def decode(self, scores: Tensor) -> np.ndarray:
        return as_numpy((scores > 0.5).long())

    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        return as_numpy(torch.as_tensor(np.abs(as_numpy(predicted) - self.check(y))).nanmean(1))


class F1Loss(StructuredLoss):
    """One minus each sample's F1 score; two empty sets agree. `y` is n x labels of 0 and 1.

    The code says, for each label and each size s, whether the set has that label and that size. Given the size k of
    the prediction, expected F1 is then a sum over the predicted labels, so the best k labels are found by sorting.
    """

    def check(self, y: Any) -> np.ndarray:
        return _label_matrix(y, missing=False)

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        labels = torch.as_tensor(y, device=device)
        sizes = labels.sum(1, keepdim=True)
        self.sizes_, self.num_labels_ = as_numpy(sizes[sizes > 0].unique()), labels.shape[1]
        what = f"The F1 code of {self.num_labels_} labels in sets of {len(self.sizes_)} sizes"
        require_memory(4 * labels.numel() * len(self.sizes_), device, what, "use HammingLoss, or fewer labels")
        joint = labels[:, :, None] * (sizes == labels.new_tensor(self.sizes_))[:, None, :]
        return _centered(torch.cat([(sizes == 0).double(), joint.flatten(1)], dim=1))

    def decode(self, scores: Tensor) -> np.ndarray:
        sizes = scores.new_tensor(self.sizes_)
        joint = scores[:, 1:].reshape(len(scores), self.num_labels_, len(sizes))
        best, chosen = scores[:, 0], scores.new_zeros(len(scores), self.num_labels_)
        for size in range(1, self.num_labels_ + 1):
            gains, labels = (joint @ (2 / (sizes + size))).topk(size, dim=1)
            better = gains.sum(1) > best
            best = torch.where(better, gains.sum(1), best)
            chosen[better] = torch.zeros_like(chosen[better]).scatter_(1, labels[better], 1)
        return as_numpy(chosen.long())

    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        predicted, y = as_numpy(predicted), self.check(y)
        return np.abs(predicted - y).sum(1) / np.maximum(predicted.sum(1) + y.sum(1), 1)


class CandidateLoss(StructuredLoss):
    """Any loss on any objects, minimised over a finite set of candidates.

    Args:
        loss: `loss(prediction, truth)`, a finite number.
        candidates: What may be predicted. By default, the distinct training outputs.
        output_kernel: `output_kernel(y, z)`, a positive definite similarity that says which outputs are alike. Its
            feature space may have infinite dimension. By default an output's code is its loss against each candidate.
    """

    def __init__(
        self,
        loss: Callable[[Any, Any], float],
        candidates: Sequence[Any] | None = None,
        output_kernel: Callable[[Any, Any], float] | None = None,
    ) -> None:
        if candidates is not None and not len(candidates):
            raise ValueError("`candidates` is empty: give at least one, or None for the training outputs")
        self.loss, self.candidates, self.output_kernel = loss, candidates, output_kernel

    def check(self, y: Any) -> np.ndarray:
        if isinstance(y, list | tuple) and not all(np.isscalar(output) for output in y):
            return np.fromiter(y, dtype=object, count=len(y))  # keeps tuples and ragged lists whole
        return as_numpy(y)

    def encode(self, y: np.ndarray, device: torch.device) -> Surrogate:
        distinct, indices = _distinct(y)
        self.candidates_ = distinct if self.candidates is None else self.check(self.candidates)
        what = f"A table of {len(y):,} outputs against {len(self.candidates_):,} candidates"
        require_memory(3 * len(y) * len(self.candidates_), device, what, "pass fewer candidates")
        table = _table(self.loss, self.candidates_, distinct, "loss", device).T[indices]
        if self.output_kernel is None:
            return _centered(table)
        what = f"The output kernel of {len(y):,} samples"
        require_memory(3 * len(y) ** 2, device, what, "leave output_kernel out, or fit on fewer samples")
        gram = _table(self.output_kernel, distinct, distinct, "output_kernel", device)[indices][:, indices]
        check_gram(gram, "The matrix of output_kernel")
        center_gram_(gram)
        outputs = OutputGrams([Task(torch.arange(len(y), device=device), gram)])
        return Surrogate(outputs, table.mean(0), readout=(table - table.mean(0)).T)

    def decode(self, scores: Tensor) -> np.ndarray:
        return self.candidates_[as_numpy(scores.argmin(1))]

    def __call__(self, predicted: Any, y: Any) -> np.ndarray:
        return np.array([self.loss(*pair) for pair in zip(predicted, self.check(y), strict=True)], dtype=float)


def _centered(codes: Tensor) -> Surrogate:
    mean = codes.nanmean(0).nan_to_num()
    return Surrogate(codes_of(codes - mean), mean)


def _label_matrix(y: Any, missing: bool) -> np.ndarray:
    labels = as_numpy(as_matrix(y, "y", missing=True))
    allowed = (labels == 0) | (labels == 1) | (np.isnan(labels) & missing)
    if not allowed.all():
        row, column = np.argwhere(~allowed)[0]
        raise ValueError(f"y[{row}, {column}] is {labels[row, column]}: labels are 0 or 1; only HammingLoss takes NaN")
    return labels


def _distinct(y: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The different outputs, and each sample's index among them, so that a slow loss is called once per pair."""
    first_seen: dict[Any, int] = {}
    firsts = []
    for sample, output in enumerate(y):
        key = (output.shape, *output.ravel().tolist()) if isinstance(output, np.ndarray) else output
        try:
            firsts.append(first_seen.setdefault(key, sample))
        except TypeError:  # an unhashable output counts as new
            firsts.append(sample)
    samples, indices = np.unique(firsts, return_inverse=True)
    return y[samples], indices.tolist()


def _table(
    function: Callable[[Any, Any], float], rows: np.ndarray, columns: np.ndarray, name: str, device: torch.device
) -> Tensor:
    table = np.array([[float(function(row, column)) for column in columns] for row in rows])
    if not np.isfinite(table).all():
        i, j = np.argwhere(~np.isfinite(table))[0]
        raise ValueError(f"{name}({rows[i]!r}, {columns[j]!r}) is {table[i, j]}: it must return finite numbers")
    return torch.as_tensor(table, device=device)
