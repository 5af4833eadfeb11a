"""Settle what the paper leaves open, in short runs that are scored on a fifth of the training images."""

import itertools
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.paper.runs import PRESET, Result, Run, Runner, from_preset
from cross_learning.core.distances import l1

SHORT, LONG, LAST = 30, 100, 5  # epochs of a short run, of a baseline, and those that a score is the mean of
SEED = 100  # none of the comparison's
BATCH_SIZES = (32, 64, 128)
DISTANCES = ("l1", "benchmarks.paper.choices.half_l1", "l2", "l2_squared", "absolute")
SHARES = (0.03, 0.1, 0.3, 0.6)  # of the distance at which the separate networks' weights end from their mean
RECIPE_RATES = (0.0001, 0.0003, 0.001)


def half_l1(a: Tensor, b: Tensor) -> Tensor:
    """The total variation distance."""
    return l1(a, b) / 2


def score(result: Result, epoch: int | None = None, stage: str = "val") -> float:
    """Accuracy in percent, over the epochs up to this one. A run that went to NaN has none."""
    accuracies = [scores[f"{stage}/accuracy"] for scores in result["curves"][:epoch][-LAST:]]
    return 0.0 if "error" in result else 100 * float(np.mean(accuracies))


def _largest(result: Result, tag: str) -> float:
    return max((value for name, value in (result["curves"] or [{}])[-1].items() if name.startswith(tag)), default=0)


def _levelled_at(result: Result) -> int:
    """The first multiple of ten epochs whose score is within a point of the best."""
    scores = {epoch: score(result, epoch) for epoch in range(10, LONG + 1, 10)}
    return next(epoch for epoch, value in scores.items() if value >= max(scores.values()) - 1)


def settle(runner: Runner) -> dict[str, Any]:
    """Choose the initialisation and the batch size on consensus, and with them the rest. Print all scores."""

    def run(kind: str, he_init: bool, batch_size: int, epochs: int = SHORT, **changes: Any) -> Run:
        network = {"class_path": "alexnet", "init_args": {"he_init": he_init, "stretch": False}}
        data = PRESET["data"]["init_args"] | {"batch_size": batch_size}
        return Run(kind, from_preset(kind, network=network, **changes), epochs, SEED, True, data)

    pairs = itertools.product((False, True), BATCH_SIZES)
    starts = runner.results({pair: run("Consensus", *pair, weighting="sample") for pair in pairs})
    best = max(starts, key=lambda pair: score(starts[pair]))
    baselines = {
        "consensus": run("Consensus", *best, LONG, weighting="sample"),
        "agnostic": run("Agnostic", *best, LONG),
    }
    norms = {name: run("FunctionalCrossLearning", *best, distance=name) for name in DISTANCES}
    recipe = {"optimizer": "adamw", "weight_decay": 0.05, "scheduler": "cosine"}
    rates = {lr: run("Consensus", *best, lr=lr, **recipe) for lr in RECIPE_RATES}
    results = runner.results(baselines | norms | rates)
    for (he_init, batch_size), result in starts.items():
        print(f"consensus, he_init {he_init}, batch {batch_size}: {score(result):.1f}")
    for name in norms:
        ends = (f"largest {tag} {_largest(results[name], tag):.3g}" for tag in ("multiplier", "distance"))
        print(f"functional, {name}: {score(results[name]):.1f}, {', '.join(ends)}")
    for lr in rates:
        print(f"consensus with AdamW at {lr}: {score(results[lr]):.1f}")
    for name in baselines:
        print(
            f"{name} by epoch:", *(f"{epoch}: {score(results[name], epoch):.1f}" for epoch in range(10, LONG + 1, 10))
        )
    binding = [name for name in norms if _largest(results[name], "multiplier")]
    return {
        "he_init": best[0],
        "batch_size": best[1],
        "distance": max(binding or norms, key=lambda name: score(results[name])),
        "recipe_lr": max(rates, key=lambda lr: score(results[lr])),
        "epochs": max(_levelled_at(results[name]) for name in baselines),
        "parametric": [float(f"{share * np.mean(results['agnostic']['spread']):.2g}") for share in SHARES],
    }
