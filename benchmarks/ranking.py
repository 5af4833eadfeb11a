"""Pairwise loss on new users, for the trace norm and its peers. Results are kept, so an interrupted run resumes.

python -m benchmarks.ranking OUT --movielens DIR --jester1 FILE --jester3 FILE --sushi DIR
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np

from benchmarks.ranking_peers import METHODS, Split
from cross_learning.structured import PairwiseLoss
from datamodules.ratings import RatingsDataModule
from datamodules.ratings.splitting import dense

SETS = {"movielens": {"halvings": 4}, "jester1": {}, "jester2": {}, "jester3": {}, "sushi": {}}
OURS = ("popularity", "ridge", "trace norm", "trace norm, pair tasks")


def mean_loss(rank, known, held_out):
    return float(np.nanmean(PairwiseLoss()(rank(known, ~np.isnan(held_out)), held_out)))


def load(name, root, seed):
    """The split that `cross-learning fit --data.split_seed SEED` uses, and the test users' halves."""
    data = RatingsDataModule(root, split_seed=seed, **SETS[name])
    (batch,) = data.train_dataloader()
    arrays = [dense(batch[key]) for key in ("ratings", "known", "held_out")]
    arrays += [dense(batch["validation"][key]) for key in ("known", "held_out")]
    test = [np.concatenate([dense(batch[key]) for batch in data.test_dataloader()]) for key in ("known", "held_out")]
    return Split(*arrays, seed), test


def run(method, split, test):
    """Only the setting that validates best ever meets the test users."""
    start = time.process_time()
    scored = ((mean_loss(rank, split.val_known, split.val_held_out), name, rank) for name, rank in method(split))
    validation, setting, rank = min(scored, key=lambda entry: entry[0])
    seconds = time.process_time() - start
    return {"validation": validation, "setting": setting, "cpu_seconds": seconds, "test": mean_loss(rank, *test)}


def popularity_with_zeros(root):
    """What one order for everybody scores under the authors' rule, that an unrated film has the rating 0."""
    data = RatingsDataModule(root, halvings=1)
    (train,) = data.train_dataloader()
    test = np.concatenate(
        [np.fmax(dense(batch["known"]), dense(batch["held_out"])) for batch in data.test_dataloader()]
    )
    order = np.argsort(-np.nan_to_num(dense(train["ratings"])).mean(0))
    return np.nanmean(PairwiseLoss()(np.tile(order, (len(test), 1)), np.nan_to_num(test)))


def interval(values, sign=""):
    error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
    return f"{np.mean(values):{sign}.4f} ± {error:.4f}"


def report(results):
    """Mean ± standard error over seeds. Differences are paired by seed."""
    losses = {}
    for result in results:
        losses.setdefault(result["set"], {}).setdefault(result["method"], {})[result["seed"]] = result["test"]

    def difference(methods, others):
        if "trace norm" not in methods or not (others := [other for other in others if other in methods]):
            return ""
        ours, theirs = methods["trace norm"], min((methods[o] for o in others), key=lambda m: np.mean([*m.values()]))
        return interval([ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()], "+")

    rows = [["", *losses], ["---"] * (len(losses) + 1)]
    for method in METHODS:
        rows.append([method, *(interval([*m[method].values()]) if method in m else "" for m in losses.values())])
    for label, others in (("ridge", ["ridge"]), ("best peer", [name for name in METHODS if name not in OURS])):
        rows.append([f"trace norm minus {label}", *(difference(methods, others) for methods in losses.values())])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="folder for results.jsonl")
    for name in SETS:
        parser.add_argument(f"--{name}", help="as for --data.root")
    parser.add_argument("--seeds", type=int, default=3)
    default = [name for name in METHODS if name != "trace norm, pair tasks"]
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=default)
    arguments = parser.parse_args(args)
    arguments.output.mkdir(parents=True, exist_ok=True)
    log = arguments.output / "results.jsonl"
    results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    done = {(result["set"], result["seed"], result["method"]) for result in results}
    for seed, name in itertools.product(range(arguments.seeds), SETS):
        wanted = [method for method in arguments.methods if (name, seed, method) not in done]
        if not (getattr(arguments, name) and wanted):
            continue
        split, test = load(name, getattr(arguments, name), seed)
        for method in wanted:
            results.append({"set": name, "seed": seed, "method": method, **run(METHODS[method], split, test)})
            with log.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    report(results)
    if arguments.movielens:
        print(f"\nPopularity on all films, unrated ones scored as 0: {popularity_with_zeros(arguments.movielens):.3f}")


if __name__ == "__main__":
    main()
