"""90% prediction intervals for a number, by split conformal prediction on the validation rows.

An interval is the prediction plus or minus a half-width, which is a product of four factors:

- The domain's size. The squared error falls from the central network's, at no rows, towards a floor.
- The domain's own validation errors, shrunk towards the other domains'.
- The prediction, where errors grow or shrink with it, as with prices.
- The 90% quantile of the validation errors over those three, each row scaled without its own error.

That takes new rows to be like the validation rows. After a split by time they are later still: see `_drift`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

COVERAGE, NINETY = 0.9, (0.05, 0.95)
LEAST_ROWS = 9
"""With fewer, not even the largest error bounds 90% of new ones."""
NO_INTERVALS = (
    f"This model has no intervals: it had fewer than {LEAST_ROWS} validation rows (under auto, training rows), or an "
    "earlier release trained it. Fit again with more of them."
)
_HALFWAY_ROWS, _MOST_HALFWAY_ROWS = 3, 4  # where the domains differ by as much as the noise, and at most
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
        halfway_rows: The rows with which such a domain's squared width is half way from the central one to that.
        span: The predictions between which the width changes. Outside it stays level.
        slope: The logarithm of the width at the span's upper end over that at its middle.
    """

    widths: dict[str, float]
    central_width: float
    floor_width: float
    halfway_rows: float
    span: tuple[float, float]
    slope: float

    def width_of(self, domain: str, rows: int) -> float:
        """A domain's half-width. For one that was added later, it follows from its number of training rows."""
        if domain in self.widths:
            return self.widths[domain]
        share = self.halfway_rows / (self.halfway_rows + rows)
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

    def forward(self, predictions: Tensor, domains: Tensor, inputs: object = None) -> tuple[Tensor, Tensor]:
        values = predictions[:, 0]
        widths = self.widths[domains + 1] * (self.slope * _place_in(self.span, values)).exp()
        return values - widths, values + widths


def _place_in(span: tuple[float, float], values: Tensor) -> Tensor:
    """From -1 at the span's lower end to 1 at its upper end."""
    low, high = span
    middle = torch.tensor([(low + high) / 2], dtype=torch.float64).to(values)  # ONNX would round a plain number
    return ((values - middle) / ((high - low) / 2 or 1.0)).clamp(-1, 1)


def calibrate(rows: Mapping[str, Tensor], names: Sequence[str], counts: Sequence[int], drawn: bool) -> Intervals | None:
    """Calibrate on validation rows, or return None if they are too few.

    Args:
        rows: Each row's "targets", "domains", and its "predictions" and "central" predictions.
        names: The domains.
        counts: Each domain's training rows.
        drawn: Whether the validation rows were drawn by lot, so that nothing can have drifted.
    """
    if not rows or len(rows["domains"]) < LEAST_ROWS or not all(values.isfinite().all() for values in rows.values()):
        return None
    targets, own, central = (rows[key].flatten().cpu().double() for key in ("targets", "predictions", "central"))
    domains, errors = rows["domains"].cpu().numpy(), (targets - own).abs().numpy()
    errors = errors + 1e-6 * errors.mean() + 1e-30  # so that an exact fit divides by no zero
    low, high = np.quantile(own.numpy(), [0.02, 0.98]).tolist()
    slope = likeliest_slope(errors, _place_in((low, high), own).numpy())
    errors = errors / (slope * _place_in((low, high), own)).exp().numpy()
    central_errors = ((targets - central).abs() / (slope * _place_in((low, high), central)).exp()).numpy()

    # The squared error at n rows is floor + excess * share(n). That is the central network's at n = 0.
    typical, at_zero = _quantile(errors) ** 2, _quantile(central_errors) ** 2
    halfway = min(_HALFWAY_ROWS * math.sqrt(typical / max(at_zero - typical, typical / 100)), _MOST_HALFWAY_ROWS)
    shares = halfway / (halfway + np.asarray(counts))
    share = min(shares[domains].mean(), 0.99)
    floor = float(np.clip((typical - share * at_zero) / (1 - share), typical / 2, typical))
    sizes = np.sqrt(floor + max(at_zero - floor, 0) * shares)
    factors, left_out = _domain_factors(errors / sizes[domains], domains, len(counts))
    optimism = math.sqrt(1 + 2 * _CHOICES / len(errors))
    drift = 1.0 if drawn else _drift(errors * (targets - own).sign().numpy(), domains, np.asarray(counts))
    widths = optimism * drift * _quantile(errors / sizes[domains] / left_out) * sizes * factors
    # The centre was fitted to these very domains, so a new one lies further from it: much further if they are few.
    trained = max(int(np.count_nonzero(counts)), 2)
    unseen = floor + max(at_zero - floor, 0) * (trained + 1) / (trained - 1)
    return Intervals(
        dict(zip(names, widths.tolist(), strict=True)),
        optimism * math.sqrt(max(unseen, typical * drift**2)),
        optimism * drift * math.sqrt(floor),
        halfway,
        (low, high),
        slope,
    )


def _quantile(errors: np.ndarray) -> float:
    """The error that a new one stays within with a probability of at least COVERAGE."""
    return float(np.sort(errors)[math.ceil(COVERAGE * (len(errors) + 1) - 1e-9) - 1])


def _drift(errors: np.ndarray, domains: np.ndarray, counts: np.ndarray) -> float:
    """By how much the errors will grow if each domain drifts as far again as it did from training to validation.

    Drift shows as a bias that a domain's validation rows share, beyond what chance gives those and its training rows.
    In a small domain, a bias is more likely due to its few training rows.
    """
    limit, rows = 3 * _quantile(np.abs(errors)), np.bincount(domains, minlength=len(counts))
    seen = (rows >= 3) & (counts >= 10)
    errors, domains = errors.clip(-limit, limit)[seen[domains]], domains[seen[domains]]
    if len(errors) - seen.sum() < LEAST_ROWS:
        return 1.0
    means = np.bincount(domains, errors, len(counts)) / rows.clip(1)
    noise = np.sum((errors - means[domains]) ** 2) / (len(errors) - seen.sum())
    by_chance, weights = noise * (1 / rows[seen] + 1 / counts[seen]), rows[seen] / len(errors)
    margin = 2 * math.sqrt(2 * np.sum((weights * by_chance) ** 2))  # two standard errors
    shared = max(np.sum(weights * (means[seen] ** 2 - by_chance)) - margin, 0)
    return math.sqrt(1 + 3 * shared / (np.mean(errors**2) or 1))


def likeliest_slope(errors: np.ndarray, places: np.ndarray) -> float:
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
    best = _PRIOR_ROWS[np.argmin([np.sum(np.log(scales) + errors / scales) for scales in left_out.values()])]
    return (sums + best) / (rows + best), left_out[best]
