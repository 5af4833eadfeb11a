"""Pretrained encoders: `screen` compares them on validation rows, and `text` compares methods on fdu_mtl.

See docs/results.md. Every run is kept in WORK, so a command continues where it stopped.
"""

import argparse
import functools
import logging
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import seed_everything

from benchmarks.sharing import SAMPLES, TUNING_DRAW
from benchmarks.speed_timing import new_trainer
from cross_learning import Agnostic, Consensus, CrossLearning, FunctionalCrossLearning
from cross_learning.sweep.intervals import over_seeds
from datamodules import DomainFolderDataModule, TableDataModule
from datamodules.storage import digest

RATES = [0.0003, 0.001, 0.003, 0.01, 0.03]
EPSILONS, TUNING_EPSILON = [0.003, 0.01, 0.03, 0.1], 0.03
TEXT_EPOCHS, TEXT_BATCH, IMAGE_EPOCHS = 10, 512, 30
LINEAR = {"pooled": Consensus, "separate": Agnostic, "functional": FunctionalCrossLearning}
AUTO = {"auto, pooled": 0.0, "auto, separate": np.inf, "auto": None}  # its epsilon; these set their own rate


def reviews(data: Path) -> pd.DataFrame:
    """fdu_mtl with its given split."""
    table, extra = (pd.read_csv(data / "sites" / f / "fdu_mtl.csv", keep_default_na=False) for f in ("", "extra"))
    return table.assign(split=extra["split"])


def as_data(frame: pd.DataFrame, tokens: int, **options: Any) -> TableDataModule:
    """A tenth of the training rows validates, unless the options say otherwise."""
    return TableDataModule(frame, "task", text="text", max_tokens=tokens, batch_size=TEXT_BATCH, **options)


def run(work: Path, data: Any, method: str, seed: int, epochs: int, **options: Any) -> dict[str, np.ndarray]:
    """Train once. Return the validation accuracy, and each test row's index, domain and whether it is wrong."""
    ids = [data.sample_ids(stage).sum().item() for stage in ("train", "val", "test")]
    size = data.spec.get("max_tokens"), data.spec["input_shape"]
    if not (path := work / f"{digest((ids, size, method, seed, epochs, sorted(options.items())))}.npz").exists():
        started = time.process_time()
        seed_everything(seed, verbose=False)
        if method in AUTO:
            model = CrossLearning({"class_path": "auto", "init_args": {"epsilon": AUTO[method]}}, **options)
        else:
            model = LINEAR[method](network="linear", **options)
        trainer = new_trainer(epochs, check_val_every_n_epoch=epochs, num_sanity_val_steps=0)
        trainer.fit(model, datamodule=data)
        found = {"val": trainer.validate(model, datamodule=data, verbose=False)[0]["val/accuracy_mean"]}
        if len(data.sample_ids("test")):
            batches = trainer.predict(model, datamodule=data)
            rows = {key: torch.cat([batch[key] for batch in batches]).cpu().numpy() for key in batches[0]}
            rows["wrong"], order = rows["outputs"].argmax(1) != rows["targets"], rows["indices"].argsort()
            found |= {key: rows[key][order] for key in ("indices", "domains", "wrong")}
        work.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".partial.npz"), **found)
        path.with_suffix(".partial.npz").rename(path)
        print(
            f"{method} {options} seed {seed}: val {found['val']:.4f}, {time.process_time() - started:.0f} s", flush=True
        )
    return dict(np.load(path))


def shown(values: Any) -> str:
    """A mean in percent, with its 95% interval over seeds."""
    return f"{100 * np.mean(values):.1f} ± {100 * over_seeds(values):.1f}"


def screen(options: argparse.Namespace) -> None:
    """A pooled linear head on each encoder, at the best of three rates. No test score is looked at."""
    lines = []
    for candidate in options.candidates:
        name, size = candidate.rsplit(":", 1)
        if options.images:
            counts = dict(zip(("train_per_class", "val_per_class"), SAMPLES[options.images], strict=True))
            make = functools.partial(DomainFolderDataModule, options.data / options.images, None, int(size), **counts)
        else:
            frame = reviews(options.data).query("split == 'train'").drop(columns="split")
            frame = frame.sample(min(len(frame), 2400), random_state=0)
            make = functools.partial(as_data, frame, int(size), test_fraction=0, val_fraction=0.4)
        draws = [make(draw=TUNING_DRAW + seed) for seed in range(options.seeds)]
        scores = [
            [run(options.work, d, "pooled", k, IMAGE_EPOCHS, backbone=name, lr=lr)["val"] for k, d in enumerate(draws)]
            for lr in RATES[1:-1]
        ]
        lines.append(f"| {name} | {size} | {shown(max(scores, key=np.mean))} |")
    print("| Encoder | Size | Validation accuracy |\n|---|---|---|", *lines, sep="\n")


def errors(runs: list[dict[str, np.ndarray]], kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each seed is wrong on each kept test row, and the rows' domains."""
    keep = kept[runs[0]["indices"]]
    return np.array([found["wrong"][keep] for found in runs], float), runs[0]["domains"][keep]


def by_seed(values: np.ndarray, domains: np.ndarray) -> np.ndarray:
    """Each seed's mean over the domains' means."""
    return np.mean([values[:, domains == t].mean(1) for t in np.unique(domains)], 0)


def difference(gaps: np.ndarray, domains: np.ndarray) -> str:
    """A paired difference. Its interval covers the seeds and the sampling of the test rows, added in quadrature."""
    rows = [gaps.mean(0)[domains == t] for t in np.unique(domains)]
    sampling = 1.96 * np.sqrt(sum(own.var() / len(own) for own in rows)) / len(rows)
    means = by_seed(gaps, domains)
    return f"{100 * means.mean():+.1f} ± {100 * np.hypot(over_seeds(means), sampling):.1f}"


def text(options: argparse.Namespace) -> None:
    """Each method chooses its rate on validation draws of their own. Then functional chooses epsilon on validation."""
    frame, chosen, seeds = reviews(options.data), {}, range(options.seeds)
    tested = frame["split"] == "test"
    frame["recurs"] = frame["text"].isin(frame["text"][~tested])
    frame = frame.drop(frame[~tested].sample(frac=1, random_state=0).index[options.train_rows or len(frame) :])
    tested, recurs = (frame["split"] == "test").to_numpy(), frame.pop("recurs").to_numpy()
    data_of = functools.cache(lambda draw: as_data(frame, options.tokens, split="split", draw=draw))

    def best(method: str, settings: list[dict[str, float]], draws: range) -> tuple[dict[str, float], list[Any]]:
        train = functools.partial(run, options.work, backbone=options.encoder)
        epochs = 60 if method in AUTO else TEXT_EPOCHS  # auto stops by itself
        tried = [(own, [train(data_of(draw), method, draw, epochs, **own) for draw in draws]) for own in settings]
        return max(tried, key=lambda pair: np.mean([found["val"] for found in pair[1]]))

    for method in options.methods:
        settings: list[dict[str, float]] = [{}]
        if method in LINEAR:
            fixed = {"epsilon": TUNING_EPSILON} if method == "functional" else {}
            tuning = range(TUNING_DRAW, TUNING_DRAW + options.tuning_seeds)
            setting = best(method, [fixed | {"lr": lr} for lr in RATES], tuning)[0]
            settings = [setting | {"epsilon": epsilon} for epsilon in EPSILONS] if fixed else [setting]
        chosen[method] = best(method, settings, seeds)
    subsets = [tested, tested & ~recurs]
    print(f"| Method | Chosen | Validation error | All {subsets[0].sum():,} | The {subsets[1].sum():,} new texts |")
    print("|---|---|---|---|---|")
    for method, (setting, runs) in chosen.items():
        cells = [shown([1 - found["val"] for found in runs]), *(shown(by_seed(*errors(runs, s))) for s in subsets)]
        print("| " + " | ".join([method, str(setting), *cells]) + " |")
    for *extremes, ours in (LINEAR, AUTO):
        for other in (method for method in extremes if {method, ours} <= set(chosen)):
            pairs = [(errors(chosen[ours][1], kept), errors(chosen[other][1], kept)) for kept in subsets]
            print(f"| {ours} minus {other} | | | {' | '.join(difference(a[0] - b[0], a[1]) for a, b in pairs)} |")


def main(args: list[str] | None = None) -> None:
    """Run one of the two, and print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    screening, comparing = (commands.add_parser(f.__name__, description=f.__doc__) for f in (screen, text))
    for own, command, seeds in ((screening, screen, 3), (comparing, text, 5)):
        own.set_defaults(command=command)
        own.add_argument("data", type=Path, help="holds sites/fdu_mtl.csv and sites/extra/, office31/ and pacs/")
        own.add_argument("work", type=Path, help="receives the runs' scores")
        own.add_argument("--seeds", type=int, default=seeds)
    screening.add_argument("candidates", nargs="+", metavar="ENCODER:SIZE", help="the size in tokens or pixels")
    screening.add_argument("--images", choices=SAMPLES, help="in place of 2,400 training rows of fdu_mtl")
    comparing.add_argument("--encoder", default="hf/intfloat/e5-small-v2")
    comparing.add_argument("--tokens", type=int, default=64)
    comparing.add_argument("--train_rows", type=int, help="use only so many of the given training rows, at random")
    comparing.add_argument("--tuning_seeds", type=int, default=2)
    comparing.add_argument("--methods", nargs="+", choices=[*LINEAR, *AUTO], default=[*LINEAR, *AUTO])
    options = parser.parse_args(args)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # Lightning's advice, in each of a hundred runs
        options.command(options)


if __name__ == "__main__":
    main()
