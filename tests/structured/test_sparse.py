"""Whole catalogues: sparse ratings give what dense ones do, and a fit that is too large is refused beforehand."""

from pathlib import Path

import numpy as np
import pytest
import torch

from cross_learning.structured import PairwiseLoss, RatingFeatures, RidgeEstimator, TraceNormEstimator, estimators
from cross_learning.structured.sparse import SparseMatrix
from datamodules import RatingsDataModule


@pytest.fixture(scope="module")
def examples():
    """Known and held-out ratings of 260 items, few enough to stay sparse and too many for a dense decomposition."""
    random = np.random.default_rng(0)
    ratings = random.normal(size=(800, 2)) @ random.normal(size=(2, 260)) + random.normal(size=(800, 260))
    draws = random.random(ratings.shape)
    known, held_out = np.where(draws < 0.08, ratings, np.nan), np.where(draws > 0.92, ratings, np.nan)
    known[0] = held_out[1] = np.nan
    return RatingFeatures().fit(known), known, held_out


def sparse(ratings):
    return SparseMatrix.from_ratings(torch.from_numpy(ratings))


@pytest.mark.parametrize(
    ("model", "error"),
    [
        (TraceNormEstimator(PairwiseLoss(), regularization=25.0, tol=1e-10), 1e-4),
        (TraceNormEstimator(PairwiseLoss(), regularization=25.0, tol=1e-5), 1e-2),
        (RidgeEstimator(PairwiseLoss(), regularization=5.0, tol=1e-5), 1e-3),
    ],
    ids=["float64", "float32", "ridge"],
)
def test_sparse_features_give_the_dense_model(examples, model, error):
    features, known, held_out = examples
    dense = features.transform(known)
    expected = model.fit(dense, held_out).decision_function(dense)
    found = model.fit(features.sparse_transform(sparse(known)), sparse(held_out)).decision_function(dense)
    assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected - expected.mean(0))
    losses = PairwiseLoss().evaluate(model.predictor_, features.sparse_transform(sparse(known)), sparse(held_out))
    np.testing.assert_allclose(losses, PairwiseLoss()(model.predict(dense), held_out), atol=1e-12)


def test_a_costly_path_ends_at_its_first_worse_point_and_chooses_the_same(examples, monkeypatch):
    features, known, held_out = examples
    parts = [
        (features.sparse_transform(sparse(known[rows])), sparse(held_out[rows])) for rows in (np.s_[:600], np.s_[600:])
    ]
    paths = []
    for costly in (10**6, 2):
        monkeypatch.setattr(estimators, "COSTLY_RANK", costly)
        model = TraceNormEstimator(PairwiseLoss(), tol=1e-3).fit(*parts[0], parts[1])
        paths.append((len(model.path_), model.regularization_))
    assert paths[1] == (paths[0][0] - 2, paths[0][1])


def write_wide():
    rows = (
        f"{user},{item if item < 4 else 100 * user + item},{item % 5}\n" for user in range(200) for item in range(100)
    )
    Path("wide.csv").write_text("user,item,rating\n" + "".join(rows))


def test_a_wide_catalogue_is_never_made_dense_and_shows_progress(monkeypatch, cli):
    write_wide()
    monkeypatch.setattr(SparseMatrix, "dense", None)
    monkeypatch.setattr("datamodules.ratings.module.dense", None)
    options = "--data.halvings 3 --model.regularization [100,50] --name a"
    assert cli(f"fit --config jester --data.root wide.csv {options}").out.count("validation_loss") == 2
    assert "fit with --model.objective top_n" in cli("predict --ckpt_path runs/a/checkpoints/last.ckpt").out


@pytest.mark.parametrize(
    ("options", "patch", "message"),
    [
        ("", ("datamodules.ratings.module.MAX_CELLS", 10**5), "100 training users times 9,604 items is over the limit"),
        ("--data.halvings 100000", None, "over the limit of 100,000,000. Lower --data.max_items"),
        ("--data.halvings 60 --model.penalty ridge", None, "Keep the default --model.penalty"),
        ("--model.tasks pairs", ("cross_learning.structured.arrays.free_memory", lambda device: 10**10), "GB is free"),
        ("", ("cross_learning.structured.arrays.free_memory", lambda device: 10**7), "GB is free"),
        (
            "--model.objective top_n",
            ("cross_learning.structured.arrays.free_memory", lambda device: 10**7),
            "GB is free",
        ),
    ],
)
def test_too_large_a_fit_is_refused_before_any_example_is_made(options, patch, message, monkeypatch, refused):
    write_wide()
    monkeypatch.setattr(RatingsDataModule, "train_dataloader", lambda self: pytest.fail("The examples were made."))
    if patch:
        monkeypatch.setattr(*patch)
    assert message in refused(f"fit --config jester --data.root wide.csv {options}")
