"""Choose the example of `cross-learning demo`, and measure it, on other seeds than its own 0. See docs/results.md.

A seed draws both the split and the first weights. `screen` looks at validation samples only, and gives each method its
best learning rate. The example on which auto leads the best other method most is chosen. `confirm` then scores the
preset on the test samples of further seeds.
"""

import argparse
import itertools
import logging
import warnings
from typing import Any

import numpy as np
import yaml
from lightning.pytorch import seed_everything

from benchmarks.auto import METHODS
from benchmarks.speed_timing import new_trainer
from cross_learning.presets import presets
from cross_learning.sweep.intervals import over_seeds
from datamodules import RotatedDigitsDataModule

NETWORKS, ANGLES = ("mlp", "small_cnn"), ((0, 30, 60, 90), (0, 90, 180, 270))
LRS = (0.001, 0.003, 0.01)
SPLIT = {"test_fraction": 0.5, "train_per_class": 8, "val_per_class": 10}
EPOCHS = 20


def run(method: str, seeds: range, data: dict[str, Any], stage: str, epochs: int, **options: Any) -> np.ndarray:
    """Each seed's accuracy in percent."""
    found = []
    for seed in seeds:
        seed_everything(seed, verbose=False)
        trainer = new_trainer(epochs, accelerator="cpu", check_val_every_n_epoch=epochs)
        trainer.fit(model := METHODS[method](**options), digits := RotatedDigitsDataModule(**data, split_seed=seed))
        (scores,) = (trainer.test if stage == "test" else trainer.validate)(model, digits, verbose=False)
        found.append(100 * scores[f"{stage}/accuracy_mean"])
    return np.array(found)


def screen(seeds: range, epochs: int) -> None:
    print(f"| Network | Angles | {' (lr) | '.join(METHODS)} (lr) | Lead |\n" + "|---" * (len(METHODS) + 3) + "|")
    for network, angles in itertools.product(NETWORKS, ANGLES):
        data = SPLIT | {"angles": angles}
        *others, ours = best = [
            max((run(method, seeds, data, "val", epochs, network=network, lr=lr).mean(), lr) for lr in LRS)
            for method in METHODS
        ]
        cells = " | ".join(f"{score:.1f} ({lr})" for score, lr in best)
        print(f"| {network} | {angles} | {cells} | {ours[0] - max(others)[0]:+.1f} |", flush=True)


def confirm(seeds: range, epochs: int) -> None:
    preset = yaml.safe_load(presets()["demo"].read_text())
    data, network, lrs = preset["data"]["init_args"], preset["model"]["network"], preset["sweep"]["lrs"]
    lrs = {method: lrs.get(method.replace("-", "_"), [preset["model"]["lr"]])[0] for method in METHODS}
    runs = {method: run(method, seeds, data, "test", epochs, network=network, lr=lrs[method]) for method in METHODS}
    print("| Method | lr | Test accuracy | Auto's lead |\n" + "|---" * 4 + "|")
    for method, own in runs.items():
        cells = (f"{values.mean():.1f} ± {over_seeds(values):.1f}" for values in (own, runs["auto"] - own))
        print(f"| {method} | {lrs[method]} | {' | '.join(cells)} |")


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("step", choices=["screen", "confirm"])
    parser.add_argument("--seeds", type=int, help="how many: by default 2 from seed 1, or 10 from seed 101")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    options = parser.parse_args(args)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        if options.step == "screen":
            screen(range(1, 1 + (options.seeds or 2)), options.epochs)
        else:
            confirm(range(101, 101 + (options.seeds or 10)), options.epochs)


if __name__ == "__main__":
    main()
