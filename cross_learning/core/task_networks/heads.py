"""One network up to its last layer, and a copy of that layer for each domain."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks.building import last_layer, probe
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.core.task_networks.copies import Copies
from cross_learning.errors import UsageError


class Heads(TaskNetworks):
    """The trunk runs once, on all rows."""

    def __init__(self, network: nn.Module, count: int, example: Any) -> None:
        super().__init__()
        self._head = last_layer(network, example)[0]
        self.trunk = copy.deepcopy(network)
        try:
            self.trunk.set_submodule(self._head, nn.Identity())
            self.heads = Copies(network.get_submodule(self._head), count)
            torch.testing.assert_close(probe(self.network(0), example), probe(network, example))
        except (ValueError, RuntimeError, AssertionError) as error:
            raise UsageError(
                "A shared trunk needs a network whose output comes straight from its last nn.Linear or convolution. "
                "Give such a one."
            ) from error

    def forward(self, inputs: Any, domains: Tensor, sizes: list[int]) -> Tensor:
        return self.heads(self.trunk(inputs), domains, sizes)

    def network(self, domain: int) -> nn.Module:
        return nn.Sequential(self.trunk, self.heads.network(domain))

    def start_from(self, central: nn.Module) -> None:
        self.trunk.load_state_dict(central.state_dict(), strict=False)  # which leaves out the head
        self.heads.start_from(central.get_submodule(self._head))

    def shared_parts(self) -> list[nn.Module]:
        return [self.trunk]

    def private_parts(self) -> Sequence[nn.Module]:
        return self.heads.private_parts()

    def groups(self) -> list[nn.Module]:
        return [self.trunk, *self.heads.groups()]
