"""The first run."""

import json
from pathlib import Path

import pytest
import yaml

from cross_learning.cli.demo import _on_accuracy, _on_constraints

METHODS = ("consensus", "cross-learning", "agnostic")


@pytest.mark.slow
def test_its_constraints_bind_and_it_shows_three_real_runs(cli):
    out, folder = cli("demo").out, Path("runs/demo/version_0")
    scores = {name: json.loads((folder / name / "metrics.json").read_text()) for name in METHODS}
    configs = [yaml.safe_load((folder / name / "config.yaml").read_text()) for name in METHODS]
    assert [config["model"]["init_args"]["epsilon"] for config in configs] == [0, 0.1, float("inf")]
    assert configs[0]["data"] == configs[1]["data"] == configs[2]["data"]
    multipliers = [value for tag, value in scores["cross-learning"].items() if tag.startswith("multiplier/")]
    assert len(multipliers) == 4 and min(multipliers) > 0 and "4 of 4 multipliers" in out
    means = next(line.split()[1:] for line in out.splitlines() if line.startswith("mean"))
    assert means == [f"{100 * scores[name]['test/accuracy_mean']:.1f}" for name in METHODS]


def test_it_says_so_when_it_loses_or_nothing_binds(refused):
    scores = {name: {"test/accuracy_mean": value} for name, value in zip(METHODS, (0.7, 0.8, 0.85), strict=True)}
    said = _on_accuracy(scores, 400)
    assert "10.0 points above consensus and 5.0 points below agnostic" in said and "error of 2.0 points" in said
    assert "no constraint binds" in _on_constraints({"multiplier/a": 0}, ["a"])
    assert "positive number" in refused("demo --epsilon 0")
