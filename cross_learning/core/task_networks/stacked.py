"""Copies of an MLP that run as one batched product per layer."""

import copy
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from cross_learning.core.task_networks.base import TaskNetworks, trainable
from cross_learning.errors import require

_ELEMENTWISE = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LeakyReLU, nn.ELU, nn.Dropout, nn.Identity)
_LEAST_STACKED = 8
_MOST_PADDING = 4


def is_mlp(network: nn.Module) -> bool:
    """Whether a network flattens its input, and then has only linear layers and functions of single values."""
    if type(network) is not nn.Sequential or type(network[0]) is not nn.Flatten:
        return False
    linear = [layer for layer in network[1:] if type(layer) not in _ELEMENTWISE]
    return all(type(layer) is nn.Linear and len(trainable(layer)) == 2 for layer in linear)


class _StackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.weight.detach().repeat(count, 1, 1))
        self.bias = nn.Parameter(layer.bias.detach().repeat(count, 1))

    def forward(self, columns: Tensor) -> Tensor:
        return torch.baddbmm(self.bias[:, :, None], self.weight, columns)

    def plain(self, domain: int) -> nn.Linear:
        layer = nn.Linear(self.weight.shape[2], self.weight.shape[1], device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight.detach()[domain]), nn.Parameter(self.bias.detach()[domain])
        return layer


class Stacked(TaskNetworks):
    """The weights have a leading axis of domains, and each domain's rows are padded to the largest share."""

    whole_copies = True

    def __init__(self, network: nn.Module, count: int, example: Any = None) -> None:
        super().__init__()
        require(is_mlp(network), "Only a plain MLP can be stacked. Leave `task_networks` out.")
        layers, self._count = cast(nn.Sequential, network)[1:], count
        self.layers = nn.Sequential(
            *(_StackedLinear(layer, count) if type(layer) is nn.Linear else copy.deepcopy(layer) for layer in layers)
        )

    @staticmethod
    def suits(network: nn.Module, counts: Sequence[int]) -> bool:
        """Whether a network can be stacked, and domains of these sizes are enough and even enough to gain by it."""
        even = min(counts) > 0 and max(counts) * len(counts) <= _MOST_PADDING * sum(counts)
        return is_mlp(network) and len(counts) >= _LEAST_STACKED and even

    def forward(self, inputs: Tensor, domains: Tensor, sizes: list[int]) -> Tensor:
        inputs, most = inputs.flatten(1), max(sizes)
        places = (torch.arange(most) < torch.tensor(sizes)[:, None]).flatten().nonzero()[:, 0]
        places = places.to(inputs.device, non_blocking=inputs.is_cuda)
        padded = inputs.new_zeros(len(sizes) * most, inputs.shape[1]).index_copy(0, places, inputs)
        return self.layers(padded.view(len(sizes), most, -1).mT).mT.flatten(0, 1).index_select(0, places)

    def network(self, domain: int) -> nn.Module:
        layers = (layer.plain(domain) if isinstance(layer, _StackedLinear) else layer for layer in self.layers)
        return nn.Sequential(nn.Flatten(), *layers)

    def start_from(self, central: nn.Module) -> None:
        for domain in range(self._count):
            self.network(domain).load_state_dict(central.state_dict())

    def groups(self) -> list[nn.Module]:
        return [self.layers]

    def clip(self, limit: float) -> None:
        if gradients := [parameter.grad for parameter in self.parameters() if parameter.grad is not None]:
            norms = torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients]).norm(dim=0)
            factors = (limit / (norms + 1e-6)).clamp_max(1)
            for gradient in gradients:
                gradient.mul_(factors.view(-1, *[1] * (gradient.ndim - 1)))

    def weights(self) -> list[Sequence[Tensor] | Tensor]:
        return list(self.parameters())
