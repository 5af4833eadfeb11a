"""What `auto` learns from all rows at once: its trees, and what holds beyond the latest time."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.methods.auto.boosting import Problem, boost
from cross_learning.core.methods.auto.columns import Parts
from cross_learning.core.methods.auto.networks import MEMBERS, Centre

_LEAST_LEVEL_ROWS, _LATE_SHARE = 5, 0.2


class Sample(NamedTuple):
    """All training rows."""

    parts: Parts
    offsets: Tensor
    targets: Tensor
    """As the likelihood takes them."""
    sites: Tensor
    weights: Tensor
    folds: Tensor


def levels_of(centre: Centre, parts: Parts, sites: Tensor, count: int) -> Tensor:
    """Each row's site and further groups, as places among all their levels. Place 0 stands for any unknown one."""
    sizes = sites.new_tensor([count, *centre.columns.group_levels])
    codes = torch.cat([sites[:, None] + 1, parts.groups], 1)
    return (codes + sizes.cumsum(0) - sizes) * (codes > 0)


def _on_host(values: Tensor) -> Tensor:
    return values.to("cpu", torch.get_default_dtype())


def _grow(
    centre: Centre, sample: Sample, held: Tensor, levels: tuple[Tensor, int]
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Rank the categories' levels by each member's mean residual, and boost on the CPU, where that is repeatable."""
    likelihood, codes, members = centre.likelihood, sample.parts.codes.cpu() + centre.starts.cpu(), len(held)
    offsets, targets, weights, held = *map(_on_host, (sample.offsets, sample.targets, sample.weights)), held.cpu()
    slopes, curvatures = likelihood.newton(offsets, targets, torch.ones(()))
    order = torch.arange(1, targets.shape[1] + 1).to(slopes)
    sums = torch.zeros(3, members, centre.ranks.shape[1])
    values = torch.stack([slopes @ order, curvatures.mean(1), 1 / weights])[:, None] * (weights * ~held)
    for column in codes.T:
        sums.index_add_(2, column, values)
    ranks = sums[0] / (sums[1] + _LEAST_LEVEL_ROWS * curvatures.mean()) * (sums[2] > _LEAST_LEVEL_ROWS - 0.5)
    centre.ranks[:members] = ranks.to(centre.ranks)
    numbers, member = sample.parts.numbers.shape[1], torch.arange(members)[:, None]
    ranked = numbers + MEMBERS * torch.arange(codes.shape[1]) + member
    sources = torch.cat([torch.arange(numbers).expand(members, -1), ranked], 1)
    problem = Problem(likelihood, targets, offsets, weights, held, levels[0].cpu(), levels[1])
    return boost(problem, _on_host(centre.for_trees(sample.parts)), sources)


def grow_trees(centre: Centre, sample: Sample, levels: tuple[Tensor, int]) -> tuple[Tensor, Tensor]:
    """Set the centre's trees and its trend. Return the members' effects of the levels, and `Spread.drift`.

    With a time, one more member trains without the latest fifth of the rows. Its errors there say how much of the
    trend goes on, and by how much a forecast is worse than a prediction among the rows.
    """
    late, drift = None, torch.tensor([0.0, 1.0])
    if centre.columns.time is not None:
        times = sample.parts.numbers[:, centre.columns.time]
        late = times > times.sort().values[int((1 - _LATE_SHARE) * len(times)) - 1]
        scored = (late & torch.isin(sample.sites, sample.sites[~late])).cpu()
        forecast = _grow(centre, sample, late[None], levels)[2][0] if scored.sum() >= 10 else None
    held = sample.folds == torch.arange(MEMBERS).to(sample.folds)[:, None]
    trees, effects, outputs = _grow(centre, sample, held, levels)
    centre.forest.keep(**trees)
    if late is None or forecast is None:
        return effects, drift

    ahead = (times - times[~late].max()).cpu()[scored, None]
    among, targets = outputs[sample.folds.cpu(), torch.arange(len(late))][scored], sample.targets.cpu()[scored]
    step = ahead * _slope(sample, outputs.mean(0), times, ~late)
    slopes, curvatures = centre.likelihood.newton(forecast[scored], targets, torch.ones(()))
    pull = (slopes * step).sum(1)
    supported = pull.sum() > 2 * pull.square().sum().sqrt()  # by two standard errors
    share = float((pull.sum() / (curvatures * step.square()).sum().clamp_min(1e-30)).clamp(0, 1)) if supported else 0.0
    centre.keep(trend=share * _slope(sample, outputs.mean(0), times, torch.ones_like(late)))
    excess = torch.zeros(())
    for sign, predictions in ((1, forecast[scored] + share * step), (-1, among)):
        slopes, curvatures = centre.likelihood.newton(predictions, targets, torch.ones(()))
        excess += sign * slopes.square().sum() / curvatures.square().sum()
    return effects, torch.stack([excess.relu(), ahead.max()])


def _slope(sample: Sample, outputs: Tensor, times: Tensor, chosen: Tensor) -> Tensor:
    """How the fitted outputs change with time within a site, beside the other numbers, by least squares."""
    x = torch.cat([times[:, None], sample.parts.dense[:, : 64 * (sample.parts.dense.shape[1] <= 64)]], 1)[chosen]
    x, sites = x.cpu().double(), sample.sites[chosen].cpu()
    x -= (
        x.new_zeros(int(sites.max()) + 1, x.shape[1]).index_add_(0, sites, x) / sites.bincount().clamp_min(1)[:, None]
    )[sites]
    ridge = functional.pad(torch.full([x.shape[1] - 1], 0.01 * len(x)), (1, 0), value=1e-9).diag()  # none on the time
    return torch.linalg.solve(x.T @ x + ridge, x.T @ (outputs - sample.offsets.cpu())[chosen.cpu()].double())[0].float()
