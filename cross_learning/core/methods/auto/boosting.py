"""Grow the members' trees side by side, each without the rows that it holds out.

Between two trees, the levels of the sites and of the further groups take a step of their own, as in "Gaussian Process
Boosting". So the trees learn what is left, and do not spend themselves on telling sites apart.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cross_learning.core.sites.likelihoods import Likelihood

_DEPTH, _RATE, _MOST_ROUNDS, _PATIENCE = 6, 0.1, 400, 20
_RIDGE = 2.0  # in rows
_DOUBT = 2.0  # the squared z-score at which a node takes half of the step from its parent
_BINS, _STRIDE = 240, 16  # a tree tries every 16th border, from a start of its own
_SEARCHED_SHARE, _MOST_SEARCHED_ROWS, _MOST_SEARCHED_COLUMNS = 0.6, 30_000, 24


class Problem(NamedTuple):
    """All training rows."""

    likelihood: Likelihood
    targets: Tensor
    """(rows, outputs)."""
    offsets: Tensor
    """(rows, outputs): the outputs before anything is learnt."""
    weights: Tensor
    """(rows,)."""
    held: Tensor
    """(members, rows): which rows a member does not train on."""
    levels: Tensor
    """(rows, groupings): the site and the further groups, as places among all levels. Place 0 is unknown."""
    level_count: int


class Boosted(NamedTuple):
    """A `Forest`'s buffers, and each member's effects of the levels and outputs for all rows."""

    trees: dict[str, Tensor]
    effects: Tensor
    outputs: Tensor


class _Levels:
    """Each member's own random intercepts, as (members, levels, outputs)."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.trains = problem, (problem.weights * ~problem.held)[..., None]
        self.effects = torch.zeros(len(problem.held), problem.level_count, problem.targets.shape[1])
        self.variances, self.dispersion = [0.3] * problem.levels.shape[1], torch.full(self.effects.shape[2:], 0.3)

    def newton(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each member's slopes and curvatures, which are 0 at the rows that it holds out."""
        slopes, curvatures = self.problem.likelihood.newton(outputs, self.problem.targets, self.dispersion)
        return slopes * self.trains, curvatures * self.trains

    def step(self, outputs: Tensor) -> None:
        """Improve the effects and their variances, one grouping after the other, and move `outputs` with them."""
        likelihood, held = self.problem.likelihood, self.problem.held[..., None]
        least = 1e-3 * float(self.dispersion.mean() if likelihood.is_quadratic else 1)
        for i, levels in enumerate(self.problem.levels.T.contiguous()):
            places = levels[:, None].expand_as(outputs)
            slope, curvature = (torch.zeros_like(self.effects).scatter_add_(1, places, v) for v in self.newton(outputs))
            curvature[:, 0] = 0
            own, precision = curvature > 0, curvature + 1 / self.variances[i]
            change = own * (slope - self.effects / self.variances[i]) / precision
            change = change if likelihood.is_quadratic else likelihood.step * change.clamp(-1, 1)
            self.effects += change
            outputs += change.gather(1, places)
            variance = (self.effects * own).square().sum() / ((curvature / precision).sum() + 1e-9)
            self.variances[i] = min(max(float(variance), least), 1e3)
        if likelihood.has_dispersion:
            slopes, curvatures = likelihood.newton(outputs, self.problem.targets, self.dispersion)
            ratio = (slopes.square() * held).sum((0, 1)) / (curvatures * held).sum((0, 1))
            self.dispersion = (self.dispersion * ratio).clamp(1e-10, 100)


def _binned(values: Tensor) -> tuple[Tensor, Tensor]:
    """The borders as (columns, 256), and each value's bin as (columns, rows). Few values are spread evenly."""
    borders, shares = torch.full((values.shape[1], 256), 1e30), torch.arange(1, _BINS) / _BINS
    for own, column in zip(borders, values[:: 1 + len(values) // 100_000].T.sort(1).values, strict=True):
        if len(distinct := column.unique_consecutive()) > 1:
            places = (shares * (len(distinct) - 1)).long()
            if len(distinct) > _BINS:
                places = torch.searchsorted(distinct[:-2], column[(shares * len(column)).long()])
            own[: _BINS - 1] = (distinct[places] + distinct[places + 1]) / 2
    bins = [torch.bucketize(column.contiguous(), own).byte() for column, own in zip(values.T, borders, strict=True)]
    return borders, torch.stack(bins)


class _Search:
    """The histograms of one tree for each member.

    Args:
        bins: (members, columns, rows).
        sums: (an even number of channels, members, rows): the curvature, and then the slopes.
    """

    def __init__(self, bins: Tensor, sums: Tensor, ridge: float) -> None:
        self.shape, self.ridge = (*bins.shape[:2], 256 // _STRIDE), ridge
        histograms = torch.arange(bins.shape[:2].numel(), dtype=torch.int32).view(*bins.shape[:2], 1)
        self.places = bins + self.shape[2] * histograms
        # As complex numbers, two channels are added up at the cost of one.
        self.pairs = [torch.complex(*pair)[:, None].expand_as(bins).flatten() for pair in sums.split(2)]

    def best(self, nodes: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For each member and each of `count` nodes, the best column and the last bin that goes left."""
        size = math.prod(self.shape)
        places = (self.places + (nodes.int() * size)[:, None]).flatten()
        histograms = (pair.new_zeros(count * size).index_add_(0, places, pair) for pair in self.pairs)
        sums = [histogram.view(count, *self.shape).cumsum(3) for histogram in histograms]
        gains = torch.zeros(count, *self.shape)
        for side in (sums, [left[..., -1:] - left for left in sums]):
            curvature, *slopes = (part for pair in side for part in (pair.real, pair.imag))
            gains += sum(slope * slope for slope in slopes) / (curvature + self.ridge)
        best = torch.from_numpy(gains.flatten(2).numpy().argmax(2)).T  # many times faster than torch's
        return best // self.shape[2], best % self.shape[2]


def _leaves(slope: Tensor, curvature: Tensor, ridge: float) -> Tensor:
    """Newton's steps, given each leaf's sums. A node departs from its parent only as far as its own rows support."""
    values = torch.zeros_like(slope[:, :1])
    for level in range(_DEPTH + 1):
        pull, weight = (sums.unflatten(1, (2**level, -1)).sum(2) for sums in (slope, curvature))
        parents = values.repeat_interleave(min(2, 2**level), 1)
        change = (pull - weight * parents) / (weight + ridge)
        evidence = (change.square() * (weight + ridge)).mean(2, keepdim=True)
        values = parents + change * evidence / (evidence + _DOUBT)
    return values


def _split(binned: Tensor, sources: Tensor, slopes: Tensor, curvatures: Tensor, ridge: float) -> tuple[Tensor, ...]:
    """One tree for each member, searched on a draw of rows and columns: its columns, borders and each row's leaf."""
    (members, features), count = sources.shape, binned.shape[1]
    rows = torch.randperm(count)[: min(int(_SEARCHED_SHARE * count) + 1, _MOST_SEARCHED_ROWS)]
    tried = min(max((features + 1) // 2, 3), _MOST_SEARCHED_COLUMNS, features)
    chosen = sources.gather(1, torch.rand(members, features).argsort(1)[:, :tried])
    shift = int(torch.randint(_STRIDE, ()))
    slopes = slopes.index_select(1, rows)
    if slopes.shape[2] > 1:  # three directions stand for all outputs, as in "SketchBoost"
        slopes = slopes @ torch.randn(slopes.shape[2], 3)
    sums = torch.cat([curvatures.index_select(1, rows).mean(2, keepdim=True), slopes], 2).permute(2, 0, 1)
    bins = binned.index_select(1, rows).index_select(0, chosen.flatten()).view(members, tried, -1)
    search = _Search((bins + shift) >> _STRIDE.bit_length() - 1, sums, ridge)
    nodes, columns, borders = torch.zeros(members, count, dtype=torch.int64), [], []
    for level in range(_DEPTH):
        feature, border = search.best(nodes.index_select(1, rows), 2**level)
        columns.append(chosen.gather(1, feature))
        borders.append((border + 1) * _STRIDE - 1 - shift)
        nodes = 2 * nodes + (binned.gather(0, columns[-1].gather(1, nodes)) > borders[-1].byte().gather(1, nodes))
    return torch.cat(columns, 1), torch.cat(borders, 1), nodes


def boost(problem: Problem, values: Tensor, sources: Tensor) -> Boosted:
    """Boost until the held-out loss stops falling.

    Args:
        values: (rows, columns).
        sources: (members, features): the columns that each member may split on.
    """
    levels, likelihood, (thresholds, binned) = _Levels(problem), problem.likelihood, _binned(values)
    outputs, scored = problem.offsets.repeat(len(sources), 1, 1), problem.held * problem.weights
    for _ in range(5):
        levels.step(outputs)
    trees: list[tuple[Tensor, Tensor, Tensor]] = []
    best, lowest = 0, math.inf
    while len(trees) < min(_MOST_ROUNDS, best + _PATIENCE):
        slopes, curvatures = levels.newton(outputs)
        ridge = _RIDGE * float(curvatures.mean()) + (1e-9 if likelihood.is_quadratic else 0.1)
        columns, borders, nodes = _split(binned, sources, slopes, curvatures, ridge)
        places, shape = nodes[..., None].expand_as(slopes), (len(slopes), 2**_DEPTH, slopes.shape[2])
        slope, curvature = (torch.zeros(shape).scatter_add_(1, places, sums) for sums in (slopes, curvatures))
        leaves = _leaves(slope, curvature, ridge)
        leaves = _RATE * (leaves if likelihood.is_quadratic else leaves.clamp(-4, 4))
        outputs += leaves.gather(1, places)
        levels.step(outputs)
        trees.append((columns, thresholds[columns, borders], leaves))
        loss = float((likelihood.loss(outputs, problem.targets) * scored).sum())
        if loss < lowest * (1 - 5e-4) or not best:
            best, lowest, kept = len(trees), loss, (levels.effects.clone(), outputs.clone())
    stacked = map(torch.stack, zip(*trees[:best], strict=True))
    return Boosted(dict(zip(("columns", "thresholds", "leaves"), stacked, strict=True)), *kept)
