"""Plain loaders, as in any Lightning program, against plain torch loops."""

import copy

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import cross_learning
from cross_learning import Agnostic, Consensus, CrossLearning, FunctionalCrossLearning, UsageError
from tests.helpers import ALGORITHM_1, Stream, assert_same_state, datamodule, flat, loaders, plain, tensors, trainer
from tests.training.plain_loop import algorithm_1, assert_same_training, centred_square

DUAL = {"epsilon": 1e-4, "dual_lr": 5.0, **ALGORITHM_1}


def test_loaders_of_other_lengths_and_batch_sizes_train_as_the_plain_loop():
    network, train = nn.Linear(4, 3), loaders(tensors((23, 7, 5)), batch_size=(4, 5, 2))
    trainer(4).fit(model := FunctionalCrossLearning(**plain(network=network, **DUAL)), train)
    assert_same_training(model, algorithm_1(network, train, functional.cross_entropy, centred_square))


def test_a_loss_with_one_value_is_taken_on_each_domains_batch_as_it_was_given():
    def loss(outputs, targets):
        assert outputs.shape == targets.shape == (len(targets),)
        return (outputs - targets).square().mean().sqrt()

    network, train = nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)), loaders(tensors(classes=0), batch_size=4)
    trainer(4).fit(model := FunctionalCrossLearning(**plain(network=network, loss=loss, **DUAL)), train)
    assert_same_training(model, algorithm_1(network, train, loss, lambda a, b, y: (a - b).square()))
    assert model(torch.zeros(2, 4), ["d0", "d1"]).shape == (2,)


@pytest.mark.parametrize("method", [*cross_learning.core.methods.METHODS, "tests.own_parts.Proximal"])
def test_every_method_learns_scores_and_predicts(method):
    domains = tensors((200, 120))
    train, test = (loaders({n: (x[part], y[part]) for n, (x, y) in domains.items()}, 16) for part in np.s_[40:, :40])
    (run := trainer(6)).fit(model := CrossLearning(method, lr=0.002 if method == "auto" else 0.02), train, test)
    scores, predicted = run.test(model, test, verbose=False)[0], run.predict(model, test)
    each = [
        metrics.accuracy_score(y[:40], torch.cat(outputs).argmax(1))
        for (_, y), outputs in zip(domains.values(), predicted, strict=True)
    ]
    assert [scores["test/accuracy/d0"], scores["test/accuracy/d1"]] == pytest.approx(each) and min(each) > 0.55
    assert run.validate(model, test, verbose=False)[0]["val/accuracy_mean"] == pytest.approx(np.mean(each))


class Items(Dataset):
    def __init__(self, pair, form):
        self.pair, self.form, self.reads = pair, form, 0

    def __len__(self):
        return len(self.pair[0])

    def __getitem__(self, i):
        self.reads += 1
        return self.form(self.pair[0][i], self.pair[1][i])


class Halves(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, left, right):
        return self.layer(torch.cat([left, right], 1))


class OfDict(Halves):
    def forward(self, batch):
        return {"logits": super().forward(batch["a"], batch["b"])}


class OfList(Halves):
    def forward(self, rows):
        return self.layer(torch.stack(rows))


def trained(train, network, epochs=3, **options):
    trainer(epochs, **options).fit(model := FunctionalCrossLearning(**plain(network=network, **DUAL)), train)
    return model


@pytest.mark.parametrize(
    ("form", "wrap"),
    [
        (lambda x, y: {"image": x, "label": y, "index": 7, "path": "a.png"}, None),
        (lambda x, y: {"signal": x.double().numpy(), "gesture": y.int()[None]}, None),
        (lambda x, y: (x, "a.png", int(y), 3), None),
        (lambda x, y: (x[:1], x[1:], y), Halves),
        (lambda x, y: ((x[:1], x[1:]), y), Halves),
        (lambda x, y: {"right": x[1:], "diagnosis": y, "left": x[:1]}, Halves),
        (lambda x, y: ({"right": x[1:], "left": x[:1]}, y), Halves),
        (lambda x, y: {"a": x[:1], "b": x[1:], "y": y}, OfDict),
    ],
)
def test_items_of_any_form_train_and_predict_as_pairs_do(form, wrap):
    layer, domains = nn.Linear(4, 3), tensors()
    own = {name: DataLoader(Items(pair, form), 4) for name, pair in domains.items()}
    model, expected = trained(own, wrap(layer) if wrap else layer), trained(loaders(domains, 4), layer)
    torch.testing.assert_close(flat(model), flat(expected))
    (run := trainer()).fit(model, own)
    run.save_checkpoint("model.ckpt")
    loaded = cross_learning.load("model.ckpt", network=wrap(layer) if wrap else layer)
    predicted = torch.cat(trainer().predict(loaded, {"d1": own["d1"]}))
    torch.testing.assert_close(predicted, functional.linear(domains["d1"][0], *model.tasks.network(1).parameters()))


def test_several_inputs_are_given_to_the_model_as_a_tuple():
    x, y = tensors()["d0"]
    model = trained(loaders({"a": (x[:, :1], x[:, 1:], y)}, 4), Halves(nn.Linear(4, 3)))
    expected = model.tasks.network(0).layer(x)
    for domains in ("a", ["a"] * len(x)):
        torch.testing.assert_close(model((x[:, :1], x[:, 1:]), domains), expected)


def test_a_collate_function_may_give_anything_that_the_network_takes():
    def collate(items):
        return [x for x, _ in items], torch.stack([y for _, y in items])

    layer, domains = nn.Linear(4, 3), tensors()
    model = trained(loaders(domains, 4, collate_fn=collate), OfList(layer))
    torch.testing.assert_close(flat(model), flat(trained(loaders(domains, 4), layer)))


def test_iterable_datasets_train_as_those_with_a_length():
    layer, domains = nn.Linear(4, 3), tensors((12, 8, 4))
    expected = trained(loaders(domains, 4), layer)
    for endless, options in ((False, {}), (True, {"limit_train_batches": 3}), (False, {"limit_train_batches": 50})):
        streams = {name: DataLoader(Stream(pair, endless), 4) for name, pair in domains.items()}
        assert_same_state(trained(streams, layer, **options).state_dict(), expected.state_dict())
    with pytest.raises(UsageError, match="limit_train_batches"):
        trained(streams, layer, epochs=None, max_steps=5)


@pytest.mark.slow
def test_persistent_workers_survive_the_passes_that_a_method_asks_for():
    models = []
    for options in ({}, {"num_workers": 1, "persistent_workers": True}):
        torch.manual_seed(0)
        models.append(FunctionalCrossLearning(**plain(network="table", constraint_evaluation="exact", lr=1e-3, **DUAL)))
        trainer(2).fit(models[-1], loaders(tensors((12, 7)), 4, **options))
    assert_same_state(*(model.state_dict() for model in models))


@pytest.mark.parametrize("network", [nn.Linear(4, 3), "linear"])
def test_no_dataset_is_read_through_before_training(network):
    datasets = {name: Items(pair, lambda x, y: (x, y)) for name, pair in tensors((80, 80)).items()}
    trainer(max_steps=1).fit(Consensus(network=network), {name: DataLoader(own, 8) for name, own in datasets.items()})
    assert max(own.reads for own in datasets.values()) <= 24


class Sites(LightningDataModule):
    """Its batches are of use only after its own hook."""

    def setup(self, stage):
        self.domains = {name: (x[:, None] + 9, y) for name, (x, y) in tensors().items()}

    def train_dataloader(self):
        return CombinedLoader(loaders(self.domains, 4), "max_size_cycle")

    def val_dataloader(self):
        return loaders(self.domains, 5)

    test_dataloader = predict_dataloader = val_dataloader

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if isinstance(batch, dict):
            return {name: self.on_after_batch_transfer(own, 0) for name, own in batch.items()}
        return batch[0][:, 0] - 9, batch[1]


def test_an_ordinary_datamodule_serves_all_stages_and_resumes():
    layer, (x, y) = nn.Linear(4, 3), tensors()["d2"]
    (run := trainer(2, num_sanity_val_steps=2)).fit(FunctionalCrossLearning(**plain(network=layer, **DUAL)), Sites())
    run.save_checkpoint("half.ckpt")
    (run := trainer(3)).fit(
        model := FunctionalCrossLearning(**plain(network=layer, **DUAL)), Sites(), ckpt_path="half.ckpt"
    )
    assert_same_state(model.state_dict(), trained(loaders(tensors(), 4), layer).state_dict(), 1e-5)
    run.save_checkpoint("whole.ckpt")
    scores = trainer().test(FunctionalCrossLearning(network=layer), Sites(), ckpt_path="whole.ckpt", verbose=False)
    assert scores[0]["test/loss/d2"] == pytest.approx(functional.cross_entropy(model(x, "d2"), y).item(), rel=1e-4)
    torch.testing.assert_close(run.predict(model, Sites())[2][0], model(x, "d2"))


def test_a_model_may_be_validated_before_it_is_fitted():
    layer, domains = nn.Linear(4, 3), tensors()
    model = Agnostic(network=layer)
    (scores,) = trainer().validate(model, loaders({"d1": domains["d1"]}, 4), verbose=False)
    assert scores["val/loss"] == pytest.approx(
        functional.cross_entropy(layer(domains["d1"][0]), domains["d1"][1]).item()
    )
    trainer().fit(model, loaders(domains, 4))
    assert model.spec["domains"] == ["d0", "d1", "d2"]


@pytest.mark.parametrize("task_networks", ["copies", "adapters", "heads"])
def test_each_row_may_have_its_own_domain(task_networks):
    model, x = FunctionalCrossLearning(task_networks=task_networks, lr=0.05), torch.randn(4, 4)
    trainer(4).fit(model, loaders(tensors(), 4))
    names = ["d2", "d0", None, "d2"]
    expected = torch.cat([model.eval()(row[None], name) for row, name in zip(x, names, strict=True)])
    for domains in (names, [2, 0, -1, 2], torch.tensor([2, 0, -1, 2]), np.array(names)):
        torch.testing.assert_close(model(x, domains), expected)
    assert not torch.equal(model(x, 2), model(x, 0)) and torch.equal(model(x, 2), model(x, "d2"))
    for domains, message in (
        (["d0"] * 3, "4 rows and 3 domains"),
        ([0, 1, 2, 3], "no domain 3"),
        ("e", "no domain 'e'"),
    ):
        with pytest.raises(UsageError, match=message):
            model(x, domains)


def test_integer_keys_are_the_domains_names():
    model, x = Agnostic(lr=0.05), torch.randn(2, 4)
    trainer().fit(model, loaders(dict(enumerate(tensors().values(), 1)), 4))
    torch.testing.assert_close(model(x, torch.tensor([1, 1])), model(x, "1"))


def test_loaders_add_a_domain_and_leave_the_others_alone():
    domains = tensors((40, 40, 40))
    (x, y), new = domains["d2"], loaders({"d2": domains.pop("d2")}, 8)
    trainer(4).fit(model := FunctionalCrossLearning(lr=0.02, epsilon=10), loaders(domains, 8))
    before = copy.deepcopy(model)
    assert model.adapt(new, epochs=5) == ["d2"]
    assert torch.equal(model(x, "d0"), before(x, "d0")) and torch.equal(model(x, None), before(x, None))
    assert functional.cross_entropy(model(x, "d2"), y) < 0.8 * functional.cross_entropy(before(x, None), y)


def test_a_model_from_a_datamodule_is_tested_on_loaders():
    trainer(2).fit(model := Consensus(), datamodule(tensors(classes=0)))
    x, y = tensors(classes=0, seed=1)["d1"]
    (scores,) = trainer().test(model, loaders({"d1": (x, y)}, 3), verbose=False)
    assert scores["test/rmse"] == pytest.approx((model(x, "d1")[:, 0] - y).square().mean().sqrt().item(), rel=1e-5)


def test_outputs_that_only_the_users_loss_understands_are_selected_by_it():
    def likelihood(outputs, targets):
        return functional.gaussian_nll_loss(outputs[:, 0], targets, outputs[:, 1].exp())

    data, (x, y) = loaders(tensors(classes=0), 4), tensors(classes=0)["d0"]
    (run := trainer(2)).fit(model := Agnostic(network=nn.Linear(4, 2), loss=likelihood), data, data)
    assert model.metric == "loss_mean"
    assert run.callback_metrics["val/loss/d0"] == pytest.approx(likelihood(model(x, "d0"), y).item(), rel=1e-5)


class Listing(TensorDataset):
    def __init__(self, *classes):
        super().__init__(torch.randn(4, 4), torch.zeros(4).long())
        self.classes = list(classes)


def test_classes_are_counted_or_taken_from_the_datasets_or_the_option():
    listing = {name: DataLoader(Listing("cat", "dog", "eel"), 2) for name in "ab"}
    for data, option, expected in (
        (loaders(tensors((30, 30)), 16), None, ["0", "1", "2"]),
        (loaders(tensors(), 4), 4, ["0", "1", "2", "3"]),
        (listing, None, ["cat", "dog", "eel"]),
    ):
        trainer().fit(model := Consensus(classes=option), data)
        assert model.spec["classes"] == expected and model(torch.zeros(1, 4), None).shape[1] == len(expected)


PAIR = tensors()["d0"]


@pytest.mark.parametrize(
    ("options", "train", "val", "message"),
    [
        ({}, DataLoader(TensorDataset(*PAIR)), None, "train data does not say which domain"),
        ({}, loaders({"a": PAIR}, 4), [DataLoader(TensorDataset(*PAIR))], "val data does not say which domain"),
        ({}, {"a": TensorDataset(*PAIR)}, None, "Wrap it in a DataLoader"),
        ({}, loaders({"a": PAIR}, 4), loaders({"b": PAIR}, 4), "val loaders have the domain 'b'"),
        ({}, loaders({"a": PAIR}, 99, drop_last=True), None, "'a' has no batch"),
        ({}, loaders({"a": PAIR[:1]}, 4), None, "no targets"),
        ({}, {"a": DataLoader(Listing("x", "y")), "b": DataLoader(Listing("y", "z"))}, None, "different classes"),
        ({"network": nn.Linear(4, 2)}, loaders({"a": PAIR}, 12), None, "A target is 2, and the classes are 0 to 1"),
        ({"network": nn.Linear(4, 1)}, loaders({"a": PAIR}, 12), None, r"shape \[1\] for a row, which do not fit"),
        ({"network": nn.Linear(4, 3)}, loaders({"a": PAIR, "b": (PAIR[0][:, :3], PAIR[1])}, 4), None, "'b'.*fails on"),
        ({"network": nn.Linear(4, 3), "classes": 5}, loaders({"a": PAIR}, 4), None, "`classes` has 5"),
        ({"network": "torchvision/resnet18"}, loaders({"a": PAIR}, 4), None, "floats from 0 to 1"),
        ({"class_weights": "balanced"}, loaders({"a": PAIR}, 4), None, "class counts"),
        ({"weighting": "sample"}, {"a": DataLoader(Stream(PAIR), 4)}, None, "__len__"),
        ({"ignore_index": 3}, datamodule({"a": PAIR}), None, "describes plain loaders"),
    ],
)
def test_a_mistake_gets_one_line_before_the_first_step(options, train, val, message):
    with pytest.raises(UsageError, match=message) as error:
        (run := trainer()).fit(FunctionalCrossLearning(**options), train, val)
    assert run.global_step == 0 and "\n" not in str(error.value)


def test_a_trained_model_refuses_loaders_of_other_domains():
    trainer().fit(model := Agnostic(), data := loaders(tensors(), 4))
    with pytest.raises(UsageError, match=r"lack \['d2'\]"):
        trainer().fit(model, {name: data[name] for name in ("d0", "d1")})
    for task in ("test", "predict"):
        with pytest.raises(UsageError, match="have the domain 'east'"):
            getattr(trainer(), task)(model, {"east": data["d0"]})
        with pytest.raises(UsageError, match="which domain"):
            getattr(trainer(), task)(model, data["d0"])
