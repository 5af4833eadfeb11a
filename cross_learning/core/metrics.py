"""How predictions are scored. Each metric states its direction.

`predictions` are logits for classes and label sets, and values in the target's units for numbers.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.factories import Part, build
from cross_learning.errors import require

Sums = Mapping[str, np.ndarray]
"""Sums of per-row values by name, and the number of rows under "count". The last axis is the classes, if any."""
_LARGEST_LOG_LOSS = -math.log(1e-15)  # so that one ruled-out class does not decide the mean


def wide_dtype(device: torch.device) -> torch.dtype:
    """float64 wherever the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def snake_case(name: str) -> str:
    """A class's name as a tag."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class Metric(Part):
    """A score of many rows at once. Set `higher_is_better` and write `score`."""

    higher_is_better: bool
    in_percent = False

    @property
    def name(self) -> str:
        """Its tag in the logs. By default the class's name in snake case."""
        return snake_case(type(self).__name__)

    def score(self, predictions: Tensor, targets: Tensor) -> float:
        """The score of one domain's rows or of all, gathered from all ranks. NaN where it is undefined."""
        raise NotImplementedError(f"{type(self).__name__} needs a method score(predictions, targets).")


class SummedMetric(Metric):
    """The mean of a value per row, so that no predictions are kept. Set `higher_is_better` and write `per_row`."""

    terms_name = ""
    """Metrics with the same one have the same `terms`, which are then computed once."""

    def per_row(self, predictions: Tensor, targets: Tensor) -> Tensor:
        """One value for each row."""
        raise NotImplementedError(f"{type(self).__name__} needs a method per_row(predictions, targets).")

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The per-row values to add up. With `from_sums`, override it for a score that is no plain mean."""
        return {self.name: self.per_row(predictions, targets)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        """The score, for any leading axes."""
        return mean_of(sums, self.name)


def mean_of(sums: Sums, name: str, over: str = "count") -> np.ndarray:
    """A value's mean, NaN where there are no rows."""
    with np.errstate(invalid="ignore"):
        return sums[name].sum(-1) / sums[over].sum(-1)


class Loss(SummedMetric):
    """The loss itself, whose sums are always kept."""

    higher_is_better = False

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {}


class Accuracy(SummedMetric):
    higher_is_better = in_percent = True
    terms_name = "correct"

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"correct": predictions.argmax(-1) == targets}

    def from_sums(self, sums: Sums) -> np.ndarray:
        return mean_of(sums, "correct")


class BalancedAccuracy(Accuracy):
    """The mean recall of the classes that occur."""

    def from_sums(self, sums: Sums) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.nansum(sums["correct"] / sums["count"], -1) / (sums["count"] > 0).sum(-1)


class LogLoss(SummedMetric):
    higher_is_better = False

    def per_row(self, predictions: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(predictions, targets, reduction="none").clamp_max(_LARGEST_LOG_LOSS)


class Mae(SummedMetric):
    higher_is_better = False

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"absolute": (predictions - targets.view_as(predictions)).abs().mean(-1)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        return mean_of(sums, "absolute")


class Rmse(SummedMetric):
    higher_is_better = False

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"squared": (predictions - targets.view_as(predictions)).square().mean(-1)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        return np.sqrt(mean_of(sums, "squared"))


class R2(SummedMetric):
    """The share of the variance that is explained, as a mean over the outputs. Undefined for a constant target.

    Args:
        centre: About each output's mean. Sums of squares around a point far from it would lose the variance.
    """

    higher_is_better = True

    def __init__(self, centre: Sequence[float] = (0.0,)) -> None:
        self.centre = centre

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        targets = targets.view_as(predictions).to(wide_dtype(targets.device))
        centred = targets - targets.new_tensor(self.centre)
        parts = {"residual": (predictions - targets).square(), "target": centred, "target_squared": centred.square()}
        return {f"{name}_{i}": column for name, values in parts.items() for i, column in enumerate(values.T)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        scores = []
        for i in range(sum(name.startswith("residual_") for name in sums) or 1):
            residual, mean, square = (mean_of(sums, f"{name}_{i}") for name in ("residual", "target", "target_squared"))
            variance = square - mean**2
            scores.append(1 - residual / np.where(variance > 1e-14 * square, variance, np.nan))
        return np.mean(scores, 0)


class LabelAccuracy(SummedMetric):
    """The share of the known labels that are right."""

    name = "accuracy"
    higher_is_better = in_percent = True

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"correct": ((predictions > 0) == targets).sum(-1), "known": (~targets.isnan()).sum(-1)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        return mean_of(sums, "correct", "known")


class LabelLogLoss(SummedMetric):
    """Binary cross-entropy, as a mean over the known labels."""

    name = "log_loss"
    higher_is_better = False

    def terms(self, predictions: Tensor, targets: Tensor) -> dict[str, Tensor]:
        losses = functional.binary_cross_entropy_with_logits(predictions, targets.to(predictions), reduction="none")
        return {"log_loss": losses.nansum(-1), "known": (~targets.isnan()).sum(-1)}

    def from_sums(self, sums: Sums) -> np.ndarray:
        return mean_of(sums, "log_loss", "known")


def _one_against_the_rest(binary: Callable[..., Tensor], logits: Tensor, targets: Tensor) -> float:
    """A mean over the classes or labels that have both positive and negative rows. Of two classes, the second."""
    if targets.ndim == 2:
        columns = list(zip(logits.double().sigmoid().T, targets.T, strict=True))
    else:
        columns = [(column, (targets == c).double()) for c, column in enumerate(logits.double().softmax(-1).T)]
        columns = columns[1:] if len(columns) == 2 else columns
    scores = []
    for probabilities, truth in columns:
        if (truth == 0).any() and (truth == 1).any():
            known = ~truth.isnan()
            scores.append(float(binary(probabilities[known], truth[known].long(), validate_args=False)))
    return float(np.mean(scores)) if scores else math.nan


class Auroc(Metric):
    higher_is_better = True

    def score(self, predictions: Tensor, targets: Tensor) -> float:
        from torchmetrics.functional.classification import binary_auroc  # slow to import

        return _one_against_the_rest(binary_auroc, predictions, targets)


class AveragePrecision(Metric):
    higher_is_better = True

    def score(self, predictions: Tensor, targets: Tensor) -> float:
        from torchmetrics.functional.classification import binary_average_precision  # slow to import

        return _one_against_the_rest(binary_average_precision, predictions, targets)


FOR_CLASSES = (Accuracy(), BalancedAccuracy(), LogLoss(), Auroc(), AveragePrecision())
FOR_NUMBERS = (Rmse(), Mae(), R2())
FOR_LABEL_SETS = (LabelLogLoss(), LabelAccuracy(), Auroc(), AveragePrecision())


def split_metric(tag: str) -> tuple[str, str]:
    """A tag's metric, and how it is taken over the domains: mean, worst, or "" for over all samples."""
    name = tag.removesuffix("_mean").removesuffix("_worst")
    return name, tag[len(name) + 1 :]


def choose_metric(option: Any, offered: tuple[Metric, ...]) -> tuple[Metric, str]:
    """The metric that the option names, and its tag. By default the first offered, as a mean over domains."""
    option = option or f"{offered[0].name}_mean"
    name, over_domains = split_metric(option) if isinstance(option, str) else (option, "")
    known = {metric.name: metric for metric in offered}
    if isinstance(name, str) and "." not in name:
        require(
            name in known,
            f"`metric` is {option!r}. For this data give one of {', '.join(known)}, or an import path. Add _mean or "
            f"_worst to take it over the domains, as in {offered[0].name}_mean.",
        )
        name = known[name]
    require(not inspect.isroutine(name), "`metric` is a function. Give an object of torchmetrics, or a Metric.")
    metric = build(name, "metric", {}, Metric)
    require(hasattr(metric, "higher_is_better"), f"The metric {metric.name} has no direction. Set higher_is_better.")
    return metric, f"{metric.name}_{over_domains}".rstrip("_")
