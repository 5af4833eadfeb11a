"""Sharing that sets itself, against direct solvers and on data whose truth is known."""

import numpy as np
import pytest
import torch
from scipy import optimize, special
from torch import nn

import cross_learning
from cross_learning import Agnostic, CrossLearning, FunctionalCrossLearning, UsageError
from cross_learning.core.methods.auto import hold
from cross_learning.core.networks.table import TableNetwork
from tests.helpers import assert_same_state, datamodule, tensors, trainer
from tests.training.cluster.scenarios import stoppable_fit


def sites(spread, count=20, rows=30, seed=0):
    """y = sin(2 x0) + x1 + spread * (a level and a slope of the site's own) + noise of 0.3."""
    generator = torch.Generator().manual_seed(seed)
    x, (level, slope) = torch.randn(count, rows, 3, generator=generator), torch.randn(2, count, 1, generator=generator)
    y = (2 * x[..., 0]).sin() + x[..., 1] + spread * (level + slope * x[..., 2])
    y += 0.3 * torch.randn(y.shape, generator=generator)
    return {f"s{t}": (x[t], y[t]) for t in range(count)}


def fitted(domains, model=None, epochs=40, **options):
    torch.manual_seed(0)
    model = model or FunctionalCrossLearning("auto")
    data = datamodule(domains, **{"test_fraction": 0.2, "val_fraction": 0.2, "batch_size": 32} | options)
    (run := trainer(epochs)).fit(model, data)
    return model, run.test(model, data, verbose=False)[0]


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 1])
def test_it_finds_how_much_to_share(spread):
    model, scores = fitted(sites(spread))
    pooled, free = (fitted(sites(spread), CrossLearning("auto", epsilon))[1] for epsilon in (0, np.inf))
    assert scores["test/rmse"] < 0.45 + 0.35 * spread
    assert scores["test/rmse"] < (0.9 * free["test/rmse"] if spread == 0 else 0.5 * pooled["test/rmse"])
    assert scores["test/rmse"] < 1.1 * min(free["test/rmse"], pooled["test/rmse"])
    typical = model.method.findings["differences"]["typical"]
    assert typical < 0.2 if spread == 0 else 1 < typical < 1.8  # the truth is 0, or the root of 2


@pytest.mark.slow
def test_dual_ascent_keeps_each_distance_circling_its_epsilon():
    """With four steps an epoch the distances lag behind the multipliers, so only their mean is at epsilon."""
    means = {}
    for epsilon in (0.05, np.inf):
        history = fitted(sites(1), CrossLearning("auto", epsilon), epochs=60, val_fraction=0)[0].history[10:]
        distances = [[value for tag, value in epoch.items() if tag.startswith("distance/")] for epoch in history]
        means[epsilon] = np.exp(np.log(distances).mean(0))
    assert means[0.05] == pytest.approx([0.05] * 9, rel=0.5) and means[np.inf].min() > 2 * 0.05


def test_the_distance_is_the_mean_square_departure_on_all_domains_inputs(monkeypatch):
    monkeypatch.setattr(hold, "_RIDGE", 1e-9)
    monkeypatch.setattr(hold, "_EVEN_DIRECTIONS", 1)
    model = fitted(domains := sites(1, count=4), epochs=2)[0].double().eval()
    inputs, served = torch.cat([x for x, _ in domains.values()]).double(), model.method.served
    nn.init.normal_(served.adapters.slopes)
    central, features = served.central.members(inputs)
    served.hold.update(served.adapters, features.mT @ features / len(inputs), 0.5, torch.ones(4), dual=True)
    served.adapters.levels.zero_()
    by_hand = [(served(inputs, torch.full((len(inputs),), t)) - central).square().mean((1, 2)) for t in range(4)]
    torch.testing.assert_close(served.hold.distances.flatten(), torch.stack(by_hand).mean(0) / 0.5)


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_adapt_finds_the_minimum_that_scipy_finds(classes):
    domains = tensors((40, 40, 40, 6), classes)
    x, y = domains.pop("d3")
    model = fitted(domains, epochs=4)[0].double().eval()
    model.adapt(datamodule({"new": (x, y)}))
    served, member = model.method.served, 4
    central, features = (values[member].numpy() for values in served.central.members(x.double()))
    precision, level_precision = (
        served.hold.slope_precision()[member].numpy(),
        float(served.hold.level_precision[member]),
    )

    def objective(numbers):
        numbers = numbers.reshape(central.shape[1], -1)
        outputs = central + numbers[:, 0] + features @ numbers[:, 1:].T
        if classes:
            logits = np.c_[np.zeros(6), outputs] if classes == 2 else outputs
            loss = -special.log_softmax(logits, 1)[range(6), y].sum()
        else:
            loss = ((outputs[:, 0] - (y.numpy() - model.target.mean) / model.target.std) ** 2).sum() / 2
        held = np.trace(numbers[:, 1:] @ precision @ numbers[:, 1:].T) + level_precision * (numbers[:, 0] ** 2).sum()
        return loss + held / 2

    found = torch.cat([served.adapters.levels[member, 3, :, None], served.adapters.slopes[member, 3]], 1).numpy()
    best = optimize.minimize(objective, np.zeros(found.size), method="L-BFGS-B").fun
    assert objective(found) == pytest.approx(best, rel=2e-3) and best < 0.99 * objective(0 * found)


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


def test_it_stops_when_validation_stops_improving_and_serves_each_members_best_epoch():
    noise = {name: (x, torch.randn(len(x))) for name, (x, _) in sites(0, count=3).items()}
    model, _ = fitted(noise, epochs=500)
    assert len(model.history) < 40
    tags = [tag for tag in model.history[0] if tag.startswith("member_loss/")]
    data = datamodule(noise, test_fraction=0.2, val_fraction=0.2)
    batch, method = next(iter(data.val_dataloader())), model.eval().method
    served = method.losses(method.served(batch["inputs"], batch["domains"]), batch["targets"], batch["domains"]).mean(1)
    assert served.tolist() == pytest.approx([min(epoch[tag] for epoch in model.history) for tag in tags], rel=1e-4)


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "mlp"}, "give `epsilon` a number"),
        ({"dual_lr": 1}, "sets the distance"),
        ({"task_networks": "copies"}, "to be adapters"),
    ],
)
def test_what_auto_sets_itself_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        fitted(sites(0), FunctionalCrossLearning("auto", **options))
