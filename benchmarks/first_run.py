"""Choose the example of `cross-learning demo`, and measure it, on other seeds than its own 0. See docs/results.md.

A seed draws both the split and the first weights. `screen` looks at validation samples only. Every method gets the same
learning rates, and each extreme its best. An example qualifies if every multiplier ends above 0 on every seed, and the
largest distance ends within a quarter of epsilon on average. The one that leads the better extreme most is chosen.
`confirm` then scores the preset on the test samples of further seeds, beside fine-tuning at its best rate on the first.
"""

import argparse
import itertools
import logging
import math
import warnings
from typing import Any

import numpy as np
import yaml
from lightning.pytorch import seed_everything
from scipy import stats

from benchmarks.speed_timing import new_trainer
from cross_learning import FineTuning, FunctionalCrossLearning
from cross_learning.presets import presets
from datamodules import RotatedDigitsDataModule

ANGLES = ((0, 15, 30, 45), (0, 20, 40, 60))
PER_CLASS = (5, 8)
EPSILONS = (0.03, 0.1, 0.3)
LRS = (0.001, 0.003, 0.01, 0.03)
SPLIT = {"test_fraction": 0.5, "val_per_class": 10}
EPOCHS = 50


def run(seed: int, data: dict[str, Any], stage: str, epochs: int, **options: Any) -> tuple[float, bool, float]:
    """The accuracy in percent, whether all multipliers end above 0, and the largest distance over epsilon."""
    seed_everything(seed, verbose=False)
    model = (FunctionalCrossLearning if "epsilon" in options else FineTuning)(**{"network": "linear"} | options)
    trainer = new_trainer(epochs, accelerator="cpu", check_val_every_n_epoch=epochs)
    trainer.fit(model, digits := RotatedDigitsDataModule(**data, split_seed=seed))
    (scores,) = (trainer.test if stage == "test" else trainer.validate)(model, digits, verbose=False)
    accuracy = 100 * scores[f"{stage}/accuracy_mean"]
    if not 0 < options.get("epsilon", 0) < math.inf:
        return accuracy, False, math.nan
    return accuracy, bool(model.multipliers.all()), model.measure_distances(digits).max() / options["epsilon"]


def screen(seeds: range, epochs: int) -> None:
    print("| Angles | Per class | Consensus (lr) | Agnostic (lr) | Epsilon | lr | Accuracy | Lead | Qualifies |")
    print("|---" * 9 + "|")
    for angles, per_class in itertools.product(ANGLES, PER_CLASS):
        data = SPLIT | {"angles": angles, "train_per_class": per_class}
        means = {
            (epsilon, lr): np.mean([run(seed, data, "val", epochs, epsilon=epsilon, lr=lr) for seed in seeds], axis=0)
            for epsilon, lr in itertools.product((0, math.inf, *EPSILONS), LRS)
        }
        extremes = [max((means[epsilon, lr][0], lr) for lr in LRS) for epsilon in (0, math.inf)]
        for epsilon, lr in itertools.product(EPSILONS, LRS):
            accuracy, bound, excess = means[epsilon, lr]
            cells = [angles, per_class, *(f"{score:.1f} ({rate})" for score, rate in extremes), epsilon, lr]
            cells += [f"{accuracy:.1f}", f"{accuracy - max(extremes)[0]:+.2f}", bound == 1 and excess <= 1.25]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def interval(values: np.ndarray, sign: str = "") -> str:
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{values.mean():{sign}.1f} ± {half:.1f}"


def confirm(seeds: range, screening_seeds: range, epochs: int) -> None:
    preset = yaml.safe_load(presets()["demo"].read_text())
    data, lrs = preset["data"]["init_args"], preset["sweep"]["lrs"]
    tuned = max(LRS, key=lambda lr: sum(run(seed, data, "val", epochs, lr=lr)[0] for seed in screening_seeds))
    methods = {
        "cross-learning": preset["model"],
        "consensus": {"epsilon": 0, "lr": lrs["consensus"][0]},
        "agnostic": {"epsilon": math.inf, "lr": lrs["agnostic"][0]},
        "fine-tuning": {"lr": tuned},
    }
    runs = {name: np.array([run(seed, data, "test", epochs, **own) for seed in seeds]) for name, own in methods.items()}
    ours, bound, excess = runs["cross-learning"].T
    print("| Method | lr | Test accuracy | Cross-learning's lead | Seeds on which it leads |\n" + "|---" * 5 + "|")
    for name, figures in runs.items():
        lead = ours - figures[:, 0]
        versus = ["", ""] if name == "cross-learning" else [interval(lead, "+"), f"{(lead > 0).sum()} of {len(seeds)}"]
        print(f"| {name} | {methods[name]['lr']} | {interval(figures[:, 0])} | {' | '.join(versus)} |")
    print(f"\nAll multipliers end above 0 on {bound.sum():.0f} seeds. Largest distance: {excess.mean():.2f} epsilon.")


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("step", choices=["screen", "confirm"])
    parser.add_argument("--seeds", type=int, help="how many: by default 4 from seed 1, or 20 from seed 101")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    options = parser.parse_args(args)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        if options.step == "screen":
            screen(range(1, 1 + (options.seeds or 4)), options.epochs)
        else:
            confirm(range(101, 101 + (options.seeds or 20)), range(1, 1 + min(options.seeds or 4, 4)), options.epochs)


if __name__ == "__main__":
    main()
