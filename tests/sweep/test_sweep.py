import base64
import csv
import gc
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

from cross_learning import Agnostic, Consensus, FineTuning, SharedTrunk
from cross_learning.core.metrics import Accuracy
from cross_learning.sweep.intervals import paired_difference
from cross_learning.sweep.runner import Runner
from cross_learning.sweep.store import Store
from cross_learning.training.module import DomainModule
from tests.helpers import IMAGES, QUICK, image_tree, write_table
from tests.sweep.helpers import no_figures  # noqa: F401

SMALL = f"sweep {IMAGES} --seeds 2 --data.train_per_class 3 --data.val_per_class 2"


def summary(folder="sweep"):
    return json.loads(Path(folder, "summary.json").read_text())


def results(folder="sweep"):
    with Path(folder, "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return [{key: value for key, value in row.items() if key != "seconds"} for row in csv.DictReader(file)]


def rewrite(pattern, **scores):
    for file in Path("sweep/runs").glob(f"{pattern}/result.json"):
        result = json.loads(file.read_text())
        result["metrics"] |= {f"{stage}/accuracy_mean": value for stage, value in scores.items()}
        file.write_text(json.dumps(result))


@pytest.mark.slow
def test_a_sweep_derives_its_grid_recommends_and_keeps_one_checkpoint(tree, cli):
    out = cli(SMALL).out
    selected, rows = summary()["selected"], results()
    assert len(rows) == 2 * (5 + 2 * 4) and {row["status"] for row in rows} == {"done"}
    assert [str(path.resolve()) for path in Path().rglob("*.ckpt")] == [selected["checkpoint"]]
    assert len(list(Path("sweep").rglob("events.*"))) >= len(rows)
    assert sum(row["method"] == "auto" for row in rows) == 2
    for method in ("agnostic", "consensus"):
        own = [float(row["test/accuracy_mean"]) for row in rows if row["method"] == method]
        assert summary()[method]["test_accuracy_mean"] == pytest.approx(np.mean(own))
    assert "at most 3 per class" in out and "at most 2 per class" in Path("sweep/report.html").read_text()
    cli(f"test --ckpt_path {selected['checkpoint']}")
    scores = json.loads((Path(selected["checkpoint"]).parents[1] / "metrics.json").read_text())
    same = next(
        row for row in rows if (row["method"], row["epsilon"]) == (selected["method"], str(selected["epsilon"] or ""))
    )
    assert scores["test/loss"] == pytest.approx(float(same["test/loss"]), rel=1e-5)
    assert "seed 0" not in cli(SMALL).out


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_selection_follows_validation_and_never_test(tree, cli):
    cli(f"{SMALL} --methods functional --epsilons [0.01,0.1]")
    rewrite("*", val=0.0, test=0.9)
    rewrite("functional_eps0.1_*", val=0.8, test=0.0)
    cli("sweep --report")
    assert (summary()["selected"]["epsilon"], summary()["selected"]["test_accuracy_mean"]) == (0.1, 0)
    Path("sweep/sweep.json").write_text(json.dumps(json.loads(Path("sweep/sweep.json").read_text()) | {"format": 1}))
    rewrite("agnostic*", val=0.9)
    out = cli("sweep --report").out
    assert "is an extreme" in out and "within noise" in out
    rewrite("agnostic*seed1", val=0.79)
    out = cli("sweep --report").out
    assert "lead over functional (epsilon 0.1, lr 0.001) on validation is within noise" in out and "extreme" not in out
    headings = Path("sweep/results.csv").read_text().splitlines()[0].split(",")
    assert len(set(headings)) == len(headings) and {"epsilon", "epsilon.1"} <= set(headings)


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_shards_add_up_to_the_whole_and_must_agree(tree, cli, refused):
    line = f"{SMALL} --methods functional"
    cli(f"{line} --output whole")
    assert "Runs missing" in cli(f"{line} --shard 1/2").out and summary()["missing"]
    assert summary()["missing"][0] in Path("sweep/report.html").read_text()
    assert "lr was 0.001 and is 0.1" in refused(f"{line} --shard 2/2 --model.lr 0.1")
    assert "max_epochs was 2 and is 3" in refused(f"{line} --shard 2/2 --trainer.max_epochs 3")
    assert "class_weights was" in refused(f"{line} --shard 2/2 --model.class_weights '{{cat: 2}}'")
    assert "epsilons was" in refused(f"{line} --shard 2/2 --epsilons [0.5]")
    cli(f"{line} --shard 2/2")
    assert results() == results("whole") and Path(summary()["selected"]["checkpoint"]).exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_sweep_that_began_with_the_adapters_earlier_defaults_ends_with_them(tree, cli):
    line = f"{SMALL} --methods functional --epsilons [0.1] --seeds 1"
    earlier = "--model.task_networks '{class_path: adapters, init_args: {lr_factor: 1.0}}' --model.warm_start 0.5"
    cli(f"{line} {earlier} --output whole")
    cli(f"{line} {earlier} --shard 1/2")
    cli(f"{line} --model.task_networks adapters")
    assert results() == results("whole")


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_a_failed_run_is_listed_and_tried_again(tree, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SharedTrunk, "training_step", lambda *args: 1 / 0)
        assert "Runs failed" in cli(f"{SMALL} --methods shared_trunk", status=1).out
    assert len(summary()["failed"]) == 2 and summary()["selected"]["method"] != "shared_trunk"
    assert not re.search("Recommended|train one model", " ".join(summary()["verdict"]))
    assert "division by zero" in Path("sweep/report.html").read_text()
    cli(f"{SMALL} --methods shared_trunk")
    assert not summary()["failed"]


@pytest.mark.slow
def test_the_report_is_self_contained_and_names_stay_text(tmp_path, cli):
    names = ["<img src=x onerror=alert(1)>", "_$a$ & 猫"]
    image_tree(tmp_path / "images", names, ["<b>", "x"])
    (tmp_path / "images" / "<i>stray.png").touch()
    assert "stray.png" in cli(f"{SMALL} --methods functional --epsilons [0.001]").out
    page = Path("sweep/report.html").read_text(encoding="utf-8")
    assert "<img src=x" not in page and "<b>" not in page and "&lt;img src=x" in page and "http" not in page
    assert "&lt;i&gt;stray" in page
    drawings = [ElementTree.fromstring(base64.b64decode(data)) for data in re.findall(r'base64,([^"]+)"', page)]
    assert len(drawings) == 4 and set(names) <= {text.strip() for text in drawings[-1].itertext()}
    assert names[1] in drawings[2].itertext()


@pytest.mark.slow
def test_the_papers_comparison_plots_test_and_recommends_nothing(tmp_path, cli):
    image_tree(tmp_path / "images", ("Art", "Clipart", "Product", "Real World"), count=4)
    assert "nothing is recommended" in cli(f"sweep --config office_home {IMAGES}").out
    assert summary()["selected"] is None and summary()["consensus"]["test_accuracy"] > 0
    assert {row["method"] for row in results()} == {"consensus", "agnostic", "parametric", "functional"}
    models = json.loads(Path("sweep/sweep.json").read_text())["plan"]["models"]
    assert [models[name]["init_args"]["weighting"] for name in ("consensus", "functional")] == ["sample", "domain"]


@pytest.mark.slow
@pytest.mark.usefixtures("no_figures")
def test_in_regression_the_lowest_error_is_selected(cli):
    write_table(Path("t.csv"))
    data = "--data.root t.csv --data.domain site --data.target price --data.ignore [grade]"
    cli(f"sweep {QUICK} {data} --seeds 1 --folds 0 --methods functional --epsilons [0.1] --lrs [0.00001,0.03]")
    for method, chosen in summary()["methods"].items():
        assert chosen["val_rmse_mean"] == min(
            float(row["val/rmse_mean"]) for row in results() if row["method"] == method
        )
    assert summary()["selected"]["lr"] == 0.03


def test_the_paired_interval_has_both_sources_of_noise():
    rng, spec = np.random.default_rng(0), {"domains": ["a"], "classes": ["x", "y"]}
    labels = {"domains": np.zeros(2000, int), "targets": rng.integers(2, size=2000)}
    first, second = rng.random((2, 4, 2000)) < np.array([0.8, 0.6])[:, None, None]
    rows = ([labels | {"correct": correct} for correct in method] for method in (first, second))
    change, half_width = paired_difference(*rows, spec, Accuracy(), "mean")
    differences = first.astype(float) - second
    over_seeds = stats.ttest_1samp(differences.mean(1), 0).confidence_interval().high - differences.mean()
    assert change[-1] == pytest.approx(differences.mean())
    assert half_width[-1] == pytest.approx(np.hypot(over_seeds, 1.96 * stats.sem(differences.mean(0))), rel=0.08)


@pytest.mark.usefixtures("no_figures")
def test_a_run_is_freed_before_the_next_one_starts(tree, cli, monkeypatch):
    gc.collect()
    alive = []

    def count(model):
        alive.append(sum(type(other) in (Agnostic, Consensus, FineTuning) for other in gc.get_objects()))

    monkeypatch.setattr(DomainModule, "on_train_epoch_start", count)
    cli(f"{SMALL} --methods fine_tuning --trainer.max_epochs 1")
    assert len(alive) == 6 and max(alive[1:]) <= alive[0]


@pytest.mark.usefixtures("no_figures")
def test_two_sweeps_in_one_folder_share_the_runs(tree, cli, monkeypatch):
    """The second starts within the first one's first run, and stops where it would wait for that."""
    line, attempt, trained = f"{SMALL} --seeds 1 --methods fine_tuning", Runner._attempt, []

    def noted(runner, candidate, *others):
        trained.append(candidate.method)
        if len(trained) == 1:
            with monkeypatch.context() as patch:
                patch.setattr(Store, "claim", lambda *args, claim=Store.claim: sys.exit() if args[3] else claim(*args))
                assert "Waiting for 1 run(s)" in cli(line, status=None).out
        return attempt(runner, candidate, *others)

    monkeypatch.setattr(Runner, "_attempt", noted)
    cli(line)
    assert trained[:3] == ["consensus", "agnostic", "fine_tuning"] and len(trained) == 3 and not summary()["missing"]
