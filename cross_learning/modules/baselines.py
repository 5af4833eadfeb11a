"""The two extremes, and the two compromises that a practitioner would try first."""

from typing import Any

from torch import nn

from cross_learning.errors import require
from cross_learning.modules.base import DomainModule
from cross_learning.networks.tasks import TaskNetworks, TrunkWithHeads


class Consensus(DomainModule):
    """One network for all domains: epsilon = 0."""

    def _needs(self) -> tuple[bool, bool]:
        return False, True


class Agnostic(DomainModule):
    """A separate network for each domain: epsilon = inf."""

    def _needs(self) -> tuple[bool, bool]:
        return True, False


class FineTuning(DomainModule):
    """Consensus, and then a copy of it trained on each domain alone.

    Args:
        warm_start: Share of the epochs spent on consensus.
    """

    def __init__(self, warm_start: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(0 < warm_start < 1, f"warm_start is {warm_start}. Give a share of the epochs between 0 and 1.")
        self._warm_start = warm_start


class SharedTrunk(Agnostic):
    """One network up to its last linear layer, and that layer for each domain."""

    def _make_tasks(self, network: nn.Module, input_shape: list[int]) -> TaskNetworks:
        return TrunkWithHeads(network, len(self.spec["domains"]), input_shape)
