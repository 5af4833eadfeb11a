"""The benchmark of `auto` on people's images, on tiny ones."""

from pathlib import Path

import numpy as np
import pytest
import torch

import cross_learning
from benchmarks import auto


@pytest.mark.slow
def test_only_the_rate_that_validates_best_is_tested_and_the_lead_is_over_the_better_baseline(capsys, monkeypatch):
    rng, site = np.random.default_rng(0), np.arange(4).repeat(90)
    y, split = rng.integers(2, size=len(site)), np.arange(len(site)) % 3 == 0
    x = (
        (rng.normal(0, 30, (len(site), 4, 4)) + 100 + 50 * (y ^ (site == 2))[:, None, None])
        .clip(0, 255)
        .astype("uint8")
    )
    np.savez("myo.npz", x=x, y=y, site=site, split=split)
    monkeypatch.setattr(auto, "RATES", (1e-9, 0.03))
    monkeypatch.setitem(auto.PEOPLE, "myo", (range(3), range(3, 4)))
    monkeypatch.setitem(auto.SETS, "myo", ({"network": "linear"}, 2, "fine-tuning"))
    auto.main([".", "work", "--sets", "myo", "--seeds", "2"])
    line, new = (line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    consensus, fine_tuning, ours, lead = (float(cell.split()[1]) for cell in line)
    assert lead == pytest.approx(ours - max(consensus, fine_tuning), abs=0.16) and ours > consensus + 10
    assert [file.parent.name.split("_")[2] for file in Path("work").glob("*auto*/test.json")] == ["0.03"] * 2
    models = [cross_learning.load(f"work/myo_auto_0.03_{seed}/last.ckpt") for seed in (0, 1)]
    tested = auto.people("myo.npz", range(3), 1)
    right = [(m(own.tensors[0], name).argmax(1) == own.tensors[1]) for m in models for name, own in tested.items()]
    assert ours == pytest.approx(100 * torch.cat(right).float().mean(), abs=0.06)
    assert float(new[3].split()[1]) > 90  # the new person, after adapt
