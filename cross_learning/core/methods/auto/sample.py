"""The training rows as `auto` reads them, and which member holds each one out."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.methods.auto.columns import Parts
from cross_learning.core.methods.auto.networks import MEMBERS
from cross_learning.core.step import Step
from cross_learning.core.targets.per_row import Classes, Counts, LabelSets, Numbers

ROWS_AT_ONCE = 8192
_GOLDEN_RATIO = 2654435769  # in units of 2**-32. Its multiples spread evenly


def values_of(step: Step) -> dict[str, Tensor]:
    """A step's inputs, sites, weights and folds, and its targets as the likelihood takes them."""
    target, inputs = step.model.target, step.inputs.to(step.model.loss_dtype).flatten(1)
    weights = inputs.new_ones(len(inputs)) if step.sample_weights is None else step.sample_weights.to(inputs)
    if isinstance(target, Classes):
        targets = functional.one_hot(step.targets, target.num_outputs)[:, int(target.num_outputs == 2) :]
        weights = weights if target.weights is None else weights * target.weights[step.targets]
    else:
        targets = step.targets.view(len(inputs), -1)
        targets = targets if isinstance(target, Counts | LabelSets) else cast(Numbers, target).standardise(targets)
    targets, keys = targets.to(inputs), step.indices if step.groups is None else step.groups
    if keys is None:  # plain loaders do not say which sample a row is, so its bits stand for it
        bits = torch.cat([inputs, targets], 1).nan_to_num().float().view(torch.int32).long() % 65521
        keys = (bits * torch.arange(1, bits.shape[1] + 1).to(bits)).sum(1) + step.domains
    folds = (keys.long() % 2**31 * _GOLDEN_RATIO + step.model.seed) % 2**32 * MEMBERS // 2**32
    return {"inputs": inputs, "targets": targets, "sites": step.domains, "weights": weights, "folds": folds}


class Sample(NamedTuple):
    """Some training rows."""

    parts: Parts
    offsets: Tensor
    targets: Tensor
    sites: Tensor
    weights: Tensor
    folds: Tensor
    levels: Tensor
    """The site and the further groups, as places among all their levels. Place 0 stands for any unknown one."""

    @property
    def held(self) -> Tensor:
        """(members, rows): which rows a member does not train on."""
        return self.folds == torch.arange(MEMBERS).to(self.folds)[:, None]

    def held_out(self, predict: Callable[[int, Parts], Tensor]) -> Tensor:
        """Each row's outputs from the member that has not seen it. `predict` takes a member and some of its rows."""
        outputs = torch.zeros_like(self.offsets)
        for member, held in enumerate(self.held):
            for rows in held.nonzero()[:, 0].split(ROWS_AT_ONCE):
                outputs[rows] = predict(member, Parts(*(values[rows] for values in self.parts)))
        return outputs

    def of_levels(self, effects: Tensor) -> Tensor:
        """Each row's sum of the (members, levels, outputs) effects of the member that has not seen it."""
        return effects[self.folds[:, None], self.levels].sum(1)
