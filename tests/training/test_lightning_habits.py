"""A user's own optimizer and schedulers, torchmetrics, the learning rate finder and early stopping."""

import functools

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import EarlyStopping, LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from sklearn import metrics
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torchmetrics import MetricCollection, PearsonCorrCoef
from torchmetrics.classification import BinaryAUROC, MulticlassF1Score, MulticlassRecall

import cross_learning
from cross_learning import Agnostic, Consensus, CrossLearning, FineTuning, FunctionalCrossLearning, UsageError
from tests.helpers import assert_same_state, datamodule, flat, loaders, plain, tensors, trainer

DATA = loaders(tensors(), 4)  # three steps an epoch


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.seen.append(optimizer.param_groups[0]["lr"])


def rates_of(model, epochs, val=None, ckpt_path=None, callbacks=(), **options):
    run = trainer(epochs, callbacks=[rates := Rates(), *callbacks], **options)
    run.fit(model, DATA, val, ckpt_path=ckpt_path)
    return rates.seen


def with_schedule(make):
    class Mine(FunctionalCrossLearning):
        def configure_optimizers(self):
            return make(torch.optim.SGD(self.parameters(), lr=1e-3))

    return Mine


def halving(**config):
    return lambda sgd: {"optimizer": sgd, "lr_scheduler": {"scheduler": StepLR(sgd, 1, 0.5), **config}}


@pytest.mark.parametrize(
    ("make", "halvings"),
    [
        (lambda sgd: sgd, [0] * 9),
        (lambda sgd: ([sgd], [StepLR(sgd, 1, 0.5)]), [0, 0, 0, 1, 1, 1, 2, 2, 2]),
        (halving(interval="step"), range(9)),
        (halving(interval="step", frequency=2), [0, 0, 1, 1, 2, 2, 3, 3, 4]),
    ],
)
def test_a_users_schedulers_step_as_they_say_also_after_resuming(make, halvings):
    expected, saver = (
        [1e-3 / 2**n for n in halvings],
        ModelCheckpoint(".", "{step}", every_n_train_steps=4, save_top_k=-1),
    )
    assert rates_of(with_schedule(make)(), 3, callbacks=[saver]) == pytest.approx(expected)
    assert rates_of(with_schedule(make)(), 3, ckpt_path="step=4.ckpt") == pytest.approx(expected[4:])


@pytest.mark.filterwarnings("error:The lr scheduler dict")
def test_a_plateau_scheduler_watches_its_monitor():
    never_better = {"factor": 0.5, "patience": 0, "threshold": 0.9}

    def watching(monitor):
        return with_schedule(
            lambda sgd: {"optimizer": sgd, "lr_scheduler": ReduceLROnPlateau(sgd, **never_better), "monitor": monitor}
        )()

    by_option = Consensus(scheduler=functools.partial(ReduceLROnPlateau, **never_better))
    for model in (watching("val/loss"), by_option):
        assert rates_of(model, 4, DATA)[::3] == pytest.approx([1e-3, 1e-3, 5e-4, 2.5e-4])
    sparse = rates_of(watching("val/loss"), 5, DATA, check_val_every_n_epoch=2)
    assert sparse[::3] == pytest.approx([1e-3] * 4 + [5e-4])
    with pytest.raises(UsageError, match=r"'val_loss', which is not logged.*val/loss"):
        rates_of(watching("val_loss"), 2, DATA)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_cycle_as_an_option_runs_once_over_all_steps(accumulate):
    steps = 4 * {1: 3, 2: 2}[accumulate]
    scheduler, expected = OneCycleLR(sgd := torch.optim.SGD([torch.zeros(1)]), 0.1, total_steps=steps), []
    for _ in range(steps):
        expected += scheduler.get_last_lr()
        sgd.step()
        scheduler.step()
    model = FineTuning(scheduler=functools.partial(OneCycleLR, max_lr=0.1), accumulate=accumulate)
    assert rates_of(model, 4) == pytest.approx(expected)


def test_only_an_optimizer_given_by_name_gets_our_weight_decay():
    sgd = functools.partial(torch.optim.SGD, momentum=0.9)
    for options, decay in (({"optimizer": sgd}, 0), ({"optimizer": sgd, "weight_decay": 0.05}, 0.05), ({}, 0.05)):
        (run := trainer()).fit(Consensus(**options), DATA)
        assert run.optimizers[0].param_groups[0]["weight_decay"] == decay


def test_what_manual_optimization_forbids_names_our_way():
    for option, value, own in (("gradient_clip_val", 1.0, "`clip`"), ("accumulate_grad_batches", 2, "`accumulate`")):
        with pytest.raises(UsageError, match=own):
            trainer(**{option: value}).fit(Consensus(), DATA)
    with pytest.raises(UsageError, match=r"2 optimizers. Return one"):
        trainer().fit(with_schedule(lambda sgd: [sgd, sgd])(), DATA)


@pytest.mark.parametrize("data", [DATA, datamodule(tensors(classes=0), batch_size=8, val_fraction=0.2)])
def test_the_learning_rate_finder_suggests_a_rate_and_leaves_no_trace(data):
    torch.manual_seed(0)
    model, run = FunctionalCrossLearning(epsilon=1e-3), trainer(14)
    found = Tuner(run).lr_find(model, data, num_training=40, max_lr=100, early_stop_threshold=None)
    assert found.results["lr"][-1] > 1e6 * found.results["lr"][0] and model.hparams.lr == found.suggestion()
    assert min(found.results["loss"]) < 0.9 * found.results["loss"][5]
    run.fit(model, data)
    torch.manual_seed(0)
    trainer(14).fit(direct := FunctionalCrossLearning(epsilon=1e-3, lr=found.suggestion()), data)
    assert_same_state(model.state_dict(), direct.state_dict())


def test_the_learning_rate_finder_works_as_a_callback():
    model, finder = FunctionalCrossLearning(scheduler="constant"), LearningRateFinder(num_training_steps=30)
    assert rates_of(model, 10, callbacks=[finder])[0] == pytest.approx(finder.optimal_lr.suggestion())
    assert model.position == (10, 0) and len(model.history) == 10


@pytest.mark.parametrize("interval", [1.0, 0.5])
def test_early_stopping_ends_the_warm_start_and_later_the_run(interval):
    stopper, model = EarlyStopping("val/loss", min_delta=100, patience=2), FineTuning(**plain())
    trainer(100, callbacks=[stopper], val_check_interval=interval).fit(model, DATA, DATA)
    assert model.position[0] <= 6 and not torch.equal(*(flat(model.tasks.network(t)) for t in (0, 1)))


def test_a_run_says_when_sharing_everything_won():
    x, y = tensors((400,))["d0"]
    noisy = loaders({"a": (x[:8], y[:8]), "b": (x[8:16], y[8:16]), "c": (x[16:24], y[16:24])}, 8)
    swapped = {"a": (x, y), "b": (x, 2 - y), "c": (x, y)}
    for train, val, won in ((noisy, dict.fromkeys("abc", (x, y)), True), (loaders(swapped, 400), swapped, False)):
        trainer(20).fit(model := FineTuning(**plain(lr=2, metric="log_loss_mean")), train, loaders(val, 400))
        assert any("Sharing everything won" in remark for remark in model.remarks()) == won


@pytest.mark.parametrize("ours", [False, True])
def test_torchmetrics_objects_are_scored_by_domain_and_select(ours):
    domains, mine = tensors((40, 30)), MulticlassF1Score(3)
    model = FunctionalCrossLearning(lr=0.02, metric=MetricCollection({"f1": mine, "recall": MulticlassRecall(3)}))
    data = (datamodule(domains, val_fraction=0.2),) if ours else (loaders(domains, 8),) * 2
    saver = ModelCheckpoint(".", monitor="val/f1_mean", mode="max")
    trainer(3, callbacks=[saver]).fit(model, *data)
    other = tensors((25, 15), seed=1)
    scores = trainer().test(model, loaders(other, 4), verbose=False)[0]
    pairs = [torch.stack([y, model(x, name).argmax(1)]) for name, (x, y) in other.items()]
    each = [metrics.f1_score(*pair, average="macro") for pair in pairs]
    assert [scores[f"test/f1{tag}"] for tag in ("/d0", "/d1", "_mean")] == pytest.approx([*each, np.mean(each)])
    assert scores["test/recall"] == pytest.approx(metrics.recall_score(*torch.cat(pairs, 1), average="macro"))
    assert model.metric == "f1_mean" and mine.update_count == 0
    with pytest.warns(UserWarning, match="could not store its `metric`"):
        assert cross_learning.load(saver.best_model_path).metric == "accuracy_mean"


def test_torchmetrics_get_probabilities_for_labels_and_plain_values_for_numbers():
    x, y = tensors((30,), classes=0)["d0"]
    for metric, targets, oracle in (
        ("torchmetrics.PearsonCorrCoef_worst", y, lambda a, b: np.corrcoef(a, b)[0, 1]),
        (PearsonCorrCoef(), y, lambda a, b: np.corrcoef(a, b)[0, 1]),
        (BinaryAUROC(), (y > 0).float(), metrics.roc_auc_score),
    ):
        data = loaders({"a": (x, targets)}, 4)
        (run := trainer()).fit(model := Agnostic(network=nn.Linear(4, 1), metric=metric), data, data)
        expected = oracle(targets, model(x, "a").detach()[:, 0])
        assert run.callback_metrics[f"val/{model.chosen_metrics[-1].name}/a"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("metric", "message"), [(MulticlassF1Score(5), "does not suit"), (MulticlassF1Score(3, average=None), "several")]
)
def test_a_metric_that_cannot_serve_is_refused_before_the_first_step(metric, message):
    with pytest.raises(UsageError, match=message):
        (run := trainer(num_sanity_val_steps=2)).fit(Consensus(metric=metric), DATA, DATA)
    assert run.global_step == 0


def test_the_multipliers_are_there_however_the_method_is_named():
    trainer(2).fit(model := CrossLearning("functional", epsilon=1e-6), DATA)
    assert model.multipliers.tolist() == [model.history[-1][f"multiplier/d{t}"] for t in range(3)]


def test_under_auto_an_option_has_its_effect_or_is_refused():
    def weights(**options):
        torch.manual_seed(0)
        domains = {name: (x, y + torch.randn_like(y) ** 3) for name, (x, y) in tensors((90, 20, 20), 0).items()}
        trainer(3).fit(model := FunctionalCrossLearning("auto", **options), datamodule(domains, val_fraction=0.3))
        return model(torch.eye(4), "d0")

    usual = weights(lr=0.03)
    assert not torch.equal(usual, weights()) and not torch.equal(usual, weights(lr=0.03, metric="mae_worst"))
    assert not torch.equal(usual, weights(lr=0.03, weighting="domain"))


def test_start_from_refuses_to_forget_most_of_a_domains_samples():
    (run := trainer()).fit(FunctionalCrossLearning(), datamodule(tensors((40, 40))))
    run.save_checkpoint("first.ckpt")
    with pytest.raises(UsageError, match=r"'d0' from 40 samples.*these 5 alone"):
        trainer().fit(FunctionalCrossLearning(start_from="first.ckpt"), datamodule(tensors((5, 40), seed=1)))


class Habitual(FunctionalCrossLearning):
    def __init__(self, hidden=5, **options):
        super().__init__(network=nn.Sequential(nn.Linear(4, hidden), nn.Linear(hidden, 3)), clip=None, **options)
        self.calls = []

    def setup(self, stage):
        self.calls.append("setup")

    def on_train_start(self):
        super().on_train_start()
        self.calls.append("start")

    def on_validation_epoch_end(self):
        self.calls.append(round(float(self.trainer.callback_metrics["val/loss"])))

    def configure_optimizers(self):
        cycle = OneCycleLR(adam := torch.optim.Adam(self.parameters()), 0.01, self.trainer.estimated_stepping_batches)
        return [adam], [{"scheduler": cycle, "interval": "step"}]


def test_a_subclass_may_build_its_network_skip_super_and_count_its_steps():
    model, saver = Habitual(7, epsilon=0.1, accumulate=3), ModelCheckpoint(".")
    rates = rates_of(model, 4, DATA, callbacks=[saver])
    assert model.calls == ["setup", "start", 1, 1, 1, 1] and len(rates) == 4 and rates[-1] < 1e-6
    for load in (Habitual.load_from_checkpoint, cross_learning.load):
        assert_same_state((loaded := load(saver.best_model_path)).state_dict(), model.state_dict())
        assert loaded.hparams.epsilon == 0.1


class Data(LightningDataModule):
    def train_dataloader(self):
        return DATA


def test_lightnings_own_command_writes_checkpoints_that_load(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    args = "fit --model.epsilon 0.1 --model.classes 3 --trainer.max_epochs 2 --trainer.logger false"
    command = LightningCLI(FunctionalCrossLearning, Data, args=args.split(), save_config_callback=None)
    loaded = cross_learning.load(command.trainer.checkpoint_callback.best_model_path)
    assert_same_state(loaded.state_dict(), command.model.state_dict())


def test_a_run_that_is_cut_short_within_the_warm_start_warns():
    with pytest.warns(UserWarning, match="stopped within the warm start"):
        trainer(100, max_steps=6).fit(FunctionalCrossLearning(), DATA)
