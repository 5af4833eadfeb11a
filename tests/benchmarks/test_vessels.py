"""The segmentation benchmark, on tiny images."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score

import cross_learning
from benchmarks import vessels
from tests.benchmarks.test_scripts import means, rows


def write_clinics(root):
    rng = np.random.default_rng(0)
    for clinic, width in (("north", 24), ("south", 32)):
        for stage, number in np.ndindex(2, 3):
            mask = (rng.random((6, width // 4)) < 0.4).repeat(4, 0).repeat(4, 1)
            for kind, name in (("images", f"{number}.jpg"), ("masks", f"{number}.png")):
                (folder := root / clinic / ("train", "test")[stage] / kind).mkdir(parents=True, exist_ok=True)
                Image.fromarray(mask.astype(np.uint8) * 255).save(folder / name)


@pytest.mark.slow
def test_only_the_settings_that_validate_best_are_tested(tmp_path, capsys, monkeypatch):
    for name, value in {"RATES": (1e-9, 0.03), "EPSILONS": (0.05,), "CROP": 8, "STEPS_PER_EPOCH": 5}.items():
        monkeypatch.setattr(vessels, name, value)
    write_clinics(data := tmp_path / "data")
    vessels.main(line := [str(data), "work", "--seeds", "1", "--epochs", "2"])
    table = rows(capsys)
    tested = sorted(Path("work").glob("*/test.json"))
    assert len(tested) == 5 and all("_0.03_" in file.parent.name for file in tested)
    model = cross_learning.load(tested[0].with_name("last.ckpt"), network=vessels.UNet(3))
    images, masks = map(torch.stack, zip(*vessels.loaders(data, "test")["north"].dataset, strict=True))
    expected = 100 * f1_score(masks.flatten(), model(images, "north").argmax(1).flatten())
    assert means(table)["agnostic"] == pytest.approx(expected, abs=0.051) and expected > 50
    tested[0].write_text(json.dumps({"dice": {"north": 12, "south": 34}}))  # which a second start must reuse
    vessels.main(line)
    assert means(rows(capsys))["agnostic"] == 12
