"""The site layer on a network's head: each domain's ridge regression on the main directions of the head's inputs.

A network soon fits its training rows, so their residuals say little about a domain. For classes and labels the layer
therefore regresses the targets themselves, as a second opinion, and validation rows say how much that counts.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.sites.layer import Fitted, SharedPart, SiteLayer
from cross_learning.core.sites.likelihoods import Gaussian
from cross_learning.core.sites.system import Rows

_MOST_SUMS = 2_000_000  # for all domains, which limits the directions
_DIRECTIONS, _SKETCHED, _ROWS_AT_ONCE = (8, 64), 256, 1024
_SLOPES_VARIANCE, _LEVEL_VARIANCE = 2.0, 0.2  # over the noise's, for a phi whose mean square is 1


class SiteHead(Fitted):
    """Turns outputs z into `scale * (z + weight * u_t . phi)`. It changes nothing for a domain without rows.

    Attributes:
        basis, offset: phi, with its constant first, as an affine function of the head's inputs.
    """

    basis: Tensor
    offset: Tensor
    weight: Tensor
    scale: Tensor

    def __init__(self, inputs: int, outputs: int, domains: int) -> None:
        size = min(max(math.isqrt(_MOST_SUMS // (outputs * domains)), _DIRECTIONS[0]), _DIRECTIONS[1], inputs) + 1
        super().__init__(
            basis=torch.zeros(size, inputs), offset=torch.zeros(size), weight=torch.ones(()), scale=torch.ones(())
        )
        self.layer = SiteLayer(Gaussian(), domains, SharedPart(outputs))
        self.shared = self.layer.shared  # which stays 0
        self.layer.keep(effects=torch.zeros(1 + domains, outputs, size))

    def forward(self, outputs: Tensor, hidden: Tensor, domains: Tensor) -> Tensor:
        """The index -1 stands for the central network, which has no rows here."""
        changed = self.scale * (outputs + self.weight * self.opinion(hidden, domains))
        return changed.where(self.layer.counts[domains + 1, None] > 0, outputs)

    def opinion(self, hidden: Tensor, domains: Tensor) -> Tensor:
        """u_t . phi."""
        return (self.layer.effects[domains + 1] * functional.linear(hidden, self.basis, self.offset)[:, None]).sum(2)

    def merged(self, weight: Tensor, bias: Tensor, domain: int) -> tuple[Tensor, Tensor]:
        """A linear head's weight and bias with a domain's numbers in them."""
        effects = self.weight * self.layer.effects[domain + 1]
        scale = self.scale if self.layer.counts[domain + 1] else 1
        return scale * (weight + effects @ self.basis), scale * (bias + effects @ self.offset)

    def sketch(self) -> Tensor:
        """Orthonormal columns, onto which the inputs are projected, so that those of all rows fit in memory."""
        width, generator = self.basis.shape[1], torch.Generator().manual_seed(0)
        drawn = torch.randn(width, min(width, _SKETCHED), generator=generator, dtype=torch.float32)
        return torch.linalg.qr(drawn).Q.to(self.basis.device)

    def start_from(self, sketched: Tensor) -> None:
        """Take the principal directions of these rows as phi, and forget all earlier rows."""
        (domains, outputs, size), mean = self.layer.effects[1:].shape, sketched.mean(0)
        variances, directions = torch.linalg.eigh(sketched.T.cpu().double().cov(correction=0).view(len(mean), -1))
        directions = (directions[:, 1 - size :] / variances[1 - size :].sum().clamp_min(1e-12).sqrt()).to(sketched)
        self.keep(
            basis=functional.pad(self.sketch().to(sketched) @ directions, (1, 0)).T,
            offset=functional.pad(-mean @ directions, (1, 0), value=1),
        )
        prior = torch.tensor([_LEVEL_VARIANCE, *[_SLOPES_VARIANCE] * (size - 1)]).diag()
        self.layer.keep(own=torch.arange(size), prior=prior, scatter=torch.zeros(outputs, size, size))
        self.layer.sums = torch.zeros(domains, outputs, size, size + 1, dtype=torch.float64)

    def forget(self, domains: Sequence[bool]) -> None:
        """Drop these domains' rows, because their features are about to change. With all of them, drop phi too."""
        self.layer.reorder(torch.tensor([-1 if dropped else t for t, dropped in enumerate(domains)]))
        if all(domains):
            self.keep(basis=0 * self.basis, offset=0 * self.offset, weight=torch.ones(()), scale=torch.ones(()))
            self.layer.sums = torch.zeros(0, dtype=torch.float64)

    def take(self, sketched: Tensor, targets: Tensor, domains: Tensor, weights: Tensor) -> None:
        """Solve for these rows' domains, from these rows and all their earlier ones."""
        phi = functional.linear(
            sketched, self.basis.to(sketched) @ self.sketch().to(sketched), self.offset.to(sketched)
        )
        rows = Rows(domains, torch.zeros_like(targets), phi, targets[..., None][..., :0], domains[:, None][:, :0])
        for part in torch.arange(len(domains), device=domains.device).split(_ROWS_AT_ONCE):
            self.layer.update(rows.take(part), targets[part], weights[part])
