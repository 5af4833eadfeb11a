"""Top-N lists: the closed forms, the metrics, the split within users, and the commands."""

import csv
import json
import math
from pathlib import Path

import cvxpy
import numpy as np
import pytest
import torch
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge
from sklearn.metrics import ndcg_score

from cross_learning import LowRankStructuredPrediction, UsageError, load
from cross_learning.structured import RankTooSmallWarning, reconstruction
from cross_learning.structured.reconstruction import Reconstruction
from cross_learning.structured.sparse import SparseMatrix
from cross_learning.structured.top_n import best_items, recall_and_ndcg, recent
from datamodules import RatingsDataModule
from tests.structured.test_module import trainer

CHECKPOINT = "--ckpt_path runs/a/checkpoints/last.ckpt"


def sparse(matrix):
    return SparseMatrix.from_ratings(torch.tensor(matrix, dtype=torch.float64))


def write_clicks(name="clicks.csv", header="user,item,time", drifting=False, users=120):
    """Each user takes up 12 of a genre's 20 items. With `drifting`, six of another genre come before them."""
    random, rows = np.random.default_rng(0), []
    for user in range(users):
        genre, other = random.permutation(8)[:2]
        items = [*20 * other + random.permutation(20)[: 6 * drifting], *20 * genre + random.permutation(20)[:12]]
        rows += [(f"u{user}", f"i{item}", time)[: header.count(",") + 1] for time, item in enumerate(items)]
    Path(name).write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return rows


def listed():
    lists = {}
    for row in csv.DictReader(Path("predictions.csv").read_text().splitlines()):
        lists.setdefault(row["user"], []).append(row["item"])
    return lists


@pytest.mark.parametrize("shape", [(9, 6), (6, 9)])
def test_the_closed_forms_are_the_optima(shape):
    matrix = np.random.default_rng(0).random(shape) * (np.random.default_rng(1).random(shape) < 0.6)
    problem, weights = Reconstruction(csr_array(matrix)), cvxpy.Variable((shape[1], shape[1]))
    cvxpy.Problem(
        cvxpy.Minimize(cvxpy.sum_squares(matrix @ weights - matrix) / 2 + 0.5 * cvxpy.normNuc(weights))
    ).solve(cvxpy.CLARABEL)
    fit = problem.trace_norm(0.5)
    assert 1 < fit.left.shape[1] < 6
    np.testing.assert_allclose(fit.left @ fit.right.T, weights.value, atol=1e-3)
    fit = problem.ridge(0.5)
    expected = Ridge(0.5, fit_intercept=False).fit(matrix, matrix).coef_.T
    np.testing.assert_allclose(fit.left @ fit.right.T, expected, atol=1e-9)
    with pytest.warns(RankTooSmallWarning):
        problem.trace_norm(0.5, rank=1).warn()


@pytest.mark.parametrize("shape", [(300, 120), (120, 300)])
def test_lanczos_finds_as_many_directions_as_lam_needs(shape, monkeypatch):
    monkeypatch.setattr(reconstruction, "WHOLE", 0)
    monkeypatch.setattr(reconstruction, "FIRST_BLOCK", 4)
    matrix = (np.random.default_rng(0).random(shape) < 0.1) * 1.0
    _, singular, vectors = np.linalg.svd(matrix, full_matrices=False)
    lam = singular[14:16].prod()
    fit = Reconstruction(csr_array(matrix)).trace_norm(lam)
    expected = vectors.T * (1 - lam / singular**2).clip(min=0) @ vectors
    np.testing.assert_allclose(fit.left @ fit.right.T, expected, atol=1e-6)


def test_recall_and_ndcg_agree_with_scikit_learn():
    random = np.random.default_rng(0)
    scores, wanted = random.random((30, 40)), random.random((30, 40)) < np.linspace(0, 0.6, 30)[:, None]
    lists = best_items(torch.tensor(scores), 10)
    recall, ndcg = recall_and_ndcg(lists, sparse(np.where(wanted, 1, np.nan)))
    for user in range(30):
        if not (items := set(np.flatnonzero(wanted[user]))):
            assert recall[user].isnan() and ndcg[user].isnan()
            continue
        assert recall[user] == len(items & set(np.argsort(-scores[user])[:10])) / min(len(items), 10)
        assert ndcg[user] == pytest.approx(ndcg_score(wanted[[user]], scores[[user]], k=10))


@pytest.mark.parametrize("top", [1, 3, 39, 50, None])
def test_lists_skip_known_items_and_break_ties_by_column(top):
    random = np.random.default_rng(0)
    scores, known = (
        random.integers(12, size=(20, 40)).astype(float),
        random.random((20, 40)) < np.linspace(0, 1, 20)[:, None],
    )
    lists = best_items(torch.tensor(scores), top, sparse(np.where(known, 0, np.nan))).tolist()
    for user, found in enumerate(lists):
        expected = sorted(np.flatnonzero(~known[user]), key=lambda item: -scores[user, item])
        assert found == [*expected, *[-1] * 40][: min(top or 40, 40)]


def test_weights_halve_with_later_items_and_equal_times_weigh_alike():
    weights = recent(sparse([[5, 9, 1, np.nan], [7, 2, 7, 2]]), half_life=1).dense()
    assert weights.tolist() == [[0.5, 1, 0.25, 0], [1, 0.25, 1, 0.25]]


def test_clicks_are_fitted_tested_and_listed(cli):
    rows = write_clicks(header="visitor_id,product")
    out = cli("fit --config top_n --data.root clicks.csv --name a").out
    assert "each row as a click" in out and "randomly chosen items" in out and out.count("validation_ndcg_at_10") > 5
    cli(f"test {CHECKPOINT}")
    metrics = json.loads(Path("runs/a/metrics.json").read_text())
    assert metrics["test/recall_at_10"] > 0.7 > 5 * metrics["test/recall_at_10_popularity"] > 0
    assert metrics["test/users"] == 120
    assert "would rate highest" not in cli(f"predict {CHECKPOINT} --top 8").out
    right = 0
    for user, items in listed().items():
        own = [row[1] for row in rows if row[0] == user]
        assert len(items) == 8 and not set(items) & set(own)
        right += sum(int(item[1:]) // 20 == int(own[0][1:]) // 20 for item in items)
    assert right > 0.95 * 8 * 120


@pytest.mark.parametrize("penalty", ["trace_norm", "ridge"])
def test_times_put_the_latest_taste_first(cli, penalty):
    write_clicks(drifting=True)
    options = f"--model.objective top_n --model.penalty {penalty} --data.val_fraction 0.1 --data.test_fraction 0.1"
    cli(f"fit --config movielens --data.root clicks.csv --name a {options}")
    model = load(CHECKPOINT.split()[1])
    assert len(model.items) == 160  # the preset's cut to 100 is for the pairwise objective
    history = {"then": [0, 1, 2, 3, 20, 21, 22, 23], "now": [20, 21, 22, 23, 0, 1, 2, 3]}
    rows = (f"{user},i{item},2024-01-0{day}\n" for user, items in history.items() for day, item in enumerate(items, 1))
    Path("new.csv").write_text("user,item,date\n" + "".join(rows))
    cli(f"predict {CHECKPOINT} --inputs new.csv --top 3")
    assert {user: {int(item[1:]) // 20 for item in items} for user, items in listed().items()} == {
        "then": {1},
        "now": {0},
    }
    (batch,) = trainer().predict(model, RatingsDataModule("new.csv", val_fraction=0, test_fraction=0))
    for user, order in zip(batch["users"], batch["order"].tolist(), strict=True):
        unseen = [model.items[item] for item in order if int(model.items[item][1:]) not in history[user]]
        assert unseen[:3] == listed()[user]
    Path("new.csv").write_text("user,item\nann,i1\n")
    assert "have no times" in cli(f"predict {CHECKPOINT} --inputs new.csv").out


def test_a_typed_cut_of_the_catalogue_stays(cli):
    write_clicks(users=30)
    cli("fit --config movielens --data.root clicks.csv --name a --model.objective top_n --data.max_items 100")
    assert len(load(CHECKPOINT.split()[1]).items) == 100


def test_test_items_do_not_reach_the_model_and_unknown_ones_count_as_missed():
    write_clicks()
    text = Path("clicks.csv").read_text().splitlines()
    Path("other.csv").write_text(
        "\n".join(line.replace(",i", ",new") if line.endswith((",8", ",9", ",10", ",11")) else line for line in text)
    )
    states, scores = [], []
    for name in ("clicks.csv", "other.csv"):
        model, data = LowRankStructuredPrediction(objective="top_n"), RatingsDataModule(name)
        trainer().fit(model, data)
        states.append(model.get_extra_state()["predictor"])
        scores += trainer().test(model, data, verbose=False)
    assert all(torch.equal(states[0][name], states[1][name]) for name in ("left", "right", "offset"))
    assert scores[0]["test/recall_at_10"] > 0.5 and (scores[1]["test/recall_at_10"], scores[1]["test/users"]) == (
        0,
        120,
    )


def test_validation_figures_are_from_before_the_refit_and_a_changed_split_is_refused(cli, refused):
    write_clicks(header="user,item")
    cli("fit --config top_n --data.root clicks.csv --name a")
    cli(f"validate {CHECKPOINT}")
    model = LowRankStructuredPrediction(objective="top_n")
    trainer().fit(model, RatingsDataModule("clicks.csv"))
    best = max(point["validation_ndcg_at_10"] for point in model._ranker.path)
    assert json.loads(Path("runs/a/metrics.json").read_text())["val/ndcg_at_10"] == pytest.approx(best)
    assert "some test items were used to fit" in refused(f"test {CHECKPOINT} --data.split_seed 1")
    assert "not those of the fit" in refused(f"validate {CHECKPOINT} --data.split_seed 1")
    assert "fitted for top_n" in refused(f"test {CHECKPOINT} --model.objective pairwise")


def test_low_ratings_are_neither_learned_nor_listed(cli):
    rows = [(user, item, 5) for user, item, _ in write_clicks()]
    rows += [(f"u{user}", "dud", 0) for user in range(1, 120)]
    Path("r.csv").write_text("user,item,rating\n" + "".join(f"{user},{item},{rating}\n" for user, item, rating in rows))
    cli("fit --config top_n --data.root r.csv --name b")
    cli("predict --ckpt_path runs/b/checkpoints/last.ckpt")
    assert "dud" in listed()["u0"]
    cli("fit --config top_n --data.root r.csv --name a --model.min_rating 4")
    cli(f"predict {CHECKPOINT} --top 0")
    assert "dud" not in listed()["u0"][:10] and "dud" in listed()["u0"] and "dud" not in listed()["u1"]


def test_a_given_regularization_needs_no_held_out_items():
    write_clicks(users=30)
    model, data = (
        LowRankStructuredPrediction("ridge", 0.01, objective="top_n"),
        RatingsDataModule("clicks.csv", val_fraction=0, test_fraction=0),
    )
    trainer().fit(model, data)
    counts = np.bincount(data.ratings.columns)
    assert model(torch.full((1, len(counts)), math.nan))[0].tolist() == np.argsort(-counts, kind="stable").tolist()


def test_what_cannot_work_is_refused(refused, monkeypatch):
    write_clicks(users=30)
    Path("r.csv").write_text("user,item,rating\n" + "".join(f"{u},{i},3\n" for u in range(5) for i in range(5)))
    monkeypatch.setattr("cross_learning.structured.top_n.MAX_RIDGE_SIDE", 20)
    for options, message in (
        ("--model.objective pairwise", "no ratings to order. Name their column with --data.rating_column, or set"),
        ("--model.min_rating 4", "The data has no ratings"),
        ("--model.kernel gaussian", "Omit --model.kernel"),
        ("--model.regularization 0", "regularization is 0"),
        ("--model.penalty ridge", "Ridge takes at most 20 users"),
        ("--data.val_fraction 0", "raise --data.val_fraction"),
        ("--data.time_column when", "column 'when'"),
        ("--data.root r.csv --model.min_rating 4", "lower --model.min_rating"),
    ):
        assert message in refused(f"fit --config top_n --data.root clicks.csv {options}")
    with pytest.raises(UsageError, match="is for top-N"):
        LowRankStructuredPrediction(min_rating=3)
