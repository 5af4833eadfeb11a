"""Run on every rank by test_domain_parallel.py, which gets the answers of one process from the same functions."""

import contextlib
import functools
import os
import shlex
import sys
from unittest import mock

import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchmetrics.classification import MulticlassAUROC

import cross_learning
from cross_learning import FunctionalCrossLearning, TrainingError, UsageError, cli
from cross_learning.core.methods.auto import networks
from cross_learning.training import footprint
from datamodules import DomainDataModule
from tests.helpers import IMAGES, Stream, datamodule, flat, label_sets, loaders, masks, noisy_network, tensors, trainer
from tests.training.cluster import scenarios
from tests.training.cluster.scenarios import new_model, stoppable_fit

SIZES = (22, 53, 3, 30)
SPLIT = {"test_fraction": 0.2, "val_fraction": 0.1, "batch_size": 16}
COMMAND = f"fit {IMAGES} --trainer.precision 64-true --model.epsilon 0.001 --data.batch_size 9 --data.cache_dir cache"
RANK = int(os.environ.get("RANK", 0))


class NormAndTanh(nn.BatchNorm1d):
    """Does more than normalise, as timm's layers do."""

    def forward(self, inputs):
        return super().forward(inputs).tanh()


def normed(input_shape, num_outputs):
    first, second = nn.Linear(input_shape[0], 8, bias=False), nn.Linear(8, 6, bias=False)
    last = nn.Linear(6, num_outputs)
    return nn.Sequential(first, NormAndTanh(8), second, nn.BatchNorm1d(6, momentum=None, affine=False), nn.Tanh(), last)


def normed_segmenter(input_shape, num_outputs):
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.Tanh(), nn.Conv2d(6, 3, 1))


class OwnOptimizer(FunctionalCrossLearning):
    def configure_optimizers(self):
        optimizer = torch.optim.RMSprop(self.parameters(), 0.01, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def job(ranks, **options):
    return {"devices": ranks, "strategy": "domain_parallel" if ranks > 1 else "auto", "precision": "64-true"} | options


def own(domains, ranks):
    """Rank 0 brings the first two domains of four, or on three ranks only the first."""
    names = list(domains)
    ends = {1: (0, 4), 2: (0, 2, 4), 3: (0, 1, 3, 4)}[ranks]
    return {name: domains[name] for name in names[ends[RANK] : ends[RANK + 1]]}


def outcome(model, ranks, train, val=None, test=None, ckpt_path=None, **options):
    """The checkpoint after three epochs, the scores, and what this rank holds."""
    (run := trainer(3, **job(ranks, **options))).fit(model, train, val, ckpt_path=ckpt_path)
    scores = {tag: float(value) for tag, value in run.callback_metrics.items()}
    run.save_checkpoint("outcome.ckpt")
    stored = torch.load("outcome.ckpt")
    return {
        "state": stored["state_dict"],
        "optimizer": stored["optimizer_states"][0],
        "intervals": model.intervals and model.intervals.widths,
        "scores": scores | run.test(model, test or val or train, verbose=False)[0],
        "held": {name: x for name, x in model.state_dict().items() if x.numel() and name in stored["state_dict"]},
    }


def method(name, ranks):
    model = new_model(name, **{} if name == "training_output" else {"network": normed})
    data = datamodule(tensors(SIZES), **SPLIT | {"batch_size": 6} if "adapters" in name else SPLIT)  # which idles ranks
    return outcome(model, ranks, datamodule(label_sets(SIZES), labels=list("abc"), **SPLIT) if "sets" in name else data)


def regression(ranks):
    return outcome(
        new_model("functional", network=normed),
        ranks,
        datamodule(tensors(SIZES, None), val_fraction=0.3, test_fraction=0.2),
    )


def auto(ranks):
    torch.manual_seed(0)
    with mock.patch.object(networks, "Member", functools.partial(networks.Member, dropout=0)):
        return outcome(FunctionalCrossLearning("auto"), ranks, datamodule(tensors(SIZES), **SPLIT))


def auto_with_gains(ranks):
    torch.manual_seed(0)
    model = FunctionalCrossLearning("auto", network=normed, lr=0.02)
    return outcome(model, ranks, datamodule(tensors(SIZES), **SPLIT))


def own_optimizer(ranks):
    torch.manual_seed(0)
    return outcome(OwnOptimizer(1e-3, network=normed), ranks, datamodule(tensors(SIZES), **SPLIT))


def started_from(ranks):
    """One of the earlier model's domains has no samples now, so it and the centre must stay."""
    data = datamodule({name: pair for name, pair in tensors(SIZES).items() if name != "d0"}, **SPLIT)
    return outcome(new_model("parametric", network=normed, start_from="earlier.ckpt"), ranks, data)


def plain_loaders(name, ranks):
    """The ranks differ in their numbers of loaders and of batches, and the last has seen only two classes."""
    domains = tensors((22, 53, 8, 30))
    domains["d3"] = (domains["d3"][0], domains["d3"][1] % 2)
    domains, metric = own(domains, ranks), ["accuracy_mean", MulticlassAUROC(3)]
    model = new_model(name, network=normed, metric=metric)
    return outcome(model, ranks, loaders(domains, 6), loaders(domains, 5), num_sanity_val_steps=2)


def loaders_resumed(ranks):
    """From one process's checkpoint, whose order of domains is not that of the ranks. A new model is then tested."""
    given = loaders(own(dict(reversed(tensors(SIZES).items())), ranks), 7)
    results = outcome(new_model("exact", classes=3), ranks, given, test=given, ckpt_path="loaders.ckpt")
    scores = trainer(**job(ranks)).test(new_model("exact", classes=3), given, "outcome.ckpt", verbose=False)[0]
    return results | {"scores": scores}


def streams(ranks):
    domains = own(tensors(SIZES), ranks)
    train = {name: DataLoader(Stream(pair, endless=True), 4) for name, pair in domains.items()}
    val = {name: DataLoader(Stream(pair), 4) for name, pair in domains.items()}
    return outcome(new_model("functional", network=normed, classes=3), ranks, train, val, limit_train_batches=4)


def shapes(ranks):
    """Each domain has its own size of image, and the last has far brighter ones."""
    images, classes = masks((7,), (6,))["d0"]
    domains = own(masks((6, 4, 5), (7, 5, 4)) | {"d3": (20 * images, classes)}, ranks)
    model = new_model("functional", network=normed_segmenter, ignore_index=255, classes=3)
    return outcome(model, ranks, loaders(domains, 2), test=loaders(domains, 2))


COMPARED = {name: functools.partial(method, name) for name in scenarios.MODELS}
COMPARED |= {f"loaders {name}": functools.partial(plain_loaders, name) for name in ("exact", "parametric", "adapters")}
COMPARED |= {each.__name__: each for each in (regression, auto, auto_with_gains, own_optimizer, started_from)}
COMPARED |= {each.__name__: each for each in (loaders_resumed, streams)}
ON_THREE_RANKS = ("functional", "parametric", "shared_trunk", "inner_adapters", "proximal", "auto", "loaders exact")


class Watched(TensorDataset):
    """Notes that its domain is read."""

    def __init__(self, name, read, *pair):
        super().__init__(*pair)
        self.name, self.read = name, read

    def __getitem__(self, index):
        self.read.add(self.name)
        return super().__getitem__(index)


def reads(ranks):
    """The domains that this rank reads once the data is listed, those that it predicts for, and its rows."""
    read = set()
    data = DomainDataModule({name: Watched(name, read, *pair) for name, pair in tensors(SIZES).items()}, **SPLIT)
    data.summary()
    read.clear()
    (run := trainer(2, **job(ranks))).fit(model := new_model("exact"), data)
    served = []
    for name in model.spec.domains:
        with contextlib.suppress(UsageError):
            model(torch.zeros(2, 4), name)
            served.append(name)
    return sorted(read), served, [i for part in run.predict(model, data) for i in part["indices"].tolist()]


def unseeded(ranks):
    """Every rank makes another network. At so low a rate the first weights remain."""
    torch.manual_seed(RANK)
    model = cross_learning.Agnostic(network=nn.Linear(4, 3), lr=1e-30)
    trainer(**job(ranks)).fit(model, datamodule(tensors(SIZES)))
    return flat(model.tasks.network(model.own_domains[0]))


def overflow(ranks):
    """Only the last rank's own gradients overflow, in the first step."""

    class Overflow(Callback):
        def on_after_backward(self, trainer, module):
            if trainer.global_step == 0 and trainer.global_rank == ranks - 1:
                next(module.tasks.network(module.own_domains[0]).parameters()).grad.fill_(torch.inf)

    scaler, model = (
        torch.amp.GradScaler("cpu", 8.0),
        new_model("functional", warm_start=0, accumulate=1, network=normed),
    )
    options = job(ranks, precision=None, plugins=[MixedPrecision("16-mixed", "cpu", scaler)], callbacks=[Overflow()])
    trainer(2, enable_checkpointing=False, **options).fit(model, datamodule(tensors(SIZES)))
    return scaler.get_scale(), flat(model.central)


def stopped(ranks, folder, stops):
    """With dropout and BatchNorm."""
    statuses = [
        stoppable_fit(
            new_model("functional", network=noisy_network),
            datamodule(tensors(SIZES), **SPLIT),
            folder,
            stop,
            **job(ranks),
        )
        for stop in [*stops, None]
    ]
    return statuses, torch.load(f"{folder}/checkpoints/last.ckpt")["state_dict"]


def relay(ranks, stop, folder="relay", **options):
    """One leg of a run that changes hands."""
    stoppable_fit(new_model("exact"), datamodule(tensors(SIZES), **SPLIT), folder, stop, **job(ranks, **options))
    return torch.load(f"{folder}/checkpoints/last.ckpt")


def with_room(ranks, room, strategy="domain_parallel"):
    """Whether twelve domains are refused, when the last rank has room for so many networks."""
    network = nn.Linear(4, 3000)
    free = room * 8 * flat(network).numel() if ranks - 1 == RANK else None
    with mock.patch.object(footprint, "free_memory", lambda device: free):
        model = cross_learning.Agnostic(network=network, optimizer="sgd", classes=3000, task_networks="copies")
        domains = list(tensors([4] * 12).items())
        own = domains if strategy == "ddp" else domains[RANK::ranks]
        trainer(**job(ranks, strategy=strategy)).fit(model, loaders(dict(own), 4))


def refusals(ranks):
    """Each rank's message, by what the test expects in it."""
    (x, y), last, name = tensors()["d0"], ranks - 1 == RANK, f"site{RANK}"
    usual, listed, whole = loaders({name: (x, y)}, 4), TensorDataset(x, y), datamodule(tensors(SIZES))
    listed.classes = ["a", "b", "other" if last else "c"]
    divided = DataLoader(listed, 4, sampler=DistributedSampler(listed, ranks, RANK) if last else None)
    blown_up = loaders({name: (x * torch.inf if last else x, y)}, 4)

    def fit(*data, kind="agnostic", **options):
        return lambda: trainer(**job(ranks)).fit(cross_learning.CrossLearning(kind, **options), *data)

    def after_fit(then):
        trainer(**job(ranks)).fit(model := cross_learning.Agnostic(classes=3), usual)
        then(model)

    cases = {
        "fewer domains to train (1) than ranks": fit(datamodule({"a": (x, y)})),
        f"Rank {ranks - 1} has no train batches": fit({} if last else usual),
        f"Rank {ranks - 1} has no val batches": fit(usual, {} if last else usual),
        f"'site0' is given to ranks 0 and {ranks - 1}": fit(usual | loaders({"site0": (x, y)} if last else {}, 4)),
        "differ in their classes: rank 0 has ['a'": fit({name: DataLoader(listed, 4)}),
        "differ in their classes: rank 0 has ['0'": fit(usual, classes=3 + last),
        "The ranks differ in their targets": fit(loaders({name: (x, x[:, 0] if last else y)}, 4)),
        f"Rank {ranks - 1}: In the domain": fit(loaders({name: (x, y + 5 * last)}, 4), classes=3),
        "DistributedSampler": fit({name: divided}),
        "no length": fit({name: DataLoader(Stream((x, y)), 4)} if last else usual),
        "plain dict": fit(CombinedLoader(usual, "min_size")),
        "splits_by_domain": fit(whole, kind="auto_0.1"),
        "Stacked has no private_parts": fit(whole, task_networks="stacked"),
        "sync_batchnorm": fit(whole, network=nn.SyncBatchNorm.convert_sync_batchnorm(normed([4], 3))),
        "NaN or infinity": lambda: trainer(**job(ranks)).fit(cross_learning.Agnostic(classes=3), blown_up),
        "left on another rank": lambda: after_fit(
            lambda model: trainer(**job(ranks, strategy="ddp")).test(model, whole)
        ),
        "use more `devices`": lambda: with_room(ranks, 11),
        "`strategy` domain_parallel": lambda: with_room(ranks, 20, "ddp"),
        "not refused": lambda: with_room(ranks, 20),
    }
    messages = dict.fromkeys(cases, "not refused")
    for expected, case in cases.items():
        try:
            case()
        except (UsageError, TrainingError) as error:
            messages[expected] = str(error)
    return messages


def command(ranks):
    options = (
        f"--name on_{ranks} --ckpt_path last --trainer.devices {ranks} --trainer.strategy {job(ranks)['strategy']}"
    )
    for line in (f"{COMMAND} --trainer.max_steps 5", COMMAND, "test"):
        cli.main(shlex.split(f"{line} {options}"))
        if ranks > 1:
            torch.distributed.barrier()


def main(ranks):
    results = {name: scenario(ranks) for name, scenario in COMPARED.items() if ranks == 2 or name in ON_THREE_RANKS}
    results |= {each.__name__: each(ranks) for each in (shapes, reads, unseeded, overflow, refusals, command)}
    results["whole"], results["resumed"] = (
        stopped(ranks, f"whole{ranks}", []),
        stopped(ranks, f"resumed{ranks}", [(0, 1), (1, 3)]),
    )
    legs = (
        [((1, 1), "domain_parallel"), ((1, 3), "ddp"), ((2, 0), "domain_parallel")]
        if ranks == 2
        else [(None, "domain_parallel")]
    )
    results["relay"] = [relay(ranks, stop, strategy=strategy)["cross_learning"]["position"] for stop, strategy in legs]
    torch.save(results, f"rank{RANK}_of_{ranks}.pt")


if __name__ == "__main__":
    main(int(sys.argv[1]))
