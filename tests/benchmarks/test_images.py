"""The scripts for the paper's comparison and for adapters run, at a size that measures nothing."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import adapters
from benchmarks.paper import choices
from benchmarks.paper.__main__ import main as paper
from benchmarks.paper.report import report, report_training
from tests.benchmarks.test_scripts import means, rows
from tests.helpers import image_tree

pytestmark = pytest.mark.slow


def test_the_papers_comparison_resumes_and_stands_beside_the_published_figures(capsys):
    image_tree(Path("home"), ("Art", "Clipart", "Product", "Real World"), count=5)
    line = "home work --network small_cnn --image_size 8 --epochs 2"
    paper(line.split())
    assert len(table := rows(capsys)) == 15 and [(row[0], row[-1]) for row in table[1:3]] == [
        ("consensus", "33.97"),
        ("agnostic", "24.44"),
    ]
    paper([*line.split(), "--only", "consensus", "functional 0.12"])
    results = [json.loads(line) for line in Path("work/results.jsonl").read_text().splitlines()]
    hits = "".join(results[0]["hits"])
    assert means(table)["consensus"] == pytest.approx(100 * hits.count("1") / len(hits), abs=0.051)
    assert len(results) == 14 and "Real World" in Path("work/paper.svg").read_text()
    assert results[2]["run"]["options"]["lr"] == pytest.approx(4 * results[0]["run"]["options"]["lr"])


def test_a_run_of_the_papers_comparison_shows_its_progress(capfd):
    image_tree(Path("home"), ("Art", "Clipart"), count=5)
    line = "home work --network small_cnn --image_size 8 --epochs 10 --only agnostic"
    paper(line.split())
    assert re.findall(r"agnostic, seed 0: epoch (\d+) of 10", capfd.readouterr().out) == ["1", "10"]


def test_training_accuracy_is_the_mean_of_five_epochs_and_ends_at_the_last(capsys):
    report_training({("parametric", 0.5): [{"curves": [{"train/accuracy": e / 100} for e in range(1, 26)]}]})
    assert "parametric 0.5: 5: 3.0 15: 13.0 25: 23.0\n" in capsys.readouterr().out


def test_differences_are_paired_by_image(capsys):
    results = {"consensus": ["110", "1"], "agnostic": ["100", "0"]}
    report({(name, None): [{"domains": ["a", "b"], "hits": hits}] for name, hits in results.items()}, Path("f.svg"))
    assert "consensus minus agnostic: +50.0 ± 56.6" in capsys.readouterr().out  # 1.96 * sd(0, 100, 0, 100) / 2


def test_the_open_choices_go_by_validation_and_a_constraint_that_binds():
    class Runner:
        def results(self, runs):
            return {name: self.result(run) for name, run in runs.items()}

        def result(self, run):
            assert run.validate
            distance = run.options.get("distance")
            score = {"l1": 0.9, "l2": 0.8}.get(distance, 0.5) - abs(run.data["batch_size"] - 64) / 1000
            curves = [{"val/accuracy": score * min(1, e / 33), "multiplier/a": distance != "l1"} for e in range(100)]
            return {"curves": curves, "spread": [9, 11]}

    chosen = choices.settle(Runner())
    assert [chosen[key] for key in ("batch_size", "distance", "epochs", "parametric")] == [64, "l2", 40, [0.3, 1, 3, 6]]


def test_the_accuracy_with_adapters(tree, capsys):
    adapters.main(["--accuracy", "images", "--seeds", "1", "--epochs", "8"])
    found = means(rows(capsys))
    assert found["one pooled network"] == found["copies"] == found["adapters in the head"] == 100  # colour tells
    assert found["adapters minus pooled"] == found["adapters minus copies"] == 0
