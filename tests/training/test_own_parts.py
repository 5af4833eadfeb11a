"""A user's method, task networks, target and loss from Python, against plain torch loops."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

from cross_learning import Agnostic, CrossLearning, FineTuning, ParametricCrossLearning, UsageError, load
from tests import own_parts
from tests.helpers import assert_same_state, datamodule, flat, label_sets, plain, scored_on, tensors, trainer
from tests.own_parts import Proximal, Tightening
from tests.training.cluster.scenarios import stoppable_fit

STEPS = 3


def descend(parameters, objective):
    optimizer = torch.optim.SGD(parameters, lr=0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        objective().backward()
        optimizer.step()


def started(model, data):
    """A copy of the network that all domains start from."""
    model.build(data.spec)
    return copy.deepcopy(model.tasks.network(0))


@pytest.mark.parametrize("task_networks", ["copies", "stacked"])
def test_the_proximal_method_is_the_plain_loop(task_networks):
    model = CrossLearning(Proximal(0.7), **plain(task_networks=task_networks))
    start = started(model, data := datamodule(domains := tensors()))
    *tasks, central = networks = nn.ModuleList(copy.deepcopy(start) for _ in range(4))
    vector = nn.utils.parameters_to_vector

    def objective():
        losses = (functional.cross_entropy(f(x), y) for f, (x, y) in zip(tasks, domains.values(), strict=True))
        offsets = (vector(f.parameters()) - vector(central.parameters()) for f in tasks)
        return sum(losses) + 0.35 * sum(offset @ offset for offset in offsets)

    descend(networks.parameters(), objective)
    trainer(STEPS).fit(model, data)
    torch.testing.assert_close(flat(*map(model.network_for, [*domains, None])), flat(networks))
    assert model.history[-1] == {
        "squared_distance": pytest.approx(sum((flat(f) - flat(central)).square().sum().item() for f in tasks), rel=1e-4)
    }


def test_a_method_given_as_an_instance_is_left_alone_stored_and_resumed_with_its_state():
    method = Tightening(strength=0.25)
    for folder, stops in (("whole", [None]), ("resumed", [(1, 0), None])):
        for stop in stops:
            torch.manual_seed(0)
            stoppable_fit(CrossLearning(method, **plain()), datamodule(tensors(), batch_size=12), folder, stop)
    whole, resumed = (load(f"{folder}/checkpoints/last.ckpt") for folder in ("whole", "resumed"))
    assert_same_state(resumed.state_dict(), whole.state_dict())
    assert (method.strength, resumed.method.strength) == (0.25, 2)
    assert [epoch["strength"] for epoch in resumed.history] == [0.5, 1, 2]


@pytest.mark.parametrize("log", [lambda losses: {"worst": losses.max()}, lambda losses: None])
def test_a_method_may_log_numpys_numbers_or_nothing(log):
    class Logging(Proximal):
        def after_epoch(self, epoch):
            return log(epoch.running["loss"])

    (run := trainer()).fit(model := CrossLearning(Logging), datamodule(tensors()))
    run.save_checkpoint("model.ckpt")
    assert load("model.ckpt", method=Logging).history == model.history


def test_a_users_task_networks_are_the_plain_loop():
    model = Agnostic(**plain(task_networks="tests.own_parts.Intercepts"))
    shared = started(model, data := datamodule(domains := tensors())).trunk
    shifts = torch.zeros(3, 3, requires_grad=True)
    descend(
        [*shared.parameters(), shifts],
        lambda: sum(functional.cross_entropy(shared(x) + shifts[t], y) for t, (x, y) in enumerate(domains.values())),
    )
    (run := trainer(STEPS)).fit(model, data)
    run.save_checkpoint("model.ckpt")
    for t, (name, (x, _)) in enumerate(domains.items()):
        torch.testing.assert_close(load("model.ckpt")(x, name), shared(x) + shifts[t])


def test_a_users_task_networks_take_a_warm_start_or_say_why_they_cannot():
    options = plain(task_networks=own_parts.Intercepts)
    trainer(2).fit(model := FineTuning(**options), datamodule(tensors()))
    assert not torch.equal(*list(model.tasks.shifts)[:2])
    with pytest.raises(UsageError, match="Intercepts lacks"):
        trainer().fit(ParametricCrossLearning(**options), datamodule(tensors()))


def known_labels_only(outputs, targets):
    known = ~targets.isnan()
    return functional.binary_cross_entropy_with_logits(outputs[known], targets[known], reduction="sum") / known.numel()


def huber(delta):
    return lambda outputs, targets: functional.huber_loss(outputs[:, 0], targets, delta=delta)


def standardised():
    domains = tensors(classes=0)
    values = torch.cat([y for _, y in domains.values()])
    return {name: (x, (y - values.mean()) / values.std(correction=0)) for name, (x, y) in domains.items()}


def counts():
    return {name: (x, y.abs().round()) for name, (x, y) in tensors(classes=0).items()}


@pytest.mark.parametrize(
    ("options", "domains", "loss"),
    [
        ({}, label_sets(), known_labels_only),
        ({"loss": own_parts.absolute_error}, standardised(), lambda f, y: functional.l1_loss(f[:, 0], y)),
        ({"loss": "torch.nn.HuberLoss"}, standardised(), huber(1.0)),
        ({"loss": {"class_path": "torch.nn.HuberLoss", "init_args": {"delta": 0.2}}}, standardised(), huber(0.2)),
        ({"loss": nn.HuberLoss(delta=0.3)}, standardised(), huber(0.3)),
        (
            {"loss": {"class_path": "torch.nn.functional.cross_entropy", "init_args": {"label_smoothing": 0.2}}},
            tensors(),
            nn.CrossEntropyLoss(label_smoothing=0.2),
        ),
        ({"target": "tests.own_parts.Counts"}, counts(), lambda f, y: functional.poisson_nll_loss(f[:, 0], y)),
    ],
)
def test_a_target_or_a_loss_trains_as_the_plain_loop_does(options, domains, loss):
    data = datamodule(domains, **{"labels": ["a", "b", "c"]} if loss is known_labels_only else {})
    start = started(model := Agnostic(**plain(**options)), data)
    (run := trainer(STEPS)).fit(model, data)
    run.save_checkpoint("model.ckpt")
    loaded = load("model.ckpt", **options if isinstance(options.get("loss"), nn.Module) else {})
    for name, (x, y) in domains.items():
        network = copy.deepcopy(start)
        descend(network.parameters(), lambda network=network, x=x, y=y: loss(network(x), y))
        torch.testing.assert_close(flat(loaded.network_for(name)), flat(network))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda outputs, targets: outputs.sum(0), "a value per row"),
        ({"class_path": "torch.nn.HuberLoss", "init_args": {"width": 1}}, "'width'.*init_args"),
        ("huber", "Use an import path"),
    ],
)
def test_an_unusable_loss_is_refused(loss, message):
    with pytest.raises(UsageError, match=message):
        trainer().fit(Agnostic(loss=loss), datamodule(tensors()))


def test_a_domain_is_trained_and_scored_on_its_own_classes_alone():
    domains = tensors((30, 20))
    x, y = domains["d1"] = (domains["d1"][0], domains["d1"][1].clamp_max(1))
    model = Agnostic(**plain(target="domain_classes"))
    network = started(model, data := scored_on(domains, batch_size=100))
    descend(network.parameters(), lambda: functional.cross_entropy(network(x + 0.1)[:, :2], y))
    (run := trainer(STEPS)).fit(model, data)
    (scores,) = run.test(model, data, verbose=False)
    assert scores["test/log_loss/d1"] == pytest.approx(functional.cross_entropy(network(x)[:, :2], y).item(), rel=1e-5)
    assert scores["test/accuracy/d1"] == pytest.approx((network(x)[:, :2].argmax(1) == y).float().mean().item())
    far = 100 * torch.randn(200, 4)
    assert [set(model(far, name).argmax(1).tolist()) for name in domains] == [{0, 1, 2}, {0, 1}]


@pytest.mark.parametrize("name", ["Proximal", "MedianError", "Brier", "Deviance", "Counts", "Shifted", "Intercepts"])
def test_the_manual_shows_the_parts_that_are_tested(name):
    page = Path(__file__).parents[2] / "docs" / "extending.md"
    assert inspect.getsource(getattr(own_parts, name)) in page.read_text(encoding="utf-8")
