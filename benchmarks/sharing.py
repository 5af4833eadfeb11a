"""Compare all methods on Office-31 and PACS with few training images. See docs/results.md.

It is a series of sweeps, so it continues where it stopped.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np

from cross_learning.cli import main as command
from cross_learning.sweep.figures import score_against_epsilon
from cross_learning.sweep.intervals import over_seeds
from cross_learning.sweep.plan import EXTREMES, METHODS
from cross_learning.sweep.report import describe_data
from cross_learning.sweep.selection import Outcome
from cross_learning.sweep.store import Store

SAMPLES = {"office31": (5, 3), "pacs": (20, 20)}  # training and validation images per class and domain
RATES = {"pretrained": [0.0003, 0.001, 0.003, 0.01, 0.03], "scratch": [0.0001, 0.0003, 0.001, 0.003, 0.01]}
ALGORITHM_1 = {"method": "functional", "warm_start": 0, "supervise_central": False, "distance": "l1", "dual_lr": 0.3}
TUNING_EPSILONS = {"functional": [0.3], "parametric": [1.0], "algorithm_1": [0.12]}
TUNING_DRAW = 100


def sweep(folder: Path, options: list[str], **more: object) -> Outcome:
    """Run or continue a sweep."""
    more |= {"method_options": {"algorithm_1": ALGORITHM_1}}
    flags = [part for name, value in more.items() for part in (f"--{name}", json.dumps(value))]
    try:
        command(["sweep", *options, *flags, "--output", str(folder), "--trainer.check_val_every_n_epoch", "10"])
    except SystemExit as stop:  # 1 also follows a rate that diverges, which the tuning is there to find
        if stop.code != 1:
            raise
    (store := Store(folder)).load()
    if (outcome := Outcome(store)).broken or outcome.unfinished("missing"):
        raise SystemExit(1)
    return outcome


def cell(name: str, preset: str, given: argparse.Namespace, extra: list[str]) -> Outcome:
    """Give each method the same learning rates on draws of their own, then sweep epsilon and seeds at the best."""
    (train, val), data, work, seeds, methods = SAMPLES[name], given.data, given.work, given.seeds, given.methods
    options = ["--config", preset, "--data.root", str(data / name)]
    options += ["--data.train_per_class", str(train), "--data.val_per_class", str(val), *extra]
    tuning_options = [*options, "--data.draw", str(TUNING_DRAW)]
    tuned = [method for method in methods if method != "auto"]  # which sets its own rate
    grid = {"methods": tuned, "seeds": given.tuning_seeds or seeds, "lrs": RATES[preset], "epsilons": TUNING_EPSILONS}
    tuning = sweep(work / f"{name}_{preset}_rates", tuning_options, **grid)
    rates = {method: [candidate.lr] for method, candidate in tuning.chosen.items()}
    return sweep(work / f"{name}_{preset}", options, methods=methods, seeds=seeds, lrs=rates)


def print_tables(cells: dict[str, Outcome]) -> None:
    """Each method at the setting that validation chose, and cross-learning's lead over the others."""

    def row(title: str, entries: list[str]) -> None:
        print("| " + " | ".join([title, *entries]) + " |")

    def scores(outcome: Outcome, method: str) -> np.ndarray:
        return 100 * outcome.values(outcome.chosen[method], "test/accuracy_mean")

    row("Method", [*cells, "Mean"])
    print("|---" * (len(cells) + 2) + "|")
    for method in next(iter(cells.values())).plan.models:
        values = [scores(outcome, method) for outcome in cells.values()]
        row(method, [*(f"{v.mean():.1f} ± {over_seeds(v):.1f}" for v in values), f"{np.mean(values):.1f}"])
    ran = {*next(iter(cells.values())).plan.models, "the better extreme"}
    pairs = itertools.product(("functional", "auto"), ("the better extreme", "fine_tuning", "parametric"))
    for subject, other in (pair for pair in pairs if ran.issuperset(pair)):
        leads = []
        for outcome in cells.values():
            rival = other if other in METHODS else max(EXTREMES, key=lambda method: scores(outcome, method).mean())
            leads.append([100 * v[-1] for v in outcome.difference(outcome.chosen[subject], outcome.chosen[rival])])
        mean = f"{np.mean(leads, 0)[0]:+.1f}"
        row(f"{subject} minus {other}", [*(f"{lead:+.1f} ± {half:.1f}" for lead, half in leads), mean])
    for title, outcome in cells.items():
        print(f"\n{title}: {describe_data(outcome)} Failed runs: {len(outcome.unfinished('failed'))}.")
        print("; ".join(map(str, outcome.chosen.values())), f"\nRecommended: {outcome.selected}")


def main(args: list[str] | None = None) -> None:
    """Run the cells, print a Markdown table and draw sharing.svg. Further options go to every sweep."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="holds the domain trees office31/ and pacs/")
    parser.add_argument("work", type=Path, help="receives the sweeps")
    parser.add_argument("--sets", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    parser.add_argument("--presets", nargs="+", choices=RATES, default=list(RATES))
    parser.add_argument("--methods", nargs="+", default=[*METHODS, "algorithm_1"], help="also auto, for pretrained")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--tuning_seeds", type=int, help="draws that choose the rates; by default as many as --seeds")
    options, extra = parser.parse_known_args(args)
    cells = {
        f"{name}, {preset}": cell(name, preset, options, extra) for preset in options.presets for name in options.sets
    }
    print_tables(cells)
    if "functional" in options.methods:
        figure = score_against_epsilon({title: (outcome, "functional") for title, outcome in cells.items()})
        (options.work / "sharing.svg").write_text(figure, encoding="utf-8")


if __name__ == "__main__":
    main()
