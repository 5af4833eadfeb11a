"""The site layer's normal equations, and their solution in time that is linear in the rows and in the sites.

With w for what all sites share and u_t for site t's own numbers, the matrix is a block arrow:

    | A   C_1' C_2' |     A   = sum over all rows of  weight x x'     + the shared multipliers
    | C_1 B_1       |     C_t = sum over t's rows of  weight phi x'
    | C_2      B_2  |     B_t = sum over t's rows of  weight phi phi' + the sites' multipliers

phi is some of the columns of x. Every sum adds over batches and ranks. All tensors here are float64, and have the
outputs along their first axis.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cross_learning.core.ranks import sum_over_ranks

TINY = 1e-300
"""In place of a divisor of 0."""
_NUMBERS_AT_ONCE, _MOST_KEPT_NUMBERS = 2_000_000, 40_000_000


class Rows(NamedTuple):
    """What the layer reads of some rows. The columns of `features` and then of `per_output` make up x."""

    sites: Tensor
    """(rows,): the site's index, or -1 for an unknown site."""
    centre: Tensor
    """(rows, outputs): g(x). To fit the layer, give predictions that were made without the row."""
    features: Tensor
    """(rows, columns), of about unit size. The first is the constant 1."""
    per_output: Tensor
    """(rows, outputs, any number of columns): features that differ by output, such as g(x) itself."""
    groups: Tensor
    """(rows, any number of further groupings): the level in each, counted from 1, or 0 for an unknown one."""

    def columns(self) -> Tensor:
        """x as (rows, outputs, columns)."""
        return torch.cat([self.features[:, None].expand(-1, self.centre.shape[1], -1), self.per_output], 2)

    def take(self, rows: Tensor | slice) -> "Rows":
        return Rows(*(values[rows] for values in self))


class Design:
    """This rank's rows, padded into blocks of one size that each belong to one site, so that sums are products."""

    def __init__(self, rows: Rows, sites: int, own: Tensor, alone: bool = False) -> None:
        """`own` holds the columns of phi. With `alone`, other ranks hold no further rows."""
        self._total = (lambda sums: sums) if alone else sum_over_ranks
        self.rows, self.count, self.own = rows, sites, own
        sizes = rows.sites.bincount(minlength=sites)
        self.size = min(max(len(rows.sites) // (2 * sites), 1), 256)
        blocks = (sizes + self.size - 1) // self.size
        self.block_sites = torch.repeat_interleave(blocks)
        order = rows.sites.argsort(stable=True)
        padding = self.size * (blocks.cumsum(0) - blocks) - (sizes.cumsum(0) - sizes)
        self.places = order.argsort() + padding[rows.sites]  # of each row among the padded ones
        self.outputs, self.width = rows.centre.shape[1], rows.features.shape[1] + rows.per_output.shape[2]
        numbers = self.outputs * self.width * self.size
        self._step = max(_NUMBERS_AT_ONCE // numbers, 1)
        self._sources = order.new_zeros(len(self.block_sites) * self.size)
        self._sources[self.places] = torch.arange(len(order), device=order.device)
        self._kept: list[tuple[slice, Tensor, Tensor]] = []
        if numbers * len(self.block_sites) <= _MOST_KEPT_NUMBERS:
            self._kept = list(self._batches())

    def _batches(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some blocks, with their x and phi as (outputs, blocks, rows, columns)."""
        yield from self._kept
        for start in range(0, 0 if self._kept else len(self.block_sites), self._step):
            rows = self.rows.take(self._sources[start * self.size : (start + self._step) * self.size])
            x = rows.columns().transpose(0, 1).double().contiguous().unflatten(1, (-1, self.size))
            yield slice(start, start + self._step), x, x[..., self.own]

    def _padded(self, values: Tensor) -> Tensor:
        padded = values.new_zeros(self.outputs, len(self._sources)).index_copy_(1, self.places, values)
        return padded.view(self.outputs, -1, self.size, 1)

    def _zeros(self, *shape: int) -> Tensor:
        return self.rows.centre.new_zeros(self.outputs, *shape, dtype=torch.float64)

    def products(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """A and every C_t without the multipliers, for (outputs, rows) weights."""
        shared, by_site = self._zeros(self.width, self.width), self._zeros(self.count, len(self.own), self.width)
        weights = self._padded(weights)
        for blocks, x, phi in self._batches():
            weighted = x * weights[:, blocks]
            shared += x.flatten(1, 2).mT @ weighted.flatten(1, 2)
            by_site.index_add_(1, self.block_sites[blocks], phi.mT @ weighted)
        return self._total(shared), self._total(by_site)

    def project(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of value * x over all rows, and of value * phi over each site's."""
        shared, by_site, values = self._zeros(self.width), self._zeros(self.count, len(self.own)), self._padded(values)
        for blocks, x, phi in self._batches():
            shared += (values[:, blocks].flatten(1, 2).mT @ x.flatten(1, 2))[:, 0]
            by_site.index_add_(1, self.block_sites[blocks], (phi * values[:, blocks]).sum(2))
        return self._total(shared), self._total(by_site)

    def apply(self, shared: Tensor, effects: Tensor) -> Tensor:
        """w . x + u_t . phi for each row."""
        parts = [self._zeros(0)]
        for blocks, x, phi in self._batches():
            departures = (phi * effects[:, self.block_sites[blocks], None]).sum(3).flatten(1)
            parts.append((x.flatten(1, 2) @ shared[..., None])[..., 0] + departures)
        return torch.cat(parts, 1)[:, self.places]


def _inverse_roots(matrices: Tensor) -> Tensor:
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky(matrices), identity, upper=False)


def inverse(matrices: Tensor) -> Tensor:
    """Of symmetric positive definite matrices."""
    roots = _inverse_roots(matrices)
    return roots.mT @ roots


class Arrow:
    """The matrix, with the sites eliminated by a Schur complement.

    Attributes:
        by_site: Every C_t.
        within: Each site's covariance if w is known.
        shared: The covariance of w.
    """

    def __init__(self, design: Design, products: tuple[Tensor, Tensor], on_shared: Tensor, on_sites: Tensor) -> None:
        total, by_site = products
        roots = _inverse_roots(by_site[..., design.own] + on_sites)
        whitened = roots @ by_site  # by way of the inverse itself, rounding could make the complement indefinite
        self.design, self.by_site, self.within = design, by_site, roots.mT @ roots
        self._pull = (roots.mT @ whitened).flatten(1, 2)  # by how much u_t yields to a change of w
        margin = 1e-11 * total.diagonal(dim1=1, dim2=2)  # for the rounding of the difference
        explained = whitened.flatten(1, 2).mT @ whitened.flatten(1, 2)
        self.shared = inverse(total + (on_shared + margin).diag_embed() - explained)

    def solve(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """w and every u_t, for each row's weight times its target."""
        total, by_site = self.design.project(values)
        shared = self.shared @ (total - (by_site.flatten(1)[:, None] @ self._pull)[:, 0])[..., None]
        return shared[..., 0], (self.within @ by_site[..., None])[..., 0] - (self._pull @ shared).view_as(by_site)

    def sites_covariance(self) -> Tensor:
        """The covariance of u_t with w unknown, summed over outputs and sites."""
        pull, spread = (m.view(-1, len(self.design.own), m.shape[2]) for m in (self._pull, self._pull @ self.shared))
        return self.within.sum((0, 1)) + (spread @ pull.mT).sum(0)


class Groupings:
    """Further groupings, nested or crossed. Their levels break the arrow, so conjugate gradients solve for them."""

    def __init__(self, groups: Tensor, levels: Tensor) -> None:
        """`groups` is that of `Rows`, and `levels` has each grouping's number of known levels."""
        self.owners, self.starts = torch.repeat_interleave(levels + 1), (levels + 1).cumsum(0) - levels - 1
        self.levels, self.known, self.count = groups + self.starts, groups > 0, len(self.owners)

    def project(self, values: Tensor) -> Tensor:
        """Each level's sum of (outputs, rows) values, or of (outputs, rows, groupings) values."""
        values = (values if values.ndim == 3 else values[..., None]) * self.known
        sums = values.new_zeros(len(values), self.count).index_add_(1, self.levels.flatten(), values.flatten(1))
        return sum_over_ranks(sums)

    def apply(self, effects: Tensor) -> Tensor:
        return (effects[:, self.levels] * self.known).sum(2)

    def solve(self, arrow: Arrow, weights: Tensor, targets: Tensor, multipliers: Tensor, effects: Tensor) -> Tensor:
        """The levels' effects with the arrow's numbers eliminated, starting from `effects`."""

        def unexplained(values: Tensor) -> Tensor:
            return self.project(weights * (values - arrow.design.apply(*arrow.solve(weights * values))))

        diagonal = self.project(weights) + multipliers
        residual = unexplained(targets - self.apply(effects)) - multipliers * effects
        direction = residual / diagonal
        size = (residual * direction).sum(1, keepdim=True)
        for _ in range(200):
            if size.max() <= 1e-6 * self.count:  # a thousandth of a standard error for each level
                break
            image = unexplained(self.apply(direction)) + multipliers * direction
            step = size / (direction * image).sum(1, keepdim=True).clamp_min(TINY)
            effects, residual, before = effects + step * direction, residual - step * image, size
            size = (residual.square() / diagonal).sum(1, keepdim=True)
            direction = residual / diagonal + size / before.clamp_min(TINY) * direction
        return effects
