"""Keep a regression model's intervals in step with its weights, so that every checkpoint has its own."""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor

from cross_learning.core.intervals import calibrate
from cross_learning.core.methods.base import Step
from cross_learning.training.evaluation import epoch_over

if TYPE_CHECKING:
    from cross_learning.training.module import DomainModule


def refresh(model: "DomainModule", data: Any) -> None:
    """Calibrate on the validation rows, unless that was done at the present weights. Every rank must call this."""
    if not model.predicts_one_number or model.calibrated_at == model.position:
        return
    has_centre = model.central is not None and bool(model.central_trained)

    def values_of(step: Step) -> dict[str, Tensor]:
        central = step.central if has_centre else torch.zeros_like(step.outputs)  # the target's mean stands in
        predictions = {"predictions": model.rescale(step.outputs), "central": model.rescale(central)}
        return predictions | {"targets": step.targets, "domains": step.domains}

    with isolate_rng():  # a user's loader may draw from the generators that training goes on with
        validates = data is not None and model.trainer.limit_val_batches != 0
        rows = epoch_over(model, data).collect("val", values_of) if validates else {}
    names, counts, earlier = model.spec["domains"], model.spec["counts"], model.intervals
    drawn = not any(getattr(data, "hparams", {}).get(option) for option in ("time", "split"))
    model.intervals, model.calibrated_at = calibrate(rows, names, counts, drawn), model.position
    if earlier is not None and model.shared_is_fixed:  # the centre and the domains without rows have not moved
        trained = {name for name, count in zip(names, counts, strict=True) if count}
        widths = {name: width for name, width in earlier.widths.items() if name not in trained}
        if model.intervals is not None:
            widths |= {name: model.intervals.widths[name] for name in names if name in trained}
            model.intervals = dataclasses.replace(model.intervals, widths=widths, central_width=earlier.central_width)
        else:
            model.intervals = dataclasses.replace(earlier, widths=widths)


def before_saving(model: "DomainModule", data: Any) -> None:
    """`refresh` during a fit. A save within an epoch keeps the earlier intervals, since a signal leaves little time."""
    trainer = model.trainer
    ending = trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step
    if trainer.state.fn == "fit" and not trainer.state.stopped and (ending or not model.position[1]):
        refresh(model, data)
