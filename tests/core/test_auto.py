"""Sharing that sets itself, as a method of the training loop. tests/sites has its mathematics."""

import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeRegressor

import cross_learning
from cross_learning import Agnostic, CrossLearning, FunctionalCrossLearning, UsageError
from cross_learning.core.methods.auto import boosting
from cross_learning.core.networks.table import TableNetwork
from cross_learning.core.networks.trees import Forest
from cross_learning.core.sites.likelihoods import Gaussian
from tests.helpers import assert_same_state, datamodule, trainer
from tests.training.cluster.scenarios import stoppable_fit


def sites(spread, count=20, rows=30, seed=0):
    """y = sin(2 x0) + x1 + spread * (a level and a slope of the site's own) + noise of 0.3."""
    generator = torch.Generator().manual_seed(seed)
    x, (level, slope) = torch.randn(count, rows, 3, generator=generator), torch.randn(2, count, 1, generator=generator)
    y = (2 * x[..., 0]).sin() + x[..., 1] + spread * (level + slope * x[..., 2])
    y += 0.3 * torch.randn(y.shape, generator=generator)
    return {f"s{t}": (x[t], y[t]) for t in range(count)}


def fitted(domains, model=None, epochs=8, **options):
    torch.manual_seed(0)
    model = model or FunctionalCrossLearning("auto")
    data = datamodule(domains, **{"test_fraction": 0.2, "val_fraction": 0.2, "batch_size": 32} | options)
    (run := trainer(epochs)).fit(model, data)
    return model, run.test(model, data, verbose=False)[0]


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 1])
def test_it_finds_how_much_to_share(spread):
    model, scores = fitted(sites(spread))
    other = fitted(sites(spread), CrossLearning("auto", 0 if spread else np.inf))[1]
    assert scores["test/rmse"] < min(0.4 + 0.1 * spread, (0.5 if spread else 0.9) * other["test/rmse"])
    typical = (model.history[-1]["distance/sites"] * model.target.std[0] ** 2) ** 0.5
    assert typical < 0.15 if spread == 0 else 1 < typical < 1.8  # the truth is 0, or the root of 2


def boosted(x, y, held):
    levels = torch.zeros(len(x), 1, dtype=torch.int64)
    problem = boosting.Problem(Gaussian(), y, torch.zeros_like(y), torch.ones(len(x)), held, levels, 1)
    trees, _, outputs = boosting.boost(problem, x, torch.arange(x.shape[1]).expand(len(held), -1))
    (forest := Forest(len(held), 1)).keep(**trees)
    return forest, outputs


def test_the_stored_trees_give_what_boosting_gave_and_beat_one_tree():
    torch.manual_seed(0)
    x, held = torch.randn(1500, 3), torch.arange(1500) % 5 == torch.arange(2)[:, None]
    truth = (x[:, :1] > 0.3) * x[:, 1:2].sign() + x[:, 2:].abs()
    forest, outputs = boosted(x[:1000], y := (truth + 0.3 * torch.randn(1500, 1))[:1000], held[:, :1000])
    torch.testing.assert_close(forest(x[:1000]), outputs)
    peer = DecisionTreeRegressor(min_samples_leaf=10).fit(x[:1000], y).predict(x[1000:])
    assert (forest(x[1000:]).mean(0) - truth[1000:]).square().mean() < np.mean((peer - truth[1000:, 0].numpy()) ** 2)


def test_a_member_learns_nothing_from_the_rows_that_it_holds_out():
    torch.manual_seed(0)
    x, held = torch.randn(400, 2), torch.arange(400)[None] < 100
    outputs = boosted(x, x[:, :1] + 50.0 * held.T * x[:, 1:], held)[1]
    assert (outputs[0] - x[:, :1]).abs().mean() < 1


def test_a_wild_cell_hardly_changes_what_the_network_sees():
    clean = torch.randn(600, 2)
    wild = clean.clone()
    wild[0, 0] = 99999
    seen = []
    for rows in (clean, wild):
        rows = (rows - rows.mean(0)) / rows.std(0)
        (network := TableNetwork([2], 1, {"columns": []})).calibrate(rows)
        seen.append(network.encoder(rows))
    assert seen[1].abs().max() < 3.1
    assert torch.corrcoef(torch.stack([encoded[1:, 0] for encoded in seen]))[0, 1] > 0.99
    assert seen[1][1:, 0].std() > 0.5


def test_it_stops_when_the_held_out_rows_stop_improving_and_does_not_fit_noise():
    torch.manual_seed(0)
    noise = {name: (x, torch.randn(len(x))) for name, (x, _) in sites(0, count=3, rows=100).items()}
    model, _ = fitted(noise, epochs=500)
    assert len(model.history) < 30 and model(torch.randn(200, 3), "s0").std() < 0.2


def test_a_stopped_run_resumes_bit_for_bit_and_a_finished_checkpoint_holds_only_what_serves():
    models = []
    for folder, stop in (("whole", None), ("resumed", (0, 1)), ("resumed", (1, 3)), ("resumed", None)):
        torch.manual_seed(0)
        models.append(FunctionalCrossLearning("auto"))
        stoppable_fit(models[-1], datamodule(sites(1, count=6), val_fraction=0.2, batch_size=8), folder, stop)
    assert_same_state(models[0].state_dict(), models[-1].state_dict())
    stored = torch.load("whole/checkpoints/last.ckpt", weights_only=True)
    assert not stored["optimizer_states"][0]["state"] and not any("live" in key for key in stored["state_dict"])
    x = torch.randn(5, 3)
    torch.testing.assert_close(cross_learning.load("whole/checkpoints/best.ckpt")(x, "s1"), models[0].eval()(x, "s1"))


def test_label_sets_and_a_linear_network():
    domains = {name: (x, (x[:, :2] > 0).long()) for name, (x, _) in sites(0, count=4, rows=60).items()}
    model, scores = fitted(domains, FunctionalCrossLearning("auto", network="linear"), epochs=15)
    assert scores["test/accuracy"] > 0.9
    a, b = 0.01 * torch.randn(2, 1, 3)
    torch.testing.assert_close(model((a + b) / 2, "s0"), (model(a, "s0") + model(b, "s0")) / 2, atol=1e-4, rtol=0)


def test_the_table_network_serves_other_methods_too():
    assert fitted(sites(0, count=2, rows=200), Agnostic(network="table"), epochs=15)[1]["test/rmse"] < 0.6


def test_a_loss_of_ones_own_is_the_one_that_is_minimised():
    """A fifth of the targets are 5 too high, which moves their mean by 1 and their median hardly."""
    domains = {name: (x, y + 5.0 * (torch.arange(len(y)) % 5 == 0)) for name, (x, y) in sites(0, 4, 200).items()}
    model = fitted(domains, FunctionalCrossLearning("auto", loss="torch.nn.L1Loss"), epochs=20)[0]
    x, y = sites(0, 1, 500, seed=1)["s0"]
    assert abs((model(x, "s0")[:, 0] - y).mean()) < 0.4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "mlp", "task_networks": "copies"}, "needs `task_networks`"),
        ({"dual_lr": 1}, "sets the distance"),
        ({"task_networks": "copies"}, "sets `task_networks`"),
    ],
)
def test_what_auto_sets_itself_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        fitted(sites(0), FunctionalCrossLearning("auto", **options))
