"""The first run."""

import json
from pathlib import Path

import pytest
import yaml

from cross_learning.cli.demo import _on_accuracy, _on_constraints

METHODS = ("consensus", "agnostic", "fine-tuning", "cross-learning")


@pytest.mark.slow
def test_it_shows_four_real_runs_and_leads_the_pooled_one(cli):
    out, folder = cli("demo").out, Path("runs/demo/version_0")
    scores = {name: json.loads((folder / name / "metrics.json").read_text()) for name in METHODS}
    configs = [yaml.safe_load((folder / name / "config.yaml").read_text()) for name in METHODS]
    *others, ours = (config["model"]["init_args"] for config in configs)
    assert [own["method"] for own in others] == ["consensus", "agnostic", "fine_tuning"] and ours["epsilon"] == "auto"
    assert all(config["data"] == configs[0]["data"] for config in configs)
    assert scores["cross-learning"]["test/accuracy_mean"] > scores["consensus"]["test/accuracy_mean"] + 0.01
    means = next(line.split()[1:] for line in out.splitlines() if line.startswith("mean"))
    assert means == [f"{100 * scores[name]['test/accuracy_mean']:.1f}" for name in METHODS]


def test_it_says_so_when_it_loses_or_nothing_binds(refused):
    scores = {name: {"test/accuracy_mean": value} for name, value in zip(METHODS, (0.7, 0.85, 0.79, 0.8), strict=True)}
    said = _on_accuracy(scores, 400)
    assert "10.0 points above consensus, 5.0 points below agnostic and 1.0 points above fine-tuning" in said
    assert "error of 2.0 points" in said
    assert "no constraint binds" in _on_constraints({"multiplier/a": 0}, ["a"])
    assert "positive number" in refused("demo --epsilon 0")
