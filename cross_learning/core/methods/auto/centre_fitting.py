"""What the centre learns from all rows at once: where it starts, its trees, and what holds beyond the latest time."""

import torch
from torch import Tensor

from cross_learning.core.methods.auto.boosting import Boosted, Problem, boost
from cross_learning.core.methods.auto.columns import Parts
from cross_learning.core.methods.auto.networks import MEMBERS, Centre
from cross_learning.core.methods.auto.sample import Sample
from cross_learning.core.methods.auto.trend import latest_rows, measure_trend

_LEAST_LEVEL_ROWS = 5


def start_centre(centre: Centre, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
    """Make it predict the targets' mean, or their rate."""
    sizes = (weights[:, None] * centre.columns.log_exposure(inputs).exp() * ~targets.isnan()).sum(0).clamp_min(1e-30)
    centre.keep(base=centre.likelihood.link((weights[:, None] * targets).nansum(0) / sizes))
    for values in (centre.share, centre.trend, centre.own_trend):
        values.zero_()
    if "time" in centre.columns.roles:
        centre.keep(end=inputs[:, centre.columns.roles["time"][0]].max())


def _on_host(values: Tensor) -> Tensor:
    return values.to("cpu", torch.get_default_dtype())


def _ranks(centre: Centre, codes: Tensor, problem: Problem) -> Tensor:
    """(members, levels of all categories): the shrunken mean residual, and 0 for a level of few rows."""
    slopes, curvatures = problem.likelihood.newton(problem.offsets, problem.targets, torch.ones(()))
    order = torch.arange(1, slopes.shape[1] + 1).to(slopes)
    values = torch.stack([slopes @ order, curvatures.mean(1), 1 / problem.weights])[:, None]
    sums = torch.zeros(3, len(problem.held), centre.ranks.shape[1])
    for column in (codes + centre.starts).T.cpu():
        sums.index_add_(2, column, values * problem.weights * ~problem.held)
    slope, curvature, rows = sums
    return slope / (curvature + _LEAST_LEVEL_ROWS * curvatures.mean()) * (rows > _LEAST_LEVEL_ROWS - 0.5)


def _grow(centre: Centre, parts: Parts, problem: Problem) -> Boosted:
    members, numbers = len(problem.held), parts.numbers.shape[1]
    centre.ranks[:members] = _ranks(centre, parts.codes, problem).to(centre.ranks)
    own_ranks = numbers + MEMBERS * torch.arange(parts.codes.shape[1]) + torch.arange(members)[:, None]
    sources = torch.cat([torch.arange(numbers).expand(members, -1), own_ranks], 1)
    return boost(problem, _on_host(centre.for_trees(parts)), sources)


def grow_trees(centre: Centre, sample: Sample, levels: int) -> tuple[Tensor, Tensor]:
    """Set the centre's trees and its trend. Return the members' effects of the `levels`, and `Spread.drift`.

    The trees grow on the CPU, where that is repeatable. With a time, one more member forecasts the latest rows.
    """
    targets, offsets, weights = map(_on_host, (sample.targets, sample.offsets, sample.weights))
    problem = Problem(centre.likelihood, targets, offsets, weights, sample.held.cpu(), sample.levels.cpu(), levels)
    drift, late = torch.tensor([0.0, 1.0]), latest_rows(sample, centre.columns.time)
    forecast = None if late is None else _grow(centre, sample.parts, problem._replace(held=late[None])).outputs[0]
    trees, effects, outputs = _grow(centre, sample.parts, problem)
    centre.forest.keep(**trees)
    if late is not None and forecast is not None:
        drift = measure_trend(centre, sample, late, forecast, outputs)
    effects = effects.to(sample.offsets)
    if centre.likelihood.is_quadratic:
        centre.keep(unit=(sample.targets - sample.offsets - sample.of_levels(effects)).square().mean().sqrt())
        centre.unit.clamp_(min=1e-6)
    return effects, drift
