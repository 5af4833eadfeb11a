"""A regression model's intervals, from its errors on the validation samples."""

import dataclasses

import torch
from torch import Tensor

from cross_learning.core.intervals import Intervals, calibrate
from cross_learning.core.model import DomainNetworks
from cross_learning.core.step import Epoch, Step


def intervals_of(model: DomainNetworks, epoch: Epoch | None, drawn: bool) -> Intervals | None:
    """At the present weights. `epoch` is None for a run that does not validate. Every rank must call this."""
    has_centre = model.has_centre

    def values_of(step: Step) -> dict[str, Tensor]:
        central = step.central if has_centre else torch.zeros_like(step.outputs)  # the target's mean stands in
        predictions = {"predictions": model.rescale(step.outputs), "central": model.rescale(central)}
        return predictions | {"targets": step.targets, "domains": step.domains}

    names, counts, earlier = model.spec.domains, model.spec.counts, model.intervals
    found = calibrate(epoch.collect("val", values_of) if epoch else {}, names, counts, drawn)
    if earlier is None or not model.shared_is_fixed:
        return found
    # The centre and the domains without rows have not moved.
    trained = {name for name, count in zip(names, counts, strict=True) if count}
    widths = {name: width for name, width in earlier.widths.items() if name not in trained}
    widths |= {name: found.widths[name] for name in names if name in trained} if found else {}
    return dataclasses.replace(found or earlier, widths=widths, central_width=earlier.central_width)
