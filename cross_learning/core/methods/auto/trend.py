"""How much of a trend goes on beyond the latest time, judged by a forecast of the latest fifth of the rows."""

import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.methods.auto.networks import Centre
from cross_learning.core.methods.auto.sample import Sample

_LATE_SHARE, _LEAST_SCORED_ROWS, _MOST_OTHER_INPUTS = 0.2, 10, 64


def _of_earlier_sites(sites: Tensor, late: Tensor) -> Tensor:
    return late & torch.isin(sites, sites[~late])


def latest_rows(sample: Sample, time: int | None) -> Tensor | None:
    """Which rows to forecast, given the time's place among the numbers. None without a time, or if they are few."""
    if time is None:
        return None
    times = sample.parts.numbers[:, time].cpu()
    late = times > times.sort().values[int((1 - _LATE_SHARE) * len(times)) - 1]
    return late if _of_earlier_sites(sample.sites.cpu(), late).sum() >= _LEAST_SCORED_ROWS else None


def _by_site(values: Tensor, sites: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, values.shape[1]).index_add_(0, sites, values)


def _common_slope(x: Tensor, outputs: Tensor, sites: Tensor) -> Tensor:
    """How the outputs change within a site with the first column of x, beside the others, by least squares."""
    sizes = sites.bincount().clamp_min(1)[:, None]
    x = x - (_by_site(x, sites, len(sizes)) / sizes)[sites]
    ridge = functional.pad(torch.full([x.shape[1] - 1], 0.01 * len(x)), (1, 0), value=1e-9).diag()  # none on the time
    return torch.linalg.solve(x.T @ x + ridge, x.T @ outputs)[0]


def _own_steps(times: Tensor, slopes: Tensor, curvatures: Tensor, sites: Tensor, late: Tensor) -> list[Tensor]:
    """What each site's shrunken trend in the earlier rows adds to a row: up to their end, and beyond it."""
    count, early = int(sites.max()) + 1, ~late[:, None]
    weights = curvatures * early
    since = times - (_by_site(weights * times, sites, count) / _by_site(weights, sites, count).clamp_min(1e-30))[sites]
    pull, information = (_by_site(v, sites, count) for v in (slopes * early * since, weights * since.square()))
    noise = (slopes * early).square().sum() / weights.sum()
    variance = (pull.square().sum() - noise * information.sum()).relu() / information.square().sum().clamp_min(1e-30)
    own = (variance * pull / (variance * information + noise + 1e-30))[sites]
    ahead = (times - times[~late].max()).relu()
    return [own * (since - ahead), own * ahead]


def measure_trend(centre: Centre, sample: Sample, late: Tensor, forecast: Tensor, outputs: Tensor) -> Tensor:
    """Set the centre's `trend` and `own_trend`, and return `Spread.drift`.

    Args:
        forecast: The outputs of a member that has not seen the `late` rows.
        outputs: Those of the members that hold out the folds.
    """
    dense = sample.parts.dense if sample.parts.dense.shape[1] <= _MOST_OTHER_INPUTS else sample.parts.dense[:, :0]
    x = torch.cat([sample.parts.numbers[:, centre.columns.time, None], dense], 1).cpu().double()
    times, sites, targets = x[:, :1], sample.sites.cpu(), sample.targets.cpu()
    scored, ahead = _of_earlier_sites(sites, late), times - times[~late].max()
    fitted = (outputs.mean(0) - sample.offsets.cpu()).double()

    def newton(predictions: Tensor, rows: Tensor | slice = scored) -> tuple[Tensor, Tensor]:
        return centre.likelihood.newton(predictions[rows], targets[rows], torch.ones(()))

    def supported(predictions: Tensor, step: Tensor) -> float:
        """None of a step unless it helps by two standard errors, and all of it unless less is as clearly better."""
        (slopes, curvatures), step = newton(predictions), step[scored]
        if (pull := (slopes * step).sum(1)).sum() <= 2 * pull.square().sum().sqrt():
            return 0.0
        step = step - (curvatures * step).sum(0) / curvatures.sum(0)  # an error in the forecast's level is no trend
        slopes = slopes - curvatures * slopes.sum(0) / curvatures.sum(0)
        pull, information = (slopes * step).sum(1), (curvatures * step.square()).sum()
        clearly_less = pull.sum() + 2 * pull.square().sum().sqrt() < information
        return max(float(pull.sum() / information), 0.0) if clearly_less else 1.0

    def error(predictions: Tensor) -> Tensor:
        slopes, curvatures = newton(predictions)
        return slopes.square().sum() / curvatures.square().sum()

    common = ahead * _common_slope(x[~late], fitted[~late], sites[~late])
    so_far, own = _own_steps(times, *newton(forecast.double(), slice(None)), sites, late)
    share = supported(forecast + so_far, common)
    own_share = supported(forecast + so_far + share * common, own)
    centre.keep(trend=share * _common_slope(x, fitted, sites), own_trend=torch.tensor(own_share))
    among = outputs[sample.folds.cpu(), torch.arange(len(late))].double()
    among += sum(_own_steps(times, *newton(among, slice(None)), sites, torch.zeros_like(late)))
    excess = error(forecast + so_far + share * common + own_share * own) - error(among)
    return torch.stack([excess.relu(), ahead[scored].max()])
