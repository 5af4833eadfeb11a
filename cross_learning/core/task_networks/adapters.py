"""Task networks that are the central network plus a few numbers per domain.

    f_t(x) = g(x) + level_t + slopes_t phi(x)

phi(x) is a few features that g computes anyway, so the departures have low rank and one pass serves g and every f_t.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.task_networks.base import TaskNetworks


def _is_per_domain(name: str) -> bool:
    """Whether a parameter has the domains along its second axis."""
    return name.rpartition(".")[2] in ("levels", "slopes", "per_domain")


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

    def per_domain(self) -> list[nn.Parameter]:
        """The parameters that have the domains along their second axis."""
        return [values for name, values in self.named_parameters() if _is_per_domain(name)]

    @torch.no_grad()
    def start_from(self, central: nn.Module) -> None:
        for values in self.per_domain():
            values.zero_()

    def take_from(self, other: TaskNetworks | None, places: Sequence[int], central: nn.Module | None) -> None:
        if other is None:
            return
        state = other.state_dict()
        for name, values in state.items():
            if _is_per_domain(name):
                state[name] = torch.cat([values, torch.zeros_like(values[:, :1])], 1)[:, places]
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
