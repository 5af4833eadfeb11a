"""What `fit` advises when it ends."""

from collections.abc import Mapping
from typing import Any

from cross_learning.core.methods.constrained import Constrained
from cross_learning.training.module import DomainModule

_UNSTABLE = 0.5  # a loss this far above its best, where 1 is the loss of the overall mean


def closing_remarks(model: DomainModule, data: Any, metrics: Mapping[str, float]) -> list[str]:
    """The model's own remarks, unless a regression has learnt less than each domain's mean, which matters more."""
    error = metrics.get("train/rmse")
    explained = model.method.lr or model.health.fallen_for or (model.pooled and model.tasks is not None)
    if error is None or explained or not hasattr(data, "rmse_of_domain_means"):
        return model.remarks()
    if not 0 < (plain := data.rmse_of_domain_means()) < error:
        return model.remarks()
    if model.health.latest < model.health.best - _UNSTABLE:
        remedy = "Training is unstable. Lower `lr`, or set `clip`."
    elif model.tasks is None:
        remedy = "One network cannot tell the domains apart. Give each its own, or train for more epochs."
    else:
        bound = " or `epsilon`" if isinstance(model.method, Constrained) and model.central is not None else ""
        remedy = f"Train for more epochs, or raise `lr`{bound}."
    return [f"Warning: the training RMSE is {error:.4g}, and each domain's mean alone gives {plain:.4g}. {remedy}"]
