"""Scores, networks, failures and fast paths of the modules, from Python."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn

import cross_learning
from cross_learning import (
    Agnostic,
    Consensus,
    FineTuning,
    FunctionalCrossLearning,
    ParametricCrossLearning,
    RunCheckpoints,
    SharedTrunk,
    TrainingError,
    UsageError,
)
from cross_learning.core import DataSpec
from cross_learning.core.networks.built_in import alexnet, mlp
from cross_learning.core.targets import Classes
from cross_learning.core.task_networks import Copies, Stacked, stacked
from tests.helpers import ALGORITHM_1, datamodule, flat, plain, tensors, trainer

METHODS = [Consensus, Agnostic, FineTuning, SharedTrunk, ParametricCrossLearning, FunctionalCrossLearning]


def fitted(model, classes=3, epochs=4):
    data = datamodule(tensors((90, 40, 20), classes), test_fraction=0.3, batch_size=8)
    (fit := trainer(epochs)).fit(model, data)
    parts = fit.predict(model, data)
    rows = {key: torch.cat([part[key] for part in parts]).numpy() for key in parts[0]}
    return fit.test(model, data, verbose=False)[0], rows


@pytest.mark.parametrize("kind", METHODS)
def test_classification_scores_agree_with_scikit_learn(kind):
    scores, rows = fitted(kind(lr=0.01))
    truth, predicted = rows["targets"], rows["outputs"].argmax(1)
    each = [metrics.accuracy_score(truth[here], predicted[here]) for here in rows["domains"] == np.c_[:3]]
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted),
        "accuracy_mean": np.mean(each),
        "accuracy_worst": min(each),
        "accuracy/d1": each[1],
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "recall/2": metrics.recall_score(truth, predicted, average=None)[2],
        "loss": nn.functional.cross_entropy(torch.tensor(rows["outputs"]), torch.tensor(truth)).item(),
    }
    assert {name: scores[f"test/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert expected["accuracy"] > 0.6


@pytest.mark.parametrize("kind", METHODS)
def test_regression_scores_agree_with_scikit_learn(kind):
    scores, rows = fitted(kind(lr=0.01), classes=0)
    truth, predicted = rows["targets"], rows["outputs"]
    each = [metrics.root_mean_squared_error(truth[here], predicted[here]) for here in rows["domains"] == np.c_[:3]]
    assert scores["test/rmse"] == pytest.approx(metrics.root_mean_squared_error(truth, predicted), rel=1e-5)
    assert scores["test/mae"] == pytest.approx(metrics.mean_absolute_error(truth, predicted), rel=1e-5)
    assert scores["test/rmse_worst"] == pytest.approx(max(each), rel=1e-5)
    assert scores["test/rmse"] < truth.std()


def test_a_target_far_from_zero_is_learnt_predicted_and_scored_as_one_near_it():
    results = []
    for offset in (0, 1e9):
        torch.manual_seed(0)
        domains = {name: (x, y.double() + offset) for name, (x, y) in tensors((40, 30), classes=0).items()}
        (fit := trainer(5)).fit(
            model := FunctionalCrossLearning(**plain()), data := datamodule(domains, test_fraction=0.3)
        )
        scores = fit.test(model, data, verbose=False)[0]
        results.append(
            [*(model(domains["d0"][0], "d0")[:, 0] - offset).tolist(), scores["test/r2"], scores["test/rmse"]]
        )
    assert results[1] == pytest.approx(results[0], abs=1e-4) and results[0][-2] > 0.5


def test_a_run_in_one_process_leaves_the_callers_process_group_alone(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "gloo")
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *args, **kwargs: pytest.fail("a collective"))
    assert fitted(FunctionalCrossLearning(lr=0.01, metric="auroc"))[0]["test/auroc"] > 0.7


def test_balanced_class_weights_make_the_classes_equally_likely():
    data = datamodule({"a": (torch.zeros(20, 1), (torch.arange(20) < 2).long())})
    for weights, expected in ((None, 0.1), ("balanced", 0.5), ({"1": 3}, 0.25)):
        trainer(80).fit(model := Consensus(**plain(lr=1, class_weights=weights)), data)
        assert model(torch.zeros(1, 1), "a").softmax(1)[0, 1].item() == pytest.approx(expected, abs=1e-3)


def test_an_untrained_network_is_never_reported_or_used():
    scores, _ = fitted(model := FunctionalCrossLearning(epsilon=1e6, **ALGORITHM_1))
    assert not any("central" in name for name in scores)
    with pytest.raises(UsageError, match="no trained central"):
        model.network_for(None)
    with pytest.raises(UsageError, match="untrained"):
        trainer().test(Consensus(), datamodule(tensors(), test_fraction=0.2))
    assert "test/central/accuracy" in fitted(FunctionalCrossLearning(epsilon=1e-3, **ALGORITHM_1))[0]


def test_a_shared_trunk_is_shared_and_its_heads_are_not():
    fitted(model := SharedTrunk())
    (first_trunk, first_head), (second_trunk, second_head) = (model.tasks.network(t) for t in (0, 1))
    assert first_trunk is second_trunk and not torch.equal(flat(first_head), flat(second_head))
    with pytest.raises(UsageError, match=r"last nn\.Linear"):
        fitted(SharedTrunk(network=lambda shape, outputs: nn.Sequential(nn.Linear(4, 3), nn.Tanh())))


def test_alexnet_has_the_papers_last_hidden_layer():
    with torch.device("meta"):
        widths = [layer.out_features for layer in alexnet((3, 224, 224), 65).modules() if isinstance(layer, nn.Linear)]
    assert widths == [4096, 256, 65]


@pytest.mark.parametrize(("side", "cells"), [(63, 1), (94, 1), (95, 4), (222, 25), (224, 36), (300, 36)])
def test_an_unstretched_alexnet_takes_the_map_that_its_convolutions_leave(side, cells):
    with torch.device("meta"):
        network = alexnet((3, side, side), 5, stretch=False)
        assert network(torch.empty(2, 3, side, side)).shape == (2, 5)
    assert network.classifier[1].in_features == 256 * cells


def test_he_initialisation_keeps_alexnets_signal_where_torchs_loses_it():
    images, spreads = torch.randn(4, 3, 64, 64), []
    for he_init in (False, True):
        spreads.append(alexnet((3, 64, 64), 5, he_init=he_init, stretch=False).eval()(images).std(0).mean())
    assert spreads[0] < 0.01 < 0.1 < spreads[1]


class Viewing(nn.Module):
    """Cannot take channels-last images."""

    def __init__(self, num_classes):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(2, 2, 1), nn.Linear(8, num_classes)

    def forward(self, inputs):
        return self.head(self.convolution(inputs).view(len(inputs), -1))


def test_a_network_that_needs_contiguous_inputs_gets_them():
    domains = {name: (x.view(-1, 2, 2, 2), y) for name, (x, y) in tensors(features=8).items()}
    trainer().fit(model := Agnostic(network=Viewing), datamodule(domains))
    images = domains["d0"][0]
    torch.testing.assert_close(model(images.to(memory_format=torch.channels_last), "d0"), model(images, "d0"))


@pytest.mark.parametrize("kind", [FunctionalCrossLearning, ParametricCrossLearning, FineTuning])
def test_stacked_networks_train_as_separate_ones_do(kind, monkeypatch):
    domains, results = tensors(range(5, 15)), {}
    options = {} if kind is FineTuning else {"epsilon": 0.01}
    for least in (8, 99):
        monkeypatch.setattr(stacked, "_LEAST_STACKED", least)
        torch.manual_seed(0)
        model = kind(network=functools.partial(mlp, hidden=[6, 5]), lr=0.05, clip=0.5, **options)
        trainer(4, precision="64-true").fit(model, datamodule(domains, batch_size=40))
        results[type(model.tasks)] = flat(model.central, *map(model.tasks.network, range(10)))
    torch.testing.assert_close(results[Stacked], results[Copies])


@pytest.mark.slow
def test_compiled_networks_train_alike_and_multipliers_cause_no_recompilation(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    counts, results = [], []
    for compiled, epochs in ((True, 2), (True, 5), (False, 5)):
        torch.compiler.reset()
        graphs.clear()
        torch.manual_seed(0)
        model = FunctionalCrossLearning(epsilon=1e-4, compile=compiled, **ALGORITHM_1)
        trainer(epochs).fit(model, datamodule(tensors(), batch_size=8))
        counts.append(len(graphs))
        results.append(flat(model))
    assert counts[0] == counts[1] > 0 == counts[2] and model.multipliers.all()
    torch.testing.assert_close(results[1], results[2])


def test_a_run_that_goes_non_finite_stops_and_keeps_its_last_checkpoint():
    model = FunctionalCrossLearning(**plain(epsilon=1e-6, dual_lr=1e9, collapse_patience=0))
    with pytest.raises(TrainingError, match=r"NaN or infinity.*dual_lr"):
        trainer(50, callbacks=[RunCheckpoints(run_dir=".")]).fit(model, datamodule(tensors(classes=0), batch_size=6))
    assert flat(cross_learning.load("checkpoints/last.ckpt")).isfinite().all()


@pytest.mark.parametrize("class_weights", [None, {"1": 2.0}])
def test_a_rare_class_that_is_ranked_well_but_never_predicted_is_skill(class_weights):
    targets = np.array([0] * 90 + [1] * 10)
    weights = np.where(targets, 2.0 if class_weights else 1.0, 1.0)
    target = Classes(DataSpec(classes=["0", "1"]), class_weights)

    def skill(rare):
        losses = target.loss(torch.tensor(np.c_[1 - rare, rare]).log(), torch.tensor(targets)).numpy()
        rows = {"count": np.ones(100), "correct": (rare > 0.5) == targets, "loss": losses}
        return target.skill({name: np.bincount(targets, values)[None] for name, values in rows.items()})

    ranking, constant = np.where(targets, 0.4, 0.05), np.full(100, np.average(targets, weights=weights))
    fit, guess = (metrics.log_loss(targets, rare, sample_weight=weights) for rare in (ranking, constant))
    assert skill(ranking) == pytest.approx(1 - fit / guess) and skill(ranking) > 0.4
    assert skill(constant) == pytest.approx(0, abs=1e-6)


def test_a_collapse_is_reported_and_the_last_good_checkpoint_survives(cli):
    line = (
        "fit --trainer.accelerator cpu --model.network mlp --model.optimizer momentum --model.lr 0.05 "
        "--model.scheduler constant --model.distance l1 --model.dual_lr 100 --model.epsilon 0.01 --name run "
        "--model.warm_start 0 --model.supervise_central false"
    )
    message = cli(line, status=1).err
    assert "collapsed" in message and "--model.dual_lr" in message
    kept = Path(message.split()[-1])
    assert kept.name == "last_good.ckpt" and cross_learning.load(kept).collapse.latest > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": -1}, "positive number"),
        ({"epsilon": float("nan")}, "positive number"),
        ({"epsilon": [0.1, 0, 0.1]}, "single 0"),
        ({"epsilon": [0.1, 0.1]}, "one for each"),
        ({"epsilon": {"d0": 1}}, "exactly the domains"),
        ({"network": "alexnet"}, "needs images"),
        ({"network": lambda shape, outputs: nn.Linear(4, 2)}, r"must give \[2, 3\]"),
        ({"optimizer": {"class_path": "sgd", "init_args": {"lr": 1}}}, "Give it as `lr`"),
        ({"metric": "rmse"}, "accuracy_mean"),
        ({"class_weights": {"cat": 2}}, "some of"),
        ({"scheduler": "torch.optim.lr_scheduler.StepLR"}, "Cannot build the scheduler"),
    ],
)
def test_a_meaningless_option_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        trainer().fit(FunctionalCrossLearning(**options), datamodule(tensors()))
