"""The runs stored in fixtures/release_dfa77c2.tar.xz, observed by the command and documented names alone.

`python -m tests.released.cases_dfa77c2 NAME`, run under that release, stored them. The archive is never made again.
"""

import contextlib
import json
import pickle
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback

import cross_learning
from cross_learning import CrossLearningClassifier, CrossLearningRegressor
from datamodules import TableDataModule
from tests import encoders
from tests.helpers import image_tree, site_frame
from tests.released.cases import command, read_columns

CPU = "--trainer.accelerator cpu"
SITES = "--data.root sites.csv --data.domain site"
PRICES = f"{SITES} --data.target price --data.ignore [grade,cheap,red]"
SMALL_AUTO = "--model.epsilon auto --model.network linear --trainer.max_epochs 3"
STOPPED = "--data.batch_size 12 --model.lr 0.02 --model.epsilon 0.0001 --trainer.max_epochs 3 --trainer.max_steps 5"
IMAGES = f"--data.root images --data.image_size 8 --data.cache_dir cache {STOPPED}"
CNN = f"{IMAGES} --model.network '{{class_path: small_cnn, init_args: {{widths: [8]}}}}' --data.image_size 4"
REVIEWS = "--data.root reviews.csv --data.domain shop --data.target rating --data.text review --data.cache_dir cache"
READ = "--data.domain site --data.target y --model.network linear --model.epsilon 0.01 --model.lr 0.05"
READ += " --trainer.max_epochs 2 --data.batch_size 64"


def adapters(arguments):
    return f"--model.task_networks '{{class_path: adapters, init_args: {{{arguments}}}}}'"


RUNS = {
    "auto_numbers": f"{PRICES} --trainer.max_epochs 4",
    "auto_classes": f"{SITES} --data.target colour --data.ignore [grade,cheap,red] {SMALL_AUTO}",
    "auto_label_sets": f"{SITES} --data.target [cheap,red] --data.ignore [grade,price] {SMALL_AUTO}",
    "auto_stopped": f"{SITES} --data.target grade --data.ignore [price,cheap,red] {SMALL_AUTO} --data.batch_size 8",
    "adapters_head": f"{CNN} --model.task_networks adapters",
    "adapters_last": f"{PRICES} {STOPPED} --model.network '{{class_path: mlp, init_args: {{hidden: [4, 4]}}}}' "
    + adapters("layers: 1, lr_factor: 3"),
    "adapters_all": f"{CNN} " + adapters("layers: all, rank: 2, shared: frozen"),
    "vit_adapters": f"{IMAGES} --model.network hf/./vit " + adapters("layers: 6, rank: 2"),
    "dinov2_backbone": f"{IMAGES} --model.backbone hf/./dinov2 --model.network linear",
    "text": f"{REVIEWS} --model.backbone hf/./bert {SMALL_AUTO}",
    "top_n": "--config top_n --data.root ratings.csv",
    "cells": f"--data.root cells.csv {READ}",
    "copies": f"--data.root copies.csv {READ}",
    "rare_class": f"--data.root rare.csv {READ}",
    "time": f"--data.root visits.csv --data.time day --data.ignore [patient] {READ}",
    "groups": f"--data.root visits.csv --data.group patient {READ}",
    "folder": f"--data.root by_site {READ}",
    "partitions": f"--data.root by_season {READ}",
}
"""Each is stored as NAME/last.ckpt and NAME/config.yaml."""
UNFINISHED = ["auto_stopped", *(name for name, options in RUNS.items() if "max_steps" in options)]
DERIVED = {
    "adapted_auto": "adapt --ckpt_path runs/auto_classes/checkpoints/last.ckpt --data.root east.csv",
    "adapted_by_steps": "adapt --ckpt_path runs/adapters_last/checkpoints/last.ckpt --data.root east.csv --epochs 3",
    "stripped": "strip --ckpt_path runs/adapters_last/checkpoints/last.ckpt",
}
"""Each is stored as NAME/last.ckpt."""
ESTIMATORS = ("regressor.ckpt", "classifier.ckpt", "classifier.pickle")
TABLES = {
    "cells": {"root": "cells.csv"},
    "copies": {"root": "copies.csv"},
    "rare_class": {"root": "rare.csv", "val_fraction": 0.2},
    "time": {"root": "visits.csv", "time": "day", "ignore": ["patient"]},
    "time_and_groups": {"root": "visits.csv", "time": "day", "group": "patient"},
    "groups": {"root": "visits.csv", "group": "patient", "split_seed": 2},
    "texts": {"root": "reviews.csv", "domain": "shop", "target": "rating", "text": "review"},
}
SWEEP = f"sweep {PRICES} --methods functional --epsilons [0.01] --seeds 1 --folds 2 --jobs 1 --model.network linear"
SWEEP += f" --model.lr 0.05 --trainer.max_epochs 2 {CPU} --trainer.logger false"


def _inputs(name):
    if name in DERIVED:
        return "--inputs with_east.csv --unknown_domains central"
    if name == "top_n":
        return "--top 3"
    if "--data.root images" in RUNS[name]:
        return "--inputs images/art/cat --domain art"
    if name in ("folder", "partitions"):
        return "--inputs visits.csv"
    return f"--inputs {RUNS[name].split('--data.root ')[1].split()[0]} --unknown_domains central"


def figures(name, checkpoint=None):
    """A checkpoint's test scores, and the first rows of each column of its predictions."""
    checkpoint = checkpoint or f"{name}/last.ckpt"
    command(f"test --ckpt_path {checkpoint} {CPU}")
    folder = Path(checkpoint.removesuffix("last.ckpt").removesuffix("checkpoints/"))
    scores = json.loads((folder / "metrics.json").read_text())
    command(f"predict --ckpt_path {checkpoint} {_inputs(name)}")
    predictions = {title: cells[:24] for title, cells in read_columns("predictions.csv")}
    return {tag: value for tag, value in scores.items() if tag.startswith("test/")} | predictions


def continued(name):
    command(f"fit --ckpt_path {name}/last.ckpt --name continued {CPU}")
    return figures(name, "runs/continued/checkpoints/last.ckpt")


def repeated(name):
    command(f"fit --config {name}/config.yaml --name repeated")
    return figures(name, "runs/repeated/checkpoints/last.ckpt")


def estimates(file):
    model = pickle.loads(Path(file).read_bytes()) if file.endswith(".pickle") else cross_learning.load(file)
    X, differences = pd.read_csv("cells.csv", keep_default_na=False).head(24), model.differences()
    found = {"predict": model.predict(X), "domains_": model.domains_, "distance": differences["distance"].to_numpy()}
    if isinstance(model, CrossLearningRegressor):
        found["predict_interval"] = model.predict_interval(X)
    else:
        found |= {"predict_proba": model.predict_proba(X), "classes_": model.classes_}
    return {name: np.asarray(values).tolist() for name, values in found.items()}


def fingerprints(name):
    data = TableDataModule(**{"domain": "site", "target": "y", "reader": 2} | TABLES[name])
    return {stage: data.sample_ids(stage).tolist() for stage in ("train", "val", "test")}


def finished_sweep():
    """The columns of results.csv and folds.csv, and the recommendation, once the second shard has run."""
    command(f"{SWEEP} --shard 1/2")
    found = {f"{file} {title}": cells for file in ("results", "folds") for title, cells in _timeless(file)}
    return found | {"selected": json.loads(Path("sweep/summary.json").read_text())["selected"]["method"]}


def _timeless(file):
    return [(title, cells) for title, cells in read_columns(f"sweep/{file}.csv") if title != "seconds"]


def _write_tables():
    rng = np.random.default_rng(0)

    def noise(rows):
        return rng.normal(size=rows).round(2)

    sites = site_frame(66, ("north", "far south", "Zürich", "east"))
    sites = sites.assign(cheap=(sites["price"] < 265).astype(int), red=(sites["colour"] == "red").astype(int))
    sites.to_csv("with_east.csv", index=False)
    sites[sites["site"] != "east"].to_csv("sites.csv", index=False)
    sites[sites["site"] == "east"].head(8).to_csv("east.csv", index=False)
    cells = {
        "No": np.arange(1, 121),
        "site": np.resize(["NA", "EU", "APAC", "eu"], 120),
        "genotype": rng.choice(["aa", "Aa", "AA"], 120),
        "dose": np.where(np.arange(120) % 20 == 2, np.resize([50] * 20 + [100] * 20, 120), rng.random(120).round(2)),
        "day": np.where(np.arange(120) % 50 == 5, 20100101, 20091201 + rng.integers(31, size=120)),
        "born": pd.date_range("1940-01-15", "1999-12-15", periods=120).strftime("%m/%d/%y")[rng.permutation(120)],
        "insured": rng.choice(["True", "1", "False", "0"], 120),
        "region": rng.choice(["NA", "EU", ""], 120),
        "y": noise(120),
    }
    pd.DataFrame(cells).to_csv("cells.csv", index=False)
    once = pd.DataFrame({"site": np.resize(["a", "b"], 20), **{name: noise(20) for name in ("u", "v", "w", "y")}})
    pd.concat([once] * 3).to_csv("copies.csv", index=False)
    rare = {"site": np.repeat(list("abcdefgh"), 10), "x": noise(80), "y": np.resize(["ill"] + ["well"] * 9, 80)}
    pd.DataFrame(rare).to_csv("rare.csv", index=False)
    days = np.r_[0:20, 0:40, 30:50]  # one site closes early, and one opens late
    visits = pd.DataFrame({"site": np.repeat(list("abc"), [20, 40, 20]), "day": days, "x": noise(80), "y": noise(80)})
    visits.assign(patient=[f"p{row // 2}" for row in range(80)]).to_csv("visits.csv", index=False)
    Path("by_site").mkdir()
    for site, rows in visits.groupby("site"):
        rows.drop(columns="site").to_csv(f"by_site/{site}.csv", index=False)
    seasons = visits.assign(season=np.resize(["dry", "wet"], 80))
    seasons.to_parquet("by_season", partition_cols=["season"], index=False, basename_template="part-{i}.parquet")
    reviews = encoders.reviews(20)[["review", "rating"]]
    pd.concat(reviews.assign(shop=shop) for shop in ("books", "toys")).to_csv("reviews.csv", index=False)


def _store_estimators():
    X = pd.read_csv("cells.csv", keep_default_na=False)
    y, options = X.pop("y"), {"domain": "site", "max_epochs": 3, "model_options": {"network": "linear"}}
    CrossLearningRegressor(**options).fit(X, y).save("regressor.ckpt")
    CrossLearningClassifier(**options, epsilon=0.1).fit(X, np.where(y > 0.3, 1, -1)).save("classifier.ckpt")
    Path("classifier.pickle").write_bytes(pickle.dumps(cross_learning.load("classifier.ckpt")))


def _movable(value):
    """With every path relative to the working directory."""
    if isinstance(value, dict):
        return type(value)((_movable(key), _movable(entry)) for key, entry in value.items())
    if isinstance(value, list):
        return list(map(_movable, value))
    return value.replace(f"{Path.cwd()}/", "") if isinstance(value, str) else value


def store_checkpoint(source, name):
    Path(name).mkdir()
    checkpoint = torch.load(source, weights_only=True)
    torch.save(_movable(checkpoint) | {"state_dict": checkpoint["state_dict"]}, f"{name}/last.ckpt")


@contextlib.contextmanager
def _terminated_at(step):
    """As a cluster ends a job. `max_steps` would let auto finish."""

    def terminate(trainer, *_):
        if trainer.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(Callback, "on_train_batch_start", staticmethod(terminate)), contextlib.suppress(SystemExit):
        yield


def store_runs():
    image_tree(Path("images"), count=6)
    _write_tables()
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "ratings.csv", ".")
    encoders.SIZES.update(hidden_size=4, intermediate_size=4)
    encoders.text_model(Path("bert"), "mean_tokens")
    encoders.image_model(Path("vit"), "ViT")
    encoders.image_model(Path("dinov2"))
    for name, options in RUNS.items():
        with _terminated_at(5) if name == "auto_stopped" else contextlib.nullcontext():
            command(f"fit {options} {CPU} --name {name}")
        store_checkpoint(f"runs/{name}/checkpoints/last.ckpt", name)
        Path(name, "config.yaml").write_text(_movable(Path("runs", name, "config.yaml").read_text()))
    for name, line in DERIVED.items():
        made = f"runs/{name}/checkpoints/last.ckpt"
        command(f"{line} --output {made}" if name == "stripped" else f"{line} --name {name}")
        store_checkpoint(made, name)
    _store_estimators()
    expected = {"figures": {name: figures(name) for name in (*RUNS, *DERIVED)}, "continued": {}}
    for name in UNFINISHED:
        expected["continued"][name] = continued(name)
        shutil.rmtree("runs")
    expected["estimates"] = {file: estimates(file) for file in ESTIMATORS}
    expected["fingerprints"] = {name: fingerprints(name) for name in TABLES}
    command(f"{SWEEP} --shard 0/2")
    for with_absolute_paths in [*Path("sweep").rglob("*.ckpt"), Path("sweep/report.html"), Path("sweep/summary.json")]:
        with_absolute_paths.unlink()
    shutil.copytree("sweep", "half")
    expected["sweep"] = finished_sweep()
    shutil.rmtree("sweep")
    Path("half").rename("sweep")
    rounded = json.loads(json.dumps(expected), parse_float=lambda text: float(f"{float(text):.6g}"))
    Path("expected.json").write_text(json.dumps(rounded))
    for made in [*Path().glob("*/events.*"), *Path().glob("*/metrics.json"), Path("predictions.csv")]:
        made.unlink()
    shutil.rmtree("cache")


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_runs()
        shutil.make_archive(str(archive), "xztar")
