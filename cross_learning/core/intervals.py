"""90% prediction intervals for a number, by split conformal prediction on the validation rows.

An interval is the prediction plus or minus a half-width, which is a product of four factors:

- The domain's size. The squared error falls from the central network's, at no rows, towards a floor.
- The domain's own validation errors, shrunk towards the other domains'.
- The prediction, where errors grow or shrink with it, as with prices.
- The 90% quantile of the validation errors over those three, each row scaled without its own error.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

COVERAGE = 0.9
LEAST_ROWS = 9
"""With fewer, not even the largest error bounds 90% of new ones."""
NO_INTERVALS = (
    f"This model has no intervals: it had fewer than {LEAST_ROWS} validation rows, or an earlier release trained it. "
    "Fit again, with more rows or a higher `val_fraction`."
)
_HALFWAY_ROWS = 3  # the training rows with which a domain's squared error is half way down to the floor
_CHOICES = 4  # about how many numbers validation has chosen (epochs, the mix), which makes its errors look small
_PRIOR_ROWS = (4, 8, 16, 32, 64, 1e9)  # how many of a domain's own errors weigh as much as all other domains'
_SLOPES = np.linspace(-2, 2, 41)


@dataclass(frozen=True)
class Intervals:
    """A calibration, in builtins so that it can travel in a checkpoint. Widths are half-widths in the target's units.

    Attributes:
        widths: For the domains that the model had when it was calibrated.
        central_width: For a row that the central network serves.
        floor_width: What a domain that is added later tends to as its rows grow.
        span: The predictions between which the width changes. Outside it stays level.
        slope: The logarithm of the width at the span's upper end over that at its middle.
    """

    widths: dict[str, float]
    central_width: float
    floor_width: float
    span: tuple[float, float]
    slope: float

    def width_of(self, domain: str, rows: int) -> float:
        """A domain's half-width. For one that was added later, it follows from its number of training rows."""
        if domain in self.widths:
            return self.widths[domain]
        share = _HALFWAY_ROWS / (_HALFWAY_ROWS + rows)
        return math.sqrt(share * self.central_width**2 + (1 - share) * self.floor_width**2)


class Bounds(nn.Module):
    """From (rows, 1) predictions and each row's domain, or -1 for the central network, to the lower and upper ends."""

    widths: Tensor

    def __init__(self, intervals: Intervals, domains: Sequence[str], counts: Sequence[int]) -> None:
        super().__init__()
        self.span, self.slope = intervals.span, intervals.slope
        self.register_buffer(
            "widths", torch.tensor([intervals.central_width, *map(intervals.width_of, domains, counts)])
        )

    def forward(self, predictions: Tensor, domains: Tensor) -> tuple[Tensor, Tensor]:
        values = predictions[:, 0]
        widths = self.widths[domains + 1] * (self.slope * _place_in(self.span, values)).exp()
        return values - widths, values + widths


def _place_in(span: tuple[float, float], values: Tensor) -> Tensor:
    """From -1 at the span's lower end to 1 at its upper end."""
    low, high = span
    return ((values - (low + high) / 2) / ((high - low) / 2 or 1.0)).clamp(-1, 1)


def calibrate(rows: Mapping[str, Tensor], names: Sequence[str], counts: Sequence[int]) -> Intervals | None:
    """Calibrate on validation rows, or return None if they are too few.

    Args:
        rows: Each row's "targets", "domains", and its "predictions" and "central" predictions.
        names: The domains.
        counts: Each domain's training rows.
    """
    if not rows or len(rows["domains"]) < LEAST_ROWS or not all(values.isfinite().all() for values in rows.values()):
        return None
    targets, own, central = (rows[key].flatten().cpu().double() for key in ("targets", "predictions", "central"))
    domains, errors = rows["domains"].cpu().numpy(), (targets - own).abs().numpy()
    errors = errors + 1e-6 * errors.mean() + 1e-30  # so that an exact fit divides by no zero
    low, high = np.quantile(own.numpy(), [0.02, 0.98]).tolist()
    slope = _slope(errors, _place_in((low, high), own).numpy())
    errors = errors / (slope * _place_in((low, high), own)).exp().numpy()
    central_errors = ((targets - central).abs() / (slope * _place_in((low, high), central)).exp()).numpy()

    # The squared error at n rows is floor + excess * share(n). That is the central network's at n = 0.
    shares = _HALFWAY_ROWS / (_HALFWAY_ROWS + np.asarray(counts))
    typical, at_zero, share = _quantile(errors) ** 2, _quantile(central_errors) ** 2, shares[domains].mean()
    floor = float(np.clip((typical - share * at_zero) / (1 - share), typical / 2, typical))
    sizes = np.sqrt(floor + max(at_zero - floor, 0) * shares)
    factors, left_out = _domain_factors(errors / sizes[domains], domains, len(counts))
    optimism = math.sqrt(1 + 2 * _CHOICES / len(errors))
    widths = optimism * _quantile(errors / sizes[domains] / left_out) * sizes * factors
    # The centre was fitted to these very domains, so a new one lies further from it: much further if they are few.
    trained = max(np.count_nonzero(counts), 2)
    unseen = floor + max(at_zero - floor, 0) * (trained + 1) / (trained - 1)
    return Intervals(
        dict(zip(names, widths.tolist(), strict=True)),
        optimism * math.sqrt(max(unseen, typical)),
        optimism * math.sqrt(floor),
        (low, high),
        slope,
    )


def _quantile(errors: np.ndarray) -> float:
    """The error that a new one stays within with a probability of at least COVERAGE."""
    return float(np.sort(errors)[math.ceil(COVERAGE * (len(errors) + 1) - 1e-9) - 1])


def _slope(errors: np.ndarray, places: np.ndarray) -> float:
    """The likeliest slope under Laplace errors, with a prior that keeps it near 0 when the rows are few."""
    errors = np.minimum(errors, 3 * _quantile(errors))  # or one wild row would decide
    costs = [len(errors) * np.log(np.mean(errors / np.exp(b * places))) + b * places.sum() + 8 * b**2 for b in _SLOPES]
    return round(float(_SLOPES[np.argmin(costs)]), 6)


def _domain_factors(errors: np.ndarray, domains: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each domain's mean error over that of all, shrunk towards 1, and for each row the same without that row."""
    errors = np.minimum(errors, 3 * _quantile(errors))
    errors = errors / errors.mean()
    sums, rows = np.bincount(domains, errors, count), np.bincount(domains, minlength=count)
    left_out = {prior: (sums[domains] - errors + prior) / (rows[domains] - 1 + prior) for prior in _PRIOR_ROWS}
    best = min(left_out, key=lambda prior: np.sum(np.log(left_out[prior]) + errors / left_out[prior]))
    return (sums + best) / (rows + best), left_out[best]
