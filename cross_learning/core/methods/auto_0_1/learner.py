"""The weights that train, and their running average, from which each member's best epoch is taken."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.methods.auto_0_1.hold import Hold
from cross_learning.core.task_networks.adapters import TableAdapters


class Members(nn.Module):
    """A table network with its adapters and their hold."""

    def __init__(self, adapters: TableAdapters) -> None:
        super().__init__()
        self.central, self.adapters = adapters.central, adapters

    @property
    def hold(self) -> Hold:
        return self.adapters.get_submodule("hold")  # type: ignore[return-value]

    def forward(self, inputs: Tensor, domains: Tensor) -> Tensor:
        """f_t(x) for each member and row."""
        central, features = self.central.members(inputs)
        return central + self.adapters.departures(features, domains)[0]

    def take(self, other: "Members", chosen: Tensor) -> None:
        """Copy the chosen members."""
        theirs = other.state_dict()
        for name, own in self.state_dict().items():
            if not name.startswith("central.encoder."):
                own[chosen] = theirs[name][chosen]


class Learner(nn.Module):
    """All that only training needs."""

    moments: Tensor
    noise: Tensor

    def __init__(self, served: Members) -> None:
        super().__init__()
        self.live, self.average = copy.deepcopy(served), copy.deepcopy(served).requires_grad_(False)
        self.register_buffer("moments", torch.zeros_like(served.hold.metric))  # sums over the epoch so far
        self.register_buffer("noise", torch.zeros_like(served.hold.epsilon))

    def restart(self, served: Members) -> None:
        """Go on from the served weights."""
        self.live.load_state_dict(served.state_dict())
        self.average.load_state_dict(served.state_dict())

    def parameter_groups(self) -> list[dict[str, Any]]:
        return self.live.central.parameter_groups() + self.live.adapters.parameter_groups()

    @torch.no_grad()
    def after_step(self, steps: int, per_epoch: int) -> None:
        """Centre the slopes, so that the central network is the typical domain, and move the average."""
        self.live.adapters.slopes.sub_(self.live.adapters.slopes.mean(1, keepdim=True))
        weight = max(0.7 / max(per_epoch, 10), 3 / (steps + 2))  # a memory of an epoch and a half, and less at first
        for average, live in zip(self.average.parameters(), self.live.parameters(), strict=True):
            average.lerp_(live, weight)

    @torch.no_grad()
    def after_epoch(self, counts: Tensor, dual: bool) -> None:
        """Centre the levels too, and take the dual step."""
        shift = self.live.adapters.levels.mean(1, keepdim=True)
        for members in (self.live, self.average):
            members.adapters.levels.sub_(shift)
            members.central.biases[-1].add_(shift)
        self.live.hold.update(
            self.average.adapters, self.moments / counts.sum(), self.noise / counts.sum(), counts, dual
        )
        self.moments.zero_()
        self.noise.zero_()
        for average, live in zip(self.average.buffers(), self.live.buffers(), strict=True):
            average.copy_(live)
