"""`epsilon` auto on networks other than the table's."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import VisionTransformer

import cross_learning
from cross_learning import Consensus, FunctionalCrossLearning, UsageError
from cross_learning.core.methods.auto import any_network
from cross_learning.core.sites.head import SiteHead
from cross_learning.core.sites.layer import without_sums
from cross_learning.core.task_networks.gains import Gains
from cross_learning.training import new_domains
from examples.segmentation import UNet, discs

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
SIGNS = {"a": 1, "b": 1, "c": 1, "d": -1}


def network():
    return nn.Sequential(nn.Linear(6, 24), nn.LayerNorm(24), nn.ReLU(), nn.Linear(24, 2))


def rows(sign, count, noise=0.0):
    x = torch.randn(count, 6)
    return x, (sign * x[:, 0] + noise * torch.randn(count) > 0).long()


def loaders(signs, count, noise=0.0, batch=16):
    return {name: DataLoader(TensorDataset(*rows(sign, count, noise)), batch) for name, sign in signs.items()}


def fit(model, train, val=None, epochs=10, **options):
    trainer = Trainer(max_epochs=epochs, num_sanity_val_steps=0, check_val_every_n_epoch=epochs, **QUIET | options)
    trainer.fit(model, train, val)
    return model.eval()


def auto(**options):
    return FunctionalCrossLearning(**{"epsilon": "auto", "network": network(), "lr": 0.01} | options)


def accuracy(model, name, sign):
    x, y = rows(sign, 500)
    return (model(x, name).argmax(1) == y).float().mean().item()


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    torch.manual_seed(0)
    model = fit(auto(), loaders(SIGNS, 64), loaders(SIGNS, 32))
    model.trainer.save_checkpoint(path := tmp_path_factory.mktemp("auto") / "last.ckpt")
    return path


@pytest.fixture
def trained(stored):
    return cross_learning.load(stored, network=network()).eval()


def test_a_domain_with_opposite_labels_departs_and_the_centre_follows_the_rest(trained):
    assert min(accuracy(trained, name, sign) for name, sign in SIGNS.items()) > 0.85
    assert accuracy(trained, None, 1) > 0.8
    assert accuracy(fit(Consensus(network=network(), lr=0.01), loaders(SIGNS, 64)), "d", -1) < 0.4


def test_domains_that_differ_by_noise_alone_are_drawn_in(trained):
    alike = dict.fromkeys("abcd", 1)
    model = fit(auto(), loaders(alike, 32, noise=1.0), loaders(alike, 200, noise=1.0, batch=200), epochs=24)
    distances = [epoch["distance/a"] for epoch in model.history if "distance/a" in epoch]
    assert np.median(model.multipliers) > 1 > 10 * trained.multipliers[3]
    assert distances[-1] < max(distances) / 5
    assert model.history[-1]["multiplier/a"] == model.multipliers[0]


def test_the_dual_step_is_algorithm_ones_for_the_epsilon_that_it_logs():
    model = fit(auto(), loaders(SIGNS, 32, noise=2.0), loaders(SIGNS, 64, noise=2.0), epochs=9)
    for before, after in zip(model.history[::2], model.history[1::2], strict=False):
        excess = np.sqrt(after["distance/a"] / after["epsilon/a"])
        assert after["multiplier/a"] == pytest.approx(max((before["multiplier/a"] + 0.05) * excess - 0.05, 0), 1e-5)
    assert model.multipliers[0] > 0


def test_the_objective_against_merged_networks(trained):
    trained.tasks.multipliers.copy_(torch.tensor([0.0, 0.5, 1.0, 2.0]))
    trained.method.start()
    trained.position, (x, y) = (0, 0), rows(1, 20)
    domains, weights = torch.arange(4).repeat_interleave(5), torch.full((20,), 1 / 5)
    step = cross_learning.core.step.Step(trained, x, y, domains, [5] * 4, weights, weights, index=2)
    expected = 0
    for t, name in enumerate(SIGNS):
        own, labels = trained.bare_network(name)(x[domains == t]), y[domains == t]
        central = trained.central(x[domains == t])[paired := 2 - t]
        distance = (own[paired] - central).var(correction=0)
        expected += functional.cross_entropy(own, labels) + functional.cross_entropy(central, labels[paired]) / 5
        expected += trained.multipliers[t] * distance
    assert trained.method.objective(step).item() == pytest.approx(expected.item() / 4, rel=1e-4)


def test_the_site_head_is_each_domains_ridge_regression_however_its_rows_arrive():
    hidden, targets, domains = torch.randn(60, 5), torch.randn(60, 3) / 4, torch.arange(60) % 2
    head = SiteHead(5, 3, 2)
    head.start_from(sketched := hidden @ head.sketch())
    for part in torch.arange(60).split(25):
        head.take(sketched[part], targets[part], domains[part], torch.ones(len(part)))
    phi = (hidden - hidden.mean(0)) / hidden.var(0, correction=0).sum().sqrt()
    kernel, own = 0.2 + 2 * phi @ phi.T, domains == 1
    expected = kernel[own][:, own] @ torch.linalg.solve(kernel[own][:, own] + torch.eye(30), targets[own])
    torch.testing.assert_close(head.opinion(hidden, domains)[own], expected, atol=1e-5, rtol=1e-4)


def test_one_pass_a_merged_network_and_the_centre_agree(trained):
    x, names = torch.randn(5, 6), [*SIGNS, None]
    merged = torch.stack([trained.network_for(name)(x)[i] for i, name in enumerate(names)])
    torch.testing.assert_close(trained(x, names), merged, atol=1e-4, rtol=1e-4)
    assert trained.tasks.site_head.layer.counts.tolist() == [0, 64, 64, 64, 64]


def test_adapt_adds_a_domain_and_updates_a_known_one_and_leaves_the_rest(trained):
    x = torch.randn(50, 6)
    before = {name: trained(x, name) for name in (*SIGNS, None)}
    assert trained.adapt(loaders({"e": -1}, 32) | loaders({"a": -1}, 256)) == ["e"]
    assert accuracy(trained, "e", -1) > 0.8
    leaning = [((own[:, 1] - own[:, 0]) * x[:, 0].sign()).mean() for own in (before["a"], trained(x, "a"))]
    assert leaning[1] < leaning[0] - 0.5
    for name in ("b", "c", "d", None):
        torch.testing.assert_close(trained(x, name), before[name], atol=1e-6, rtol=0)
    assert dict(zip(trained.spec.domains, trained.spec.counts, strict=True))["a"] == 64 + 256


def test_a_stripped_model_takes_no_rows_for_a_known_domain(trained):
    trained.load_state_dict(without_sums(trained.state_dict()))
    with pytest.raises(UsageError, match="stripped"):
        trained.adapt(loaders({"a": 1}, 8))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    train, val = loaders(SIGNS, 32, noise=2.0), loaders(SIGNS, 32, noise=2.0)
    models = [(torch.manual_seed(1), auto())[1] for _ in range(3)]
    fit(models[0], train, val, epochs=7)
    fit(models[1], train, val, epochs=7, max_steps=8).trainer.save_checkpoint(path := tmp_path / "half.ckpt")
    Trainer(max_epochs=7, **QUIET).fit(models[2], train, val, ckpt_path=path)
    assert models[0].multipliers.any()
    torch.testing.assert_close(models[2].state_dict(), models[0].state_dict())


def test_numbers_with_a_level_for_each_domain():
    def some(count):
        xs = {level: torch.randn(count, 6) for level in (-2, 0, 2)}
        return {str(level): DataLoader(TensorDataset(x, x[:, :1] + level), 16) for level, x in xs.items()}

    model, x = (
        fit(auto(network=nn.Sequential(*network()[:3], nn.Linear(24, 1))), some(64), some(16)),
        torch.randn(99, 6),
    )
    for level in (-2, 0, 2):
        assert (
            model(x, str(level)) - x[:, :1] - level
        ).square().mean() < 0.25  # the levels alone have a variance of 2.7


def test_masks_of_several_sizes_are_as_wide_as_their_labs_draw_them():
    def some(count):
        return {"tight": DataLoader(discs(count, -2.0, 16), 4), "wide": DataLoader(discs(count, 1.0, 20), 4)}

    model, (images, masks) = fit(auto(network=UNet(width=8), lr=0.02), some(24), some(4), 8), discs(8, 1.0, 20).tensors
    tight, wide = (model(images, name).argmax(1).sum() / masks.sum() for name in ("tight", "wide"))
    assert tight < 0.6 and 0.8 < wide < 1.2


def test_a_loss_of_ones_own_on_probabilities():
    def loss(probabilities, labels):
        return functional.binary_cross_entropy(probabilities[:, 1], labels.float(), reduction="none")

    model = fit(
        auto(network=nn.Sequential(*network(), nn.Softmax(1)), loss=loss), loaders(SIGNS, 64), loaders(SIGNS, 16)
    )
    assert accuracy(model, "d", -1) > 0.85


class Fused(nn.Module):
    """It uses a layer's weights without calling the layer, and its head has no bias."""

    def __init__(self):
        super().__init__()
        self.inner, self.head = nn.Linear(6, 16), nn.Linear(16, 2, bias=False)

    def forward(self, x):
        return self.head(functional.linear(x, self.inner.weight, self.inner.bias).tanh())


def test_a_network_that_cannot_be_adapted_inside_gets_the_head():
    model = fit(auto(network=Fused()), loaders(SIGNS, 64), loaders(SIGNS, 32))
    assert model.remarks() == ["No layer inside this network can be adapted, so the domains differ only in its head."]
    assert accuracy(model, "d", -1) > 0.85


def test_without_normalisation_the_gains_are_on_the_layers_channels():
    plain = nn.Sequential(nn.Conv1d(1, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(9, 4), nn.ReLU(), nn.Linear(4, 2))
    tasks = Gains(plain, 5, torch.randn(2, 1, 4))
    assert {name: u.per_domain.shape[1:] for name, u in zip(tasks.layer_names, tasks.updates, strict=True)} == {
        "0": (5, 2, 3),
        "3": (5, 2, 4),
    }


def test_without_validation_it_says_that_nothing_holds_the_domains():
    model = fit(auto(), loaders(SIGNS, 16), epochs=3)
    assert "Without validation samples" in model.remarks()[0] and not model.multipliers.any()


def test_a_domain_without_rows_in_the_head_is_served_by_the_centre_exactly(trained):
    trained.tasks.site_head.keep(scale=torch.tensor(0.5))
    new_domains.add_domains(trained, loaders({"e": 1}, 8))
    x = torch.randn(4, 6)
    for domain in ("e", ["e"] * 4):
        torch.testing.assert_close(trained(x, domain), trained(x, None))


def test_a_vision_transformer_gets_gains_on_its_norms_and_learns_opposite_labels():
    def some(count):
        images = {name: torch.randn(count, 3, 1, 1) + torch.randn(count, 3, 8, 8) / 4 for name in "abd"}
        labels = {name: (SIGNS[name] * x[:, 0].mean((1, 2)) > 0).long() for name, x in images.items()}
        return {name: DataLoader(TensorDataset(images[name], labels[name]), 16) for name in images}

    vit = VisionTransformer(8, 4, num_layers=1, num_heads=2, hidden_dim=16, mlp_dim=16, num_classes=2)
    model = fit(auto(network=vit), some(64), some(16))
    assert [name.rpartition(".")[2] for name in model.tasks.layer_names] == ["ln_1", "ln_2", "ln"]
    assert model.trainer.test(model, some(200), verbose=False)[0]["test/accuracy_worst"] > 0.85


def test_many_tiny_domains_that_agree_do_as_well_as_one_pooled_network():
    alike = dict.fromkeys(map(str, range(30)), 1)
    train, val, test = (loaders(alike, count, noise=0.7, batch=200) for count in (6, 2, 200))
    models = [fit(model, train, val, 20) for model in (auto(), Consensus(network=network(), lr=0.01))]
    ours, pooled = (model.trainer.test(model, test, verbose=False)[0]["test/accuracy_mean"] for model in models)
    assert ours > pooled - 0.03 and pooled > 0.7


def test_losses_that_flatten_as_a_domain_departs_are_no_reason_to_let_it_go():
    losses = torch.tensor([0.93, 0.99, 1.0]).expand(400, 1, -1)
    assert any_network._best_factors(losses, np.zeros(400, int), 1) < 0.6


def test_noise_that_is_learnt_and_taken_back_is_no_collapse():
    noise = dict.fromkeys(map(str, range(20)), 0)
    model = fit(auto(network=nn.Linear(6, 2)), loaders(noise, 16, noise=1.0), loaders(noise, 8, noise=1.0), 60)
    assert not any("guessing" in remark for remark in model.remarks()) and model.multipliers.all()


@pytest.mark.parametrize("options", [{"max_steps": 10}, {"callbacks": [EarlyStopping("val/loss", 9, 1)]}])
def test_a_run_that_stops_early_still_gets_its_site_layer(options):
    last = ModelCheckpoint(save_last=True, save_top_k=0)
    options |= {"callbacks": [*options.get("callbacks", ()), last], "enable_checkpointing": True}
    (run := Trainer(max_epochs=50, **QUIET | options)).fit(model := auto(), loaders(SIGNS, 64), loaders(SIGNS, 16))
    assert run.current_epoch < 4
    for own in (model, cross_learning.load(last.last_model_path, network=network())):
        assert own.tasks.site_head.layer.counts.tolist() == [0, 64, 64, 64, 64]


class Around(nn.Module):
    """A body and a head, which `how` runs."""

    def __init__(self, how, head=lambda layer: layer):
        super().__init__()
        self.how, self.body, self.head, self.aside = how, network()[:3], head(nn.Linear(24, 2)), nn.Linear(24, 5)

    def forward(self, x):
        return self.how(self, x)


@pytest.mark.parametrize(
    ("own", "options"),
    [
        (Around(lambda net, x: [net.head(net.body(sign * x)) for sign in (-1, 1)][1]), {}),
        (Around(lambda net, x: {"logits": net.head(z := net.body(x)), "other": net.aside(z)}), {}),
        (Around(lambda net, x: net.head(net.body(x)), parametrizations.weight_norm), {}),
        (Around(lambda net, x: net.head(net.body(x)).view(-1, 2)), {"loss": nn.CrossEntropyLoss()}),
    ],
)
def test_heads_that_run_twice_or_first_or_are_normalised_or_reshaped_get_the_site_layer(own, options):
    model, x = fit(auto(network=own, **options), loaders(SIGNS, 64), loaders(SIGNS, 32)), torch.randn(6, 6)
    assert model.tasks.site_head.layer.counts.sum() == 256 and accuracy(model, "d", -1) > 0.85
    torch.testing.assert_close(model(x, "d"), model(x, ["d"] * 6), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda net, x: net.head(checkpoint(net.body, x, use_reentrant=False)), "gradient checkpointing off"),
        (lambda net, x: net.head(input=net.body(x)), "called on one tensor"),
    ],
)
def test_networks_that_it_cannot_serve_are_told_why(how, message):
    with pytest.raises(UsageError, match=message):
        fit(auto(network=Around(how)), loaders(SIGNS, 16))


def test_the_site_layer_is_solved_in_half_precision_too():
    model = fit(auto(), loaders(SIGNS, 64), loaders(SIGNS, 32), precision="bf16-true")
    assert model.tasks.site_head.layer.effects.any() and accuracy(model, "d", -1) > 0.8
