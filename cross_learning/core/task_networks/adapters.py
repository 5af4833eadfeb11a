"""Task networks that are the central network plus a few numbers per domain.

    f_t(x) = g(x) + level_t + slopes_t phi(x)

phi(x) is a few features that g computes anyway, so the departures have low rank and one pass serves g and every f_t.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks.building import last_linear, probe
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.task_networks.base import TaskNetworks
from cross_learning.errors import require


def make_adapters(network: nn.Module, count: int, example: Any, **options: Any) -> "Adapters":
    """The adapters that suit a network."""
    kind: Any = TableAdapters if isinstance(network, TableNetwork) else LastLayerAdapters
    return kind(network, count, example, **options)


class Adapters(TaskNetworks):
    """Each domain's level and slopes, for each member of the network. At zero, every task is the central network."""

    shares_central = True

    def __init__(self, network: nn.Module, count: int, members: int, outputs: int, features: int) -> None:
        super().__init__()
        self._central = (network,)  # in a tuple, or its weights would be stored and trained twice
        self.levels = nn.Parameter(torch.zeros(members, count, outputs))
        self.slopes = nn.Parameter(torch.zeros(members, count, outputs, features))

    def departures(self, features: Tensor, domains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """f_t(x) - g(x) for each member and row, and the levels and slopes of the row's domain."""
        levels, slopes = self.levels.index_select(1, domains), self.slopes.index_select(1, domains)
        return levels + (slopes * features[:, :, None]).sum(3), levels, slopes

    def forward(self, inputs: Any, domains: Tensor, sizes: list[int]) -> Tensor:
        return self.with_central(inputs, domains)[0]

    @torch.no_grad()
    def start_from(self, central: nn.Module) -> None:
        self.levels.zero_()
        self.slopes.zero_()

    def copy_domains(self, other: TaskNetworks, places: Sequence[int]) -> None:
        """Take over other adapters, whose domain `places[t]` is our t. Where that is -1, start from the centre."""
        state = other.state_dict()
        for name in ("levels", "slopes"):
            state[name] = torch.cat([state[name], torch.zeros_like(state[name][:, :1])], 1)[:, places]
        self.load_state_dict(state)

    def parameter_groups(self) -> list[dict[str, Any]]:
        """Weight decay would be a second pull towards the centre, and would move domains that have no rows."""
        return [{"params": list(self.parameters()), "weight_decay": 0.0}]


class TableAdapters(Adapters):
    """For the table network, which offers its own features."""

    def __init__(self, network: TableNetwork, count: int, example: Any = None) -> None:
        super().__init__(network, count, len(network.mix_weights), network.num_outputs, network.num_features)

    @property
    def central(self) -> Any:
        return self._central[0]

    def with_central(self, inputs: Any, domains: Tensor) -> tuple[Tensor, Tensor]:
        central, features = self.central.members(inputs)
        return self.central.mix(central + self.departures(features, domains)[0]), self.central.mix(central)

    def network(self, domain: int) -> nn.Module:
        return _AdaptedTable(self.central, self.levels[:, domain], self.slopes[:, domain])

    def parameter_groups(self) -> list[dict[str, Any]]:
        faster = {"lr_factor": 25 * self.central.unit, "betas": (0.9, 0.95)}
        return [group | faster for group in super().parameter_groups()]


class _AdaptedTable(nn.Module):
    def __init__(self, central: TableNetwork, levels: Tensor, slopes: Tensor) -> None:
        super().__init__()
        self.central, self.levels, self.slopes = central, nn.Parameter(levels.detach()), nn.Parameter(slopes.detach())

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, features = self.central.members(inputs)
        return self.central.mix(outputs + self.levels[:, None] + features @ self.slopes.mT)


class LastLayerAdapters(Adapters):
    """For any network that ends in nn.Linear: a low-rank update of that layer, along directions that all domains share.

    Args:
        rank: How many directions are learned.
    """

    def __init__(self, network: nn.Module, count: int, example: Any, rank: int = 16) -> None:
        head = network.get_submodule(name := last_linear(network))
        problem = (
            "Adapters need a network whose output comes straight from its last nn.Linear, with a bias. Use copies."
        )
        require(isinstance(head, nn.Linear) and head.bias is not None, problem)
        assert isinstance(head, nn.Linear)
        super().__init__(network, count, 1, head.out_features, min(rank, head.in_features))
        self._head, self.directions = name, nn.Linear(head.in_features, self.slopes.shape[-1], bias=False)
        nn.init.orthogonal_(self.directions.weight)
        moved = self.network(0)
        moved.get_submodule(name).get_parameter("bias").data += 1
        require(torch.allclose(probe(moved, example), probe(network, example) + 1, atol=1e-4), problem)

    def with_central(self, inputs: Any, domains: Tensor) -> tuple[Tensor, Tensor]:
        hidden, (network,) = [], self._central
        with network.get_submodule(self._head).register_forward_pre_hook(lambda _, args: hidden.append(args[0])):
            central = network(inputs)
        return central + self.departures(self.directions(hidden[-1])[None], domains)[0][0], central

    @torch.no_grad()
    def network(self, domain: int) -> nn.Module:
        """A copy of the central network with the domain's update merged in."""
        merged = copy.deepcopy(self._central[0])
        head = merged.get_submodule(self._head)
        head.get_parameter("weight").add_(self.slopes[0, domain] @ self.directions.weight)
        head.get_parameter("bias").add_(self.levels[0, domain])
        return merged

    def shared_parts(self) -> list[nn.Module]:
        return [self.directions]
