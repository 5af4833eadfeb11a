"""Fit the site layer: exact primal steps, between which the multipliers climb the marginal likelihood.

A block of columns shares a multiplier. Its dual step is MacKay's, from "Bayesian Interpolation": the variance becomes
the sum of the block's squared numbers over how many of them the data has determined. For numbers the fixed point is the
restricted maximum likelihood of a mixed model, and for classes and counts that of the last Newton step's working model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cross_learning.core.ranks import sum_over_ranks
from cross_learning.core.sites.layer import LONGEST_STEP, SiteLayer
from cross_learning.core.sites.system import Arrow, Design, Groupings, Rows, inverse

_FREE = 1e4  # the variance of a coefficient that is not held
_LEAST = 1e-7  # of a variance, beside the noise


class Structure(NamedTuple):
    """Which numbers share a multiplier."""

    blocks: Sequence[int]
    """For each column of x, its block. Block 0 is not held."""
    own: Sequence[int]
    """The columns of x along which a site may depart, the constant first."""
    own_blocks: Sequence[int]
    """For each of those, its block. Block 0 is the level."""
    levels: Sequence[int] = ()
    """How many levels each further grouping has."""
    epsilon: float | None = None
    """Fixes the mean square of a site's slopes . phi, in units of the noise. At 0 it has no level either."""


class Variances(NamedTuple):
    """The inverses of the multipliers, for each block or grouping, and what else a round of fitting hands on."""

    shared: Tensor
    own: Tensor
    correlation: Tensor
    groups: Tensor
    dispersion: Tensor


class Fit:
    """The fitting of a layer to this rank's rows. Every rank must take the same steps.

    Args:
        targets: (rows, outputs).
        weights: (rows,), positive and with a mean of 1.
        start, outputs: The `variances` of an earlier fit with the same structure, and its outputs for these rows.
    """

    def __init__(
        self,
        layer: SiteLayer,
        structure: Structure,
        rows: Rows,
        targets: Tensor,
        weights: Tensor,
        start: Variances | None = None,
        outputs: Tensor | None = None,
    ) -> None:
        self.layer, self.likelihood, self.epsilon, self.rows = layer, layer.likelihood, structure.epsilon, rows
        self.targets, self.weights, self.centre = targets.double(), weights.double(), rows.centre.double()
        self.blocks, own, self.own_blocks, levels = (rows.sites.new_tensor(values) for values in structure[:4])
        self.design = Design(rows, len(layer.counts) - 1, own)
        self.grouping_of, self.starts = torch.repeat_interleave(levels + 1), (levels + 1).cumsum(0) - levels - 1
        self.groupings = Groupings(rows.groups + self.starts, rows.groups > 0, len(self.grouping_of))
        self.group_effects = self.centre.new_zeros(self.centre.shape[1], len(self.grouping_of))
        self.counts = sum_over_ranks(rows.sites.bincount(minlength=self.design.count))
        self.known = sum_over_ranks((~targets.isnan()).sum(0)).clamp_min(1)
        self._unit_products: tuple[Tensor, Tensor] | None = None
        self.variances = start or self._first_variances(len(levels))
        self.outputs = self.centre if outputs is None else outputs.double()

    def _first_variances(self, groupings: int) -> Variances:
        dispersion = self.centre.new_full(self.centre.shape[1:], 0.3)
        if self.likelihood.is_quadratic:
            dispersion = (sum_over_ranks((self.targets - self.centre).square().sum(0)) / self.known).clamp_min(1e-12)
        unit, size = (
            dispersion.mean() if self.likelihood.is_quadratic else dispersion.new_ones(()),
            len(self.own_blocks),
        )
        own = (0.1 * unit / size).repeat(int(self.own_blocks.max()) + 1)
        own[0] = 0.3 * unit
        shared = 0.03 * unit / self.blocks.bincount().clamp_min(1)
        return Variances(shared, own, torch.eye(size).to(unit), (0.1 * unit).repeat(groupings), dispersion)

    def run(self, rounds: int, tolerance: float = 1e-3) -> Variances:
        """Take primal and dual steps until the outputs settle, to so many noise deviations. Then set the layer."""
        for done in range(1, rounds + 1):
            if (self._primal_step() < tolerance and done > 1) or done == rounds:
                break
            self._dual_step()
        self._store()
        return self.variances

    def _prior(self) -> Tensor:
        """The covariance of a site's numbers."""
        deviations = self.variances.own[self.own_blocks].sqrt()
        if self.epsilon is not None:
            total = min(self.epsilon, 1e3) * self.noise
            deviations[1:] *= (total / (deviations[1:].square() * self.squares[1:]).sum().clamp_min(1e-300)).sqrt()
            deviations = (deviations * (self.epsilon > 0)).clamp_min((1e-12 * self.noise).sqrt())
        return deviations[:, None] * self.variances.correlation * deviations

    def _primal_step(self) -> float:
        """Solve at the present multipliers, and return how far the outputs have moved."""
        design, variances = self.design, self.variances
        slopes, curvatures = self.likelihood.newton(self.outputs, self.targets, variances.dispersion)
        self.row_weights = weights = (curvatures * self.weights[:, None]).T
        self.working = working = (self.outputs - self.centre + slopes / curvatures.clamp_min(1e-300)).T
        if self.likelihood.is_quadratic:
            self._unit_products = self._unit_products or design.products(self.weights.expand_as(weights))
            total, by_site = self._unit_products
            self.products = (
                total / variances.dispersion[:, None, None],
                by_site / variances.dispersion[:, None, None, None],
            )
        else:
            self.products = design.products(weights)
        self.noise = variances.dispersion.mean() if self.likelihood.is_quadratic else weights.new_ones(())
        self.squares = (diagonal := self.products[0].diagonal(dim1=1, dim2=2).sum(0))[design.own] / diagonal[0]
        self.on_shared = 1 / variances.shared[self.blocks].where(self.blocks > 0, _FREE)
        self.on_sites, self.on_groups = inverse(prior := self._prior()), 1 / variances.groups[self.grouping_of]
        self.prior, self.arrow = prior, Arrow(design, self.products, self.on_shared, self.on_sites)
        if len(self.starts):
            self.group_effects = self.groupings.solve(self.arrow, weights, working, self.on_groups, self.group_effects)
        of_groups = self.groupings.apply(self.group_effects)
        self.shared, self.effects = self.arrow.solve(weights * (working - of_groups))
        change = self.centre + (design.apply(self.shared, self.effects) + of_groups).T - self.outputs
        if not self.likelihood.is_quadratic:
            change = self.likelihood.step * change.clamp(-LONGEST_STEP, LONGEST_STEP)
        self.outputs = self.outputs + change
        return float((sum_over_ranks((weights * change.T.square()).sum()) / self.known.sum()).sqrt())

    def _odds(self) -> Tensor:
        """(outputs, rows, 1 + groupings): the variance of a row's site and groups without it, over its noise's."""
        weights, sites = self.row_weights, self.rows.sites
        determined = len(self.on_sites) - (self.arrow.within * self.on_sites).sum((2, 3))
        of_site = weights * (determined / self.products[1][:, :, 0, 0].clamp_min(1e-300))[:, sites]
        of_level = 1 / (self.groupings.project(weights) + self.on_groups)
        of_groups = weights[..., None] * of_level[:, self.groupings.levels] * self.groupings.known
        leverages = torch.cat([of_site[..., None], of_groups], 2).clamp(0, 1 - 1e-9)
        return leverages / (1 - leverages)

    def _determined_beside_groups(self) -> tuple[Tensor, Tensor]:
        """The share of the sites' numbers that stay determined, and how many of each grouping's are.

        Each takes what is uncertain of the others as further noise. That is exact where no second row links them.
        """
        odds, (total, by_site) = self._odds(), (self.row_weights, self.products[1])
        weights = total[..., None] / (1 + odds.sum(2, keepdim=True) - odds)
        of_levels = self.groupings.project(weights[..., 1:])
        left = sum_over_ranks(torch.zeros_like(by_site[..., 0, 0]).index_add_(1, self.rows.sites, weights[..., 0]))
        alone = by_site[..., self.design.own].diagonal(dim1=2, dim2=3) * self.prior.diagonal()
        beside = alone * (left / by_site[..., 0, 0].clamp_min(1e-300))[..., None]
        share = (beside / (1 + beside)).sum((0, 1)) / (alone / (1 + alone)).sum((0, 1)).clamp_min(1e-300)
        return share, _by(self.grouping_of, (of_levels / (of_levels + self.on_groups)).sum(0))

    def left_out(self) -> dict[str, Tensor]:
        """For each row, about what the layer would give without it, and its error in units of the expected one."""
        share = (1 - self.on_shared * self.arrow.shared.diagonal(dim1=1, dim2=2)).sum() / self.known.sum()
        odds, residuals = self._odds().sum(2).T, self.centre + self.working.T - self.outputs
        errors = residuals * (1 + odds) / (1 - share).clamp_min(0.2)
        expected = (1 + odds / self.weights[:, None]) * self.variances.dispersion
        rows = {"outputs": self.outputs + residuals - errors, "errors": errors / expected.sqrt()}
        return rows | {"sites": self.rows.sites, "targets": self.targets}

    def _dual_step(self) -> None:
        (shared, own, _, groups, dispersion), size = self.variances, len(self.on_sites)
        squares, covariance = torch.einsum("oti,otj->ij", self.effects, self.effects), self.arrow.sites_covariance()
        # How many of the numbers the data has determined:
        of_shared = (1 - self.on_shared * self.arrow.shared.diagonal(dim1=1, dim2=2)).sum(0)
        of_own, of_groups = len(self.shared) * self.design.count - (self.on_sites * covariance).sum(1), groups
        if len(groups):
            share, of_groups = self._determined_beside_groups()
            of_own, sizes = of_own * share, self.group_effects.square().sum(0) * self.on_groups
            groups = self._stepped(groups, _by(self.grouping_of, sizes), of_groups)
        sizes = self.shared.square().sum(0) * self.on_shared
        shared = self._stepped(shared, _by(self.blocks, sizes), _by(self.blocks, of_shared))
        sizes, damping = (self.on_sites * squares).sum(1), float(size > 2)  # many variances would overfit
        own = self._stepped(own, _by(self.own_blocks, sizes) + damping, _by(self.own_blocks, of_own) + damping)
        # Correlations take the slower step of expectation maximisation, with a pseudo-site for each beyond the second.
        moments = _correlation(squares + covariance, self.prior) + (max(size - 2, 0) + 1e-6) * torch.eye(size).to(own)
        if self.likelihood.has_dispersion:
            slopes, curvatures = self.likelihood.newton(self.outputs, self.targets, dispersion)
            left = 1 - (of_shared.sum() + of_own.sum() + of_groups.sum()) / self.known.sum()
            seen, expected = sum_over_ranks(torch.stack([self.weights @ slopes.square(), curvatures.sum(0)]))
            dispersion = (dispersion * seen / expected / left.clamp_min(1e-3)).clamp(1e-12, 1e3)
        self.variances = Variances(shared, own, _correlation(moments, moments), groups, dispersion)

    def _stepped(self, variances: Tensor, sizes: Tensor, determined: Tensor) -> Tensor:
        """MacKay's step, given each block's squared numbers over its variance."""
        ratio = (sizes + 1e-9) / (determined.clamp_min(0) + 1e-9)
        return (variances * ratio.clamp(0.1, 100)).clamp(_LEAST * float(self.noise), _FREE)

    def _store(self) -> None:
        layer, design, (total, by_site) = self.layer, self.design, self.products
        products, sites = by_site[..., design.own], max(int((self.counts > 0).sum()), 2)
        moments = total[:, design.own][..., design.own] / total[:, :1, :1].clamp_min(1e-300)
        between = (products[..., :1] @ products[..., :1, :] / products[..., :1, :1].clamp_min(1e-300)).sum(1)
        within, rows = moments - between / total[:, :1, :1].clamp_min(1e-300), self.counts.sum()
        scatter = (rows * within + moments - moments[..., :1] @ moments[:, :1]) / (rows - sites + 1).clamp_min(1)
        # The centre was fitted to these very sites, so a new one lies further from it: much further if they are few.
        unknown = (self.prior * moments).sum((1, 2)) * (sites + 1) / (sites - 1)
        layer.keep(
            own=design.own,
            effects=self.effects.new_zeros(design.count + 1, design.outputs, len(design.own)),
            variances=unknown[:, None].expand(design.count + 1, -1, 2),
            counts=torch.nn.functional.pad(self.counts, (1, 0)),
            prior=self.prior,
            scatter=scatter,
            dispersion=self.variances.dispersion,
        )
        layer.shared.keep(
            weights=self.shared,
            errors=self.arrow.shared.diagonal(dim1=1, dim2=2).sqrt(),
            group_effects=self.group_effects.T,
            group_variances=(1 / (self.groupings.project(self.row_weights) + self.on_groups)).T,
            group_starts=self.starts,
        )
        evidence = (products + self.on_sites) @ self.effects[..., None]
        layer.sums = torch.cat([products, evidence], 3).transpose(0, 1).contiguous().cpu()
        layer.solve_sites(torch.arange(design.count), layer.sums)


def _by(blocks: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros(int(blocks.max()) + 1).index_add_(0, blocks, values)


def _correlation(moments: Tensor, covariance: Tensor) -> Tensor:
    """Moments in units of a covariance's deviations."""
    return moments * (scales := covariance.diagonal().rsqrt()) * scales[:, None]
