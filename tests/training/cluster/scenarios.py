"""Run on every rank by test_ranks.py. All scenarios share one start, since importing takes longer than they do."""

import functools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassAUROC

import cross_learning
from cross_learning.core.methods.auto import networks
from datamodules import DomainFolderDataModule
from tests.helpers import Stream, datamodule, label_sets, loaders, masks, noisy_network, segmenter, tensors, trainer

INNER = {"class_path": "adapters", "init_args": {"layers": "all", "lr_factor": 3}}
LOADER_KINDS = ("running", "exact", "masks")
MODELS = {
    "functional": ("FunctionalCrossLearning", {"epsilon": 1e-3, "accumulate": 2, "clip": 1.0}),
    "exact": ("FunctionalCrossLearning", {"epsilon": 1e-3, "constraint_evaluation": "exact", "weighting": "sample"}),
    "parametric": ("ParametricCrossLearning", {"epsilon": 0.1}),
    "consensus": ("Consensus", {}),
    "agnostic": ("Agnostic", {}),
    "fine_tuning": ("FineTuning", {}),
    "shared_trunk": ("SharedTrunk", {}),
    "auroc": ("FunctionalCrossLearning", {"epsilon": 1e-3, "metric": "auroc_mean"}),
    "label_sets": ("FunctionalCrossLearning", {"epsilon": 1e-3, "metric": "average_precision"}),
    "proximal": ("CrossLearning", {"method": "tests.own_parts.Proximal", "metric": "tests.own_parts.Brier"}),
    "adapters": ("FunctionalCrossLearning", {"epsilon": 1e-3, "task_networks": "adapters", "warm_start": 0}),
    "inner_adapters": ("FunctionalCrossLearning", {"epsilon": 1e-3, "task_networks": INNER, "warm_start": 0.4}),
    "training_output": ("ParametricCrossLearning", {"epsilon": 0.1, "network": "tests.own_parts.SeveralOutputs"}),
}


class Interrupt(Callback):
    """Sends the last rank a signal during a given step."""

    def __init__(self, epoch, step, number=signal.SIGTERM):
        self.place, self.number = (epoch, step), int(number)

    def on_train_batch_start(self, trainer, module, batch, index):
        if (trainer.current_epoch, index) == self.place and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), self.number)


def job(ranks):
    return {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto"}


def new_model(name, **options):
    torch.manual_seed(0)
    kind, own = MODELS[name]
    return getattr(cross_learning, kind)(lr=0.02, **own | options)


def stoppable_fit(model, data, folder, stop=None, **options):
    """Fit for three epochs, from the folder's checkpoint if there is one. Return the exit status."""
    last = Path(folder, "checkpoints", "last.ckpt")
    callbacks = [cross_learning.RunCheckpoints(run_dir=folder), *([Interrupt(*stop)] if stop else [])]
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        trainer(3, callbacks=callbacks, **options).fit(model, data, ckpt_path=last if last.exists() else None)
    except SystemExit as error:
        return error.code
    finally:
        for pair in handlers.items():
            signal.signal(*pair)
    return 0


def uneven_data(name=""):
    sizes, options = (53, 22, 2), {"test_fraction": 0.2, "val_fraction": 0.1, "batch_size": 11}
    if name == "label_sets":
        return datamodule(label_sets(sizes), labels=["a", "b", "c"], **options)
    return datamodule(tensors(sizes), **options)


def deterministic(name, ranks):
    model, data, fit = new_model(name), uneven_data(name), trainer(3, precision="64-true", **job(ranks))
    fit.fit(model, data)
    scores = fit.test(model, data, verbose=False)[0]
    return model.state_dict(), scores, [i for part in fit.predict(model, data) for i in part["indices"].tolist()]


def intervals(ranks):
    """The half-widths of a regression, whose 23 validation rows do not divide among the ranks."""
    model, data = new_model("functional"), datamodule(tensors((53, 22, 2), None), val_fraction=0.3, batch_size=11)
    trainer(2, precision="64-true", **job(ranks)).fit(model, data)
    return model.bounds().widths.tolist()


def from_loaders(kind, ranks):
    """No loader's samples divide among the ranks, and one domain validates on a single one."""
    torch.manual_seed(0)
    options = {"epsilon": 1e-6, "lr": 0.02, "warm_start": 0.4, "metric": ["accuracy_mean", MulticlassAUROC(3)]}
    if kind == "masks":
        domains, options = masks((6, 4, 6), (13, 7, 1)), options | {"network": segmenter(3), "ignore_index": 255}
        options["warm_start"] = 0  # after which the steps would be too small to reach epsilon
    else:
        domains, options = tensors((13, 7, 1)), options | {"classes": 3, "constraint_evaluation": kind}
    # Lightning would shuffle the training samples, which one process does not.
    place = {"num_replicas": ranks, "rank": int(os.environ.get("RANK", 0)) if ranks > 1 else 0, "shuffle": False}
    datasets = {name: TensorDataset(*pair) for name, pair in domains.items()}
    train = {
        name: DataLoader(own, 6 // ranks, sampler=DistributedSampler(own, **place)) for name, own in datasets.items()
    }
    model, run = cross_learning.FunctionalCrossLearning(**options), trainer(3, precision="64-true", **job(ranks))
    run.fit(model, train, loaders(domains, 2))
    predicted = run.predict(model, loaders({"d0": domains["d0"]}, 2))
    return model.state_dict(), run.test(model, loaders(domains, 2), verbose=False)[0], sum(map(len, predicted))


def refusals(ranks):
    """Each rank's message when the ranks are given other domains or classes, or streams of other lengths."""
    rank, (x, y), messages = int(os.environ["RANK"]), tensors()["d0"], []
    for data in (
        datamodule({f"site{rank}": (x, y)}),
        datamodule({"a": (x, y + rank)}),
        loaders({f"site{rank}": (x, y)}, 4),
        {"a": DataLoader(Stream((x[: 12 - 4 * rank], y[: 12 - 4 * rank])), 4)},
    ):
        try:
            trainer(**job(ranks)).fit(cross_learning.Consensus(), data)
        except cross_learning.UsageError as error:
            messages.append(str(error))
    return messages


def noisy(name, ranks, folder, stops):
    """With dropout, BatchNorm, augmentation and workers, stopped and resumed at each of `stops`."""
    statuses = []
    for stop in [*stops, None]:
        data = DomainFolderDataModule("images", image_size=8, augment=True, batch_size=8, num_workers=1)
        statuses.append(
            stoppable_fit(model := new_model(name, network=noisy_network), data, folder, stop, **job(ranks))
        )
    return model.state_dict(), statuses


def auto(ranks, folder, stops=(), dropout=True):
    """Sharing that sets itself. Dropout draws differ by rank, so only without it can ranks equal one process."""
    for stop in [*stops, None]:
        torch.manual_seed(0)
        with mock.patch.object(networks, "Member", functools.partial(networks.Member, dropout=0.2 * dropout)):
            model = cross_learning.FunctionalCrossLearning("auto")
            stoppable_fit(model, uneven_data(), folder, stop, precision="64-true", **job(ranks))
    return model.state_dict()


def auto_with_gains(ranks):
    torch.manual_seed(0)
    trainer(4, **job(ranks)).fit(model := cross_learning.FunctionalCrossLearning("auto", network="mlp"), uneven_data())
    return model.state_dict()


def main(ranks):
    results = {name: deterministic(name, ranks) for name in MODELS}
    results |= {f"loaders {kind}": from_loaders(kind, ranks) for kind in LOADER_KINDS} | {"refusals": refusals(ranks)}
    results["intervals"] = intervals(ranks)
    for name in ("functional", "parametric", "fine_tuning"):
        results[f"{name} whole"] = noisy(name, ranks, f"{name}_whole", [])
        results[f"{name} resumed"] = noisy(name, ranks, f"{name}_resumed", [(0, 5), (1, 2)])
    results["auto"], results["gains"] = auto(ranks, "auto", dropout=False), auto_with_gains(ranks)
    results["auto whole"], results["auto resumed"] = auto(ranks, "auto_whole"), auto(ranks, "auto_resumed", [(1, 1)])
    stoppable_fit(new_model("functional"), uneven_data(), "half", (1, 1), precision="64-true", **job(ranks))
    torch.save(results, f"rank{os.environ['RANK']}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
