"""Task networks that are the central network plus a few numbers."""

import pytest
import torch
from torch import nn

from cross_learning import Agnostic, FineTuning, FunctionalCrossLearning, ParametricCrossLearning, UsageError
from tests.helpers import ALGORITHM_1, datamodule, flat, plain, tensors, trainer


def built(network, classes=3):
    domains = tensors(classes=classes, features=64)
    if network == "small_cnn":
        domains = {name: (x.view(-1, 1, 8, 8), y) for name, (x, y) in domains.items()}
    model = FunctionalCrossLearning(network=network, task_networks="adapters")
    model.build(datamodule(domains).spec)
    model.central_trained.fill_(True)
    return model.eval(), domains["d0"][0]


@pytest.mark.parametrize("network", ["linear", "mlp", "small_cnn", "table"])
def test_at_zero_every_task_is_the_central_network(network):
    model, inputs = built(network)
    for domain in model.spec["domains"]:
        torch.testing.assert_close(model(inputs, domain), model(inputs, None))


@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("network", ["mlp", "small_cnn", "table"])
def test_one_pass_over_mixed_rows_equals_each_domains_own_network(network, classes):
    model, inputs = built(network, classes)
    for parameter in model.tasks.parameters():
        nn.init.normal_(parameter)
    domains = torch.arange(len(inputs)) % 4 - 1
    alone = [model(row[None], None if t < 0 else f"d{t}") for row, t in zip(inputs, domains.tolist(), strict=True)]
    torch.testing.assert_close(model.predict_rows(inputs, domains), torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(model(inputs, "d0"), model(inputs, "d1"), atol=1e-2)


def test_all_domains_departures_lie_in_a_few_shared_directions():
    model, _ = built("mlp", classes=12)
    nn.init.normal_(model.tasks.slopes)
    updates = [model.tasks.network(t)[-1].weight - model.central[-1].weight for t in range(3)]
    assert torch.linalg.matrix_rank(torch.cat(updates), atol=1e-4) == 16 < 3 * 12


def test_the_network_runs_once_a_step_on_a_batch_that_does_not_grow_with_the_domains():
    rows = []

    class Counting(nn.Linear):
        def forward(self, inputs):
            rows.extend([len(inputs)] * self.training)
            return super().forward(inputs)

    model = FunctionalCrossLearning(network=Counting(4, 3), task_networks="adapters", warm_start=0)
    trainer().fit(model, datamodule(tensors([2] * 100), batch_size=20))
    assert rows == [20] * 10


def test_the_functional_constraint_binds_with_adapters():
    ends = {}
    for epsilon in (0.02, 1e6):
        options = {"network": "linear", "task_networks": "adapters", "epsilon": epsilon, "dual_lr": 3}
        model = FunctionalCrossLearning(**plain(**options, lr=0.05), **ALGORITHM_1)
        trainer(150).fit(model, data := datamodule(tensors((60, 40, 30), classes=0)))
        ends[epsilon] = model.measure_distances(data), model.multipliers
    assert ends[1e6][0].min() > 0.06 and not ends[1e6][1].any()
    assert ends[0.02][0] == pytest.approx([0.02] * 3, rel=0.2) and ends[0.02][1].min() > 0


@pytest.mark.parametrize(
    ("lr", "given", "expected"), [(1e-4, None, 1e-3), (0.01, None, 0.03), (0.1, None, 0.1), (0.01, 20, 0.2)]
)
def test_the_adapters_first_step_has_their_own_rate(lr, given, expected):
    """Adam's first step moves each number by the rate."""
    adapters = {"class_path": "adapters", "init_args": {"lr_factor": given}}
    model = FunctionalCrossLearning(task_networks=adapters, lr=lr)
    trainer(4, max_steps=1).fit(model, datamodule(tensors()))
    assert model.tasks.levels.abs().max().item() == pytest.approx(expected, rel=1e-3)


def test_fine_tuning_trains_the_adapters_after_its_warm_start():
    for epochs, moved in ((2, False), (4, True)):
        model = FineTuning(task_networks="adapters")
        trainer(4, max_steps=epochs).fit(model, datamodule(tensors()))
        assert bool(flat(model.tasks)[: model.tasks.levels.numel()].any()) == moved


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda **options: Agnostic(**options), "agnostic training has none"),
        (lambda **options: ParametricCrossLearning(**options), "each task's own weights"),
    ],
)
def test_what_adapters_cannot_serve_says_why(model, reason):
    with pytest.raises(UsageError, match=reason):
        model(task_networks="adapters").build(datamodule(tensors()).spec)
