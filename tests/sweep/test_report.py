"""The baselines, the picture of the domains, and the LaTeX."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss

from cross_learning.core.metrics import LabelLogLoss, LogLoss
from cross_learning.sweep import baselines
from cross_learning.sweep.differences import funnel
from cross_learning.sweep.intervals import scores_of
from cross_learning.sweep.tables import ByDomain


def sites(count, rows, spread, seed=0):
    """Regression on one feature, with a level for each site."""
    rng, levels = np.random.default_rng(seed), spread * np.random.default_rng(9).normal(size=count)
    domains, inputs = np.arange(count * rows) % count, rng.normal(size=(count * rows, 1))
    targets = inputs + levels[domains, None] + 0.1 * rng.normal(size=inputs.shape)
    return {"domains": domains, "inputs": inputs, "targets": targets, "indices": np.arange(len(domains))}


@pytest.mark.parametrize("count", [4, 300])
def test_the_baselines_use_the_site_and_the_features(count):
    train, test, spec = sites(count, 2400 // count, 2), sites(count, 600 // count, 2, 1), {"domains": range(count)}
    means = [train["targets"][train["domains"] == domain].mean() for domain in test["domains"]]
    assert baselines.domain_means(train, test, spec)[:, 0] == pytest.approx(means)
    for model in (baselines.linear_model, baselines.boosted_trees):  # without the site or the feature, 1 or more
        assert np.std(model(train, test, spec) - test["targets"]) < 0.6


def test_a_baseline_is_scored_like_a_network_also_with_a_class_that_training_lacks():
    train, test = sites(3, 40, 1), sites(3, 10, 1, 1)
    for rows in (train, test):
        rows["targets"] = 2 * (rows["targets"][:, 0] > 0)
    spec = {"domains": "abc", "classes": "xyz"}
    predicted = baselines.linear_model(train, test, spec)
    found = scores_of(baselines._outcome(predicted, test, spec, LogLoss()), spec, LogLoss(), "")[-1]
    assert found == pytest.approx(log_loss(test["targets"], predicted, labels=[0, 1, 2]), rel=1e-4) and found < 0.4


def test_baselines_leave_out_unknown_labels():
    train, test, spec = sites(3, 40, 0), sites(3, 10, 0, 1), {"domains": "abc", "labels": "pq"}
    for rows in (train, test):
        rows["targets"] = np.c_[rows["targets"] > 0, rows["targets"] < 0].astype(np.float32)
        rows["targets"][::2, 0] = np.nan
    rows = baselines._outcome(baselines.linear_model(train, test, spec), test, spec, LabelLogLoss())
    assert scores_of(rows, spec, LabelLogLoss(), "")[-1] < 0.35


@pytest.mark.parametrize("classes", [0, 2, 5])
def test_the_band_holds_domains_that_are_alike_and_not_those_that_differ(classes):
    def share_outside(spread):
        rng, rows = np.random.default_rng(0), sites(400, 60, spread)
        if classes:
            mixes = softmax(spread * rng.normal(size=(400, classes)), 1)[rows["domains"]]
            rows["targets"] = rng.multinomial(1, mixes).argmax(1)
        found = funnel(rows, {"domains": range(400), "classes": list("vwxyz"[:classes])})
        return ((found.values < found.low) | (found.values > found.high)).mean()

    assert 0.01 < share_outside(0) < 0.09 and share_outside(1) > 0.5


def test_names_stay_text_in_latex():
    rows = [["[a] 5% & $x_1$\n\\input{b}--", "1.0"], ["rmse_mean", "2.0"]]
    lines = ByDomain(["domain", "fine_tuning"], rows, [[False, True], [False, False]]).latex().splitlines()
    assert lines[6] == r"{[}a] 5\% \& \$x\_1\$ \textbackslash{}input\{b\}-{}- & \textbf{1.0} \\"
    assert lines[4] == r"domain & \rotatebox{90}{fine\_tuning} \\"
