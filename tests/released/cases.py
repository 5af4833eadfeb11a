"""The runs stored in fixtures/release_42a0912.zip, and how each is observed.

`python -m tests.released.cases ZIP`, run under a release, stores them. A released archive is never made again.
"""

import contextlib
import csv
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn

import cross_learning
from cross_learning.cli import main
from datamodules import RatingsDataModule, TableDataModule
from tests.helpers import image_tree, write_table

TINY = "--model.network '{class_path: mlp, init_args: {hidden: [3]}}'"
IMAGES = "--data.root images --data.image_size 4 --data.batch_size 12 --data.cache_dir cache"
PRICES = (
    f"{TINY} --data.root sites.csv --data.domain site --data.target price --data.ignore [grade] --data.batch_size 21"
)
GRADES = f"{PRICES} --data.target grade --data.ignore [price]"
MANY = f"{TINY} --data SyntheticRegressionDataModule --data.tasks 8 --data.samples 10 --data.features 2"
MANY += " --data.batch_size 20"
CNN = "--model.network '{class_path: small_cnn, init_args: {widths: [8]}}'"
INNER_PATHS = (
    "--model.network cross_learning.networks.built_in.linear --model.distance cross_learning.constraints.distances.kl "
    "--model.scheduler cross_learning.modules.optimization.cosine"
)
CASES = {
    "functional_images": f"{IMAGES} {CNN} --data.augment true --model.epsilon 0.001",
    "functional_table": f"{PRICES} --model.epsilon '{{north: 0.0001, south: 0.01, Zürich: inf}}' --model.clip 0.5",
    "functional_stacked": f"{MANY} --model.epsilon 0.0001 --model.weighting sample",
    "functional_backbone": f"{IMAGES} --model.backbone timm/tiny --model.network linear --model.epsilon 0.001",
    "functional_at_zero": f"{GRADES} --model.epsilon 0",
    "functional_at_inf": f"{GRADES} --model.epsilon inf",
    "algorithm_1": f"{GRADES} --model.warm_start 0 --model.supervise_central false --model.distance l1 "
    "--model.dual_lr 2 --model.epsilon 0.001 --model.constraint_evaluation exact --model.optimizer momentum",
    "inner_paths": f"{GRADES} {INNER_PATHS} --model.epsilon 0.0001",
    "parametric_images": f"{IMAGES} --model ParametricCrossLearning --model.network tests.helpers.noisy_network "
    "--model.epsilon 0.05",
    "parametric_stacked": f"{MANY} --model ParametricCrossLearning --model.epsilon 0.05",
    "consensus": f"{GRADES} --model Consensus --model.class_weights balanced --model.metric balanced_accuracy",
    "agnostic": f"{PRICES} --model Agnostic --model.metric mae_worst",
    "agnostic_stacked": f"{MANY} --model Agnostic",
    "fine_tuning": f"{PRICES} --model FineTuning --model.warm_start 0.75",  # stops within the warm start
    "shared_trunk": f"{GRADES} --model SharedTrunk",
}
RANKING = "--config movielens --data.root ratings.csv --data.halvings 2"
SWEEP = f"sweep {GRADES} --seeds 1 --trainer.max_epochs 2 --trainer.accelerator cpu --trainer.logger false"
TABLES = {
    "prices": {"target": "price", "ignore": ["grade"]},
    "grades": {"target": "grade", "group": "size", "split_seed": 3},
    "few": {"target": "grade", "categorical": ["size"], "train_per_class": 3, "val_per_class": 2, "draw": 1},
}


def tiny_backbone(name, pretrained, num_classes):
    """Stands in for timm.create_model."""
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    network.pretrained_cfg = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    return network


def command(line):
    with mock.patch("timm.create_model", tiny_backbone):
        main(shlex.split(line))


def read_columns(path):
    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with Path(path).open(encoding="utf-8", newline="") as file:
        return [(title, list(map(parsed, cells))) for title, *cells in zip(*csv.reader(file), strict=True)]


def state_of(path):
    """What a checkpoint says of its training so far."""
    checkpoint = torch.load(path, weights_only=True)
    weights = {key: value.flatten().tolist() for key, value in checkpoint["state_dict"].items()}
    history = {
        f"{tag} {epoch}": value
        for epoch, values in enumerate(checkpoint["cross_learning"]["history"])
        for tag, value in values.items()
    }
    return weights | history | {"position": list(checkpoint["cross_learning"]["position"])}


def scores(name):
    command(f"test --ckpt_path {name}/last.ckpt --trainer.accelerator cpu")
    return json.loads(Path(name, "metrics.json").read_text())


def predictions(name):
    if "stacked" in name:  # trained on tensors, which `predict` does not read
        model = cross_learning.load(f"{name}/last.ckpt")
        return {domain: model(torch.eye(2), domain).flatten().tolist() for domain in model.spec["domains"]}
    if name == "ranking":
        inputs = "ratings.csv --include_rated --top 3"
    else:
        inputs = "images/art --domain art" if IMAGES in CASES[name] else "sites.csv"
    command(f"predict --ckpt_path {name}/last.ckpt --inputs {inputs}")
    return dict(read_columns("predictions.csv"))


def continued(name):
    command(f"fit --ckpt_path {name}/last.ckpt --name {name}_continued --trainer.accelerator cpu")
    metrics = json.loads(Path("runs", f"{name}_continued", "metrics.json").read_text())
    return state_of(f"runs/{name}_continued/checkpoints/last.ckpt") | metrics


def repeated(name):
    command(f"fit --config {name}/config.yaml --name {name}_repeated")
    return state_of(f"runs/{name}_repeated/checkpoints/last.ckpt")


def finished_sweep():
    """The columns of results.csv, once the second shard has run."""
    command(f"{SWEEP} --shard 1/2")
    return [(title, cells) for title, cells in read_columns("sweep/results.csv") if title != "seconds"]


def fingerprints():
    found = {}
    for stage in ("train", "val", "test"):
        for name, options in TABLES.items():
            data = TableDataModule("sites.csv", "site", reader=1, **options)
            found[f"{name} {stage}"] = data.sample_ids(stage).tolist()
        for name in ("ratings.csv", "jester.csv"):
            found[f"{name} {stage}"] = RatingsDataModule(name).user_ids(stage).tolist()
    return found


def store_runs():
    image_tree(Path("images"), count=8)
    write_table(Path("sites.csv"))
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "ratings.csv", ".")
    np.savetxt(
        "jester.csv", np.c_[np.full(12, 5), np.random.default_rng(0).uniform(-9, 9, (12, 5)).round(2)], "%g", ","
    )
    expected = {"fingerprints": fingerprints()}
    stopped = "--model.lr 0.02 --trainer.accelerator cpu --trainer.max_epochs 4 --trainer.max_steps 8"
    for name, options in (CASES | {"ranking": RANKING}).items():
        command(f"fit {options} {'' if name == 'ranking' else stopped} --name {name}")
        Path(name).mkdir()
        checkpoint = torch.load(f"runs/{name}/checkpoints/last.ckpt", weights_only=True)
        data = checkpoint["datamodule_hyper_parameters"]
        data.update({key: Path(data[key]).name for key in ("root", "cache_dir") if key in data})  # so that it can move
        torch.save(checkpoint, f"{name}/last.ckpt")
        config = Path("runs", name, "config.yaml").read_text()
        Path(name, "config.yaml").write_text(config.replace(f"{Path.cwd()}/", ""))
        observations = (scores, predictions) if name == "ranking" else (scores, predictions, continued)
        expected[name] = {observe.__name__: observe(name) for observe in observations}
    command(f"{SWEEP} --shard 0/2")
    for with_absolute_paths in [*Path("sweep").rglob("*.ckpt"), Path("sweep/report.html"), Path("sweep/summary.json")]:
        with_absolute_paths.unlink()
    shutil.copytree("sweep", "half")
    expected["sweep"] = finished_sweep()
    shutil.rmtree("sweep")
    Path("half").rename("sweep")
    Path("expected.json").write_text(json.dumps(expected))
    for made in [*Path().glob("*/events.*"), *Path().glob("*/metrics.json"), Path("predictions.csv")]:
        made.unlink()
    for made in ("runs", "cache"):
        shutil.rmtree(made)


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        store_runs()
        shutil.make_archive(str(archive.with_suffix("")), "zip")
