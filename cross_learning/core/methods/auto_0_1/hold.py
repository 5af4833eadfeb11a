"""How each member holds the domains near the central network: the functional constraint, and its dual step.

With adapters, f_t - g = level_t + slopes_t phi. Apart from the level, its mean square on the inputs of *all* domains is

    distance_t = slopes_t M slopes_t',    M = E[phi phi']

so it needs no second pass. A member solves

    minimise  the sum over all rows of the loss    subject to  the mean over domains of distance_t <= epsilon

The loss counts once per row and the distance once per domain, so a small domain is held more tightly than a large one.
Epsilon is in units of the noise's variance, and so means the same on any data.
"""

import torch
from torch import Tensor, nn

from cross_learning.core.task_networks.adapters import TableAdapters

_RIDGE = 0.3  # share of the identity in M, for the directions that the training inputs hardly cover
_EVEN_DIRECTIONS = 0.1
_LEAST_MULTIPLIER, _LARGEST_MULTIPLIER = 0.3, 1e4


def _mean_diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] + 1e-12


class Hold(nn.Module):
    """Each buffer has the members along its first axis. Epsilon 0 allows no departure, and inf any slopes."""

    epsilon: Tensor
    multipliers: Tensor
    distances: Tensor
    metric: Tensor
    level_precision: Tensor

    def __init__(self, epsilons: list[float], features: int, unit: float) -> None:
        super().__init__()
        self.unit, epsilon = unit, torch.tensor(epsilons)[:, None, None]
        held = epsilon.isfinite() & (epsilon > 0)
        self.register_buffer("epsilon", epsilon)
        self.register_buffer("multipliers", (0.5 / epsilon**0.75).clamp(_LEAST_MULTIPLIER, _LARGEST_MULTIPLIER) * held)
        self.register_buffer("distances", torch.zeros_like(epsilon))
        self.register_buffer("metric", torch.eye(features).repeat(len(epsilons), 1, 1) / features)
        self.register_buffer("level_precision", 2 / unit**2 * (epsilon > 0))

    def slope_precision(self) -> Tensor:
        """lambda M, scaled so that a multiplier means the same for any number of features."""
        return self.multipliers * self.metric * (self.metric.shape[1] / self.unit**2)

    def penalty(self, levels: Tensor, slopes: Tensor) -> Tensor:
        """A domain's terms of the Lagrangian, for (members, rows, outputs) levels and their slopes."""
        pulled = (slopes.flatten(1, 2) @ self.slope_precision()).view_as(slopes)
        return ((pulled * slopes).sum(3) + self.level_precision * levels.square()).sum(2) / 2

    @torch.no_grad()
    def update(self, adapters: TableAdapters, moments: Tensor, noise: Tensor, counts: Tensor, dual: bool) -> None:
        """Renew the metric, and with `dual` take the dual step.

        Args:
            moments: E[phi phi'] in the last epoch.
            noise: The mean squared error, or for logits the mean of p (1 - p).
            counts: Each domain's training rows.
        """
        identity = torch.eye(moments.shape[1]).to(moments)
        self.metric.copy_((1 - _RIDGE) * moments + _RIDGE * _mean_diagonal(moments) * identity)
        if not dual:
            return
        slopes, logits = adapters.slopes.flatten(1, 2), self.unit != 1
        departures = slopes.mT @ slopes / len(counts)
        self.metric.copy_(self._along_learned_directions(departures))
        self.distances.copy_((departures * self.metric).sum((1, 2), keepdim=True))
        self.distances /= self.unit**2 if logits else noise + 1e-12
        stepped = self.multipliers * (self.distances / self.epsilon).clamp(1 / 4, 4) ** 0.25
        self.multipliers.copy_(stepped.clamp(_LEAST_MULTIPLIER, _LARGEST_MULTIPLIER).where(self.multipliers > 0, 0))
        # The levels are as free as their spread says they should be: MacKay's update of a prior's precision.
        evidence, before = counts[:, None] * (noise if logits else 1), self.level_precision
        determined = (evidence / (evidence + before)).mean(1, keepdim=True)
        wanted = determined * (1 if logits else noise) / (adapters.levels.square().mean((1, 2), keepdim=True) + 1e-12)
        before.copy_(wanted.clamp(before / 2, before * 2).clamp(0.01, 30 / self.unit**2).where(self.epsilon > 0, 0))

    def _along_learned_directions(self, departures: Tensor) -> Tensor:
        """The metric, with less weight on the directions in which many domains depart."""
        root = torch.linalg.cholesky(self.metric.cpu().double())
        whitened = root.mT @ departures.cpu().double() @ root
        even = _EVEN_DIRECTIONS * torch.eye(root.shape[1])
        values, vectors = torch.linalg.eigh((1 - _EVEN_DIRECTIONS) * whitened / _mean_diagonal(whitened) + even)
        spread, root = values[:, None].sqrt(), root @ vectors
        return root * (spread.mean(2, keepdim=True) / spread) @ root.mT
