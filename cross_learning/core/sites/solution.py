"""One exact primal step, and how many of its numbers the data, and not the multipliers, have determined."""

from typing import NamedTuple

import torch
from torch import Tensor

from cross_learning.core.ranks import sum_over_ranks
from cross_learning.core.sites.system import TINY, Arrow, Groupings


class Multipliers(NamedTuple):
    """For each column of x, as a matrix over phi, and for each level of the further groupings."""

    shared: Tensor
    sites: Tensor
    groups: Tensor


class Solution:
    """Weighted least squares, for `weights` and `targets` of (outputs, rows).

    Args:
        start: The groups' effects of an earlier solution.

    Attributes:
        shared, effects, group_effects: w, every u_t, and the effect of every level of the groupings.
        fitted: What they add up to in each row.
    """

    def __init__(
        self, arrow: Arrow, groupings: Groupings, on: Multipliers, weights: Tensor, targets: Tensor, start: Tensor
    ) -> None:
        self.arrow, self.groupings, self.on, self.weights, self.targets = arrow, groupings, on, weights, targets
        self.group_effects = groupings.solve(arrow, weights, targets, on.groups, start) if groupings.count else start
        of_groups = groupings.apply(self.group_effects)
        self.shared, self.effects = arrow.solve(weights * (targets - of_groups))
        self.fitted = arrow.design.apply(self.shared, self.effects) + of_groups
        self._site_weights = arrow.by_site[:, :, 0, 0].clamp_min(TINY)

    def group_variances(self) -> Tensor:
        """(outputs, levels): that of each level's effect, if all other numbers were known."""
        return 1 / (self.groupings.project(self.weights) + self.on.groups)

    def odds(self) -> Tensor:
        """(outputs, rows, 1 + groupings): the variance of a row's site and groups without it, over its noise's."""
        determined = len(self.on.sites) - (self.arrow.within * self.on.sites).sum((2, 3))
        of_site = (determined / self._site_weights)[:, self.arrow.design.rows.sites, None]
        of_groups = self.group_variances()[:, self.groupings.levels] * self.groupings.known
        leverages = (self.weights[..., None] * torch.cat([of_site, of_groups], 2)).clamp(0, 1 - 1e-9)
        return leverages / (1 - leverages)

    def determined_shared(self) -> Tensor:
        """For each column of x, summed over the outputs."""
        return (1 - self.on.shared * self.arrow.shared.diagonal(dim1=1, dim2=2)).sum(0)

    def determined_own(self, prior: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """For each column of phi, and for each level of the groupings, given the arrow's `sites_covariance`.

        Each takes what is uncertain of the others as further noise. That is exact where no second row links them.
        """
        design = self.arrow.design
        of_sites = design.outputs * design.count - (self.on.sites * covariance).sum(1)
        if not self.groupings.count:
            return of_sites, self.on.groups
        odds = self.odds()
        weights = self.weights[..., None] / (1 + odds.sum(2, keepdim=True) - odds)
        left = sum_over_ranks(torch.zeros_like(self._site_weights).index_add_(1, design.rows.sites, weights[..., 0]))
        alone = self.arrow.by_site[..., design.own].diagonal(dim1=2, dim2=3) * prior.diagonal()
        beside = alone * (left / self._site_weights)[..., None]
        share = (beside / (1 + beside)).sum((0, 1)) / (alone / (1 + alone)).sum((0, 1)).clamp_min(TINY)
        of_levels = self.groupings.project(weights[..., 1:])
        return share * of_sites, (of_levels / (of_levels + self.on.groups)).sum(0)
