"""Built-in metrics and a user's own, against scikit-learn."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback
from scipy.special import expit, softmax
from sklearn import metrics

from cross_learning import Agnostic, FunctionalCrossLearning, Metric, RunCheckpoints, UsageError, load
from tests.helpers import label_sets, plain, scored_on, tensors, trainer
from tests.own_parts import MedianError

SIZES = (30, 20, 16)
LABELS = {"labels": ["a", "b", "c"]}


def ranking(score):
    """A mean over the classes or labels that have both answers. Of two classes, the second."""

    def oracle(y, logits):
        truth, p = (y, expit(logits)) if y.ndim == 2 else (np.eye(logits.shape[1])[y], softmax(logits, 1))
        pairs = [(t[~np.isnan(t)], q[~np.isnan(t)]) for t, q in zip(truth.T, p.T, strict=True)]
        scores = [score(*pair) for pair in (pairs[1:] if len(pairs) == 2 else pairs) if len(set(pair[0])) == 2]
        return np.mean(scores) if scores else np.nan

    return oracle


def log_loss(y, logits):
    if y.ndim == 2:
        return metrics.log_loss(y[~np.isnan(y)], expit(logits)[~np.isnan(y)])
    return metrics.log_loss(y, softmax(logits, 1), labels=range(logits.shape[1]))


ORACLES = {
    "auroc": (ranking(metrics.roc_auc_score), min),
    "average_precision": (ranking(metrics.average_precision_score), min),
    "log_loss": (log_loss, max),
    "r2": (metrics.r2_score, min),
    "median_error": (metrics.median_absolute_error, max),
    "brier": (lambda y, logits: np.square(softmax(logits, 1) - np.eye(3)[y]).sum(1).mean(), max),
}


def with_one_class(classes):
    domains = tensors(SIZES, classes)
    domains["d2"][1].fill_(1)
    return domains


def two_outputs():
    return {name: (x, torch.stack([50 + 9 * y, x[:, 0]], 1)) for name, (x, y) in tensors(SIZES, 0).items()}


@pytest.mark.parametrize(
    ("domains", "options", "metric", "names"),
    [
        (tensors(SIZES, 2), {}, None, ["auroc", "average_precision", "log_loss"]),
        (with_one_class(2), {}, "auroc_worst", ["auroc", "average_precision", "log_loss"]),
        (with_one_class(3), {}, "auroc", ["auroc", "log_loss"]),
        (tensors(SIZES, 3), {}, "average_precision_mean", ["average_precision"]),
        (label_sets(), LABELS, None, ["auroc", "average_precision", "log_loss"]),
        (tensors(SIZES, 0), {}, None, ["r2"]),
        (two_outputs(), {}, "r2", ["r2"]),
        (tensors(SIZES, 0), {}, "tests.own_parts.MedianError_worst", ["median_error"]),
        (tensors(SIZES, 0), {}, MedianError(), ["median_error"]),
        (tensors(SIZES, 3), {}, "tests.own_parts.Brier", ["brier"]),
    ],
)
def test_each_domain_all_samples_the_mean_and_the_worst(domains, options, metric, names):
    model, data, run = FunctionalCrossLearning(**plain(metric=metric)), scored_on(domains, **options), trainer(2)
    run.fit(model, data)
    assert f"val/{model.metric}" in run.callback_metrics
    (found,) = run.test(model, data, verbose=False)
    for prefix in ("test/", "test/central/"):
        with torch.no_grad():
            outputs = {d: model(x, None if "central" in prefix else d).double() for d, (x, _) in domains.items()}
        for name in names:
            oracle, worst = ORACLES[name]
            each = {f"{name}/{d}": oracle(y.numpy(), outputs[d].numpy()) for d, (_, y) in domains.items()}
            each = {tag: value for tag, value in each.items() if not np.isnan(value)}
            overall = oracle(torch.cat([y for _, y in domains.values()]).numpy(), np.vstack(list(outputs.values())))
            expected = each | {name: overall}
            expected |= {f"{name}_mean": np.mean(list(each.values())), f"{name}_worst": worst(each.values())}
            own = {tag.removeprefix(prefix): value for tag, value in found.items() if tag.startswith(prefix + name)}
            assert own == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("metric", "classes", "best"),
    [
        ("auroc", 2, np.argmax),
        ("average_precision_worst", 3, np.argmax),
        ("log_loss_mean", 3, np.argmin),
        ("r2_mean", 0, np.argmax),
        ("tests.own_parts.MedianError", 0, np.argmin),
    ],
)
def test_the_best_checkpoint_follows_the_metrics_direction(metric, classes, best):
    scores = []

    class Record(Callback):
        def on_train_epoch_end(self, trainer, module):
            scores.append(float(trainer.callback_metrics[f"val/{module.metric}"]))

    run = trainer(3, callbacks=[Record(), RunCheckpoints(run_dir=".")])
    run.fit(Agnostic(**plain(metric=metric, lr=0.03)), scored_on(tensors(SIZES, classes)))
    assert len(set(scores)) > 1
    assert load("checkpoints/best.ckpt").position == (best(scores) + 1, 0)


@pytest.mark.parametrize(("metric", "message"), [("auroc", "rmse, mae, r2"), (Metric, "higher_is_better")])
def test_a_metric_that_cannot_select_is_refused(metric, message):
    with pytest.raises(UsageError, match=message):
        Agnostic(metric=metric).build(scored_on(tensors(classes=0)).spec)
