"""What is predicted. A target has the loss, the metrics and the decoding."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.factories import UNSTORED, Factory, build, resolve
from cross_learning.core.spec import DataSpec, LoaderSpec
from cross_learning.core.targets.base import LossOnly, Target
from cross_learning.core.targets.dense import Dense, DenseClasses, DenseLabels, DenseNumbers
from cross_learning.core.targets.per_row import Classes, Counts, DomainClasses, LabelSets, Numbers
from cross_learning.errors import UsageError, require

TARGETS = {"classes": Classes, "domain_classes": DomainClasses, "numbers": Numbers, "label_sets": LabelSets}
_DENSE = {"classes": DenseClasses, "numbers": DenseNumbers, "label_sets": DenseLabels}


def make_target(spec: DataSpec, option: Factory | None, loss: Factory | None, class_weights: object) -> Target:
    """The target that the options name. By default the one that suits the data."""
    built_in: dict[str, Any] = TARGETS
    suited: Factory = "classes" if spec.classes else "label_sets" if spec.labels else "numbers"
    suited = Counts if spec.counted else suited
    if isinstance(spec, LoaderSpec):
        suited, built_in = spec.target_kind or LossOnly, TARGETS | (_DENSE if spec.dense else {})
    require(class_weights is None or spec.classes, "`class_weights` needs classes. Leave it out.")
    weights = {} if class_weights is None else {"class_weights": class_weights}
    target = build(option or suited, "target", built_in, Target, spec, **weights)
    if loss == UNSTORED:  # a model predicts without it
        target.custom_loss = _ask_for_loss
    elif loss is not None:
        loss = resolve(loss, "loss", {})
        if isinstance(spec, LoaderSpec) and not _is_a_mean_of_torch(loss):
            loss = _made(loss)
            target.custom_loss = _AsGiven(loss, spec) if isinstance(target, tuple(TARGETS.values())) else loss
            if isinstance(target, Dense):
                target.loss_takes_targets_as_given = True
        else:
            target.custom_loss = _made(loss, reduction="none")
    return target


def has_usual_likelihood(target: Target) -> bool:
    """Whether the loss is one that the site layer can solve for."""
    return not target.custom_loss and type(target).loss in (kind.loss for kind in (Classes, Counts, LabelSets, Numbers))


def _ask_for_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    return resolve(UNSTORED, "loss", {})(outputs, targets)


def _is_a_mean_of_torch(loss: Any) -> bool:
    """Whether it is one of torch's losses, and its terms count alike."""
    weights = getattr(loss, "keywords", {}).get("weight", getattr(loss, "weight", None))
    return getattr(getattr(loss, "func", loss), "__module__", "").startswith("torch.") and weights is None


def _made(loss: Any, **options: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """A loss from a function, a class or a built module, with those of the options that it takes."""
    if isinstance(loss, nn.Module):
        loss = copy.deepcopy(loss)
        vars(loss).update({name: value for name, value in options.items() if hasattr(loss, name)})
        return loss
    try:
        taken = {name: value for name, value in options.items() if name in inspect.signature(loss).parameters}
        return loss(**taken) if inspect.isclass(getattr(loss, "func", loss)) else functools.partial(loss, **taken)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot make `loss` ({error.__cause__ or error}). Check its init_args.") from error


class _AsGiven(nn.Module):
    """Hands the user's loss the outputs as their network gave them, and the targets as their loader did."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], spec: LoaderSpec) -> None:
        super().__init__()
        self.loss, self.spec = loss, spec

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        dtype = getattr(torch, self.spec.target_dtype)
        targets = targets.view(-1, *self.spec.target_shape).to(outputs.dtype if dtype.is_floating_point else dtype)
        return self.loss(outputs.view(-1, *self.spec.output_shape), targets)
