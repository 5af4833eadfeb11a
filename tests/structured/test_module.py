"""Ranking through the command line and through a Trainer."""

import csv
import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cross_learning import LowRankStructuredPrediction, UsageError, load
from cross_learning.cli import main
from cross_learning.cli.predicting import predict
from datamodules import RatingsDataModule, RotatedDigitsDataModule


def fit(preset, root, *options):
    paths = ["--data.root", str(root), "--trainer.default_root_dir", str(root.parent / "runs")]
    main(["fit", "--config", preset, *paths, "--data.halvings", "2", *options])
    return root.parent / "runs/version_0/checkpoints/last.ckpt"


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | {"enable_checkpointing": False, "accelerator": "cpu", "max_epochs": 3} | options)


def predictions(checkpoint, output, *options):
    predict(["--ckpt_path", str(checkpoint), "--output", str(output), *map(str, options)])
    return list(csv.DictReader(output.read_text().splitlines()))


@pytest.fixture(scope="module")
def ratings(tmp_path_factory, tastes, write_ratings):
    return write_ratings(tmp_path_factory.mktemp("ranking") / "ratings.csv", tastes)


@pytest.fixture(scope="module")
def checkpoint(ratings):
    return fit("movielens", ratings)


def test_test_needs_only_the_checkpoint_and_beats_popularity(checkpoint):
    main(["test", "--ckpt_path", str(checkpoint)])
    metrics = json.loads((checkpoint.parents[1] / "metrics.json").read_text())
    assert metrics["test/pairwise_loss"] < 0.7 * metrics["test/pairwise_loss_popularity"] < 0.35
    assert metrics["test/users"] == 45
    events = EventAccumulator(str(checkpoint.parents[1])).Reload()
    path = zip(events.Scalars("path/validation_loss"), events.Scalars("path/regularization"), strict=True)
    assert min(path, key=lambda point: point[0].value)[1].value == pytest.approx(metrics["regularization"])
    assert events.Scalars("test/pairwise_loss")[0].value == pytest.approx(metrics["test/pairwise_loss"])


def test_test_users_ratings_do_not_reach_the_model(checkpoint, ratings, tastes, write_ratings, tmp_path):
    changed = tastes.copy()
    changed[[int(user[1:]) for user in next(iter(RatingsDataModule(ratings).test_dataloader()))["users"]]] *= -1
    other = fit("sushi", write_ratings(tmp_path / "ratings.csv", changed))
    states = [torch.load(path, weights_only=True)["state_dict"]["_extra_state"] for path in (checkpoint, other)]
    for name in ("left", "right", "offset"):
        assert torch.equal(states[0]["predictor"][name], states[1]["predictor"][name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data.split_seed 1", "some test users were used to fit"),
        ("--data.test_fraction 0.4", "some test users were used to fit"),
        ("--data.max_items 5", "items are not those"),
    ],
)
def test_a_changed_split_is_refused(checkpoint, refused, options, message):
    assert message in refused(f"test --ckpt_path {checkpoint} {options}")


def test_numbered_users_are_known_again_after_their_rows_move(tmp_path, tastes, write_ratings, refused):
    path = write_ratings(tmp_path / "jester.csv", tastes, numbered=True)
    checkpoint = fit("jester", path)
    write_ratings(path, tastes[::-1], numbered=True)
    assert "The data or its split has changed" in refused(f"test --ckpt_path {checkpoint}")


def test_predict_ranks_each_users_unrated_items(checkpoint, tastes, tmp_path):
    model, rows = load(checkpoint), predictions(checkpoint, tmp_path / "out.csv", "--top", 2)
    columns = [int(item[1:]) for item in model.items]
    for user, order in enumerate(model(torch.tensor(tastes[:, columns])).tolist()):
        unrated = [model.items[item] for item in order if np.isnan(tastes[user, columns[item]])]
        written = [(int(row["rank"]), row["item"]) for row in rows if row["user"] == f"u{user}"]
        assert written == list(enumerate(unrated[:2], start=1))


def test_predict_takes_new_users_and_keeps_cells_text(checkpoint, tmp_path, capsys):
    inputs = tmp_path / "new.csv"
    inputs.write_text("user,item,rating\n=1+1,i0,9\n=1+1,i1,-9\nzoe,i0,-9\nzoe,i1,9\nzoe,other,1\n")
    rows = predictions(checkpoint, tmp_path / "out.csv", "--inputs", inputs, "--top", 0, "--include_rated")
    first, second = ([row["item"] for row in rows if row["user"] == user] for user in ("'=1+1", "zoe"))
    assert sorted(first) == sorted(second) and len(first) == 12
    assert first.index("i0") < first.index("i1") and second.index("i1") < second.index("i0")
    assert "does not rank 'other'" in capsys.readouterr().out
    with pytest.raises(UsageError, match="would overwrite"):
        predictions(checkpoint, inputs, "--inputs", inputs)
    inputs.write_text("user,item,rating\nzoe,other,1\n")
    with pytest.raises(UsageError, match="rates none of the model's items"):
        predictions(checkpoint, tmp_path / "out.csv", "--inputs", inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"penalty": "ridge"},
        {"kernel": "gaussian", "regularization": np.float64(5)},
        {"tasks": "pairs", "regularization": [100.0, 30.0]},
        {"solver": "descent", "rank": 6, "regularization": 40.0},
    ],
    ids=str,
)
def test_a_trainer_fits_once_and_its_checkpoint_ranks_alike(options, ratings, tmp_path):
    model, data, runner = LowRankStructuredPrediction(**options), RatingsDataModule(ratings, halvings=1), trainer()
    runner.fit(model, data)
    assert runner.global_step == 1
    assert runner.callback_metrics["val/pairwise_loss"] < runner.callback_metrics["val/pairwise_loss_popularity"]
    runner.save_checkpoint(tmp_path / "model.ckpt")
    (before,), (after,) = (runner.predict(each, data) for each in (model, load(tmp_path / "model.ckpt")))
    assert torch.equal(before["order"], after["order"]) and before["order"].shape == (150, 12)


def test_what_cannot_work_is_refused(ratings, tmp_path, write_ratings):
    model, data = LowRankStructuredPrediction(), RatingsDataModule(ratings)
    alike = RatingsDataModule(write_ratings(tmp_path / "likes.csv", np.ones((20, 5))))
    for action, message in (
        (lambda: model.check_trainer(trainer(devices=2, strategy="ddp_spawn")), "one device"),
        (lambda: trainer(precision="bf16-true").fit(model, data), "float64"),
        (lambda: trainer().test(model, data), "untrained"),
        (lambda: trainer().fit(model, RotatedDigitsDataModule()), "RatingsDataModule"),
        (lambda: trainer().fit(model, RatingsDataModule(ratings, val_fraction=0)), "no validation users"),
        (lambda: trainer().fit(model, alike), "no order to learn"),
        (lambda: LowRankStructuredPrediction(regularization=-1.0), "regularization is -1"),
        (lambda: LowRankStructuredPrediction(penalty="ridge", rank=3), "no rank"),
    ):
        with pytest.raises(UsageError, match=message):
            action()


def test_a_kernel_beyond_memory_names_the_options_to_change(ratings, monkeypatch):
    monkeypatch.setattr("cross_learning.structured.arrays.free_memory", lambda device: 10**6)
    with pytest.raises(UsageError, match=r"gaussian kernel of 2,400 samples needs .* Lower `max_users`"):
        trainer().fit(LowRankStructuredPrediction(kernel="gaussian"), RatingsDataModule(ratings))
