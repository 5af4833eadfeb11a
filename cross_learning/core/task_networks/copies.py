"""Copies of any network, run one after another."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.dealing import hollow, is_hollow
from cross_learning.core.task_networks.base import TaskNetworks, trainable


class Copies(TaskNetworks):
    """Each domain has a whole network of its own. Given `own`, the other domains get only a hollow one."""

    whole_copies = True

    def __init__(self, network: nn.Module, count: int, example: Any = None, own: Sequence[int] | None = None) -> None:
        super().__init__()
        absent = network if own is None else hollow(copy.deepcopy(network))
        self.networks = nn.ModuleList(copy.deepcopy(network if t in (own or ()) else absent) for t in range(count))

    def forward(self, inputs: Any, domains: Tensor, sizes: list[int]) -> Tensor:
        if len(domains) in sizes:  # all rows are one domain's, so the inputs may be anything
            return self.networks[list(sizes).index(len(domains))](inputs)
        if isinstance(inputs, dict):
            by_key = (values.split(sizes) for values in inputs.values())
            shares = [dict(zip(inputs, share, strict=True)) for share in zip(*by_key, strict=True)]
        else:
            shares = inputs.split(sizes)
        return torch.cat([net(rows) for net, rows, size in zip(self.networks, shares, sizes, strict=True) if size])

    def network(self, domain: int) -> nn.Module:
        return self.networks[domain]

    def start_from(self, central: nn.Module) -> None:
        for network in self.networks:
            network.load_state_dict(central.state_dict())

    def private_parts(self) -> Sequence[nn.Module]:
        return list(self.networks)

    def groups(self) -> list[nn.Module]:
        return list(self.networks)

    def weights(self) -> list[Sequence[Tensor] | Tensor]:
        return list(zip(*(trainable(own) for own in self.networks if not is_hollow(own)), strict=True))
