"""`epsilon` auto on images and text, beside consensus, agnostic training and fine-tuning. See docs/results.md.

DATA holds myo.npz and femnist.npz (the arrays x, y, site, and split, which is 1 for test), offensiveness.csv (task,
text, item, target, split), and the image trees office31 and pacs. Within a set, all methods get the same network,
batches and epochs, and choose among the same learning rates by the first seed's validation score at the last epoch. A
method whose best rate is at an end tries further ones. Only the chosen rate is scored on the test samples. On text,
auto is the table model, so the baselines run twice: with a linear head, and with the table network. Finished runs are
kept in WORK.
"""

import argparse
import copy
import functools
import json
import logging
import multiprocessing
import resource
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import cross_learning
from cross_learning.sweep.intervals import over_seeds
from datamodules import DomainDataModule, DomainFolderDataModule, TableDataModule

METHODS = {
    "consensus": cross_learning.Consensus,
    "agnostic": cross_learning.Agnostic,
    "fine-tuning": cross_learning.FineTuning,
    "auto": functools.partial(cross_learning.FunctionalCrossLearning, epsilon="auto"),
}
CNN = {"network": {"class_path": "small_cnn", "init_args": {"widths": [16, 32, 64]}}}
FEATURES = {"backbone": "timm/resnet18.a1_in1k", "network": "linear"}
TEXT = {"backbone": "hf/sentence-transformers/all-MiniLM-L6-v2"}
RATES = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
PEOPLE = {"myo": (range(33), range(33, 39)), "femnist": (range(100, 140), range(140, 150))}  # known, and new
SHOTS = {"office31": (5, 3, 16), "pacs": (20, 20, 90)}  # per class and domain: to train, to validate, and in all
SETS = {  # the model's options, the epochs, and the second baseline
    "myo": (CNN, 14, "fine-tuning"),
    "femnist": (CNN, 10, "fine-tuning"),
    "offensiveness-linear": (TEXT, 20, "fine-tuning"),
    "offensiveness-table": (TEXT, 20, "fine-tuning"),
    "office31-scratch": (CNN, 30, "agnostic"),
    "pacs-scratch": (CNN, 30, "agnostic"),
    "office31-features": (FEATURES, 30, "agnostic"),
    "pacs-features": (FEATURES, 30, "agnostic"),
}
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def people(file, sites, split, every=1):
    arrays = dict(np.load(file))
    x, y = torch.tensor(arrays["x"])[:, None] / 127.5 - 1, torch.tensor(arrays["y"]).long()
    rows = {str(site): np.flatnonzero((arrays["site"] == site) & (arrays["split"] == split))[::every] for site in sites}
    return {name: TensorDataset(x[own], y[own]) for name, own in rows.items()}


def images(options, name, frozen, seed):
    """A drawn part of the tree, which spares the encoder most of its work."""
    (train, val, most), root = SHOTS[name], options.work / name
    for folder in [] if root.exists() else (options.data / name).glob("*/*"):
        (part := root / folder.parent.name / folder.name).mkdir(parents=True)
        for file in np.random.default_rng(0).permutation(sorted(folder.iterdir()))[:most]:
            (part / file.name).hardlink_to(file)
    split = {"train_per_class": train, "val_per_class": val, "test_fraction": 0.4, "draw": seed}
    size = 96 if frozen else 32
    return DomainFolderDataModule(root, image_size=size, augment=not frozen, cache_dir=options.work / "cache", **split)


def data_of(options, name, seed):
    if name in PEOPLE:
        train, test = (people(options.data / f"{name}.npz", PEOPLE[name][0], split) for split in (0, 1))
        return DomainDataModule(train, test=test, batch_size=2 * len(train), val_fraction=0.15, draw=seed)
    if name.startswith("offensiveness"):
        columns = {"domain": "task", "text": ["text"], "group": "item", "split": "split", "task": "regression"}
        files = {"cache_dir": options.work / "cache", "root": options.data / "offensiveness.csv"}
        return TableDataModule(batch_size=524, val_fraction=0.15, draw=seed, max_tokens=64, **columns, **files)
    return images(options, name.split("-")[0], name.endswith("features"), seed)


def kept(file, compute):
    if not file.exists():
        started, result = time.process_time(), compute()
        print(f"{file.parent.name}, {file.stem}: {result} in {time.process_time() - started:.0f} s", flush=True)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_suffix(".partial").write_text(json.dumps(result))
        file.with_suffix(".partial").replace(file)
    return json.loads(file.read_text())


def trained(options, name, method, lr, seed, data=None):
    (given, epochs, _), checkpoint = SETS[name], options.work / f"{name}_{method}_{lr}_{seed}" / "last.ckpt"
    if not checkpoint.exists():
        seed_everything(seed, verbose=False)
        own = {"network": name.split("-")[1]} if given is TEXT and method != "auto" else {}
        trainer = Trainer(max_epochs=epochs, check_val_every_n_epoch=epochs, num_sanity_val_steps=0, devices=1, **QUIET)
        trainer.fit(METHODS[method](lr=lr, **given, **own), data or data_of(options, name, seed))
        trainer.save_checkpoint(checkpoint, weights_only=True)
    return cross_learning.load(checkpoint)


def score(options, stage, name, method, lr, seed):
    """The mean over domains of the accuracy in percent, or the squared error over all rows, negated."""

    def compute():
        data, trainer = data_of(options, name, seed), Trainer(**QUIET)
        model = trained(options, name, method, lr, seed, data)
        scores = (trainer.test if stage == "test" else trainer.validate)(model, data, verbose=False)[0]
        return 100 * scores[f"{stage}/accuracy_mean"] if model.spec.classes else -(scores[f"{stage}/rmse"] ** 2)

    return kept(options.work / f"{name}_{method}_{lr}_{seed}" / f"{stage}.json", compute)


def best_rate(validated):
    """Start with 0.001 to 0.01, and go on outwards while the rate at an end is the best."""
    tried = {place: validated(RATES[place]) for place in (4, 3, 5)}
    while True:
        best = max(tried, key=tried.get)
        if not (further := ({best - 1, best + 1} - tried.keys()) & set(range(len(RATES)))):
            return RATES[best]
        tried |= {place: validated(RATES[place]) for place in further}


def _right(network, samples):
    return 100 * (network.eval()(samples.tensors[0]).argmax(1) == samples.tensors[1]).float().mean().item()


def _fine_tuned(network, samples, lr):
    optimizer = torch.optim.AdamW((network := copy.deepcopy(network)).parameters(), lr)
    for _ in range(30):
        optimizer.zero_grad()
        functional.cross_entropy(network(samples.tensors[0]), samples.tensors[1]).backward()
        optimizer.step()
    return network


def new_people(options, name, rates, seed):
    """Five examples per class (myo) or twenty in all. Fine-tuning chooses its rate on these people's other samples."""
    rest, test = (people(options.data / f"{name}.npz", PEOPLE[name][1], split) for split in (0, 1))
    few, generator = {}, torch.Generator().manual_seed(seed)
    for person, samples in rest.items():
        order = torch.randperm(len(samples), generator=generator)
        places = functional.one_hot(labels := samples.tensors[1][order]).cumsum(0)[range(len(order)), labels]
        chosen = places <= 5 if name == "myo" else torch.arange(len(order)) < 20
        few[person], rest[person] = (TensorDataset(*samples[order[part]]) for part in (chosen, ~chosen))
    pooled = trained(options, name, "consensus", rates["consensus"], seed).network_for(None)
    tuned = [{person: _fine_tuned(pooled, few[person], lr) for person in few} for lr in (1e-4, 3e-4, 1e-3)]
    best = max(tuned, key=lambda networks: np.mean([_right(networks[person], rest[person]) for person in few]))
    model, started = trained(options, name, "auto", rates["auto"], seed), time.process_time()
    for person, samples in few.items():
        model.adapt({person: DataLoader(samples, 64)})
    seconds = (time.process_time() - started) / len(few)
    served = {"consensus": lambda _: pooled, "auto's centre": lambda _: model.network_for(None)}
    served |= {"consensus, fine-tuned": best.get, "adapt": model.network_for}
    found = {title: np.mean([_right(of(person), test[person]) for person in few]) for title, of in served.items()}
    return found | {"adapt minus fine-tuned": found["adapt"] - found["consensus, fine-tuned"], "seconds": seconds}


def _cost(file, method):
    """In a new process, with the defaults of `fit`: CPU seconds, and peak megabytes with and without the imports."""
    torch.set_num_threads(1)
    (data := DomainDataModule(people(file, range(200), 0, every=4), test_fraction=0)).summary()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    Trainer(max_epochs=10, accelerator="cpu", **QUIET).fit(METHODS[method](**CNN), data)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - started, peak / 1024, (peak - before) / 1024


def _interval(values, digits=1):
    return f"{np.mean(values):.{digits}f} ± {over_seeds(values):.{digits}f}"


def compare(options, name):
    """Print a set's scores, with 95% intervals over the seeds. The difference is paired by seed."""
    methods, seeds, digits = ("consensus", SETS[name][2], "auto"), range(options.seeds), 3 if "offens" in name else 1
    rates = {m: best_rate(functools.partial(score, options, "val", name, m, seed=0)) for m in methods}
    scores = {m: np.array([score(options, "test", name, m, rates[m], seed) for seed in seeds]) for m in methods}
    lead = scores["auto"] - max((scores[m] for m in methods[:2]), key=np.mean)
    cells = [f"{m} {_interval(abs(scores[m]), digits)} (lr {rates[m]})" for m in methods]
    print(f"| {name} | {' | '.join(cells)} | lead {_interval(lead, digits)} |", flush=True)
    if name in PEOPLE:
        folder, compute = options.work / f"{name}_new", functools.partial(new_people, options, name, rates)
        runs = [kept(folder / f"{seed}.json", functools.partial(compute, seed)) for seed in seeds]
        print(f"| {name}, new | {' | '.join(f'{key} {_interval([run[key] for run in runs])}' for key in runs[0])} |")


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--sets", nargs="+", choices=[*SETS, "cost"], default=[*SETS, "cost"])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args(args)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        for name in [name for name in options.sets if name in SETS]:
            compare(options, name)
    for method in ("consensus", "auto") if "cost" in options.sets else ():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seconds, peak, own = pool.apply(_cost, (options.data / "femnist.npz", method))
        print(f"| {method}, 200 domains | {seconds:.1f} s | {peak:.0f} MB | {own:.0f} MB above the imports |")


if __name__ == "__main__":
    main()
