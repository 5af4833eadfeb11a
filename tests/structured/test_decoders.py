"""Losses against their definitions, and decoders against brute force."""

import itertools

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, hamming_loss

from cross_learning.structured import CandidateLoss, F1Loss, HammingLoss, PairwiseLoss, ZeroOneLoss
from cross_learning.structured.feedback_arc_set import best_order, exact_order, local_search

CPU = torch.device("cpu")


def tournaments(count, size):
    noise = np.random.default_rng(size).normal(size=(count, size, size))
    return noise - noise.transpose(0, 2, 1)


def reversed_weight(margins, order):
    return sum(max(margins[later, earlier], 0) for earlier, later in itertools.combinations(order, 2))


def wrong_gaps(order, ratings):
    gaps = [ratings[j] - ratings[i] for i, j in itertools.combinations(order, 2)]
    return sum(gap for gap in gaps if gap > 0), np.nansum(np.abs(gaps))


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_the_order_of_few_items_is_the_best_of_all_permutations(size):
    graphs = tournaments(12, size)
    for margins, order in zip(graphs, best_order(torch.tensor(graphs)).tolist(), strict=True):
        assert tuple(order) == min(itertools.permutations(range(size)), key=lambda o: reversed_weight(margins, o))


def test_no_single_move_improves_the_order_of_many_items():
    graphs = tournaments(4, 15)
    for margins, order in zip(graphs, best_order(torch.tensor(graphs)).tolist(), strict=True):
        assert sorted(order) == list(range(15))
        cost = reversed_weight(margins, order)
        assert cost < reversed_weight(margins, np.argsort(-margins.sum(1)))
        for source, target in itertools.permutations(range(15), 2):
            moved = order.copy()
            moved.insert(target, moved.pop(source))
            assert reversed_weight(margins, moved) >= cost - 1e-9


def test_local_search_is_close_to_the_optimum_on_pure_noise():
    graphs = tournaments(40, 10)
    near, exact = (
        sum(map(reversed_weight, graphs, search(torch.tensor(graphs)).tolist()))
        for search in (local_search, exact_order)
    )
    assert exact <= near < 1.08 * exact


def test_pairwise_loss_is_the_share_of_reversed_gaps():
    random = np.random.default_rng(0)
    ratings = np.where(random.random((40, 6)) < 0.6, random.integers(0, 3, (40, 6)) / 10, np.nan)
    ratings[0], ratings[1] = np.nan, 0.1
    orders = np.argsort(random.random((40, 6)))
    expected = [wrong / total if total else np.nan for wrong, total in map(wrong_gaps, orders, ratings)]
    np.testing.assert_allclose(PairwiseLoss()(orders, ratings), expected, atol=1e-12)
    with pytest.raises(ValueError, match="indices of all 6 items"):
        PairwiseLoss()(random.random((40, 6)), ratings)


def test_label_set_losses_agree_with_scikit_learn():
    predicted, truth = (np.random.default_rng(0).random((2, 60, 3)) < 0.3).astype(int)
    assert HammingLoss()(predicted, truth).mean() == pytest.approx(hamming_loss(truth, predicted))
    f1 = f1_score(truth, predicted, average="samples", zero_division=1)
    assert F1Loss()(predicted, truth).mean() == pytest.approx(1 - f1)
    np.testing.assert_equal(HammingLoss()([[1, 1], [0, 0]], [[0, np.nan], [np.nan, np.nan]]), [1, np.nan])


RANDOM = np.random.default_rng(1)
LABEL_SETS, ALL_SETS = (RANDOM.random((14, 4)) < 0.35).astype(float), np.array([*itertools.product((0, 1), repeat=4)])
RATINGS, ALL_ORDERS = RANDOM.normal(size=(14, 4)), np.array([*itertools.permutations(range(4))])


def gap_sum(orders, ratings):
    return np.array([wrong for wrong, _ in map(wrong_gaps, orders, ratings)])


@pytest.mark.parametrize(
    ("loss", "y", "candidates", "cost"),
    [
        (ZeroOneLoss(), np.array([*"abcabcabcabcab"]), np.array([*"abc"]), None),
        (HammingLoss(), LABEL_SETS, ALL_SETS, None),
        (F1Loss(), LABEL_SETS, ALL_SETS, None),
        (CandidateLoss(lambda p, t: max(p - t, 3 * (t - p)), range(-3, 4)), 2 * RATINGS[:, 0], np.arange(-3, 4), None),
        (PairwiseLoss(), RATINGS, ALL_ORDERS, gap_sum),
        (PairwiseLoss("pairs"), RATINGS, ALL_ORDERS, gap_sum),
        (PairwiseLoss("pairs", "row_sums"), RATINGS, ALL_ORDERS, gap_sum),
    ],
    ids=lambda value: type(value).__name__,
)
def test_decoding_minimises_the_weighted_loss_over_all_outputs(loss, y, candidates, cost):
    cost = cost or loss
    alpha = np.random.default_rng(2).normal(scale=0.3, size=(30, 14))
    alpha += (1 - alpha.sum(1, keepdims=True)) / 14
    surrogate = loss.encode(y, CPU)
    decoded = loss.decode(torch.tensor(alpha) @ surrogate.outputs.values + surrogate.offset)
    table = np.array([cost(np.array([candidate] * 14), y) for candidate in candidates])
    achieved = [weights @ cost(np.array([output] * 14), y) for weights, output in zip(alpha, decoded, strict=True)]
    np.testing.assert_allclose(achieved, (alpha @ table.T).min(1), atol=1e-12)
    assert len(np.unique(decoded, axis=0)) > 2


def test_pair_tasks_hold_the_differences_of_items_that_one_user_rated():
    ratings = np.array([[5, np.nan, 2, 1], [np.nan, 3, np.nan, np.nan], [1, 4, np.nan, np.nan]])
    codes = PairwiseLoss("pairs", popularity=[1, 0, 0, 0]).encode(ratings, CPU).outputs
    entries = zip(codes.cells.rows.tolist(), codes.cells.columns.tolist(), codes.values.tolist(), strict=True)
    assert list(entries) == [(0, 1, 2), (0, 2, 3), (0, 5, 1), (2, 0, -4)]


def test_pair_scores_with_a_cycle_are_decoded_by_their_feedback_arc_set():
    scores = torch.tensor([[1.0, 1.0, 1.0, 9.0, 9.0, 1.0]])  # item 0 narrowly beats all; item 1 crushes the others
    assert PairwiseLoss("pairs").decode(scores).tolist() == [[0, 1, 2, 3]]
    assert PairwiseLoss("pairs", "row_sums").decode(scores).tolist() == [[1, 0, 2, 3]]
