"""The contract of a target."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.distances import Distance
from cross_learning.core.metrics import Loss, Metric, Sums
from cross_learning.core.spec import DataSpec
from cross_learning.errors import UsageError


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
    one_number = False
    """Whether this is the plain regression for which there are intervals."""
    _loss_is_one_value = False

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.custom_loss: Callable[[Tensor, Tensor], Tensor] | None = None

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One value per row, or one for all of a domain's rows in a batch."""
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

    def prepare(self, targets: Any, dtype: torch.dtype, check: bool) -> Any:
        """A plain loader's targets as `loss` takes them, with floats in `dtype`. A `check` reads their values."""
        return targets.to(dtype) if isinstance(targets, Tensor) and targets.is_floating_point() else targets

    def as_rows(self, outputs: Tensor) -> Tensor:
        """A network's outputs as `loss` takes them."""
        return outputs[:, None] if outputs.ndim == 1 else outputs

    def elements(self, targets: Tensor) -> Tensor | None:
        """How many known targets each row has, if the rows differ in that. A row counts so many times."""
        return None

    def channels_second(self, predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Both with an element's several values along axis 1. Unknown targets are NaN, or negative for classes."""
        return predictions, targets

    def row_losses(self, outputs: Tensor, targets: Any, sizes: Sequence[int]) -> Tensor:
        """Each row's loss. One that gives one value for a batch is taken on each domain's rows apart."""
        if not self._loss_is_one_value and (losses := self.loss(outputs, targets)).ndim:
            return losses
        self._loss_is_one_value, sizes = True, [int(size) for size in sizes if size]
        shares = zip(outputs.split(sizes), targets.split(sizes), strict=True) if sizes[1:] else [(outputs, targets)]
        return torch.cat([self.loss(*share).expand(size) for share, size in zip(shares, sizes, strict=True)])

    def row_distances(self, distance: Distance, outputs: Tensor, central: Tensor, targets: Tensor) -> Tensor:
        """Each row's distance between two networks' outputs."""
        return distance(outputs.reshape(len(outputs), -1), central.reshape(len(central), -1))

    def _losses(self, usual: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        """The user's loss, or else the usual one, as (rows, any number of terms) or as one value."""
        losses = self.custom_loss(outputs, targets) if self.custom_loss else usual(outputs, targets, reduction="none")
        if losses.ndim and len(losses) != len(outputs):
            raise UsageError(
                f"`loss` gives shape {list(losses.shape)} for {len(outputs)} rows. Give a value per row, or one value."
            )
        return losses.reshape(len(outputs), -1) if losses.ndim else losses


class LossOnly(Target):
    """Outputs and targets that only the user's loss can relate."""

    metrics = (Loss(),)

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self.num_outputs = spec["num_outputs"]

    def as_rows(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._losses(None, outputs, targets).mean(-1)

    def decode(self, predictions: Tensor) -> dict[str, list[Any]]:
        return {f"output/{i}": column for i, column in enumerate(predictions.reshape(len(predictions), -1).T.tolist())}


def check_classes(targets: Tensor, count: int) -> None:
    """Refuse targets that are no classes."""
    if len(odd := targets[(targets < 0) | (targets >= count)]):
        raise UsageError(
            f"A target is {odd[0].item()}, and the classes are 0 to {count - 1}. Give the network more outputs (or "
            "their number as `classes`), or name that value as `ignore_index`."
        )


def check_labels(targets: Tensor) -> None:
    """Refuse targets that are no labels."""
    if len(odd := targets[(targets < 0) | (targets > 1)]):
        raise UsageError(
            f"A target is {odd[0].item():g}, and labels lie from 0 to 1. Scale it, name it as `ignore_index`, or set "
            "`target` numbers."
        )
