"""Each domain's change to one layer. It is applied to the outputs of mixed rows, or merged into the layer's weights."""

import abc
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from cross_learning.core.networks.building import LINEAR


def of_rows(per_domain: Tensor, domains: Tensor) -> Tensor:
    """Each row's entry of a parameter that has the domains along its second axis. The index -1 gets zeros."""
    own = per_domain[0].index_select(0, domains.clamp_min(0))
    return own * (domains >= 0).view(-1, *[1] * (own.ndim - 1))


class Update(nn.Module, abc.ABC):
    """`per_domain` has the domains along its second axis, and at zero the layer is as it was."""

    per_domain: nn.Parameter

    @abc.abstractmethod
    def forward(self, inputs: Tensor, outputs: Tensor, domains: Tensor) -> Tensor:
        """The layer's outputs for each row's domain. A row may span several places of the first axis, as windows do."""

    @abc.abstractmethod
    def merged(self, layer: Any, domain: int) -> dict[str, Tensor]:
        """A domain's values of the layer's parameters."""

    @torch.no_grad()
    def merge(self, layer: nn.Module, domain: int) -> None:
        """Make the layer a domain's. It gets new parameters, since other layers may be tied to the old ones."""
        for name, values in self.merged(layer, domain).items():
            setattr(layer, name, nn.Parameter(values, layer.get_parameter(name).requires_grad))


def without_parametrizations(layer: Any) -> Any:
    """Make a layer's copy plain, ready for new weights. Torch's own way would also break the original."""
    if parametrize.is_parametrized(layer):
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
    return layer


def directions_of(layer: Any, rank: int) -> Any:
    """A layer like this one, with its stride and its way of padding, that gives `rank` orthogonal directions."""
    directions = without_parametrizations(copy.deepcopy(layer))
    weight = layer.weight.new_empty(min(rank, layer.weight[0].numel()), *layer.weight.shape[1:])
    directions.weight, directions.bias = nn.Parameter(nn.init.orthogonal_(weight)), None
    return directions


class LowRank(Update):
    """W + U_t V for a linear or convolutional layer. All domains share the directions V, and each has its own U_t."""

    def __init__(self, layer: Any, count: int, rank: int) -> None:
        super().__init__()
        self.axis, self.directions = -1 if isinstance(layer, nn.Linear) else 1, directions_of(layer, rank)
        self.per_domain = nn.Parameter(layer.weight.new_zeros(1, count, len(self.directions.weight), len(layer.weight)))

    def forward(self, inputs: Tensor, outputs: Tensor, domains: Tensor) -> Tensor:
        own = of_rows(self.per_domain, domains)
        features, moved = self.directions(inputs), outputs.movedim(self.axis, -1)
        if self.axis == 1 and not moved.is_contiguous():  # the layout must stay, since a network may view() the outputs
            by_row = features.unflatten(0, (own.shape[0], -1)).flatten(3)
            return outputs + (own.mT[:, None] @ by_row).view(outputs.shape)
        base, by_row = (x.reshape(own.shape[0], -1, x.shape[-1]) for x in (moved, features.movedim(self.axis, -1)))
        return torch.baddbmm(base, by_row, own).view(moved.shape).movedim(-1, self.axis)

    def merged(self, layer: Any, domain: int) -> dict[str, Tensor]:
        return {"weight": layer.weight + torch.tensordot(self.per_domain[0, domain].T, self.directions.weight, 1)}


class ScaleAndShift(Update):
    """A factor and an offset for each channel that a layer gives. One without a bias gets only the factor."""

    def __init__(self, layer: Any, count: int, axis: int) -> None:
        super().__init__()
        self.axis, self.shifts = axis, getattr(layer, "bias", None) is not None
        self.per_domain = nn.Parameter(layer.weight.new_zeros(1, count, 1 + self.shifts, len(layer.weight)))

    def forward(self, inputs: Tensor, outputs: Tensor, domains: Tensor) -> Tensor:
        own, shape = of_rows(self.per_domain, domains).to(outputs.dtype), [1] * outputs.ndim
        shape[self.axis] = own.shape[2]
        by_row, own = outputs.unflatten(0, (own.shape[0], -1)), own.unflatten(2, shape)
        by_row = torch.addcmul(own[:, 1], by_row, 1 + own[:, 0]) if self.shifts else by_row * (1 + own[:, 0])
        return by_row.flatten(0, 1)

    def merged(self, layer: Any, domain: int) -> dict[str, Tensor]:
        own = self.per_domain[0, domain]
        bias = {"bias": layer.bias * (1 + own[0]) + own[1]} if self.shifts else {}
        return {"weight": layer.weight * (1 + own[0]).view(-1, *[1] * (layer.weight.ndim - 1))} | bias


def _candidates(layer: nn.Module, outputs: Tensor, count: int, rank: int) -> Iterator[Update]:
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    if weight is not None and isinstance(layer, LINEAR) and not rank:
        yield ScaleAndShift(layer, count, -1 if isinstance(layer, nn.Linear) else 1)
    elif weight is not None and isinstance(layer, LINEAR) and getattr(layer, "groups", 1) == 1:
        yield LowRank(layer, count, rank)
    elif weight is not None and weight.ndim == 1 and outputs.ndim > 1:
        yield from (ScaleAndShift(layer, count, axis) for axis in (1, -1) if outputs.shape[axis] == len(weight))


def agree(a: Tensor, b: Tensor) -> bool:
    """Whether two results differ by no more than rounding."""
    return a.shape == b.shape and bool((a - b).norm() <= 1e-3 * b.norm())


@torch.no_grad()
def update_for(layer: nn.Module, inputs: Tensor, count: int, rank: int) -> Update | None:
    """The update that merges exactly into a layer in eval mode, as a trial on its inputs shows, if there is one.

    The trial finds the channels' axis, and rules out a layer that does more than its class suggests. At `rank` 0 a
    linear or convolutional layer gets a factor and an offset.
    """
    for update in _candidates(layer, layer(inputs.clone()), count, rank):
        trial = torch.randn_like(inputs)
        update.per_domain[0, 0].normal_()
        update.merge(merged := copy.deepcopy(layer), 0)
        exact = agree(update(trial, layer(trial.clone()), inputs.new_zeros(1).long()), merged(trial.clone()))
        update.per_domain.zero_()
        if exact:
            return update
    return None
