"""The contract of task networks."""

import abc
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor, nn

from cross_learning.errors import UsageError, require


def trainable(network: nn.Module) -> list[nn.Parameter]:
    """The parameters that get gradients."""
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class TaskNetworks(nn.Module, abc.ABC):
    """One network per domain. It is made as `Kind(network, count, example)`, with every task equal to `network`.

    `example` is two rows of input. Rows come grouped by domain, and `sizes` holds each domain's number of rows.
    """

    shares_central = False
    """Whether the tasks are built on the central network itself, so that `with_central` serves all in one pass."""
    least_batch = 1
    """With `shares_central`: the fewest rows that a step should have, where the datamodule lets the model say."""
    whole_copies = False
    """Whether each domain has all the weights of the network for itself."""

    @abc.abstractmethod
    def forward(self, inputs: Any, domains: Tensor, sizes: list[int]) -> Tensor:
        """Each row's output from its domain's network."""

    @abc.abstractmethod
    def network(self, domain: int) -> nn.Module:
        """A domain's network as a plain module."""

    @abc.abstractmethod
    def start_from(self, central: nn.Module) -> None:
        """Make every task equal to a network, as after a warm start."""

    def with_central(self, inputs: Any, domains: Tensor) -> tuple[Tensor, Tensor]:
        """With `shares_central`: each row's output from its domain's network, and from the central one."""
        raise NotImplementedError

    def take_from(self, other: "TaskNetworks | None", places: Sequence[int], central: nn.Module | None) -> None:
        """Copy other networks, whose domain `places[t]` is our t. Where that is -1, copy `central`."""
        for domain, place in enumerate([] if self.shares_central else places):
            source = central if other is None or place < 0 else other.network(place)
            require(source is not None, "The checkpoint has no trained central network to start from. Use another.")
            self.network(domain).load_state_dict(cast(nn.Module, source).state_dict())

    def quantiles(self, model: Any, probabilities: Sequence[float]) -> nn.Module | None:
        """If these networks know their own uncertainty: a module from predictions, domains and inputs to quantiles."""
        return None

    def shared_parts(self) -> list[nn.Module]:
        """The parts that all domains use, which stay fixed while only some domains train."""
        return []

    def private_parts(self) -> Sequence[nn.Module]:
        """For each domain the module that it alone uses, which the strategy domain_parallel keeps on one rank."""
        require(
            self.shares_central,  # whose few numbers for each domain go with the shared weights
            f"{type(self).__name__} has no private_parts to deal out among the ranks. Use copies, or `strategy` ddp.",
        )
        return []

    def groups(self) -> list[nn.Module]:
        """The parts that each get one of the optimizer's parameter groups."""
        return [self]

    def clip(self, limit: float) -> None:
        """Limit each network's gradient norm."""
        for group in self.groups():
            nn.utils.clip_grad_norm_(group.parameters(), limit)

    def weights(self) -> list[Sequence[Tensor] | Tensor]:
        """For each trainable parameter of the network, every task's value: as a sequence, or already stacked."""
        raise UsageError(f"This method needs each task's own weights, which {type(self).__name__} lacks. Use copies.")
