"""How far a new target may lie from its prediction.

Its variance is the noise plus what the layer does not know of the row's site and groups. The noise's size follows the
site and the prediction, and its shape is that of the errors at rows that were left out. The rest is taken as normal.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.intervals import LEAST_ROWS, likeliest_slope
from cross_learning.core.sites.layer import Fitted

Scores = list[tuple[float, float]]
"""For each probability, the quantile of the standard normal and that of the noise."""
_GRID = torch.linspace(-4, 4, 161, dtype=torch.float64)
_PRIOR_ROWS = 15  # how many of a site's own errors weigh as much as all other sites'


class Spread(Fitted):
    """For one output.

    Attributes:
        shape: The noise's quantiles where the standard normal's are `_GRID`.
        site_scales: The size of each site's noise, after that of an unknown site's.
        growth: The predictions between which the noise changes, and the logarithm of half that change.
        drift: The further variance of rows after the latest time, and how far ahead it was measured.
    """

    shape: Tensor
    site_scales: Tensor
    growth: Tensor
    drift: Tensor

    def __init__(self, sites: int) -> None:
        growth, drift = torch.tensor([-1.0, 1.0, 0.0]), torch.tensor([0.0, 1.0])
        super().__init__(shape=_GRID.float(), site_scales=torch.ones(sites + 1), growth=growth, drift=drift)

    def _place(self, predictions: Tensor) -> Tensor:
        low, high = self.growth[0], self.growth[1]
        return ((2 * predictions - low - high) / (high - low + 1e-12)).clamp(-1, 1)

    def calibrate(self, predictions: Tensor, errors: Tensor, sites: Tensor) -> None:
        """Given left-out rows' predictions, and their errors in units of the deviation that the layer expects."""
        if len(errors) < LEAST_ROWS:
            return
        predictions, errors, sites = predictions.to(self.shape), errors.to(self.shape), sites.to(self.shape.device)
        self.growth[:2] = predictions.sort().values[[len(errors) // 50, -1 - len(errors) // 50]]
        self.growth[2] = likeliest_slope(errors.abs().cpu().numpy() + 1e-9, self._place(predictions).cpu().numpy())
        errors = errors / (self.growth[2] * self._place(predictions)).exp()
        sizes = errors.abs().clamp(1e-9, 1e-9 + 5 * float(errors.abs().mean())) / (2 / torch.pi) ** 0.5
        rows = sites.bincount(minlength=len(self.site_scales) - 1) + _PRIOR_ROWS
        sums = torch.zeros_like(self.site_scales[1:]).index_add_(0, sites, sizes)
        usual = (sums / rows).sum() / (1 - _PRIOR_ROWS / rows).sum()  # in which a giant site counts once
        sums += _PRIOR_ROWS * usual
        self.keep(site_scales=torch.cat([usual[None], sums / rows]))
        errors = (errors * (rows[sites] - 1) / (sums[sites] - sizes)).sort().values.cpu().double()
        normal = torch.special.ndtri(torch.arange(1, len(errors) + 1).double() / (len(errors) + 1))
        beyond = _GRID - _GRID.clamp(normal[0], normal[-1])
        self.keep(shape=torch.from_numpy(np.interp(_GRID, normal, errors)) + beyond)

    def scores(self, probabilities: Sequence[float]) -> Scores:
        normal = torch.special.ndtri(torch.tensor(probabilities, dtype=torch.float64))
        noise = np.interp(normal, _GRID, self.shape.cpu()) + (normal - normal.clamp(-4, 4)).numpy()
        return list(zip(normal.tolist(), noise.tolist(), strict=True))

    def drifted(self, beyond: Tensor | float) -> Tensor:
        """The further variance so far after the latest time."""
        return self.drift[0] * (0.5 + beyond / self.drift[1]) * (beyond > 0)

    def forward(
        self, predictions: Tensor, sites: Tensor, variance: Tensor, noise: Tensor, scores: Scores
    ) -> list[Tensor]:
        """Each quantile less the prediction."""
        noise = noise * (self.site_scales[sites + 1] * (self.growth[2] * self._place(predictions)).exp()).square()
        return [(variance * normal + noise * own) * (variance + noise).rsqrt() for normal, own in scores]


def count_quantiles(means: Tensor, variance: Tensor, dispersion: Tensor, scores: Scores) -> tuple[Tensor, ...]:
    """Those of a gamma with the count's mean and variance, by the cube root of Wilson and Hilferty, rounded."""
    means = (means * (variance / 2).exp()).clamp_min(1e-12)
    ninth = (1 / means + (1 + dispersion) * variance.exp() - 1) / 9
    return tuple((means * (1 - ninth + normal * ninth.sqrt()).relu() ** 3).round() for normal, _ in scores)
