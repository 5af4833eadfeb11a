"""Targets with a value for each element of a row: masks, heat maps and sequences.

Losses, distances and scores are means over the elements whose target is known, as with torch's `ignore_index`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core import metrics
from cross_learning.core.distances import DISTANCES, Distance
from cross_learning.core.metrics import Metric, SummedMetric, Sums
from cross_learning.core.spec import LoaderSpec
from cross_learning.core.targets.base import Target, check_classes, check_labels
from cross_learning.core.targets.per_row import weights_of_classes
from cross_learning.errors import UsageError, require

_IGNORED = -100  # by torch's cross-entropy


class Dense(Target):
    """The outputs and the targets keep the shapes that the network and the loader gave them."""

    usual_loss: Callable[..., Tensor]
    usually_ignored: float = _IGNORED
    loss_takes_targets_as_given = False

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self.num_outputs, self.axis = spec.num_outputs, spec.channel_axis
        self.ignore_index = self.usually_ignored if spec.ignore_index is None else spec.ignore_index
        self._has_channels = len(spec.output_shape) > 0 and [0, *spec.output_shape][self.axis] == self.num_outputs

    def as_rows(self, outputs: Tensor) -> Tensor:
        return outputs

    def channels_second(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        _require_fit(predictions.shape, targets.shape)
        known, targets = self.known(targets, predictions), targets.reshape(predictions.shape).to(predictions)
        return self._moved(predictions), self._moved(targets.where(known, math.nan))

    def _moved(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(self.axis, 1) if self._has_channels else outputs[:, None]

    def known(self, targets: Tensor, like: Tensor | None = None) -> Tensor:
        """Which targets count: with the rows first and all else flat, or in the shape of `like`."""
        if not targets.is_floating_point():
            known = targets.long() != self.ignore_index  # as bytes, -100 would be 156
        else:
            known = ~targets.isnan() & (targets != self.ignore_index)
        return known.reshape((len(targets), -1) if like is None else like.shape)

    def elements(self, targets: Tensor) -> Tensor:
        return self.known(targets).count_nonzero(1)

    def row_means(self, values: Tensor, known: Tensor) -> Tensor:
        """Each row's mean of the values that are known."""
        values, known = values.reshape(len(values), -1), known.reshape(len(known), -1)
        return values.where(known, 0).sum(1) / known.count_nonzero(1).clamp_min(1)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        pair = (outputs, targets) if self.loss_takes_targets_as_given else self._for_loss(outputs, targets)
        losses = self._losses(type(self).usual_loss, *pair)
        return self.row_means(losses, self.known(targets)) if losses.numel() == targets.numel() > 1 else losses.mean(-1)

    def _for_loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        _require_fit(outputs.shape, targets.shape)
        return outputs, targets.reshape(outputs.shape).to(outputs).where(self.known(targets, outputs), 0)

    def row_distances(self, distance: Distance, outputs: Tensor, central: Tensor, targets: Tensor) -> Tensor:
        own, other = (self._moved(x).movedim(1, -1) for x in (outputs, central))
        if distance not in DISTANCES.values():  # the user's takes plain rows, which costs a copy
            own, other = own.flatten(0, -2), other.flatten(0, -2)
        known = self.known(targets)
        if known.numel() * self.num_outputs != own.numel():  # a target for each channel
            known = self._moved(self.known(targets, outputs)).any(1)
        return self.row_means(distance(own, other).reshape(len(outputs), -1), known)

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        raise UsageError("Dense predictions fit no table. Take them from trainer.predict, or from the model itself.")


def _require_fit(outputs: Sequence[int], targets: Sequence[int]) -> None:
    if [size for size in outputs if size != 1] != [size for size in targets if size != 1]:
        raise UsageError(
            f"The network's outputs need targets of shape {list(outputs)}, and a batch's have {list(targets)}. Resize "
            "or pad one of them."
        )


class DenseClasses(Dense):
    """A class for each element, with cross-entropy.

    Args:
        class_weights: A weight for each class by name (1 for those left out).
    """

    usual_loss, distance, outputs_are = functional.cross_entropy, "logits", "logits, in the order of classes"
    weights: Tensor | None

    def __init__(self, spec: LoaderSpec, class_weights: dict[str, float] | None = None) -> None:
        super().__init__(spec)
        require(spec.classes, "This `target` needs classes, and the data has none. Leave it out.")
        self.register_buffer("weights", weights_of_classes(spec, class_weights), persistent=False)
        overlaps, accuracy = (Dice(self), Iou(self)), ElementAccuracy(self)
        self._is_mask = self.axis == 1 and len(spec.output_shape) > 1
        self.metrics = (*overlaps, accuracy) if self._is_mask else (accuracy, *overlaps)

    def reported(self) -> Sequence[Metric]:
        return self.metrics if self._is_mask else self.metrics[:1]  # Dice keeps sums for each word of a vocabulary

    def prepare(self, targets: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
        if check:
            check_classes(targets[self.known(targets, targets)].long(), self.num_outputs)
        return targets

    def channels_second(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        predictions = self._moved(predictions)
        _require_fit(shape := predictions[:, 0].shape, targets.shape)
        if targets.is_floating_point() or self.ignore_index != _IGNORED:
            targets = targets.long().where(self.known(targets, targets), _IGNORED)
        return predictions, targets.long().reshape(shape)

    def _for_loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        outputs, classes = self.channels_second(outputs, targets)
        return outputs, classes.clamp_min(0)

    def _losses(self, usual: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = super()._losses(usual, outputs, targets)
        if self.weights is None:
            return losses
        require(losses.numel() == targets.numel(), "With `class_weights`, `loss` must give a value per element.")
        return losses * self.weights[targets.long().clamp(0, self.num_outputs - 1)].view_as(losses)

    def correct(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Which elements are right, and which are known."""
        predictions, classes = self.channels_second(predictions, targets)
        return predictions.max(1).indices == classes, classes >= 0

    def overlaps(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each row and class: the elements both predicted and true, and those predicted plus those true."""
        predictions, classes = self.channels_second(predictions, targets)
        predicted, classes = (x.reshape(len(x), -1) for x in (predictions.max(1).indices, classes))
        known, hit = (classes >= 0).float(), (predicted == classes).float()
        empty = known.new_zeros(len(known), self.num_outputs)
        sizes = empty.scatter_add(1, predicted, known).scatter_add_(1, classes.clamp_min(0), known)
        first = int(self.num_outputs == 2)  # of two classes, the first is the background
        return empty.scatter_add(1, predicted, hit)[:, first:], sizes[:, first:]


class DenseLabels(Dense):
    """Any number of labels for each element, such as one mask per channel, with binary cross-entropy."""

    usual_loss, outputs_are = functional.binary_cross_entropy_with_logits, "logits; above 0 means present"

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self.metrics = (Dice(self), Iou(self), ElementAccuracy(self))

    def prepare(self, targets: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
        if check:
            check_labels(targets[self.known(targets, targets)].to(dtype))
        return super().prepare(targets, dtype, check)

    def correct(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Which labels are right, and which are known."""
        predictions, labels = self.channels_second(predictions, targets)
        return (predictions > 0) == (labels > 0.5), ~labels.isnan()

    def overlaps(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """For each row and label: the elements both predicted and true, and those predicted plus those true."""
        predictions, labels = (x.reshape(*x.shape[:2], -1) for x in self.channels_second(predictions, targets))
        predicted, true = (predictions > 0) & ~labels.isnan(), labels > 0.5
        return (predicted & true).sum(2), predicted.sum(2) + true.sum(2)


class DenseNumbers(Dense):
    """Numbers for each element, with the squared error."""

    usual_loss, outputs_are = functional.mse_loss, "values in the target's units"
    usually_ignored = math.nan

    def __init__(self, spec: LoaderSpec) -> None:
        super().__init__(spec)
        self.metrics = (ElementRmse(self), ElementMae(self))


class _OfElements(SummedMetric):
    def __init__(self, target: Any) -> None:
        self.target = target

    def _errors(self, predictions: Tensor, targets: Tensor, power: int) -> Tensor:
        errors = torch.sub(*self.target.channels_second(predictions, targets))
        return self.target.row_means(errors.abs() ** power, ~errors.isnan())


class ElementRmse(_OfElements, metrics.Rmse):
    name = "rmse"

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"squared": self._errors(predictions, targets, 2)}


class ElementMae(_OfElements, metrics.Mae):
    name = "mae"

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"absolute": self._errors(predictions, targets, 1)}


class ElementAccuracy(_OfElements):
    name = "accuracy"
    higher_is_better = in_percent = True

    def per_row(self, predictions: Tensor, targets: Tensor) -> Tensor:
        right, known = self.target.correct(predictions, targets)
        return self.target.row_means(right.to(predictions), known)


class Dice(_OfElements):
    """2 |A and B| / (|A| + |B|) over all elements, as a mean over the classes or labels that are predicted or true."""

    higher_is_better, terms_name = True, "overlaps"

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        elements = self.target.elements(targets).clamp_min(1)[:, None].to(predictions)
        shares = zip(("both", "sizes"), self.target.overlaps(predictions, targets), strict=True)
        return {
            f"{name}_{i}": column
            for name, counts in shares
            for i, column in enumerate((counts.to(elements) / elements).T)
        }

    def from_sums(self, sums: Sums) -> np.ndarray:
        count = sum(name.startswith("both_") for name in sums)
        both, sizes = (np.stack([sums[f"{name}_{i}"].sum(-1) for i in range(count)]) for name in ("both", "sizes"))
        with np.errstate(invalid="ignore"):
            return np.nansum(self._ratio(both, sizes), 0) / (sizes > 0).sum(0)

    def _ratio(self, both: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return 2 * both / sizes


class Iou(Dice):
    """|A and B| / |A or B|, taken as Dice is."""

    def _ratio(self, both: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return both / (sizes - both)
