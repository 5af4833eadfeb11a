"""The methods that benchmarks/ranking.py compares.

Each takes a `Split` and yields (setting, rank) for every setting that it wants validated. `rank(known, wanted)` orders
all items for each row of known ratings; `wanted` only spares it from scoring items that the loss will not look at.
"""

import functools
import itertools
from dataclasses import dataclass

import lightgbm
import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from benchmarks import ranking_learners
from cross_learning.structured import PairwiseLoss, RatingFeatures, RidgeEstimator, TraceNormEstimator
from cross_learning.structured.sparse import SparseMatrix

TOL = 1e-4  # as in LowRankStructuredPrediction
FOLDS = 5
COMPONENTS = 4
PAIRS = 200_000


@dataclass
class Split:
    """The training users' ratings, their halves, and the validation users' halves. It holds no test user."""

    ratings: np.ndarray
    known: np.ndarray
    held_out: np.ndarray
    val_known: np.ndarray
    val_held_out: np.ndarray
    seed: int

    @functools.cached_property
    def features(self):
        return RatingFeatures().fit(self.ratings)

    @functools.cached_property
    def table(self):
        return ItemTable(self)


def popularity(split):
    yield "", lambda known, wanted: np.tile(np.argsort(-split.features.popularity_), (len(known), 1))


def surrogate(estimator, split, **options):
    """Our estimators validate their own path, on the same examples and loss as the peers' settings."""

    def inputs(known):
        return split.features.sparse_transform(SparseMatrix.from_ratings(torch.from_numpy(known)))

    model = estimator(PairwiseLoss(popularity=split.features.popularity_, **options), tol=TOL)
    model.fit(inputs(split.known), split.held_out, (inputs(split.val_known), split.val_held_out))
    setting = f"lambda {model.regularization_:.3g} of {len(model.path_)} tried, rank {model.rank_}"
    yield setting, lambda known, wanted: model.predict(split.features.transform(known))


def matrix_factorisation(split):
    """Alternating least squares with biases on the training users' whole rows; a new user is one more ridge solve."""
    centre, scale = split.features.popularity_, split.features.scale_

    def ridge(values, factors, penalties):
        outer = (factors[:, :, None] * factors[:, None, :]).reshape(len(factors), -1)
        grams = (~np.isnan(values) @ outer).reshape(len(values), len(penalties), -1) + np.diag(penalties)
        return np.linalg.solve(grams, (np.nan_to_num(values) @ factors)[..., None])[..., 0]

    def users_of(ratings, items, lam):
        with_bias = np.c_[np.ones(len(items)), items]
        return ridge((ratings - centre) / scale, with_bias, [1.0] + [lam] * items.shape[1])

    def rank(items, lam, known, wanted):
        return np.argsort(-(centre + scale * users_of(known, items, lam)[:, 1:] @ items.T))

    departures = (split.ratings - centre) / scale
    seen = np.maximum((~np.isnan(departures)).sum(1, keepdims=True), 1)
    lam_max = np.linalg.norm(np.nan_to_num(departures - np.nansum(departures, 1, keepdims=True) / seen), 2)
    for width, lam in itertools.product((8, 16, 32), lam_max * np.geomspace(0.1, 0.55, 5)):
        items = np.random.default_rng(split.seed).normal(size=(len(centre), width))
        for _ in range(10):
            users = users_of(split.ratings, items, lam)
            items = ridge((departures - users[:, :1]).T, users[:, 1:], [lam] * width)
            # Balancing the two factors' norms leaves their product alone, and saves many slow sweeps.
            items *= ((users[:, 1:] ** 2).sum(0) / np.maximum((items**2).sum(0), 1e-12)) ** 0.25
        yield f"rank {width}, lambda {lam / lam_max:.2f} of the largest", functools.partial(rank, items, lam)


class ItemTable:
    """One row of features for each (user, item), which is what learning-to-rank methods take.

    A row has the item's statistics, the user's traits, and collaborative scores: the user's `RatingFeatures` weighted
    by their covariance with this item's rating, block by block and along the leading singular directions. A training
    row's covariances come from other users, so that its own target is not in its features.
    """

    def __init__(self, split):
        self.features, self.count = split.features, (~np.isnan(split.ratings)).sum(0)
        self.spread = np.nanstd(split.ratings, axis=0)
        inputs = self.features.transform(split.known)
        self.mean = inputs.mean(0)
        inputs -= self.mean
        departures = split.held_out - self.features.popularity_
        seen = ~np.isnan(departures)
        departures -= (np.nansum(departures, 1) / np.maximum(seen.sum(1), 1))[:, None]
        self.covariance = self._covariance(inputs, departures)
        self.directions = np.linalg.svd(self.covariance * np.sqrt(self.count), full_matrices=False)[0][:, :COMPONENTS]
        fold = np.arange(len(inputs)) % len(split.ratings) % FOLDS
        rows, targets, stars, sizes = [], [], [], []
        for number in range(FOLDS):
            mine = fold == number
            rows.append(self._rows(inputs[mine], seen[mine], self._covariance(inputs[~mine], departures[~mine])))
            targets.append((departures[mine] + self.features.popularity_)[seen[mine]])
            stars.append(split.held_out[mine][seen[mine]])
            sizes.append(seen[mine].sum(1))
        self.rows, self.targets, self.stars, sizes = map(np.concatenate, (rows, targets, stars, sizes))
        self.sizes, self._cached = sizes[sizes > 0], (None, None)
        scaler = StandardScaler().fit(self.rows)
        self.centre, self.scale = scaler.mean_, scaler.scale_

    def pairs(self, seed):
        """A sample of pairs of one user's rows whose ratings differ: the first row, the second, and their gap."""
        random = np.random.default_rng(seed)
        group = random.integers(len(self.sizes), size=PAIRS)
        first, second = (np.cumsum(self.sizes) - self.sizes)[group] + random.integers(
            self.sizes[group], size=(2, PAIRS)
        )
        gaps = self.stars[first] - self.stars[second]
        return first[gaps != 0], second[gaps != 0], gaps[gaps != 0]

    @staticmethod
    def _covariance(inputs, departures):
        counts = (~np.isnan(departures)).sum(0)
        return inputs.T @ np.nan_to_num(departures) / (counts + 0.2 * counts.mean())

    def _rows(self, inputs, wanted, covariance):
        users, items = wanted.nonzero()
        size = wanted.shape[1]
        blocks = [slice(0, size), slice(size, 2 * size), *(slice(i, i + 1) for i in range(2 * size, 2 * size + 3))]
        columns = [statistic[items] for statistic in (self.features.popularity_, self.count, self.spread)]
        columns += [trait[users] for trait in inputs[:, -3:].T]
        columns += [(inputs[:, block] @ covariance[block])[wanted] for block in blocks]
        columns += [(inputs @ u)[users] * (u @ covariance)[items] for u in self.directions.T]
        return np.column_stack(columns).astype(np.float32)

    def rank(self, predict, known, wanted):
        if self._cached[0] is not known:
            self._cached = known, self._rows(self.features.transform(known) - self.mean, wanted, self.covariance)
        scores = np.zeros(known.shape)
        scores[wanted] = predict(self._cached[1])
        return np.argsort(-scores)


def boosted_trees(objective, split):
    table = split.table
    options = {"objective": objective, "learning_rate": 0.1, "min_data_in_leaf": 200, **_lightgbm(split)}
    labels, groups = table.targets, None
    if objective == "lambdarank":  # linear gains over whole lists, since the loss weighs a pair by its rating gap
        labels, groups = np.rint(20 * (table.stars - table.stars.min()) / np.ptp(table.stars)), table.sizes
        options |= {"label_gain": list(range(21)), "lambdarank_truncation_level": int(groups.max())}
    data = lightgbm.Dataset(table.rows, labels, group=groups, params=options)
    for leaves in (4, 15, 63):
        model = lightgbm.train(options | {"num_leaves": leaves}, data, num_boost_round=200)
        for trees in (25, 50, 100, 200):
            predict = functools.partial(model.predict, num_iteration=trees, num_threads=1)
            yield f"{leaves} leaves, {trees} trees", functools.partial(table.rank, predict)


def random_forest(split):
    table = split.table
    options = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.3, "num_leaves": 2048, **_lightgbm(split)}
    data = lightgbm.Dataset(table.rows, table.targets, params=options | {"feature_pre_filter": False})
    for share, leaf in itertools.product((0.3, 0.6), (20, 60, 200, 600)):
        setting = {"feature_fraction_bynode": share, "min_data_in_leaf": leaf, "feature_pre_filter": False}
        model = lightgbm.train(options | setting, data, num_boost_round=40)
        predict = functools.partial(model.predict, num_threads=1)
        yield f"{share} of features, leaves of {leaf}", functools.partial(table.rank, predict)


def ranking_svm(split):
    """A linear SVM on the differences of a sample of same-user pairs, each weighted by its rating gap."""
    table, scale = split.table, split.table.scale
    first, second, gaps = table.pairs(split.seed)
    differences, weights = (table.rows[first] - table.rows[second]) / scale, np.abs(gaps) / np.abs(gaps).mean()
    for cost in np.logspace(-6, -1, 11):
        model = LinearSVC(C=cost, fit_intercept=False, dual=False).fit(differences, gaps > 0, sample_weight=weights)
        yield f"C {cost:.2g}", functools.partial(table.rank, lambda rows, w=model.coef_[0] / scale: rows @ w)


def _lightgbm(split):
    return {"seed": split.seed, "max_bin": 127, "num_threads": 1, "force_col_wise": True, "verbosity": -1}


METHODS = {
    "popularity": popularity,
    "ridge": functools.partial(surrogate, RidgeEstimator),
    "trace norm": functools.partial(surrogate, TraceNormEstimator),
    "trace norm, pair tasks": functools.partial(surrogate, TraceNormEstimator, tasks="pairs"),
    "matrix factorisation": matrix_factorisation,
    "LambdaMART": functools.partial(boosted_trees, "lambdarank"),
    "MART": functools.partial(boosted_trees, "regression"),
    "random forest": random_forest,
    "ranking SVM": ranking_svm,
    "RankNet": ranking_learners.ranknet,
    "ListNet": ranking_learners.listnet,
    "RankBoost": ranking_learners.rankboost,
    "AdaRank": ranking_learners.adarank,
    "Coordinate Ascent": ranking_learners.coordinate_ascent,
}
