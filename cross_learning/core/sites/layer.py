"""The fitted layer: what it predicts, and how a site takes new rows.

    f_t(x) = g(x) + w . x + u_t . phi(x) + the effects of the row's further groups

For a fixed centre this is cross-learning with an exact primal step: the constraint on the mean of |u_t . phi|^2 over
the sites has a multiplier, which is a mixed model's precision. fitting.py finds it from the marginal likelihood.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.sites.likelihoods import Likelihood
from cross_learning.core.sites.system import TINY, Design, Rows, inverse
from cross_learning.errors import require

_OUTLYING = 4.0  # standard deviations from the centre, beyond which a site's level is no longer pulled back
LONGEST_STEP = 2.0
"""By how much a Newton step may move a logit or the logarithm of a mean."""


class Fitted(nn.Module):
    """A module whose buffers get their shapes from the data, and therefore from the state that is loaded."""

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)

    def keep(self, **buffers: Tensor) -> None:
        """Replace buffers. Each keeps its dtype and its device."""
        for name, values in buffers.items():
            setattr(self, name, values.detach().to(getattr(self, name), copy=True).contiguous())

    def take_shapes(self, state: Mapping[str, Any], prefix: str) -> None:
        """Get ready for a state in which this module's names start with `prefix`."""
        self.keep(**{name: state[prefix + name] for name in self._buffers if prefix + name in state})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self.take_shapes(state, prefix)
        super()._load_from_state_dict(state, prefix, *args)


class SharedPart(Fitted):
    """What the layer adds to the centre at every site. Until it is fitted, that is nothing.

    Attributes:
        weights: (outputs, columns): w.
        group_effects, group_variances: (levels, outputs): each grouping's unknown level, and then its known ones.
        group_starts: Where each grouping starts among those.
    """

    weights: Tensor
    group_effects: Tensor
    group_variances: Tensor
    group_starts: Tensor

    def __init__(self, outputs: int) -> None:
        buffers = {name: torch.zeros(0, outputs) for name in ("group_effects", "group_variances")}
        super().__init__(weights=torch.zeros(outputs, 1), group_starts=torch.zeros(0, dtype=torch.int64), **buffers)

    def of_groups(self, values: Tensor, groups: Tensor) -> Tensor | int:
        """Each row's sum of its groups' values."""
        return values[groups + self.group_starts].sum(1) if self.group_starts.numel() else 0

    def forward(self, rows: Rows) -> Tensor:
        return rows.centre + (rows.columns() * self.weights).sum(2) + self.of_groups(self.group_effects, rows.groups)


class SiteLayer(Fitted):
    """The sites' own numbers. It does not store the `shared` part, which belongs with the central network.

    Attributes:
        own: The columns of x that make up phi. The first is the constant.
        effects: (1 + sites, outputs, phi): u_t. Here and below, the first entry stands for an unknown site.
        variances: (1 + sites, outputs, 2): how uncertain u_t . phi is, at a new row and as a mean over the site's rows.
        counts: (1 + sites): the rows that each site has given.
        prior: (phi, phi): the covariance of u_t over the sites, and so the inverse of the multipliers.
        scatter: (outputs, phi, phi): the covariance of phi within a site.
        dispersion: For each output, as the likelihood defines it.
        weight_unit: What the rows' weights were divided by.
        sums: (sites, outputs, phi, phi + 1): each site's sums of weight * phi * (phi, target), on the CPU and in
            float64. Only `update` needs them. They can give a row away, so see `without_sums`.
    """

    own: Tensor
    effects: Tensor
    variances: Tensor
    counts: Tensor
    prior: Tensor
    scatter: Tensor
    dispersion: Tensor
    weight_unit: Tensor

    def __init__(self, likelihood: Likelihood, sites: int, shared: SharedPart) -> None:
        outputs = len(shared.weights)
        super().__init__(
            own=torch.zeros(1, dtype=torch.int64),
            effects=torch.zeros(1 + sites, outputs, 1),
            variances=torch.zeros(1 + sites, outputs, 2),
            counts=torch.zeros(1 + sites, dtype=torch.int64),
            prior=torch.ones(1, 1),
            scatter=torch.zeros(outputs, 1, 1),
            dispersion=torch.ones(outputs),
            weight_unit=torch.ones(()),
        )
        self.likelihood, self._shared, self.sums = likelihood, (shared,), torch.zeros(0, dtype=torch.float64)
        self.pooled = False

    @property
    def shared(self) -> SharedPart:
        return self._shared[0]

    def get_extra_state(self) -> Tensor:
        return self.sums

    def set_extra_state(self, state: Tensor) -> None:
        self.sums = state.to("cpu", torch.float64, copy=True)

    def take_shapes(self, state: Mapping[str, Any], prefix: str) -> None:
        super().take_shapes(state, prefix)
        self.sums = state.get(f"{prefix}_extra_state", self.sums)

    def forward(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Each row's outputs at its site, and at the centre."""
        central = self.shared(rows)
        return central + (rows.columns().index_select(2, self.own) * self.effects[rows.sites + 1]).sum(2), central

    def variance(self, sites: Tensor, groups: Tensor) -> Tensor:
        """How uncertain each row's outputs are, for want of rows from its site and its groups."""
        return self.variances[sites + 1, :, 0] + self.shared.of_groups(self.shared.group_variances, groups)

    def distances(self) -> Tensor:
        """Each site's mean square of u_t . phi on its own rows."""
        effects, products = self.effects[1:, ..., None].cpu().double(), self.sums[..., :-1]
        return (effects.mT @ products @ effects).sum((1, 2, 3)) / products[..., 0, 0].sum(1).clamp_min(TINY)

    def check_has_sums(self) -> None:
        require(
            len(self.sums),
            "This model was stripped of the sums that a known site needs for new rows. Use the run's checkpoint.",
        )

    def reorder(self, places: Tensor) -> None:
        """Make the present site `places[t]` site t. Where that is -1, the site is new."""
        order = nn.functional.pad(places + 1, (1, 0))
        self.keep(effects=self.effects[order], variances=self.variances[order], counts=self.counts[order])
        if len(self.sums):
            self.sums = self.sums[places.clamp_min(0)] * (places >= 0)[:, None, None, None]

    @torch.no_grad()
    def update(self, rows: Rows, targets: Tensor, weights: Tensor) -> Tensor:
        """Let sites, new or known, take further rows. All that the sites share stays as it is.

        For numbers this equals solving for a site from all its rows. For the other likelihoods a site's earlier rows
        enter by the quadratic approximation at the solution that they last had.

        Returns (these sites, outputs): for numbers, the sum of the new rows' squared errors if each were predicted from
        those before it, in units of their expected variance.
        """
        central, (sites, places) = self.shared(rows).cpu().double(), rows.sites.cpu().unique(return_inverse=True)
        if self.counts[sites + 1].any():
            self.check_has_sums()
        phi = rows.columns().index_select(2, self.own).cpu().double()
        targets, weights, dispersion = (values.cpu().double() for values in (targets, weights, self.dispersion))
        only_phi = Rows(places, central, phi[:, 0, :0], phi, places)
        design = Design(only_phi, len(sites), torch.arange(phi.shape[2]), alone=True)
        departures = (phi * self.effects[sites + 1].cpu()[places]).sum(2)
        self.counts[sites + 1] += places.bincount().to(self.counts)
        earlier = self.sums[sites] if len(self.sums) else phi.new_zeros(len(sites), *phi.shape[1:], phi.shape[2] + 1)
        explained = (self.solve_sites(sites, earlier) * earlier[..., -1]).sum(2)
        for _ in range(1 if self.likelihood.is_quadratic else 50):
            slopes, curvatures = self.likelihood.newton(central + departures, targets, dispersion)
            by_site = design.project((weights[:, None] * (slopes + curvatures * departures)).T)[1]
            sums = torch.cat([design.products((weights[:, None] * curvatures).T)[1], by_site[..., None]], 3)
            effects = self.solve_sites(sites, sums := sums.transpose(0, 1) + earlier)
            if (change := (phi * effects[places]).sum(2) - departures).abs().max() < 1e-5:
                break
            departures += self.likelihood.step * change.clamp(-LONGEST_STEP, LONGEST_STEP)
        if len(self.sums):
            self.sums[sites] = sums
        squares = weights[:, None] * (targets - central).square() / dispersion
        return (explained.index_add(0, places, squares) - (effects * sums[..., -1]).sum(2)).relu()

    def solve_sites(self, sites: Tensor, sums: Tensor) -> Tensor:
        """Set these sites' effects and variances from their sums, and return the effects."""
        products, evidence, multipliers = sums[..., :-1], sums[..., -1:], inverse(self.prior.to(sums))
        covariance = inverse(products + multipliers)
        if self.likelihood.is_quadratic and not self.pooled:
            # Levels have heavier tails than the normal. A site far out gets the further variance that explains it best.
            along = covariance @ multipliers[:, :1]
            pull, information = along.mT @ evidence, (products[..., :1, :] @ along).clamp_min(1e-12)
            further = (pull.square() / information - _OUTLYING**2).clamp_min(0) / information
            covariance = covariance + along @ along.mT * further / (1 + further * information)
        effects, counts = (covariance @ evidence)[..., 0], self.counts[sites + 1].to(sums)[:, None]
        mean = products[..., :1] / products[..., :1, :1].clamp_min(TINY)
        at_mean = (mean.mT @ covariance @ mean)[..., 0, 0]
        at_row = at_mean + (covariance * self.scatter.to(sums)).sum((2, 3)) * (1 + 1 / counts.clamp_min(1))
        # The slopes of a site with one row are proportional to that row, and would give it away.
        level = torch.zeros_like(effects).index_copy_(2, sites.new_zeros(1), effects[..., :1])
        self.effects[sites + 1] = effects.where(counts[..., None] > 1, level).to(self.effects)
        variances = torch.stack([at_row, at_mean], 2).to(self.variances)
        self.variances[sites + 1] = variances.where(self.counts[sites + 1, None, None] > 0, self.variances[0])
        return effects


def without_sums(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict to hand on. Its sites predict as before, and new ones can be added, but known ones take no rows."""
    empty = torch.zeros(0, dtype=torch.float64)
    return {key: empty if key.endswith("layer._extra_state") else value for key, value in state.items()}
