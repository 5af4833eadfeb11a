"""What is predicted: classes, numbers or label sets. A target has the loss, the metrics and the decoding."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cross_learning.core import metrics
from cross_learning.core.factories import Factory, build, resolve
from cross_learning.core.metrics import Metric, Sums, mean_of
from cross_learning.core.scaling import Rescale
from cross_learning.errors import UsageError, require

Spec = Mapping[str, Any]
_RULED_OUT = -1e4  # a logit whose probability is 0, and which still fits float16


class Target(nn.Module):
    """Made from a datamodule's spec. A subclass sets `num_outputs` and `metrics`, and writes `loss` and `decode`."""

    num_outputs: int
    metrics: tuple[Metric, ...]
    """What the `metric` option may name. The first is its default."""
    distance = "squared"
    """The functional constraint's default distance."""
    strata = 1
    """If above 1, the targets are indices below it, and a metric's sums are kept apart by them."""
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    """A prediction is `mean + std * output`."""
    outputs_are = "the network's outputs"

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.custom_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One value per row."""
        raise NotImplementedError(f"{type(self).__name__} needs a method loss(outputs, targets).")

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        """The columns that `predict` writes."""
        raise NotImplementedError(f"{type(self).__name__} needs a method decode(predictions).")

    def restrict(self, outputs: Tensor, domains: Tensor | int) -> Tensor:
        """Change the outputs according to each row's domain, before they are trained on, scored or served."""
        return outputs

    def reported(self) -> Sequence[Metric]:
        """The metrics that are logged whichever is selected."""
        return self.metrics

    def skill(self, totals: Sums) -> float:
        """An epoch's training fit, from 0 for the best constant to 1. A run stops if it falls back to 0."""
        return 0.0

    def _losses(self, usual: Callable[..., Tensor], outputs: Tensor, targets: Tensor) -> Tensor:
        """The user's loss, or else the usual one, as (rows, any number of terms)."""
        losses = self.custom_loss(outputs, targets) if self.custom_loss else usual(outputs, targets, reduction="none")
        if losses.shape[:1] != outputs.shape[:1]:
            raise UsageError(f"`loss` gives shape {list(losses.shape)} for {len(outputs)} rows. Give a value per row.")
        return losses.reshape(len(outputs), -1)


class Classes(Target):
    """One class per row, with cross-entropy.

    Args:
        class_weights: balanced, or a weight for each class by name (1 for those left out).
    """

    metrics, distance = metrics.FOR_CLASSES, "logits"
    outputs_are = "logits, in the order of classes"
    weights: Tensor | None

    def __init__(self, spec: Spec, class_weights: str | dict[str, float] | None = None) -> None:
        super().__init__(spec)
        require(spec.get("classes"), "This `target` needs classes, and the data has none. Leave it out.")
        self.classes, weights = spec["classes"], None
        self.num_outputs = self.strata = len(self.classes)
        if class_weights == "balanced":
            counts = torch.tensor(spec["class_counts"]).sum(0)
            weights = counts.sum() / ((counts > 0).sum() * counts.clamp_min(1))
        elif class_weights is not None:
            given = class_weights if isinstance(class_weights, dict) else {"": -1}
            require(
                all(name in self.classes and weight >= 0 for name, weight in given.items()),
                f"`class_weights` is {class_weights}. Give balanced, or weights from 0 up for some of {self.classes}.",
            )
            weights = torch.tensor([float(given.get(name, 1)) for name in self.classes])
        self.register_buffer("weights", weights, persistent=False)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._losses(functional.cross_entropy, outputs, targets).mean(-1)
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

    def __init__(self, spec: Spec, class_weights: str | dict[str, float] | None = None) -> None:
        super().__init__(spec, class_weights)
        require("class_counts" in spec, "domain_classes needs class_counts in the datamodule's spec. Add it.")
        self.register_buffer("absent", torch.tensor(spec["class_counts"]) == 0, persistent=False)

    def restrict(self, outputs: Tensor, domains: Tensor | int) -> Tensor:
        absent = self.absent[domains]
        # Centred, so that a shift of all logits, which changes no probability, counts for no distance either.
        mean = outputs.masked_fill(absent, 0).sum(-1, keepdim=True) / (~absent).sum(-1, keepdim=True).clamp_min(1)
        return (outputs - mean).masked_fill(absent, _RULED_OUT)


class Numbers(Target):
    """One or more numbers per row, with the squared error of their standardised values."""

    outputs_are = "values in the target's units"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        require(not spec.get("classes") and not spec.get("labels"), "This `target` needs numbers. Leave it out.")
        self.mean, self.std = spec.get("target_mean", [0.0]), spec.get("target_std", [1.0])
        self.num_outputs = len(self.mean)
        self.metrics = (metrics.Rmse(), metrics.Mae(), metrics.R2(self.mean))
        self.units = Rescale(self.mean, self.std, stored=False)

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
        return 0.0 if self.custom_loss else float(1 - np.nanmean(mean_of(totals, "loss")))


class LabelSets(Target):
    """Any number of labels per row, with binary cross-entropy. A label that is NaN is unknown, and has no loss."""

    metrics, outputs_are = metrics.FOR_LABEL_SETS, "logits, in the order of labels; above 0 means present"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        require(spec.get("labels"), "This `target` needs label sets, and the data has none. Leave it out.")
        self.labels = spec["labels"]
        self.num_outputs = len(self.labels)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self._losses(functional.binary_cross_entropy_with_logits, outputs, targets.nan_to_num().to(outputs))
        if losses.shape != outputs.shape:
            raise UsageError(
                "For label sets `loss` must give a value per row and label, so that unknown ones drop out."
            )
        return (losses * ~targets.isnan()).mean(-1)

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        present = [";".join(np.compress(row, self.labels)) for row in (predictions > 0).numpy()]
        return {
            "label": present,
            "probability": [None] * len(present),
            **_probabilities(self.labels, predictions.sigmoid()),
        }


def _probabilities(names: Sequence[str], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability/{name}": column for name, column in zip(names, probabilities.T.tolist(), strict=True)}


TARGETS = {"classes": Classes, "domain_classes": DomainClasses, "numbers": Numbers, "label_sets": LabelSets}


def make_target(spec: Spec, option: Factory | None, loss: Factory | None, class_weights: object) -> Target:
    """The target that the options name. By default the one that suits the data."""
    option = option or ("classes" if spec.get("classes") else "label_sets" if spec.get("labels") else "numbers")
    require(class_weights is None or spec.get("classes"), "`class_weights` needs classes. Leave it out.")
    weights = {} if class_weights is None else {"class_weights": class_weights}
    target = build(option, "target", TARGETS, Target, spec, **weights)
    if loss is not None:
        target.custom_loss = _per_row(resolve(loss, "loss", {}))
    return target


def _per_row(loss: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Make a loss from a function, a class or a built module, without the mean that torch's losses take."""
    if isinstance(loss, nn.Module) and hasattr(loss, "reduction"):
        unreduced: Any = copy.deepcopy(loss)
        unreduced.reduction = "none"
        return unreduced
    try:
        if "reduction" in inspect.signature(loss).parameters:
            loss = functools.partial(loss, reduction="none")
        return loss() if inspect.isclass(getattr(loss, "func", loss)) else loss
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make `loss` ({error.__cause__ or error}). Check its init_args.") from error
