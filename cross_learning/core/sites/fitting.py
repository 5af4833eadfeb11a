"""Fit the site layer: exact primal steps, between which the multipliers climb the marginal likelihood.

A block of columns shares a multiplier. Its dual step is MacKay's, from "Bayesian Interpolation": the variance becomes
the sum of the block's squared numbers over how many of them the data has determined. For numbers the fixed point is the
restricted maximum likelihood of a mixed model, and for classes and counts that of the last Newton step's working model.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from cross_learning.core.ranks import sum_over_ranks
from cross_learning.core.sites.layer import LONGEST_STEP, SiteLayer
from cross_learning.core.sites.solution import Multipliers, Solution
from cross_learning.core.sites.system import TINY, Arrow, Design, Groupings, Rows, inverse

_FREE = 1e4  # the variance of a coefficient that is not held
_LEAST_NOISE = 1e-8  # beside the largest variance of a site's numbers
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

    solution: Solution
    prior: Tensor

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
        self.design, self.groupings = Design(rows, len(layer.counts) - 1, own), Groupings(rows.groups, levels)
        self.known = sum_over_ranks((~targets.isnan()).sum(0)).clamp_min(1)
        self.variances = start or self._first_variances(len(levels))
        self.outputs = self.centre if outputs is None else outputs.double()
        self._group_effects = self.centre.new_zeros(self.design.outputs, self.groupings.count)

    def _first_variances(self, groupings: int) -> Variances:
        dispersion = self.centre.new_full(self.centre.shape[1:], 0.3)
        if self.likelihood.is_quadratic:
            dispersion = (sum_over_ranks((self.targets - self.centre).square().sum(0)) / self.known).clamp_min(1e-12)
        noise, size = self._noise(dispersion), len(self.own_blocks)
        own = (0.1 * noise / size).repeat(int(self.own_blocks.max()) + 1)
        own[0] = 0.3 * noise
        shared = 0.03 * noise / self.blocks.bincount().clamp_min(1)
        return Variances(shared, own, torch.eye(size).to(noise), (0.1 * noise).repeat(groupings), dispersion)

    def _noise(self, dispersion: Tensor) -> Tensor:
        """The unit of the variances: the noise's for numbers, and otherwise 1."""
        return dispersion.mean() if self.likelihood.is_quadratic else dispersion.new_ones(())

    def run(self, rounds: int, tolerance: float = 1e-3) -> Variances:
        """Take primal and dual steps until the outputs settle, to so many noise deviations. Then set the layer."""
        for done in range(1, rounds + 1):
            if (self._primal_step() < tolerance and done > 1) or done == rounds:
                break
            self._dual_step()
        self._store()
        return self.variances

    # The primal step

    def _primal_step(self) -> float:
        """Take a Newton step at the present multipliers, and return how far the outputs have moved."""
        slopes, curvatures = self.likelihood.newton(self.outputs, self.targets, self.variances.dispersion)
        weights = (curvatures * self.weights[:, None]).T
        working = (self.outputs - self.centre + slopes / curvatures.clamp_min(TINY)).T
        products = self._products(weights)
        self.prior = self._prior(products[0])
        of_columns = self.variances.shared[self.blocks].where(self.blocks > 0, _FREE)
        on = Multipliers(1 / of_columns, inverse(self.prior), 1 / self.variances.groups[self.groupings.owners])
        arrow = Arrow(self.design, products, on.shared, on.sites)
        self.solution = Solution(arrow, self.groupings, on, weights, working, self._group_effects)
        self._group_effects, change = self.solution.group_effects, self.centre + self.solution.fitted.T - self.outputs
        if not self.likelihood.is_quadratic:
            change = self.likelihood.step * change.clamp(-LONGEST_STEP, LONGEST_STEP)
        self.outputs = self.outputs + change
        return float((sum_over_ranks((weights * change.T.square()).sum()) / self.known.sum()).sqrt())

    @cached_property
    def _unit_products(self) -> tuple[Tensor, Tensor]:
        return self.design.products(self.weights.expand(self.design.outputs, -1))

    def _products(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """For numbers only the noise changes between rounds, so the rows are summed once."""
        if not self.likelihood.is_quadratic:
            return self.design.products(weights)
        (total, by_site), noise = self._unit_products, self.variances.dispersion[:, None, None]
        return total / noise, by_site / noise[..., None]

    def _prior(self, total: Tensor) -> Tensor:
        """The covariance of a site's numbers, given the products of all rows."""
        deviations = self.variances.own[self.own_blocks].sqrt()
        if self.epsilon is not None:
            noise, squares = self._noise(self.variances.dispersion), total.diagonal(dim1=1, dim2=2).sum(0)
            mean_square = (deviations.square() * squares[self.design.own] / squares[0])[1:].sum().clamp_min(TINY)
            deviations[1:] *= (min(self.epsilon, 1e3) * noise / mean_square).sqrt()
            deviations = (deviations * (self.epsilon > 0)).clamp_min((1e-12 * noise).sqrt())
        return deviations[:, None] * self.variances.correlation * deviations

    # The dual step

    def _dual_step(self) -> None:
        solution, on, size = self.solution, self.solution.on, len(self.own_blocks)
        shared, own, _, groups, dispersion = self.variances
        squares = torch.einsum("oti,otj->ij", solution.effects, solution.effects)
        covariance = solution.arrow.sites_covariance()
        of_shared, (of_own, of_groups) = solution.determined_shared(), solution.determined_own(self.prior, covariance)
        shared = self._stepped(shared, self.blocks, solution.shared.square().sum(0) * on.shared, of_shared)
        own = self._stepped(own, self.own_blocks, (on.sites * squares).sum(1), of_own, damping=float(size > 2))
        sizes = solution.group_effects.square().sum(0) * on.groups
        groups = self._stepped(groups, self.groupings.owners, sizes, of_groups)
        # Correlations take the slower step of expectation maximisation, with a pseudo-site for each beyond the second.
        moments = _correlation(squares + covariance, self.prior) + (max(size - 2, 0) + 1e-6) * torch.eye(size).to(own)
        if self.likelihood.has_dispersion:
            slopes, curvatures = self.likelihood.newton(self.outputs, self.targets, dispersion)
            left = 1 - (of_shared.sum() + of_own.sum() + of_groups.sum()) / self.known.sum()
            seen, expected = sum_over_ranks(torch.stack([self.weights @ slopes.square(), curvatures.sum(0)]))
            dispersion = (dispersion * seen / expected / left.clamp_min(1e-3)).clamp(1e-12, 1e3)
            if self.likelihood.is_quadratic:  # without any noise, the sites' blocks could not be inverted
                dispersion = dispersion.clamp_min(_LEAST_NOISE * own.max())
        self.variances = Variances(shared, own, _correlation(moments, moments), groups, dispersion)

    def _stepped(
        self, variances: Tensor, blocks: Tensor, sizes: Tensor, determined: Tensor, damping: float = 0.0
    ) -> Tensor:
        """MacKay's step, given each number's square over its variance. `damping` keeps many blocks from overfitting."""
        sizes, determined = (torch.full_like(variances, damping).index_add_(0, blocks, v) for v in (sizes, determined))
        ratio = (sizes + 1e-9) / (determined.clamp_min(0) + 1e-9)
        return (variances * ratio.clamp(0.1, 100)).clamp(_LEAST * float(self._noise(self.variances.dispersion)), _FREE)

    # The result

    def left_out(self) -> dict[str, Tensor]:
        """For each row, about what the layer would give without it, and its error in units of the expected one."""
        solution = self.solution
        odds, residuals = solution.odds().sum(2).T, self.centre + solution.targets.T - self.outputs
        of_own = solution.determined_own(self.prior, solution.arrow.sites_covariance())
        left = self.known.sum() - sum(own.sum() for own in (solution.determined_shared(), *of_own))
        for_shared = sum_over_ranks((1 / (1 + odds)).sum()) / left.clamp_min(1e-3)  # as if all rows had one leverage
        errors = residuals * (1 + odds) * for_shared.clamp_min(1)
        # With uneven weights the dispersion is that of the heavy rows, and the noise of most rows is larger.
        plain, weighted = sum_over_ranks(torch.stack([residuals.square().sum(0), self.weights @ residuals.square()]))
        expected = (1 + odds / self.weights[:, None] * (weighted + TINY) / (plain + TINY)) * self.variances.dispersion
        rows = {"outputs": self.outputs + residuals - errors, "errors": errors / expected.sqrt()}
        return rows | {"sites": self.rows.sites, "targets": self.targets}

    def _store(self) -> None:
        layer, design, solution = self.layer, self.design, self.solution
        counts = sum_over_ranks(self.rows.sites.bincount(minlength=design.count))
        products, sites = solution.arrow.by_site[..., design.own], max(int((counts > 0).sum()), 2)
        moments, scatter = _moments(products, int(counts.sum()), sites)
        # The centre was fitted to these very sites, so a new one lies further from it: much further if they are few.
        unknown = (self.prior * moments).sum((1, 2)) * (sites + 1) / (sites - 1)
        layer.keep(
            own=design.own,
            effects=self.prior.new_zeros(design.count + 1, design.outputs, len(design.own)),
            variances=unknown[:, None].expand(design.count + 1, -1, 2),
            counts=torch.nn.functional.pad(counts, (1, 0)),
            prior=self.prior,
            scatter=scatter,
            dispersion=self.variances.dispersion,
        )
        layer.shared.keep(
            weights=solution.shared,
            group_effects=solution.group_effects.T,
            group_variances=solution.group_variances().T,
            group_starts=self.groupings.starts,
        )
        evidence = (products + solution.on.sites) @ solution.effects[..., None]
        layer.sums = torch.cat([products, evidence], 3).transpose(0, 1).contiguous().cpu()
        layer.solve_sites(torch.arange(design.count), layer.sums)


def _moments(products: Tensor, rows: int, sites: int) -> tuple[Tensor, Tensor]:
    """The mean of phi phi' and its covariance within a site, from each site's sums. All rows count as one site more."""
    weight = products[..., :1, :1].sum(1).clamp_min(TINY)
    moments = products.sum(1) / weight
    between = (products[..., :1] @ products[..., :1, :] / products[..., :1, :1].clamp_min(TINY)).sum(1) / weight
    overall = moments - moments[..., :1] @ moments[:, :1]
    return moments, (rows * (moments - between) + overall) / max(rows - sites + 1, 1)


def _correlation(moments: Tensor, covariance: Tensor) -> Tensor:
    """Moments in units of a covariance's deviations."""
    return moments * (scales := covariance.diagonal().rsqrt()) * scales[:, None]
