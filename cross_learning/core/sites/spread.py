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
        site_squares: What rows that came later add to the square of that size.
        mean_square: Of the size, over the rows of the fit.
        growth: The predictions between which the noise changes, and the logarithm of half that change.
        drift: The further variance of rows after the latest time, and how far ahead it was measured.
    """

    shape: Tensor
    site_scales: Tensor
    site_squares: Tensor
    mean_square: Tensor
    growth: Tensor
    drift: Tensor

    def __init__(self, sites: int) -> None:
        growth, drift = torch.tensor([-1.0, 1.0, 0.0]), torch.tensor([0.0, 1.0])
        by_site = {"site_scales": torch.ones(sites + 1), "site_squares": torch.zeros(sites + 1)}
        super().__init__(shape=_GRID.float(), mean_square=torch.ones(()), growth=growth, drift=drift, **by_site)

    def reorder(self, places: Tensor) -> None:
        """As the layer's."""
        order = torch.nn.functional.pad(places + 1, (1, 0))
        self.keep(site_scales=self.site_scales[order], site_squares=self.site_squares[order])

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
        self.keep(site_scales=torch.cat([usual[None], sums / rows]), site_squares=0 * self.site_squares)
        self.keep(mean_square=self._squared_size(predictions, sites).mean())
        errors = (errors * (rows[sites] - 1) / (sums[sites] - sizes)).sort().values.cpu().double()
        normal = torch.special.ndtri(torch.arange(1, len(errors) + 1).double() / (len(errors) + 1))
        beyond = _GRID - _GRID.clamp(normal[0], normal[-1])
        self.keep(shape=torch.from_numpy(np.interp(_GRID, normal, errors)) + beyond)

    def update(self, sites: Tensor, before: Tensor, after: Tensor, surprises: Tensor) -> None:
        """Given some sites' numbers of rows before and after new ones, and the sums of those ones' squared errors."""
        kept = (before + _PRIOR_ROWS) / (after + _PRIOR_ROWS)
        added = self.mean_square * surprises.to(kept) / (after + _PRIOR_ROWS)
        self.site_scales[sites + 1] *= kept.sqrt()
        self.site_squares[sites + 1] = kept * self.site_squares[sites + 1] + added

    def _squared_size(self, predictions: Tensor, sites: Tensor) -> Tensor:
        scales = self.site_scales[sites + 1] * (self.growth[2] * self._place(predictions)).exp()
        return scales.square() + self.site_squares[sites + 1]

    def scores(self, probabilities: Sequence[float]) -> Scores:
        normal = torch.special.ndtri(torch.tensor(probabilities, dtype=torch.float64))
        noise = np.interp(normal, _GRID, self.shape.cpu()) + (normal - normal.clamp(-4, 4)).numpy()
        return list(zip(normal.tolist(), noise.tolist(), strict=True))

    def drifted(self, beyond: Tensor) -> Tensor:
        """The further variance so far after the latest time."""
        return self.drift[0] * (0.5 + beyond / self.drift[1]) * (beyond > 0)

    def forward(
        self, predictions: Tensor, sites: Tensor, variance: Tensor, noise: Tensor, scores: Scores
    ) -> list[Tensor]:
        """Each quantile less the prediction."""
        noise = noise * self._squared_size(predictions, sites)
        return [(variance * normal + noise * own) * (variance + noise).rsqrt() for normal, own in scores]


def count_quantiles(medians: Tensor, variance: Tensor, dispersion: Tensor, scores: Scores) -> tuple[Tensor, ...]:
    """Of a negative binomial whose mean is lognormal. The two share each score by their spreads on the log scale.

    Above zero the first is taken as a gamma, by the cube root of Wilson and Hilferty.
    """
    medians, size, found = medians.clamp_min(1e-12), 1 / dispersion.clamp_min(1e-3), []
    own = (1 / medians + dispersion).log1p()
    for normal, _ in scores:
        means = medians * (normal * variance * (own + variance).rsqrt()).exp()
        score = normal * (own / (own + variance)).sqrt()
        third = torch.minimum((1 / means + dispersion).sqrt() / 3, (score / 2).clamp_min(0.8))  # beyond, it would fall
        counts = (means * (1 - third.square() + score * third) ** 3).round().clamp_min(1)
        above_zero = (1 + (score.float() / 2**0.5).erf()) / 2 > (1 + means / size) ** -size
        found.append(counts * above_zero)
    return tuple(found)
