"""The estimators as a scikit-learn user meets them."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.datasets import load_digits, load_iris
from sklearn.exceptions import NotFittedError
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_score
from sklearn.preprocessing import KernelCenterer
from torch.overrides import TorchFunctionMode

from cross_learning.structured import (
    CandidateLoss,
    F1Loss,
    HammingLoss,
    PairwiseLoss,
    RatingFeatures,
    RidgeEstimator,
    TraceNormEstimator,
    arrays,
)
from cross_learning.structured.ranking import item_effects
from cross_learning.structured.sparse import SparseMatrix

both_penalties = pytest.mark.parametrize("estimator", [TraceNormEstimator, RidgeEstimator])


def low_rank_scores(samples, features=12, outputs=15, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(samples, features))
    scores = x @ random.normal(size=(features, 2)) @ random.normal(size=(2, outputs)) / features**0.5
    return x + 3, scores + random.normal(size=scores.shape)


X, SCORES = low_rank_scores(120)
LABELS = (SCORES > 0).astype(float)
GAPPY = np.where(np.random.default_rng(1).random(SCORES.shape) < 0.6, SCORES, np.nan)


def test_ridge_is_scikit_learns():
    linear = RidgeEstimator(HammingLoss(), regularization=3.0).fit(X[:80], LABELS[:80])
    np.testing.assert_allclose(linear.decision_function(X), Ridge(3.0).fit(X[:80], LABELS[:80]).predict(X), atol=1e-9)
    gaussian = RidgeEstimator(HammingLoss(), kernel="gaussian", gamma=0.1, regularization=0.5).fit(X[:80], LABELS[:80])
    kernel, mean = rbf_kernel(X, X[:80], gamma=0.1), LABELS[:80].mean(0)
    kernel = KernelCenterer().fit(kernel[:80]).transform(kernel)
    expected = KernelRidge(0.5, kernel="precomputed").fit(kernel[:80], LABELS[:80] - mean).predict(kernel) + mean
    np.testing.assert_allclose(gaussian.decision_function(X), expected, atol=1e-9)


@both_penalties
@pytest.mark.parametrize("features", [12, 150])
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_precomputed_kernel_gives_the_same_model(estimator, kernel, features):
    x = low_rank_scores(120, features)[0]
    gram = x @ x[:80].T if kernel == "linear" else rbf_kernel(x, x[:80], gamma=0.01)
    original, options = gram.copy(), {"loss": PairwiseLoss(), "regularization": 2.0, "tol": 1e-13}
    direct = estimator(kernel=kernel, gamma=0.01, **options).fit(x[:80], GAPPY[:80])
    precomputed = estimator(kernel="precomputed", **options).fit(gram[:80], GAPPY[:80])
    np.testing.assert_allclose(precomputed.decision_function(gram), direct.decision_function(x), atol=1e-4)
    np.testing.assert_array_equal(gram, original)


@pytest.mark.parametrize("loss", [HammingLoss(), F1Loss(), PairwiseLoss(), PairwiseLoss("pairs")], ids=repr)
def test_sharing_beats_ridge_when_the_outputs_have_low_rank(loss):
    x, scores = low_rank_scores(900, features=30, outputs=12)
    y = scores if isinstance(loss, PairwiseLoss) else scores > 0
    shared, alone = (
        estimator(loss, tol=1e-4).fit(x[:70], y[:70], (x[70:300], y[70:300])).score(x[300:], y[300:])
        for estimator in (TraceNormEstimator, RidgeEstimator)
    )
    assert shared > alone + 0.002


def test_with_complete_ratings_item_tasks_and_pair_tasks_are_one_problem():
    """Pair codes are item codes times a matrix whose singular values are all the root of the number of items."""
    items = TraceNormEstimator(PairwiseLoss(), regularization=40.0, tol=1e-12).fit(X, SCORES)
    pairs = TraceNormEstimator(PairwiseLoss("pairs"), regularization=40.0 * 15**0.5, tol=1e-12).fit(X, SCORES)
    scores, (first, second) = items.decision_function(X), np.triu_indices(15, 1)
    np.testing.assert_allclose(pairs.decision_function(X), scores[:, first] - scores[:, second], atol=1e-5)
    np.testing.assert_array_equal(pairs.predict(X), items.predict(X))


@both_penalties
def test_the_path_keeps_the_model_that_validates_best(estimator):
    model = estimator(PairwiseLoss()).fit(X[:40], GAPPY[:40], validation=(X[40:], GAPPY[40:]))
    best = min(model.path_, key=lambda point: point["validation_loss"])
    assert best not in (model.path_[0], model.path_[-1])
    assert model.regularization_ == best["regularization"]
    assert model.score(X[40:], GAPPY[40:]) == pytest.approx(-best["validation_loss"])


@both_penalties
def test_without_validation_data_the_choice_is_refitted_on_all_samples(estimator):
    model = estimator(PairwiseLoss(), regularization=[1, 1e5, 30]).fit(X, GAPPY)
    assert [point["regularization"] for point in model.path_] == [1e5, 30, 1]
    again = estimator(PairwiseLoss(), regularization=model.regularization_).fit(X, GAPPY)
    np.testing.assert_array_equal(model.decision_function(X), again.decision_function(X))


def test_the_path_goes_on_while_it_improves():
    """All features matter alike, but their scales span five decades."""
    x = np.random.default_rng(0).normal(size=(1000, 8))
    y, x = x.sum(1) > 0, x * np.geomspace(1, 1e-5, 8)
    assert TraceNormEstimator().fit(x, y).score(x, y) > -0.05


def test_classifies_digits_by_name():
    x, digits = load_digits(return_X_y=True)
    names = np.array([f"digit {digit}" for digit in digits])
    model = TraceNormEstimator(kernel="gaussian").fit(x[:700], names[:700])
    assert (model.predict(x[700:]) == names[700:]).mean() > 0.92


@both_penalties
def test_works_with_clone_pickle_and_cross_validation(estimator):
    x, y = load_iris(return_X_y=True)
    model = estimator(kernel="precomputed", regularization=0.1, random_state=3)
    assert clone(model).get_params() == model.get_params() and model.random_state == 3
    shuffled = np.random.default_rng(0).permutation(150)
    gram, y = rbf_kernel(x[shuffled]), y[shuffled]
    assert cross_val_score(model, gram, y, cv=3).mean() > -0.08
    with pytest.raises(NotFittedError):
        model.predict(gram)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model.fit(gram, y))).predict(gram), model.predict(gram))


def test_two_estimators_can_share_a_loss():
    loss = CandidateLoss(lambda p, t: float(p != t))
    first = RidgeEstimator(loss, regularization=1.0).fit(X, np.where(LABELS[:, 0], "a", "b"))
    RidgeEstimator(loss, regularization=1.0).fit(X, LABELS[:, 0])
    assert set(first.predict(X)) == {"a", "b"}


@both_penalties
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
def test_a_linear_output_kernel_is_an_explicit_code(estimator, kernel):
    """Scores are estimated losses, and the loss -c.y against the unit vectors c is minus the code."""
    loss = CandidateLoss(lambda c, y: -c @ y, np.eye(15), output_kernel=np.dot)
    options = {"kernel": kernel, "regularization": 2.0, "tol": 1e-13}
    implicit = estimator(loss, **options).fit(X[:50], LABELS[:50]).decision_function(X)
    explicit = estimator(HammingLoss(), **options).fit(X[:50], LABELS[:50]).decision_function(X)
    np.testing.assert_allclose(implicit, -explicit, atol=1e-5)


@pytest.mark.parametrize("kind", [tuple, list, frozenset])
def test_candidates_may_be_any_objects(kind):
    y = [kind(["cat", "dog"][: 1 + int(value > 3)]) for value in X[:, 0]]
    model = TraceNormEstimator(CandidateLoss(lambda p, t: len(set(p) ^ set(t)))).fit(X, y)
    assert isinstance(model.predict(X)[0], kind) and model.score(X, y) > -0.15


@both_penalties
@pytest.mark.parametrize("kernel", ["linear", "gaussian"])
@pytest.mark.filterwarnings("error")
def test_nothing_to_learn_gives_the_commonest_output(estimator, kernel):
    assert set(estimator(kernel=kernel).fit(np.ones((20, 2)), [7] * 15 + [8] * 5).predict(X[:, :2])) == {7}
    assert set(estimator(kernel=kernel).fit(X, ["only"] * len(X)).predict(X)) == {"only"}


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_units_do_not_matter(factor):
    plain, scaled = (TraceNormEstimator(PairwiseLoss()).fit(X * f, GAPPY * f) for f in (1, factor))
    np.testing.assert_allclose(scaled.decision_function(X * factor) / factor, plain.decision_function(X), atol=1e-3)


class Largest(TorchFunctionMode):
    numbers = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.numbers = max(self.numbers, result.numel())
        return result


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "features"),
    [
        (TraceNormEstimator(), 12),
        (TraceNormEstimator(), 520),
        (TraceNormEstimator(solver="descent", rank=3, max_iter=20), 12),
        (RidgeEstimator(), 12),
    ],
)
def test_explicit_features_never_make_a_square_matrix_of_samples(model, features):
    x, scores = low_rank_scores(2000, features)
    with Largest() as largest:
        model.set_params(loss=PairwiseLoss(), regularization=[1000.0, 500.0]).fit(x, scores)
    assert x.size <= largest.numbers < 2000**2 / 3


@both_penalties
def test_a_kernel_beyond_memory_is_refused_before_it_is_built(estimator, monkeypatch):
    assert 10**8 < arrays.free_memory(torch.device("cpu")) < 10**14
    monkeypatch.setattr(arrays, "free_memory", lambda device: 10**7)
    with Largest() as largest, pytest.raises(MemoryError, match=r"2,000 samples needs .* GB.*kernel='linear'"):
        estimator(kernel="gaussian", regularization=1.0).fit(np.zeros((2000, 2)), np.arange(2000) % 2)
    assert largest.numbers <= 4000


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({}, GAPPY, LABELS[:, 0], r"X\[0, 1\] is nan: remove or impute"),
        ({}, X[:, 0], LABELS[:, 0], "one row per sample"),
        ({}, [["a"]], [1], "array of numbers"),
        ({}, X, LABELS[:5, 0], "one output per row"),
        ({}, X, LABELS, "pass loss=HammingLoss"),
        ({}, X, SCORES[:, 0], "not class labels"),
        ({}, X, [None] + ["a"] * 119, "missing label"),
        ({}, X[:3], [0, 1, 0], "too few to hold some out"),
        ({"loss": "hamming"}, X, LABELS, "pass ZeroOneLoss"),
        ({"loss": HammingLoss()}, X, 2 * LABELS - 1, "labels are 0 or 1"),
        ({"loss": F1Loss()}, X, LABELS + 0 * GAPPY, "only HammingLoss takes NaN"),
        ({"loss": PairwiseLoss()}, X, np.ones((120, 3)), "no order to learn"),
        ({"loss": CandidateLoss(lambda p, t: np.inf)}, X, LABELS[:, 0], "must return finite"),
        ({"kernel": "rbf"}, X, LABELS[:, 0], "choose 'linear'"),
        ({"kernel": "precomputed"}, X, LABELS[:, 0], "square kernel matrix"),
        ({"regularization": [1, -1]}, X, LABELS[:, 0], "regularization is -1"),
        ({"regularization": []}, X, LABELS[:, 0], r"regularization is \[\]"),
        ({"rank": 0}, X, LABELS[:, 0], "rank is 0"),
    ],
)
def test_bad_input_names_its_cause(options, x, y, message):
    with pytest.raises(ValueError, match=message):
        TraceNormEstimator(**options).fit(x, y)


def test_popularity_sees_through_generous_raters():
    """Only generous users rate item 2, so its mean is the highest although each of them likes it least."""
    ratings = torch.tensor([[2.0, 1.0, torch.nan]] * 50 + [[9.0, 8.0, 7.0]] * 50, dtype=torch.float64)
    torch.testing.assert_close(
        item_effects(SparseMatrix.from_ratings(ratings)), ratings.new_tensor([1, 0, -1]), atol=0.2, rtol=0
    )


def test_rating_features_ignore_the_scale_and_take_a_user_without_ratings():
    ratings = np.r_[GAPPY, np.full((1, 15), np.nan)]
    features = RatingFeatures().fit_transform(ratings)
    np.testing.assert_allclose(RatingFeatures().fit_transform(20 * ratings + 50), features, atol=1e-9)
    assert features.shape == (121, 33) and not features[-1, :30].any() and np.isfinite(features).all()


@pytest.mark.gpu
@both_penalties
@pytest.mark.parametrize("loss", [PairwiseLoss(), PairwiseLoss("pairs")], ids=repr)
def test_cuda_gives_the_cpus_model(estimator, loss):
    x, scores = low_rank_scores(700, outputs=20)
    scores[np.random.default_rng(0).random(scores.shape) < 0.75] = np.nan
    cpu, cuda = (
        estimator(loss, kernel="gaussian", regularization=3.0, device=d).fit(x, scores) for d in ("cpu", "cuda")
    )
    np.testing.assert_allclose(cuda.decision_function(x), cpu.decision_function(x), atol=1e-2)
    assert cuda.score(x, scores) == pytest.approx(cpu.score(x, scores), abs=0.01)
