"""Adapters in the inner layers of any network."""

import copy
from collections import Counter

import pytest
import torch
from timm.layers import BatchNormAct2d, Conv2dSame, LayerNorm2d, StdConv2d
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torchvision.models.resnet import BasicBlock

import cross_learning
from cross_learning import FunctionalCrossLearning, UsageError
from cross_learning.core.task_networks.layer_adapters import LayerAdapters
from tests.helpers import ALGORITHM_1, IMAGES, datamodule, flat, noisy_network, plain, tensors, trainer

DOMAINS = torch.tensor([0, 0, 1, 2, 2, 2])


def residual():
    stem = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    return nn.Sequential(*stem, BasicBlock(4, 4), nn.Dropout(0.3), BasicBlock(4, 4), nn.Flatten(), nn.Linear(144, 3))


def transformer():
    return VisionTransformer(8, 4, num_classes=3, embed_dim=8, depth=2, num_heads=2, proj_drop_rate=0.2)


def channels_last():
    return residual().to(memory_format=torch.channels_last)


def unusual():
    """Layers that pad, standardise their weights, activate, or have their channels elsewhere than their class's."""
    layers = [Conv2dSame(3, 8, 3), LayerNorm2d(8), StdConv2d(8, 8, 1), BatchNormAct2d(8), nn.Conv2d(8, 8, 1, groups=8)]
    return nn.Sequential(*layers, nn.RMSNorm(8), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(512, 3))


class InPlace(nn.Module):
    """Changes its trunk's outputs in place, and has a layer whose input is no batch."""

    def __init__(self):
        super().__init__()
        self.first, self.positions, self.second, self.head = (nn.Linear(*s) for s in ((192, 5), (2, 5), (5, 5), (5, 3)))

    def forward(self, inputs):
        hidden = self.first(inputs.flatten(1))
        hidden += self.positions(inputs.new_ones(2, 2)).sum(0)
        return self.head(self.second(hidden).tanh())


class TwoViews(nn.Module):
    """Runs one encoder twice, as for two text columns."""

    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(96, 5), nn.Tanh()), nn.Linear(10, 3)

    def forward(self, inputs):
        return self.head(torch.cat([self.encoder(view) for view in inputs.flatten(1).chunk(2, 1)], 1))


def made(make, random=True, **options):
    network, inputs = make(), torch.randn(6, 3, 8, 8)
    tasks = LayerAdapters(network, 3, inputs[:2], **options)
    for name, values in tasks.named_parameters() if random else ():
        if "directions" not in name:
            nn.init.normal_(values, std=0.2)
    return network.double(), tasks.double(), inputs.double()


every_case = pytest.mark.parametrize(
    ("make", "layers"),
    [
        (residual, "all"),
        (channels_last, "all"),
        (residual, 1),
        (transformer, "all"),
        (transformer, "blocks.1"),
        (unusual, "all"),
        (InPlace, 1),
        (TwoViews, 1),
    ],
)


@every_case
@pytest.mark.parametrize("training", [False, True])
def test_at_zero_the_outputs_statistics_and_gradients_are_the_central_networks(make, layers, training):
    network, tasks, inputs = made(make, random=False, layers=layers)
    alone = copy.deepcopy(network.train(training))
    torch.manual_seed(1)
    outputs, central = tasks.with_central(inputs, DOMAINS)
    torch.manual_seed(1)
    torch.testing.assert_close((outputs, central), (expected := alone(inputs), expected))
    outputs.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (network, alone)))
    torch.testing.assert_close(network.state_dict(), alone.state_dict())


@every_case
def test_merged_networks_equal_the_mixed_pass(make, layers):
    network, tasks, inputs = made(make, layers=layers)
    network.eval()
    outputs, central = tasks.with_central(inputs, DOMAINS)
    merged = [tasks.network(domain) for domain in range(3)]
    torch.testing.assert_close(outputs, torch.stack([merged[t](inputs)[row] for row, t in enumerate(DOMAINS)]))
    torch.testing.assert_close(central, network(inputs))
    assert list(merged[0].state_dict()) == list(network.state_dict())


@pytest.mark.parametrize(
    ("make", "layers", "expected"),
    [
        (residual, 1, "5.conv2 5.bn2 7"),
        (residual, ["*.conv1", "1"], "1 3.conv1 5.conv1 7"),
        (transformer, "blocks.1.mlp", "blocks.1.mlp.fc1 blocks.1.mlp.fc2 head"),
        (unusual, "all", "0 1 5 6 8"),
        (InPlace, "all", "first second head"),
    ],
)
def test_the_chosen_layers_change_by_the_given_rank(make, layers, expected):
    network, tasks, _ = made(make, layers=layers, rank=2)
    before, after = network.state_dict(), tasks.network(1).state_dict()
    changes = {name: after[name] - before[name] for name in before if not after[name].equal(before[name])}
    assert {name.rpartition(".")[0] for name in changes} == set(expected.split())
    assert {int(torch.linalg.matrix_rank(c.flatten(1), atol=1e-8)) for c in changes.values() if c.ndim > 1} == {2}


def test_the_trunk_runs_once_and_the_adapted_layers_twice():
    network, tasks, inputs = made(transformer, layers="blocks.1")
    runs = Counter()
    for place, block in enumerate(network.blocks):
        block.mlp.fc1.register_forward_hook(lambda *_, place=place: runs.update([place]))
    tasks.with_central(inputs, DOMAINS)
    assert runs == {0: 1, 1: 2}


def test_in_training_one_domains_adapters_leave_the_others_rows_alone():
    network, tasks, inputs = made(residual, layers="all")
    network[4].p = 0
    before = tasks(inputs, DOMAINS, [])
    tasks.updates[0].per_domain.data[0, 1] += 1
    outputs = tasks(inputs, DOMAINS, [])
    assert ((outputs - before).abs().sum(1) > 1e-9).tolist() == (DOMAINS == 1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["head", "all"])
def test_a_network_that_was_compiled_in_the_warm_start_is_still_adapted(layers):
    network, tasks, inputs = made(InPlace, layers=layers)
    expected = tasks.with_central(inputs, DOMAINS)
    network.compile(backend="eager")
    network(inputs)
    torch.testing.assert_close(tasks.with_central(inputs, DOMAINS), expected)


def adapters(**options):
    return {"class_path": "adapters", "init_args": {"layers": "all"} | options}


@pytest.mark.slow
def test_the_constraint_binds():
    ends = {}
    for epsilon in (0.01, 1e6):
        options = plain(network="mlp", task_networks=adapters(lr_factor=5), epsilon=epsilon, dual_lr=5, lr=0.02)
        model = FunctionalCrossLearning(**options, **ALGORITHM_1)
        trainer(80).fit(model, data := datamodule(tensors((60, 40, 30), classes=0)))
        ends[epsilon] = model.measure_distances(data), model.multipliers
    assert ends[1e6][0].min() > 0.03 and not ends[1e6][1].any()
    assert ends[0.01][0] == pytest.approx([0.01] * 3, rel=0.25) and ends[0.01][1].min() > 0


def test_frozen_weights_and_statistics_stay_and_the_adapters_step_at_their_own_rate():
    steps = []
    for factor in (1, 5):
        torch.manual_seed(0)
        options = plain(network=noisy_network, task_networks=adapters(shared="frozen", lr_factor=factor), warm_start=0)
        (model := FunctionalCrossLearning(**options)).build((data := datamodule(tensors())).spec)
        before = copy.deepcopy(model.central.state_dict())
        trainer().fit(model, data)
        assert [k for k, v in model.central.state_dict().items() if not v.equal(before[k])] == ["4.weight", "4.bias"]
        steps.append(torch.cat([update.per_domain.flatten() for update in model.tasks.updates]))
    assert steps[0].any()
    torch.testing.assert_close(steps[1], 5 * steps[0])


def test_a_new_domain_is_fitted_and_the_known_ones_do_not_change():
    model, domains = FunctionalCrossLearning(network=noisy_network, task_networks=adapters()), tensors((12, 7, 20))
    trainer(4).fit(model, datamodule({name: domains[name] for name in ("d0", "d1")}))
    before = [flat(model.network_for(name)) for name in ("d0", "d1", None)]
    assert model.adapt(datamodule({"d2": domains["d2"]}), epochs=3) == ["d2"]
    torch.testing.assert_close([flat(model.network_for(name)) for name in ("d0", "d1", None)], before, rtol=0, atol=0)
    assert not model.bare_network("d2")[1].weight.equal(model.central[1].weight)


@pytest.mark.slow
def test_the_command_trains_them_and_exports_what_the_model_predicts(tree, cli):
    held = "'{class_path: adapters, init_args: {layers: 2, lr_factor: 30}}'"
    cli(f"fit {IMAGES} --model.network small_cnn --model.task_networks {held} --name a")
    model, inputs = cross_learning.load(last := "runs/a/checkpoints/last.ckpt"), torch.rand(5, 3, 8, 8)
    cli(f"export --ckpt_path {last} --output all.pt2")
    served = torch.export.load("all.pt2").module()(inputs, torch.tensor([1, 0, -1, 1, 0]))
    for row, domain in enumerate(["photo", "art", None]):
        torch.testing.assert_close(served[row], model(inputs, domain)[row], atol=1e-4, rtol=1e-4)


class Tied(InPlace):
    def forward(self, inputs):
        return self.head(self.second(self.first(inputs.flatten(1))) @ self.second.weight)


class Reordering(InPlace):
    def forward(self, inputs):
        return self.head(self.second(self.first(inputs.flatten(1).flip(0))).flip(0))


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (residual, {"layers": "layer4"}, "No layer named 'layer4'.*5.conv2"),
        (residual, {"layers": 0}, "1 or more"),
        (residual, {"layers": []}, "empty"),
        (residual, {"rank": 0}, "1 or more"),
        (residual, {"shared": "fixed"}, "trained or frozen"),
        (residual, {"lr_factor": 0}, "more than 0"),
        (Reordering, {"layers": "all"}, "mix its rows"),
        (Tied, {"layers": "all"}, "without calling the layer"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), {"layers": "all"}, "no layer to adapt"),
    ],
)
def test_what_cannot_be_adapted_says_why(make, options, reason):
    with pytest.raises(UsageError, match=reason):
        made(make, **options)
