"""Domains that a run holds out, scores by its central network, and then adapts to."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import cross_learning
from cross_learning import Agnostic, FunctionalCrossLearning, UsageError
from datamodules import DataError, DomainFolderDataModule, TableDataModule
from tests.datamodules.helpers import gathered
from tests.helpers import IMAGES, QUICK, assert_same_state, image_tree, site_frame, trainer

SITES = ("east", "north", "south", "west")
STAGES = ("train", "val", "test")


def sites(frame, **options):
    return TableDataModule(frame, domain="site", target="price", ignore=["grade"], **options)


def ids(data, *stages):
    return set(torch.cat([data.sample_ids(stage) for stage in stages or STAGES]).tolist())


def fitted(data, **options):
    torch.manual_seed(0)
    trainer(4).fit(model := FunctionalCrossLearning(**{"network": "linear", "lr": 0.1} | options), data)
    return model.eval()


def test_holding_out_moves_no_sample_and_trains_as_if_the_domain_were_absent():
    frame = site_frame(160, SITES)
    frame.loc[frame.site == "north", "colour"] = "mauve"
    whole, data = sites(frame), sites(frame, hold_out=["North"])
    held = ids(data.held_out("all"))
    assert len(held) == 40 and data.spec["domains"] == ["east", "south", "west"]
    for stage in STAGES:
        assert ids(data, stage) == ids(whole, stage) - held
    for stage in ("train", "test"):
        assert ids(data.held_out(stage)) == ids(whole, stage) & held
    without = sites(frame[frame.site != "north"])
    assert data.spec == without.spec
    assert_same_state(fitted(data).state_dict(), fitted(without).state_dict())


@pytest.mark.parametrize("options", [{"epsilon": 5}, {"epsilon": "auto", "network": None, "lr": 1e-3}])
def test_the_central_network_and_then_the_adapted_one_are_scored_on_the_same_unseen_rows(options):
    frame = site_frame(200, SITES)
    frame.loc[frame.site == "north", "price"] += 60
    model = fitted(data := sites(frame, hold_out=["north"]), **options)
    (test := data.held_out("test")).adopt(model.spec, new_domains=True)
    (batch,) = test.test_dataloader()

    def rmse(domain):
        return pytest.approx(
            float((model(batch["inputs"], domain).detach() - batch["targets"]).square().mean().sqrt()), rel=1e-4
        )

    before = model.score_held_out(data)["held_out/rmse/north"]
    assert before == rmse(None) and len(batch["targets"]) == 10 and "north" not in model.spec["domains"]
    assert model.adapt(data) == ["north"] and model.spec["counts"][-1] == 36
    after = model.score_held_out(data)["held_out/rmse/north"]
    assert after == rmse("north") and after < before
    assert not ids(test) & set(model.seen.trained_on.tolist())
    with pytest.raises(UsageError, match="were trained on"):
        model.score_held_out(data, all_samples=True)
    assert "test/rmse/east" in trainer().test(model, data, verbose=False)[0]


def test_no_scored_row_shares_a_group_with_one_that_was_learnt_from():
    frame = site_frame(40, ("a", "b"))
    rows = np.arange(40)
    frame["part"] = np.where(rows < 30, "train", "test")
    frame["patient"] = [f"p{ {31: 0, 33: 1, 3: 2}.get(row, row) }" for row in rows]
    data = sites(frame, hold_out="b", split="part", group="patient", val_fraction=0)
    served = {}
    for name in ("train", "test", "all"):
        (part := data.held_out(name)).adopt(data.spec, new_domains=True)
        loader = part.constraint_dataloader() if name == "train" else part.test_dataloader()
        served[name] = gathered(loader, "indices")
    assert sorted(served["test"]) == [33, 35, 37, 39]
    assert sorted(served["train"]) == list(range(3, 30, 2))
    assert sorted(served["all"]) == [row for row in range(1, 40, 2) if row not in (3, 31)]


def test_what_cannot_be_held_out_or_scored_is_refused():
    frame = site_frame(60, SITES)
    for names, message in ((["nroth"], "names 'nroth'"), (SITES, "every domain")):
        with pytest.raises(DataError, match=message):
            sites(frame, hold_out=names).summary()
    trainer().fit(model := Agnostic(), data := sites(frame, hold_out=["west"]))
    with pytest.raises(UsageError, match="need a trained central network"):
        model.score_held_out(data)
    with pytest.raises(UsageError, match="No domain is held out"):
        model.score_held_out(sites(frame))


@pytest.mark.slow
def test_images_from_the_command(cli):
    image_tree(Path("images"), ("art", "photo", "sketch"))
    assert "Held out of training: 'photo', with 30" in cli(f"fit {IMAGES} --data.hold_out photo --name a").out
    assert "Scored on 30 samples" in cli("test --ckpt_path last --name a").out
    model = cross_learning.load("runs/a/checkpoints/last.ckpt")
    every = DomainFolderDataModule("images", image_size=8, hold_out=["photo"]).held_out("all")
    (batch,) = (every.on_after_batch_transfer(batch, 0) for batch in every.test_dataloader())
    accuracy = (model(batch["inputs"], None).argmax(1) == batch["targets"]).double().mean()
    assert json.loads(Path("runs/a/metrics.json").read_text())["held_out/accuracy/photo"] == pytest.approx(accuracy)

    out = cli("adapt --ckpt_path runs/a/checkpoints/last.ckpt --data.train_per_class 2 --epochs 2 --name b").out
    assert "the same 6 test samples" in out and "from 6 samples" in out
    scores = json.loads(Path("runs/b/metrics.json").read_text())
    assert "held-out" not in cli("test --ckpt_path last --name b").out
    tested = json.loads(Path("runs/b/metrics.json").read_text())
    for tag in ("loss/photo", "central/loss/photo"):
        assert tested[f"test/{tag}"] == pytest.approx(scores[f"held_out/{tag}"])


@pytest.mark.slow
def test_a_run_that_held_a_site_out_takes_other_files(cli, refused):
    frame = site_frame(90, ("010", "7", "no")).drop(columns="grade")
    frame.to_csv("all.csv", index=False)
    frame[frame.site == "010"].to_csv("held.csv", index=False)
    site_frame(12, ("new",), seed=1).drop(columns="grade").to_csv("new.csv", index=False)
    cli(f"fit {QUICK} --data.root all.csv --data.domain site --data.target price --data.hold_out [010] --name a")
    last = "--ckpt_path runs/a/checkpoints/last.ckpt"
    assert "all 30 are scored" in cli(f"test {last} --data.root held.csv").out
    assert "all 12 are scored" in cli(f"test {last} --data.root new.csv").out
    assert "from 12 samples" in cli(f"adapt {last} --data.root new.csv --epochs 1 --name b").out
    assert "Added '010'" in cli("adapt --ckpt_path runs/b/checkpoints/last.ckpt --epochs 1 --name c").out
    assert "held no domain out" in refused("adapt --ckpt_path runs/c/checkpoints/last.ckpt")
