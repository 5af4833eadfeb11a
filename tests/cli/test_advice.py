"""The advice at a run's end fits its figures."""

import numpy as np
import pytest
import torch

from cross_learning import Agnostic, Consensus, FunctionalCrossLearning
from cross_learning.fitting import closing_remarks
from tests.helpers import ALGORITHM_1, datamodule, plain, tensors, trainer


def fitted(model, domains, epochs):
    (fit := trainer(epochs)).fit(model, data := datamodule(domains))
    return " ".join(closing_remarks(model, data, fit.callback_metrics)), data


@pytest.mark.parametrize("options", [ALGORITHM_1, {"warm_start": 0}])
def test_distances_above_epsilon_do_not_call_for_a_lower_one(options):
    advice = {}
    for epsilon in (1e-4, 100):
        torch.manual_seed(0)
        model = FunctionalCrossLearning(epsilon, **plain(**options))
        advice[epsilon] = fitted(model, tensors(), 2 if options is ALGORITHM_1 else 1)[0]
    assert "train for more epochs" in advice[1e-4] and "Lower" not in advice[1e-4]
    assert "Lower `epsilon`" in advice[100]


@pytest.mark.parametrize(
    ("kind", "lr", "epochs", "expected"),
    [
        (FunctionalCrossLearning, 1e-3, 3, "raise `lr` or `epsilon`"),
        (Consensus, 0.1, 3, "cannot tell the domains apart"),
        (Agnostic, 2.0, 3, "Lower `lr`"),
        (Agnostic, 0.2, 15, ""),
    ],
)
def test_a_regression_that_loses_to_each_domains_mean_says_so(kind, lr, epochs, expected):
    domains = {name: (x, y + 20 * i) for i, (name, (x, y)) in enumerate(tensors((40, 30, 20), classes=0).items())}
    advice, data = fitted(kind(**plain(lr=lr)), domains, epochs)
    residuals = torch.cat([y - y.mean() for _, y in domains.values()])
    assert data.rmse_of_domain_means() == pytest.approx(np.sqrt(residuals.square().mean().item()))
    assert expected in advice and ("mean alone" in advice) == bool(expected) and "lower `lr`" not in advice
