"""Does the sweep's recommendation have a lower test loss than release 0.1.0's? See docs/sweeps.md.

Each set is split anew for each split seed, and swept with the default methods, seeds and folds. Both rules choose
among the same runs: the earlier one takes the best mean validation score over the seeds. A choice's test loss is its
mean over the seeds. It is a series of sweeps, so it continues where it stopped.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import pandas as pd

from cross_learning.cli import main as command
from cross_learning.sweep.intervals import over_seeds
from cross_learning.sweep.selection import Outcome
from cross_learning.sweep.store import Store

SETS = ("heart", "radon", "landmine")
MOST_ROWS = 1000  # a larger set is cut to this many, by another draw in each split
UNLOGGED = ["--trainer.logger", "false", "--trainer.check_val_every_n_epoch", "1000"]  # which changes no result
QUICKER = ["--data.batch_size", "256", "--model.lr", "0.01", "--model.task_networks", "stacked"]  # fewer, larger steps
QUICKER += ["--method_options", "{agnostic: {task_networks: stacked}}"]


def sweep(data: Path, work: Path, name: str, split: int, extra: list[str]) -> Path:
    """Run or continue one sweep, with its output in a file."""
    folder, rows = work / f"{name}_{split}", pd.read_csv(data / f"{name}.csv", dtype=str)
    folder.mkdir(parents=True, exist_ok=True)
    rows.sample(min(len(rows), MOST_ROWS), random_state=split).sort_index().to_csv(folder / "table.csv", index=False)
    table = ["--data.root", str(folder / "table.csv"), "--data.domain", "task", "--data.target", "target"]
    options = ["--data.split_seed", str(split), "--refit", "--output", str(folder), *UNLOGGED, *QUICKER, *extra]
    with (folder / "log.txt").open("a", encoding="utf-8") as log, contextlib.redirect_stdout(log):
        try:
            command(["sweep", *table, *options])
        except SystemExit as stop:  # 1 also follows a setting that collapses, which both rules leave out
            if stop.code != 1:
                raise
    return folder


def losses_of(folder: Path) -> tuple[list[float], list[str]]:
    """The test loss of the earlier choice, of today's, and of today's refitted. Also the two choices' methods."""
    (store := Store(folder)).load()
    outcome = Outcome(store)
    if outcome.broken or outcome.unfinished("missing") or outcome.refit is None:
        raise SystemExit(f"The sweep in {folder} is incomplete. See its log.txt.")
    scores = {c: round(outcome.sign * outcome.values(c, f"val/{outcome.metric}").mean(), 9) for c in outcome.complete}
    choices = [max(scores, key=scores.__getitem__), outcome.selected]
    losses = [outcome.values(choice, "test/loss").mean() for choice in choices]
    return [*losses, outcome.refit["metrics"]["test/loss"]], [choice.method for choice in choices]


def main(args: list[str] | None = None) -> None:
    """Print a Markdown table. Further options go to every sweep."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="holds heart.csv, radon.csv and landmine.csv")
    parser.add_argument("work", type=Path, help="receives the sweeps")
    parser.add_argument("--sets", nargs="+", default=SETS)
    parser.add_argument("--splits", type=int, default=12)
    parser.add_argument("--only_train", action="store_true", help="print no test score")
    options, extra = parser.parse_known_args(args)
    folders = {name: [] for name in options.sets}
    for split in range(options.splits):
        for name in options.sets:
            folders[name].append(sweep(options.data, options.work, name, split, extra))
    if options.only_train:
        return
    found = {name: list(zip(*map(losses_of, own), strict=True)) for name, own in folders.items()}
    losses = {name: np.array(own[0]) for name, own in found.items()}
    changes = {name: 100 * (own[:, 1:] / own[:, :1] - 1) for name, own in losses.items()}
    changes["mean of the sets"] = np.mean(list(changes.values()), 0)
    print("| Set | Release 0.1.0 | Now | Change, % | Splits lower, equal, higher | Change with `--refit`, % |")
    print("|---" * 6 + "|")
    for name, own in changes.items():
        means = [f"{loss:.4f}" for loss in losses[name].mean(0)[:2]] if name in losses else ["", ""]
        chosen, refitted = (f"{column.mean():+.1f} ± {over_seeds(column):.1f}" for column in own.T)
        signs = ", ".join(str((np.sign(own[:, 0]) == sign).sum()) for sign in (-1, 0, 1))
        print("| " + " | ".join([name, *means, chosen, signs, refitted]) + " |")
    for name, (_, methods) in found.items():
        print(f"{name}:", "; ".join(" -> ".join(pair) for pair in methods))


if __name__ == "__main__":
    main()
