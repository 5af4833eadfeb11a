"""The benchmark of `auto` on people's images, on tiny ones."""

import numpy as np
import pytest
import torch

import cross_learning
from benchmarks import auto


@pytest.mark.parametrize(("peak", "count"), [(0.003, 3), (0.0003, 5), (0.1, 5)])
def test_the_search_goes_on_until_the_best_rate_is_inside_or_the_last(peak, count):
    tried = []
    assert auto.best_rate(lambda lr: tried.append(lr) or -abs(np.log(lr / peak))) == peak
    assert len(tried) == count


@pytest.mark.slow
def test_the_scores_are_the_models_and_the_lead_is_over_the_better_baseline(capsys, monkeypatch):
    rng, site = np.random.default_rng(0), np.arange(4).repeat(90)
    y, split = rng.integers(2, size=len(site)), np.arange(len(site)) % 3 == 0
    x = rng.normal(100, 30, (len(site), 4, 4)) + 50 * (y ^ (site == 2))[:, None, None]
    np.savez("myo.npz", x=x.clip(0, 255).astype("uint8"), y=y, site=site, split=split)
    monkeypatch.setattr(auto, "best_rate", lambda validated: 0.03)
    monkeypatch.setitem(auto.PEOPLE, "myo", (range(3), range(3, 4)))
    monkeypatch.setitem(auto.SETS, "myo", ({"network": "linear"}, 2, "fine-tuning"))
    auto.main([".", "work", "--sets", "myo", "--seeds", "2"])
    line, new = (line.split("|")[2:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("|"))
    consensus, fine_tuning, ours, lead = (float(cell.split()[1]) for cell in line)
    assert lead == pytest.approx(ours - max(consensus, fine_tuning), abs=0.16) and ours > consensus + 10
    models = [cross_learning.load(f"work/myo_auto_0.03_{seed}/last.ckpt") for seed in (0, 1)]
    tested = auto.people("myo.npz", range(3), 1)
    right = [(m(own.tensors[0], name).argmax(1) == own.tensors[1]) for m in models for name, own in tested.items()]
    assert ours == pytest.approx(100 * torch.cat(right).float().mean().item(), abs=0.06)
    assert float(new[3].split()[1]) > 90  # the new person, after adapt
