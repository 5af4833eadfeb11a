"""Targets that belong to a whole row: a class, numbers or a set of labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core import metrics
from cross_learning.core.metrics import Metric, Sums, mean_of
from cross_learning.core.scaling import Rescale
from cross_learning.core.spec import FROM_LOADERS, DataSpec
from cross_learning.core.targets.base import Target, check_classes, check_labels
from cross_learning.errors import UsageError, require

_RULED_OUT = -1e4  # a logit whose probability is 0, and which still fits float16
_NEEDS_COUNTS = (
    "{} needs each domain's class counts. Use a datamodule of this package, or add class_counts to the spec."
)


def weights_of_classes(spec: DataSpec, option: str | dict[str, float] | None) -> Tensor | None:
    """The option `class_weights`, in the order of the classes."""
    if option == "balanced":
        require(spec.class_counts, _NEEDS_COUNTS.format("`class_weights` balanced"))
        counts = torch.tensor(spec.class_counts).sum(0)
        return counts.sum() / ((counts > 0).sum() * counts.clamp_min(1))
    if option is None:
        return None
    given = option if isinstance(option, dict) else {"": -1}
    require(
        all(name in spec.classes and weight >= 0 for name, weight in given.items()),
        f"`class_weights` is {option}. Give balanced, or weights from 0 up for some of {spec.classes}.",
    )
    return torch.tensor([float(given.get(name, 1)) for name in spec.classes])


class Classes(Target):
    """One class per row, with cross-entropy.

    Args:
        class_weights: balanced, or a weight for each class by name (1 for those left out).
    """

    metrics, distance = metrics.FOR_CLASSES, "logits"
    outputs_are = "logits, in the order of classes"
    weights: Tensor | None

    def __init__(self, spec: DataSpec, class_weights: str | dict[str, float] | None = None) -> None:
        super().__init__(spec)
        require(spec.classes, "This `target` needs classes, and the data has none. Leave it out.")
        self.classes = spec.classes
        self.num_outputs = self.strata = len(self.classes)
        self.register_buffer("weights", weights_of_classes(spec, class_weights), persistent=False)

    def prepare(self, targets: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
        if check:
            check_classes(targets.long(), self.num_outputs)
        return targets.reshape(len(targets)).long()

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._losses(functional.cross_entropy, outputs, targets).mean(-1)
        require(losses.ndim or self.weights is None, "With `class_weights`, `loss` must give a value per row.")
        return losses if self.weights is None else losses * self.weights[targets]

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        highest, best = (probabilities := predictions.softmax(-1)).max(-1)
        columns = {"label": [self.classes[c] for c in best.tolist()], "probability": highest.tolist()}
        return columns | _probabilities(self.classes, probabilities)

    def reported(self) -> Sequence[Metric]:
        return self.metrics if len(self.classes) == 2 else self.metrics[:3]  # ranking many classes is slow

    def skill(self, totals: Sums) -> float:
        totals = {name: sums[totals["count"].any(1)] for name, sums in totals.items()}
        counts, balanced = totals["count"], self.weights is not None
        chance = (1 / (counts > 0).sum(1) if balanced else counts.max(1) / counts.sum(1)).mean()
        accuracy = (metrics.BalancedAccuracy() if balanced else metrics.Accuracy()).from_sums(totals).mean()
        by_accuracy = float((accuracy - chance) / max(1 - chance, 1e-9))
        if self.custom_loss:
            return by_accuracy
        # A rare class may never be the likeliest, however well it is ranked. Only the loss shows that.
        mass = counts if self.weights is None else counts * np.array(self.weights.tolist())
        shares = mass / mass.sum(1, keepdims=True).clip(1e-9)
        constant = (-(mass * np.log(shares.clip(1e-9))).sum(1) / counts.sum(1)).mean()
        return max(by_accuracy, float(1 - mean_of(totals, "loss").mean() / max(constant, 1e-9)))


class DomainClasses(Classes):
    """Classes, of which a domain only ever predicts those that its training samples have."""

    absent: Tensor

    def __init__(self, spec: DataSpec, class_weights: str | dict[str, float] | None = None) -> None:
        super().__init__(spec, class_weights)
        require(spec.class_counts, _NEEDS_COUNTS.format("domain_classes"))
        self.register_buffer("absent", torch.tensor(spec.class_counts) == 0, persistent=False)

    def restrict(self, outputs: Tensor, domains: Tensor | int) -> Tensor:
        absent = self.absent[domains]
        # Centred, so that a shift of all logits, which changes no probability, counts for no distance either.
        mean = outputs.masked_fill(absent, 0).sum(-1, keepdim=True) / (~absent).sum(-1, keepdim=True).clamp_min(1)
        return (outputs - mean).masked_fill(absent, _RULED_OUT)


class Numbers(Target):
    """One or more numbers per row, with the squared error of their standardised values."""

    outputs_are = "values in the target's units"

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        require(not spec.classes and not spec.labels, "This `target` needs numbers. Leave it out.")
        self.mean, self.std = spec.target_mean, spec.target_std
        self.num_outputs, self.one_number = len(self.mean), len(self.mean) == 1
        self._standardised = spec.input_kind != FROM_LOADERS
        self.metrics = (metrics.Rmse(), metrics.Mae(), metrics.R2(self.mean))
        self.units = Rescale(self.mean, self.std, stored=False)

    def prepare(self, targets: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
        require(not check or targets.isfinite().all(), "A target is NaN or infinite. Fill it in, or drop the sample.")
        return targets.reshape(len(targets), self.num_outputs).to(dtype)

    def standardise(self, targets: Tensor) -> Tensor:
        """The targets in the units of the network's outputs."""
        return self.units.undo(targets.view(-1, self.num_outputs))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(functional.mse_loss, outputs, self.standardise(targets).to(outputs.dtype)).mean(-1)

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        return {"label": predictions[:, 0].tolist(), "probability": [None] * len(predictions)}

    def reported(self) -> Sequence[Metric]:
        return self.metrics if self.num_outputs == 1 else self.metrics[:2]  # r2 keeps three sums for each output

    def skill(self, totals: Sums) -> float:
        return 0.0 if self.custom_loss or not self._standardised else float(1 - np.nanmean(mean_of(totals, "loss")))


class Counts(Numbers):
    """How often something happened. An output is the mean over `std`, and the loss is the Poisson deviance."""

    outputs_are = "expected counts"

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.mean = [0.0]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        means, targets = (outputs * self.std[0]).clamp_min(1e-12), targets.view(-1, 1).to(outputs)
        return 2 * (means - targets + torch.xlogy(targets, targets / means))[:, 0]

    def skill(self, totals: Sums) -> float:
        return 0.0


class LabelSets(Target):
    """Any number of labels per row, with binary cross-entropy. A label that is NaN is unknown, and has no loss."""

    metrics, outputs_are = metrics.FOR_LABEL_SETS, "logits, in the order of labels; above 0 means present"

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        require(spec.labels, "This `target` needs label sets, and the data has none. Leave it out.")
        self.labels = spec.labels
        self.num_outputs = len(self.labels)

    def prepare(self, targets: Tensor, dtype: torch.dtype, check: bool) -> Tensor:
        if check:
            check_labels(targets.to(dtype))
        return targets.reshape(len(targets), self.num_outputs).to(dtype)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._losses(functional.binary_cross_entropy_with_logits, outputs, targets.nan_to_num().to(outputs))
        if losses.shape == outputs.shape:
            return (losses * ~targets.isnan()).mean(-1)
        if targets.isnan().any():
            raise UsageError("With unknown labels, `loss` must give a value per row and label, so that they drop out.")
        return losses.mean(-1)

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        present = [";".join(np.compress(row, self.labels)) for row in (predictions > 0).numpy()]
        return {
            "label": present,
            "probability": [None] * len(present),
            **_probabilities(self.labels, predictions.sigmoid()),
        }


def _probabilities(names: Sequence[str], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability/{name}": column for name, column in zip(names, probabilities.T.tolist(), strict=True)}
