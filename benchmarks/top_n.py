"""Top-ten lists beside most-popular, EASE and implicit's ALS. Results are kept, so an interrupted run resumes.

python -m benchmarks.top_n OUT --movielens DIR --lastfm FILE

Each user's items go 50/20/30 to training, validation and test, as in `cross-learning fit --config top_n`. Every method
takes the setting with the best NDCG on the validation items, is fitted again with those included, and is tested once.
"""

import argparse
import functools
import itertools
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix, diags_array, vstack

from cross_learning import LowRankStructuredPrediction
from cross_learning.structured.sparse import SparseMatrix
from cross_learning.structured.top_n import DAMPING, HALF_LIVES, TopNRanker, recent
from datamodules import RatingsDataModule

SETS = {
    "MovieLens, by time": ("movielens", {}),
    "MovieLens, at random": ("movielens", {"time_column": None}),
    "Last.fm": ("lastfm", {}),
}
DISCOUNTS = 1 / np.log2(np.arange(2, 12))


class Stage:
    """What each user has before a stage, and the items to be found in it."""

    def __init__(self, loader):
        batches = list(loader)
        self.users = [user for batch in batches for user in batch["users"]]
        self.known, self.held_out = (vstack([b[name] for b in batches]) for name in ("known", "held_out"))
        self.times = vstack([b["times"] for b in batches]) if "times" in batches[0] else None
        self.known.data[:] = self.held_out.data[:] = 1
        self.inputs = functools.cache(self._inputs)

    def _inputs(self, half_life):
        inputs = self.known.copy()
        if half_life < math.inf:
            inputs.data = recent(SparseMatrix.from_scipy(self.times), half_life).values.numpy()
        return inputs

    def figures(self, scores):
        """Recall and NDCG at 10 of each user who has a held-out item, in the order of their names."""
        scores[self.known.nonzero()] = -np.inf
        lists = torch.as_tensor(scores).topk(10).indices.numpy().copy()
        hits = self.held_out[np.arange(len(lists))[:, None], lists].toarray()
        possible = np.minimum(np.diff(self.held_out.indptr), 10)
        users = [user for user in np.argsort(self.users) if possible[user]]
        hits, possible = hits[users], possible[users]
        return {"recall": hits.sum(1) / possible, "ndcg": hits @ DISCOUNTS / DISCOUNTS.cumsum()[possible - 1]}


class MostPopular:
    settings = ({},)

    def __init__(self, known, seed):
        self.counts = known.sum(0)

    def fit(self):
        return lambda inputs: np.tile(self.counts, (inputs.shape[0], 1))


class EASE:
    """Steck's ridge autoencoder with a zero diagonal, through the users' Gram matrix, since they are the fewer."""

    settings = tuple({"damping": damping, "lam": 0.25 / 2**power} for damping in (0, DAMPING) for power in range(11))

    def __init__(self, known, seed):
        self.known, self._decomposed = known, functools.cache(self._decompose)

    def _decompose(self, damping):
        users, items = (np.maximum(self.known.sum(axis), 1) ** -float(damping) for axis in (1, 0))
        matrix = diags_array(users) @ self.known @ diags_array(items)
        matrix /= np.linalg.norm(matrix.data)
        values, vectors = np.linalg.eigh((matrix @ matrix.T).toarray())
        return values.astype("f"), (matrix.T @ vectors).astype("f"), items.astype("f")

    def fit(self, damping, lam):
        values, factors, scales = self._decomposed(damping)
        left = factors / (values + lam)
        diagonal = 1 - np.einsum("ij,ij->i", left, factors)  # of lam (G + lam I)^-1
        return lambda inputs: (inputs * scales).astype("f") @ left @ factors.T / (diagonal * scales)


class ALS:
    settings = tuple(
        {"factors": factors, "regularization": regularization, "alpha": alpha}
        for factors, regularization, alpha in itertools.product((16, 48, 128), (5, 15, 60, 200), (1, 2, 6, 20, 50))
        if 1 <= regularization / alpha <= 30
    )

    def __init__(self, known, seed):
        self.known, self.seed = known, seed

    def fit(self, **setting):
        model = AlternatingLeastSquares(**setting, iterations=10, num_threads=1, random_state=self.seed)
        model.fit(csr_matrix(self.known), show_progress=False)

        def scores(inputs):
            if (inputs.data == 1).all():
                return model.user_factors @ model.item_factors.T
            # To first order in the confidence, a user's factors are a linear map of the weighted items.
            items = model.item_factors
            system = items.T @ items + setting["regularization"] * np.eye(items.shape[1], dtype="f")
            return inputs.astype("f") @ items @ np.linalg.solve(system, items.T)

        return scores


def peer(kind, name, data, seed):
    """Two rows from one grid: the method as it is published, and with our weights of items among its settings."""
    val, test = Stage(data.val_dataloader()), Stage(data.test_dataloader())
    half_lives = HALF_LIVES if val.times is not None and kind is not MostPopular else HALF_LIVES[:1]
    method, tried = kind(val.known, seed), []
    for setting in kind.settings:
        scores = method.fit(**setting)
        tried += [(val.figures(scores(val.inputs(life)))["ndcg"].mean(), setting, life) for life in half_lives]
    plain = [entry for entry in tried if entry[2] == math.inf and not entry[1].get("damping")]
    method = kind(test.known, seed)
    for row, entries in ({name: plain} | ({f"{name} with our weights": tried} if plain != tried else {})).items():
        ndcg, setting, life = max(entries, key=lambda entry: entry[0])
        figures = test.figures(method.fit(**setting)(test.inputs(life)))
        yield row, ndcg, setting | {"half_life": life}, figures


def ours(penalty, name, data, seed):
    ranker = TopNRanker(LowRankStructuredPrediction(penalty, objective="top_n").hparams)
    ranker.fit(*data.train_dataloader(), torch.device("cpu"), lambda point: None)
    test = Stage(data.test_dataloader())
    times = None if test.times is None else SparseMatrix.from_scipy(test.times)
    scores = ranker.scores(SparseMatrix.from_scipy(test.known), times).numpy()
    yield name, ranker.validated["ndcg_at_10"], ranker.chosen, test.figures(scores)


METHODS = {
    "most-popular": functools.partial(peer, MostPopular),
    "EASE": functools.partial(peer, EASE),
    "ALS": functools.partial(peer, ALS),
    "ridge": functools.partial(ours, "ridge"),
    "trace norm": functools.partial(ours, "trace_norm"),
}


def report(results):
    """Each user's figure is averaged over the seeds. Entries are the mean ± standard error over the users."""

    def entry(values, sign=""):
        return f"{values.mean():{sign}.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}"

    sets, rows = (list(dict.fromkeys(result[key] for result in results)) for key in ("set", "row"))
    for metric in ("recall", "ndcg"):
        found = {name: {} for name in sets}
        for name, row in itertools.product(sets, rows):
            if seeds := [result[metric] for result in results if (result["set"], result["row"]) == (name, row)]:
                found[name][row] = np.mean(seeds, axis=0)
        lines = [[metric, *sets], ["---"] * (len(sets) + 1)]
        lines += [[row, *(entry(each[row]) if row in each else "" for each in found.values())] for row in rows]
        lines.append(["trace norm minus the best peer"])
        for each in found.values():
            peers = [values for row, values in each.items() if row not in ("ridge", "trace norm")]
            both = peers and "trace norm" in each
            lines[-1].append(entry(each["trace norm"] - max(peers, key=np.mean), "+") if both else "")
        print("\n".join(f"| {' | '.join(line)} |" for line in lines), end="\n\n")


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="folder for top_n.jsonl")
    parser.add_argument("--movielens", help="the folder of u.data")
    parser.add_argument("--lastfm", help="user_artists.dat of hetrec2011-lastfm-2k")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args(args)
    arguments.output.mkdir(parents=True, exist_ok=True)
    log = arguments.output / "top_n.jsonl"
    results = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    done = {(result["set"], result["seed"], result["row"]) for result in results}
    for seed, (name, (flag, options)) in itertools.product(range(arguments.seeds), SETS.items()):
        if not getattr(arguments, flag):
            continue
        data = RatingsDataModule(getattr(arguments, flag), split_seed=seed, **options)
        data.split_within_users(True)
        for method in (method for method in arguments.methods if (name, seed, method) not in done):
            start = time.process_time()
            for row, validation, setting, figures in list(METHODS[method](method, data, seed)):
                result = {"set": name, "seed": seed, "row": row, "validation": validation, "setting": setting}
                result["cpu_seconds"] = time.process_time() - start
                results.append(result | {metric: values.tolist() for metric, values in figures.items()})
                with log.open("a") as file:
                    print(json.dumps(results[-1]), file=file)
    report(results)


if __name__ == "__main__":
    main()
