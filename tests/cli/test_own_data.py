"""A user's own LightningDataModule, in the working directory, as --data."""

import importlib
import json
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import cross_learning
from tests.helpers import assert_same_state, saved_state

SOURCE = """
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset


def masker():
    return torch.nn.Conv2d(1, 2, 1)


class Points(LightningDataModule):
    def __init__(self, rows, root="nowhere", ignore=255, shift: float = 0.0):
        super().__init__()
        self.rows, self.shift = rows, shift
        assert isinstance(rows, int) and isinstance(ignore, int)

    def items(self, generator):
        inputs = torch.randn(self.rows, 3, generator=generator)
        return inputs, (inputs[:, 0] > self.shift).long()

    def setup(self, stage):
        generator = torch.Generator().manual_seed(int(stage in ("test", "predict")))
        self.sets = {name: TensorDataset(*self.items(generator)) for name in ("north", "south")}

    def train_dataloader(self):
        return {name: DataLoader(own, batch_size=8) for name, own in self.sets.items()}

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Masks(Points):
    def __init__(self, side: int = 4):
        super().__init__(16)
        self.save_hyperparameters()
        self.hparams.area = side * side

    def items(self, generator):
        inputs = torch.randn(self.rows, 1, self.hparams.side, self.hparams.side, generator=generator)
        return inputs, (inputs[:, 0] > 0).long()
"""
LAST = "runs/a/checkpoints/last.ckpt"
FIT = "fit --trainer.accelerator cpu --trainer.max_epochs 4 --model.lr 0.1"


@pytest.fixture(autouse=True)
def own(monkeypatch):
    Path("own_data.py").write_text(SOURCE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "own_data", raising=False)
    importlib.invalidate_caches()


def scores():
    return json.loads(Path("runs/a/metrics.json").read_text())


def test_it_trains_resumes_scores_and_predicts(cli, refused):
    data = "--data own_data.Points --data.rows 24 --data.ignore 7 --data.shift 0.5"
    cli(f"{FIT} {data} --name whole")
    cli(f"{FIT} {data} --name a --trainer.max_steps 9")
    assert "Changed" not in cli("fit --name a --ckpt_path last").out
    assert_same_state(saved_state(LAST), saved_state("runs/whole/checkpoints/last.ckpt"))
    for command in ("validate", "test", "predict"):
        cli(f"{command} --ckpt_path {LAST}")
    (points := sys.modules["own_data"].Points(24, shift=0.5)).setup("test")
    inputs, targets = points.sets["south"].tensors
    expected = cross_learning.load(LAST)(inputs, "south").softmax(1).detach()
    assert scores()["test/accuracy/south"] == pytest.approx((expected.argmax(1) == targets).float().mean().item())
    written = pd.read_csv("predictions.csv").query("domain == 'south'")
    assert written["input"].tolist() == list(range(1, 25))
    assert written["probability/1"].tolist() == pytest.approx(expected[:, 1].tolist(), abs=1e-6)
    before = scores()
    assert "scores" in cli(f"test --ckpt_path {LAST} --data.shift 2").out and scores() == before
    for line in (f"sweep {data}", f"inspect {data}", f"adapt --ckpt_path {LAST}"):
        assert "datamodules" in refused(line)


def test_dense_targets(cli, refused):
    cli(f"{FIT} --data own_data.Masks --data.side 5 --model.network own_data.masker --model.lr 1 --name a")
    for command in ("test", "predict"):
        cli(f"{command} --ckpt_path {LAST}")
    (masks := sys.modules["own_data"].Masks(5)).setup("test")
    inputs, targets = masks.sets["north"].tensors
    found = torch.cat(torch.load("predictions.pt")["north"])
    torch.testing.assert_close(found, cross_learning.load(LAST)(inputs, "north"))
    assert (found.argmax(1) == targets).float().mean() > 0.8 and scores()["test/dice/north"] > 0.8
    assert ".pt" in refused(f"predict --ckpt_path {LAST} --output p.csv")
    assert "--domain" in refused(f"export --ckpt_path {LAST} --output m.pt2")
