"""RankNet, ListNet, RankBoost, AdaRank and Coordinate Ascent, which neither LightGBM nor scikit-learn has.

They take a `Split` and yield their settings as the methods of ranking_peers.py do, and learn from the same table of
features: the pairwise ones from a sample of its pairs, and the listwise ones from a sample of its lists.
"""

import copy
import functools
import itertools

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_array
from torch import nn

from cross_learning.structured.ranking import has_gap, losses_of_scores
from cross_learning.structured.sparse import SparseMatrix, offsets_of

ROWS = 200_000


def _standard(table, rows):
    return (rows - table.centre) / table.scale


def _linear(table, weights):
    return functools.partial(table.rank, lambda rows, w=weights / table.scale: rows @ w)


def _lists(split):
    """The standardised rows of some whole lists, and their ratings with a row for each list."""
    table, order = split.table, np.random.default_rng(split.seed).permutation(len(split.table.sizes))
    kept = np.isin(np.arange(len(order)), order[table.sizes[order].cumsum() <= ROWS])
    rows, sizes = np.repeat(kept, table.sizes), table.sizes[kept]
    places = torch.from_numpy(np.concatenate([np.arange(size) for size in sizes]))
    stars = SparseMatrix(offsets_of(torch.from_numpy(sizes)), places, torch.from_numpy(table.stars[rows]), sizes.max())
    return _standard(table, table.rows[rows]).astype(float), stars


def _ordered_pairs(split):
    """The rows of each pair's better and worse item, and its rating gap as a share of all."""
    first, second, gaps = split.table.pairs(split.seed)
    better, worse = np.where(gaps > 0, first, second), np.where(gaps > 0, second, first)
    return split.table.rows[better], split.table.rows[worse], np.abs(gaps) / np.abs(gaps).sum()


def ranknet(split):
    """Burges et al. 2005: a network with one hidden layer, and a logistic loss on the difference of two scores."""
    table, (*sides, gaps) = split.table, _ordered_pairs(split)
    pairs = torch.from_numpy(np.stack([_standard(table, side) for side in sides], axis=1)).float()
    weights = torch.from_numpy(gaps * len(gaps)).float()

    @torch.no_grad()
    def predict(network, rows):
        return network(torch.from_numpy(_standard(table, rows)).float())[:, 0].numpy()

    for hidden in (8, 32):
        torch.manual_seed(split.seed)
        network = nn.Sequential(nn.Linear(pairs.shape[2], hidden), nn.Tanh(), nn.Linear(hidden, 1))
        optimizer = torch.optim.Adam(network.parameters(), lr=0.003)
        for epoch in range(1, 17):
            for batch in torch.randperm(len(pairs)).split(2048):
                better, worse = network(pairs[batch])[..., 0].T
                optimizer.zero_grad()
                (weights[batch] * nn.functional.softplus(worse - better)).mean().backward()
                optimizer.step()
            if epoch in (1, 2, 4, 8, 16):
                scores = functools.partial(predict, copy.deepcopy(network))
                yield f"{hidden} hidden, {epoch} epochs", functools.partial(table.rank, scores)


def listnet(split):
    """Cao et al. 2007: a linear score, and the cross-entropy between each list's softmax of ratings and of scores."""
    rows, stars = _lists(split)
    starts, lists = stars.offsets[:-1].numpy(), stars.rows.numpy()

    def log_top_one(values):
        values = values - np.maximum.reduceat(values, starts)[lists]
        return values - np.log(np.add.reduceat(np.exp(values), starts))[lists]

    def objective(weights, wanted, decay):
        logs = log_top_one(rows @ weights)
        gradient = (np.exp(logs) - wanted) @ rows / len(starts) + decay * weights
        return -wanted @ logs / len(starts) + decay * weights @ weights / 2, gradient

    weights = np.zeros(rows.shape[1])
    for sharpness, decay in itertools.product((0.25, 0.5, 1, 2, 4), (1e-1, 1e-3)):
        wanted = np.exp(log_top_one(sharpness * (stars.values / stars.values.std()).numpy()))
        weights = minimize(objective, weights, (wanted, decay), "L-BFGS-B", jac=True, tol=1e-7).x
        yield f"sharpness {sharpness}, decay {decay}", _linear(split.table, weights)


def rankboost(split, bins=64):
    """Freund et al. 2003: boosts thresholds on single features, reweighting the pairs that are still wrong."""
    *sides, weights = _ordered_pairs(split)
    edges = np.quantile(sides[0], np.arange(1, bins) / bins, axis=0).T

    def binned(rows):
        return np.array([np.searchsorted(edge, column) for edge, column in zip(edges, rows.T, strict=True)])

    def predict(steps, rows):
        return np.take_along_axis(steps, binned(rows), axis=1).sum(0)

    def one_hot(codes):
        cells = (codes + bins * np.arange(len(codes))[:, None]).ravel(), np.tile(np.arange(len(weights)), len(codes))
        return csr_array((np.ones(codes.size), cells), shape=(len(codes) * bins, len(weights)))

    better, worse = map(binned, sides)
    signs, steps = one_hot(better) - one_hot(worse), np.zeros((len(edges), bins))
    for round_ in range(1, 401):
        margins = (signs @ weights).reshape(-1, bins)[:, ::-1].cumsum(1)[:, ::-1]  # of "the bin is at least this one"
        feature, start = np.unravel_index(np.abs(margins).argmax(), margins.shape)
        alpha = np.arctanh(margins[feature, start].clip(-0.999, 0.999))
        steps[feature, start:] += alpha
        weights = (
            weights * np.exp(alpha * np.array([0, 1, -1]))[(worse[feature] >= start) * 1 - (better[feature] >= start)]
        )
        weights /= weights.sum()
        if round_ in (10, 20, 35, 50, 75, 100, 150, 200, 300, 400):
            yield f"{round_} rounds", functools.partial(split.table.rank, functools.partial(predict, steps.copy()))


def adarank(split):
    """Xu and Li 2007: boosts single features, reweighting the lists by the measure, which here is our pairwise loss.

    No feature is taken twice in a row, since the strongest one would otherwise be taken for ever.
    """
    rows, stars = _lists(split)

    def measure(scores):
        return (1 - 2 * losses_of_scores(torch.from_numpy(scores), stars)[has_gap(stars)]).numpy()

    single = np.array([measure(column.copy()) for column in rows.T])
    weights, shares, last = np.zeros(len(single)), np.full(single.shape[1], 1 / single.shape[1]), []
    for round_ in range(1, 49):
        margins = single @ shares
        margins[last] = 0
        last = [np.abs(margins).argmax()]
        weights[last] += np.arctanh(margins[last].clip(-0.999, 0.999))
        shares = np.exp(-measure(rows @ weights))
        shares /= shares.sum()
        if round_ in (1, 2, 3, 4, 6, 8, 12, 16, 24, 48):
            yield f"{round_} rounds", _linear(split.table, weights)


def coordinate_ascent(split):
    """Metzler and Croft 2007: a linear score, one weight at a time, with an exact search for the fewest wrong gaps."""
    better, worse, gaps = _ordered_pairs(split)
    differences, random = (
        ((better - worse) / split.table.scale).T.astype(float, order="C"),
        np.random.default_rng(split.seed),
    )
    for restart in range(3):
        weights = random.random(len(differences)) if restart else np.ones(len(differences))
        for sweep in range(1, 7):
            for feature in random.permutation(len(weights)):
                moving = differences[feature] != 0
                if moving.sum() > 1:
                    slopes = differences[feature, moving]
                    crossings = -(weights @ differences)[moving] / slopes  # the step at which each pair turns round
                    order = crossings.argsort()
                    best = (gaps[moving] * np.sign(slopes))[order].cumsum()[:-1].argmax()
                    weights[feature] += crossings[order[best : best + 2]].mean()
            if sweep in (1, 3, 6):
                yield f"start {restart}, {sweep} sweeps", _linear(split.table, weights)
