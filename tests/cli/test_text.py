"""Tables with text, from the command and the estimators."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cross_learning
from cross_learning import CrossLearningClassifier
from cross_learning.core.networks.text import TextBackbone
from datamodules import TableDataModule
from datamodules.tables import embeddings
from datamodules.tables.table import Distinct
from tests.encoders import reviews, text_model
from tests.helpers import trainer
from tests.sweep.helpers import no_figures  # noqa: F401

DATA = "--data.root reviews.csv --data.domain shop --data.target rating"
CHECKPOINT = "runs/version_0/checkpoints/last.ckpt"


@pytest.fixture
def encoder(tmp_path):
    reviews().to_csv("reviews.csv", index=False)
    return text_model(tmp_path / "encoder", "mean_tokens", normalize=True)


@pytest.fixture
def embedded(monkeypatch):
    """The number of texts in each pass of a frozen encoder."""
    counts, embed = [], TextBackbone._embed
    monkeypatch.setattr(TextBackbone, "_embed", lambda self, tokens: counts.append(len(tokens)) or embed(self, tokens))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(
    "role",
    ["--model.backbone", "--config finetune_text --model.lr 0.01 --model.network", "--model.lr 0.01 --model.network"],
)
def test_a_model_learns_from_text_and_then_needs_no_hub(role, encoder, cli, refused, tmp_path):
    cli(f"fit {role} {encoder} {DATA} --data.text [review,title] --data.batch_size 16 --trainer.max_epochs 6")
    shutil.rmtree(tmp_path / "encoder")
    reviews(40, seed=1).to_csv("new.csv", index=False)
    cli(f"predict --ckpt_path {CHECKPOINT} --inputs new.csv --keep rating")
    before = pd.read_csv("predictions.csv")
    assert (before["label"] == before["rating"]).mean() > 0.8
    reviews(10, ["games"], seed=2).to_csv("games.csv", index=False)
    cli(f"adapt --ckpt_path {CHECKPOINT} --data.root games.csv --name more --epochs 1")
    pd.concat([reviews(40, seed=1), reviews(3, ["games"])]).to_csv("new.csv", index=False)
    cli("predict --ckpt_path runs/more/checkpoints/last.ckpt --inputs new.csv")
    np.testing.assert_allclose(pd.read_csv("predictions.csv")["probability/up"][:40], before["probability/up"], 0, 1e-5)
    assert "tokenizer" in refused(f"export --ckpt_path {CHECKPOINT} --output model.onnx")


def test_cached_features_give_what_raw_text_gives_and_are_computed_once(encoder, embedded):
    frame = reviews()[["shop", "review", "rating"]]
    for draw in (0, 1):
        data = TableDataModule(frame, "shop", "rating", text="review", draw=draw)
        model = cross_learning.Consensus(backbone=encoder, network="linear")
        (run := trainer()).fit(model, data)
    assert sum(embedded) == frame["review"].nunique()
    (batch,) = run.predict(model, data)
    torch.testing.assert_close(model(frame["review"][batch["indices"].numpy()].tolist(), None), batch["outputs"])
    training = np.concatenate([step["indices"] for step in data.constraint_dataloader()])
    torch.testing.assert_close(model.backbone.mean[0], model.backbone.embed(frame["review"][training].tolist()).mean(0))


def test_another_limit_or_other_weights_have_features_of_their_own(encoder, embedded, tmp_path):
    for name, limit in ((encoder, None), (encoder, 8), (text_model(tmp_path / "other", "mean_tokens", True, 1), None)):
        data = TableDataModule("reviews.csv", "shop", "rating", text="review", max_tokens=limit)
        (model := cross_learning.Consensus(backbone=name)).build(data.spec)
        model.attach(data, model.device)
    assert embedded == [reviews()["review"].nunique()] * 3


def test_the_cache_computes_only_what_is_new_or_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(embeddings, "_TEXTS_PER_PART", 2)
    asked = []
    embedder = embeddings.Embedder(lambda texts: asked.extend(texts) or torch.tensor([[len(t)] for t in texts]), 1, "")

    def lengths(*texts):
        asked.clear()
        return embeddings.cached_embeddings({"c": Distinct(list(texts), None)}, embedder, tmp_path)[0][:, 0].tolist()

    assert (lengths("a", "ccc", "bb"), asked) == ([1, 3, 2], ["ccc", "bb", "a"])
    assert (lengths("bb", "dddd", "a"), asked) == ([2, 4, 1], ["dddd"])
    next(tmp_path.glob("texts_*/*-2/features")).write_bytes(b"")
    assert (lengths("a", "ccc", "bb"), asked) == ([1, 3, 2], ["ccc", "bb"])


def test_an_estimator_takes_raw_text(encoder, embedded):
    frame, new = reviews()[["shop", "review", "rating"]], reviews(30, seed=1)
    options = {"model_options": {"backbone": encoder}, "data_options": {"text": ["review"]}, "max_epochs": 12}
    model = CrossLearningClassifier("shop", **options).fit(frame, "rating")
    assert sum(embedded) == frame["review"].nunique()
    assert model.score(new, new["rating"]) > 0.8
    model.adapt(reviews(8, ["games"], seed=2), "rating").save("model.ckpt")
    assert sorted(model.differences().index) == ["books", "games", "toys"]
    new.loc[0, "review"] = None
    np.testing.assert_allclose(cross_learning.load("model.ckpt").predict_proba(new), model.predict_proba(new))


def test_text_is_recognised_and_gets_an_encoder(encoder, cli, refused):
    assert "holds free text. To learn from it, list it under --data.text" in refused(f"fit {DATA}")
    assert "another option names it" in refused(f"fit {DATA} --data.text rating")
    assert "Text needs an encoder" in refused(f"prepare {DATA} --data.text review --model.backbone null")
    assert "backbone: hf/" in cli(f"fit {DATA} --data.text review --model.epsilon 0.1 --print_config").out
    column = json.loads(cli(f"inspect {DATA} --data.text review --json").out)["columns"][-1]
    assert (column["kind"], column["words"][::2]) == ("text", [5, 9])


def test_equal_texts_stay_on_one_side():
    frame = pd.concat([reviews(60)] * 3).assign(day=np.arange(180) % 7 / 2)
    data = TableDataModule(frame, "shop", "rating", text="review")
    train, test = (
        {frame["review"].iloc[i] for batch in loader for i in batch["indices"].tolist()}
        for loader in (data.constraint_dataloader(), data.test_dataloader())
    )
    assert train and test and train.isdisjoint(test)


def test_finetune_takes_text_and_scores_it_in_small_batches(encoder, cli):
    assert "network: hf/intfloat" in cli(f"fit --config finetune {DATA} --data.text review --print_config").out
    data = TableDataModule("reviews.csv", "shop", "rating", text="review")
    data.shuffle_rows(2)
    assert max(len(batch["targets"]) for batch in data.test_dataloader()) <= 8


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("role", ["--model.backbone", "--config finetune_text --model.network"])
def test_a_sweep_on_text_has_the_baseline_that_needs_no_features(role, encoder, cli):
    sweep = "sweep --methods consensus --seeds 2 --folds 0 --trainer.max_epochs 1"
    assert "left out" not in cli(f"{sweep} {role} {encoder} {DATA} --data.text review").out
    assert list(json.loads(Path("sweep/summary.json").read_text())["baselines"]) == ["each domain's commonest class"]
