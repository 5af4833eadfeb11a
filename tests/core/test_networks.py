"""The networks and inputs that users bring."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from cross_learning import Agnostic, Consensus, FunctionalCrossLearning, SharedTrunk, UsageError, load
from datamodules import DomainDataModule
from tests.helpers import assert_same_state, datamodule, flat, plain, tensors, trainer
from tests.own_parts import SeveralOutputs

TOKENS = torch.randint(9, (12, 3), generator=torch.Generator().manual_seed(0))
CLASSES = torch.arange(12) % 2


def after_one_step(network, inputs, targets=CLASSES, call=lambda network, inputs: network(inputs)):
    network = copy.deepcopy(network)
    functional.cross_entropy(call(network, inputs), targets).backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    return network


def test_a_built_module_is_the_start_of_every_network_and_is_left_unchanged():
    network, domains = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3), nn.Tanh()), tensors()
    before, model = copy.deepcopy(network), Agnostic(**plain(network=network))
    (run := trainer()).fit(model, datamodule(domains))
    assert_same_state(network.state_dict(), before.state_dict())
    assert not network._forward_hooks and flat(model).numel() == 3 * flat(network).numel()
    run.save_checkpoint("model.ckpt")
    loaded = load("model.ckpt", network=network)
    for name, pair in domains.items():
        torch.testing.assert_close(flat(loaded.network_for(name)), flat(after_one_step(network, *pair)))
    with pytest.raises(UsageError, match="could not store network"):
        load("model.ckpt")


@pytest.mark.parametrize("always", [False, True])
@pytest.mark.parametrize("kind", ["tuple", "dict"])
def test_of_several_outputs_the_logits_are_used(kind, always):
    network, domains = SeveralOutputs([4], 3, kind, always), tensors()
    trainer().fit(model := Agnostic(**plain(network=network)), datamodule(domains))
    x, y = domains["d1"]
    torch.testing.assert_close(model.eval()(x, "d1"), after_one_step(network.main, x, y)(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "network",
    [
        "torchvision.models.alexnet",
        {"class_path": "torchvision.models.googlenet", "init_args": {"init_weights": False}},
    ],
)
def test_torchvisions_networks_train_by_import_path(network):
    """With one class in all images, a step of SGD moves the head's bias by lr times the other's mean probability."""
    images, model = torch.rand(2, 3, 64, 64), Consensus(**plain(network=network, lr=1e-2))
    model.build_for(data := datamodule({"a": (images, CLASSES[:2] * 0)}, classes=["x", "y"]))
    head, logits = [layer for layer in model.central.modules() if isinstance(layer, nn.Linear)][-1], []
    head.register_forward_hook(lambda layer, inputs, outputs: logits.append(outputs.detach()))
    before = head.bias.detach().clone()
    trainer().fit(model, data)
    torch.testing.assert_close(head.bias - before, 1e-2 * logits[0].softmax(1)[:, 1].mean() * torch.tensor([1, -1]))


def test_integers_reach_an_embedding_as_they_are():
    network = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(6, 2))
    (run := trainer()).fit(Agnostic(**plain(network=network)), datamodule({"a": (TOKENS, CLASSES)}))
    run.save_checkpoint("model.ckpt")
    expected = after_one_step(network, TOKENS)(TOKENS)
    torch.testing.assert_close(load("model.ckpt", network=network)(TOKENS, "a"), expected)


def test_integers_are_cast_for_the_default_network():
    outputs = []
    for inputs in (TOKENS, TOKENS.float()):
        torch.manual_seed(0)
        trainer().fit(model := Agnostic(), datamodule({"a": (inputs, CLASSES)}))
        outputs.append(model(inputs, "a"))
    torch.testing.assert_close(*outputs)


class ByKeyword(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(9, 2), nn.Linear(3, 2)

    def forward(self, tokens, age):
        return self.head(torch.cat([self.embedding(tokens).mean(1), age], 1))


class WholeDict(ByKeyword):
    def forward(self, inputs):
        return super().forward(**inputs)


@pytest.mark.parametrize("network", [ByKeyword, WholeDict])
@pytest.mark.parametrize("kind", [Agnostic, SharedTrunk, FunctionalCrossLearning])
def test_dict_inputs_arrive_whole_or_as_keywords(network, kind):
    inputs, network = {"tokens": TOKENS, "age": torch.randn(12, 1)}, network()
    items = [({key: values[i] for key, values in inputs.items()}, CLASSES[i]) for i in range(12)]
    data = DomainDataModule({"a": items}, val_fraction=0, test_fraction=0, batch_size=12)
    trainer().fit(model := kind(**plain(network=network)), data)
    expected = after_one_step(network, inputs, call=lambda network, inputs: ByKeyword.forward(network, **inputs))
    torch.testing.assert_close(model(inputs, "a"), ByKeyword.forward(expected, **inputs))
    with pytest.raises(UsageError, match="no single tensor"):
        kind().build(data.spec)
