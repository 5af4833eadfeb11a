"""Masks, heat maps and sequences, against plain torch loops, scikit-learn and torchmetrics."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torchmetrics.classification import BinaryF1Score, MulticlassJaccardIndex
from torchmetrics.regression import MeanSquaredError
from torchmetrics.segmentation import DiceScore

import cross_learning
from cross_learning import Agnostic, CrossLearning, FunctionalCrossLearning, UsageError
from tests.helpers import ALGORITHM_1, loaders, masks, plain, segmenter, trainer
from tests.training.plain_loop import algorithm_1, assert_same_training, centred_square

DUAL = {"epsilon": 1e-4, "dual_lr": 5.0, **ALGORITHM_1}


def fitted(network, data, epochs=4, **options):
    trainer(epochs).fit(model := FunctionalCrossLearning(**plain(network=network, **DUAL | options)), data)
    return model


@pytest.mark.parametrize(
    "options", [{"ignore_index": 255}, {"loss": nn.CrossEntropyLoss(ignore_index=255)}], ids=["option", "loss"]
)
@pytest.mark.parametrize("sides", [(6, 6, 6), (6, 4, 6)])
def test_masks_with_ignored_pixels_train_as_the_plain_loop(options, sides):
    network, data = segmenter(3), loaders(masks(sides), (2, 3, 4))
    loss = nn.CrossEntropyLoss(ignore_index=255)
    expected = algorithm_1(network, data, loss, lambda a, b, y: centred_square(a, b)[y != 255])
    assert_same_training(fitted(network, data, **options), expected)


def test_a_users_distance_gets_a_row_for_each_element():
    network, data = segmenter(3), loaders(masks(), 3)
    loss = nn.CrossEntropyLoss(ignore_index=255)
    expected = algorithm_1(network, data, loss, lambda a, b, y: (a - b).square().sum(1)[y != 255] / 9)
    model = fitted(network, data, loss=loss, distance=lambda a, b: (a - b).square().sum(dim=1) / 9)
    assert_same_training(model, expected)


def test_a_weighted_loss_keeps_torchs_own_mean():
    network, data = segmenter(3), loaders(masks(), 3)
    loss = nn.CrossEntropyLoss(torch.tensor([0.2, 1, 3]), ignore_index=255)
    expected = algorithm_1(network, data, loss, lambda a, b, y: centred_square(a, b)[y != 255])
    assert_same_training(fitted(network, data, loss=loss), expected)


def soft_dice(outputs, targets):
    probabilities, targets = outputs.sigmoid().view(-1), targets.view(-1)
    return 1 - 2 * (probabilities * targets).sum() / (probabilities.sum() + targets.sum())


def binary(shaped=lambda mask: mask[:, None].float()):
    return {name: (x, shaped(y == 1)) for name, (x, y) in masks().items()}


def heat_maps():
    return {name: (x, x[:, :2].abs() * (t + 1) / 4) for t, (name, (x, _)) in enumerate(masks((6, 4, 5)).items())}


def bce(outputs, targets):
    return functional.binary_cross_entropy_with_logits(outputs, targets.view_as(outputs).float())


@pytest.mark.parametrize(
    ("channels", "domains", "option", "loss"),
    [
        (1, binary(), None, bce),
        (1, binary(lambda mask: mask), nn.BCEWithLogitsLoss(), bce),
        (1, binary(lambda mask: mask * 0.8 + 0.1), nn.BCEWithLogitsLoss(), bce),
        (1, binary(lambda mask: mask.byte()), soft_dice, soft_dice),
        (2, binary(lambda mask: torch.stack([mask, mask.mT], 1).long()), None, bce),
        (2, heat_maps(), None, functional.mse_loss),
        (2, heat_maps(), "torch.nn.L1Loss", functional.l1_loss),
    ],
)
def test_binary_masks_and_heat_maps_train_as_the_plain_loop(channels, domains, option, loss):
    network, data = segmenter(channels), loaders(domains, (2, 3, 4))
    expected = algorithm_1(network, data, loss, lambda a, b, y: (a - b).square())
    assert_same_training(model := fitted(network, data, loss=option), expected)
    assert model.metric == ("dice_mean" if loss in (bce, soft_dice) else "rmse_mean")


def sequences(lengths):
    """Each token's tag follows from it. A batch is padded to its longest."""

    def pad(items):
        columns = zip(zip(*items, strict=True), (0, -100), strict=True)
        return [nn.utils.rnn.pad_sequence(own, batch_first=True, padding_value=value) for own, value in columns]

    tokens = {name: [torch.randint(1, 9, (length,)) for length in lengths] for name in "ab"}
    items = {name: [(x, (x + t) % 4) for x in own] for t, (name, own) in enumerate(tokens.items())}
    return {name: torch.utils.data.DataLoader(own, 2, collate_fn=pad) for name, own in items.items()}


@pytest.mark.parametrize("lengths", [(4, 2, 7, 3, 5), (4, 4)], ids=["varying", "as long as there are classes"])
def test_sequences_train_as_the_plain_loop(lengths):
    network, data = nn.Sequential(nn.Embedding(9, 5), nn.Linear(5, 4)), sequences(lengths)

    def loss(outputs, targets):
        return functional.cross_entropy(outputs.mT, targets)

    expected = algorithm_1(network, data, loss, lambda a, b, y: centred_square(a, b, axis=2)[y >= 0])
    assert_same_training(model := fitted(network, data), expected)
    right = torch.cat([(model(x, "b").argmax(2) == y)[y >= 0] for x, y in data["b"]])
    assert trainer().test(model, data, verbose=False)[0]["test/accuracy/b"] == pytest.approx(
        right.float().mean().item()
    )


def test_dice_and_iou_of_classes_agree_with_scikit_learn_and_torchmetrics():
    dice = DiceScore(3, average="macro", aggregation_level="global")
    domains, theirs = masks((6, 4, 5)), [MulticlassJaccardIndex(3), dice]
    model = fitted(segmenter(3), data := loaders(domains, 3), ignore_index=255, metric=["dice_mean", *theirs])
    scores, known = trainer().test(model, data, verbose=False)[0], []
    for name, (x, y) in domains.items():
        known.append(pair := torch.stack([y, model(x, name).argmax(1)])[:, y != 255])
        dice, iou = metrics.f1_score(*pair, average="macro"), metrics.jaccard_score(*pair, average="macro")
        for tag, value in {"dice": dice, "dice_score": dice, "iou": iou, "multiclass_jaccard_index": iou}.items():
            assert scores[f"test/{tag}/{name}"] == pytest.approx(value, rel=1e-5), tag
        assert scores[f"test/accuracy/{name}"] == pytest.approx(metrics.accuracy_score(*pair))
        loss = functional.cross_entropy(model(x, name), y, ignore_index=255)
        assert scores[f"test/loss/{name}"] == pytest.approx(loss.item(), rel=1e-5)
    assert scores["test/dice"] == pytest.approx(metrics.f1_score(*torch.cat(known, 1), average="macro"))


@pytest.mark.parametrize("channels", [1, 2])
def test_the_dice_of_a_binary_mask_is_that_of_its_foreground(channels):
    domains = {name: (x, (y == 1).long().masked_fill(y == 255, 255)) for name, (x, y) in masks().items()}
    model = fitted(
        segmenter(channels), data := loaders(domains, 3), ignore_index=255, metric=BinaryF1Score(), lr=2, epsilon=10
    )
    scores, (x, y) = trainer().test(model, data, verbose=False)[0], domains["d1"]
    predicted = model(x, "d1").argmax(1) if channels == 2 else model(x, "d1")[:, 0] > 0
    expected = metrics.f1_score(y[y != 255], predicted[y != 255])
    assert [scores["test/dice/d1"], scores["test/binary_f1_score/d1"]] == pytest.approx([expected] * 2) and expected > 0


def test_unknown_values_of_a_heat_map_count_in_no_score():
    domains = {name: (x, y.masked_fill(x[:, 1:] > 1, torch.nan)) for name, (x, y) in heat_maps().items()}
    model = fitted(segmenter(2), data := loaders(domains, 3), metric=MeanSquaredError())
    scores, (x, y) = trainer().test(model, data, verbose=False)[0], domains["d2"]
    errors = model(x, "d2") - y
    found = [scores[f"test/{name}/d2"] for name in ("mae", "mean_squared_error", "loss")] + [
        scores["test/rmse/d2"] ** 2
    ]
    assert found == pytest.approx([errors.abs().nanmean().item(), *[errors.square().nanmean().item()] * 3], rel=1e-5)


class Resizing(nn.Module):
    """Its head is declared first, and a resizing follows it."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Conv2d(6, 3, 3, padding=1), nn.Sequential(nn.Conv2d(3, 6, 1), nn.BatchNorm2d(6))

    def forward(self, x):
        return {"out": functional.interpolate(self.head(self.body(x).relu()), x.shape[2:])}


@pytest.mark.parametrize(
    ("method", "network", "options"),
    [
        *((name, segmenter(3), {}) for name in ("consensus", "agnostic", "fine_tuning", "shared_trunk")),
        ("parametric", Resizing(), {}),
        ("functional", lambda shape, outputs: segmenter(outputs), {"task_networks": "adapters"}),
        ("functional", Resizing(), {"task_networks": "adapters"}),
        ("functional", Resizing(), {"task_networks": {"class_path": "adapters", "init_args": {"layers": "all"}}}),
    ],
)
def test_every_method_learns_masks_and_serves_them_row_by_row(method, network, options):
    model, domains = CrossLearning(method, network=network, ignore_index=255, lr=0.05, **options), masks((6, 4, 6))
    (run := trainer(10)).fit(model, data := loaders(domains, 3), data)
    assert run.callback_metrics["val/dice_worst"] > 0.55
    run.save_checkpoint("model.ckpt")
    loaded, x = cross_learning.load("model.ckpt", network=network), domains["d0"][0][:2]
    expected = torch.cat([model.eval()(x[:1], "d2"), model(x[1:], "d0")])
    torch.testing.assert_close(loaded(x, ["d2", "d0"]), expected, atol=1e-4, rtol=1e-4)
    assert method == "consensus" or not torch.allclose(model(x, "d2"), model(x, "d0"))


@pytest.mark.parametrize(
    ("network", "domains", "message"),
    [
        (segmenter(3), masks(), "A target is 255.*`ignore_index`"),
        (nn.Conv2d(3, 3, 3), masks(), r"outputs of shape \[3, 4, 4\].*targets of shape \[6, 6\]"),
        (segmenter(1).append(nn.Sigmoid()), binary(), "ends in a sigmoid"),
        (segmenter(1), binary(lambda mask: mask * 0.0), "all 0.*`target`"),
        (segmenter(1), binary(lambda mask: mask.byte() * 255), "do not fit"),
        (segmenter(1), binary() | {"odd": (torch.zeros(2, 3, 4, 6), torch.zeros(2, 1, 6, 4))}, "'odd'.*Resize"),
    ],
)
def test_masks_that_do_not_fit_are_refused(network, domains, message):
    with pytest.raises(UsageError, match=message):
        trainer().fit(Agnostic(network=network), loaders(domains, 3))
