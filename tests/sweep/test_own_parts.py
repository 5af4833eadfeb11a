"""Sweeps over a user's methods, and by the further metrics."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score, roc_auc_score

from cross_learning import load
from cross_learning.core.metrics import R2, Auroc
from cross_learning.sweep.intervals import paired_difference
from tests.helpers import QUICK, read_rows, write_table

SWEEP = f"sweep {QUICK} --seeds 1 --folds 0 --data.root t.csv --data.domain site --data.val_fraction 0.25"
PRICE = f"{SWEEP} --data.target price --data.ignore [grade]"
NOISY = f"{SWEEP} --data.root noisy.csv --data.target"
OWN = "tests.own_parts"


@pytest.fixture(autouse=True)
def table(tmp_path):
    write_table(tmp_path / "t.csv")


def summary():
    return json.loads(Path("sweep/summary.json").read_text())


@pytest.mark.parametrize(
    ("data", "metric", "tag", "sign"),
    [
        (f"{NOISY} p --data.ignore [q]", "auroc_mean", "auroc_mean", 1),
        (PRICE, "r2", "r2", 1),
        (PRICE, f"{OWN}.MedianError_worst", "median_error_worst", -1),
        (f"{NOISY} p --data.ignore [q]", f"{OWN}.Brier", "brier", -1),
        (f"{NOISY} [p,q]", "log_loss_mean", "log_loss_mean", -1),
    ],
    ids=["auroc", "r2", "own", "own summed", "label sets"],
)
def test_a_sweep_selects_and_reports_in_the_metrics_direction(cli, data, metric, tag, sign):
    rows = "".join(
        f"{'ab'[i % 2]},{i},{int((i > 45) != (i % 7 == 0))},{'' if i % 3 else int(i < 20)}\n" for i in range(90)
    )
    Path("noisy.csv").write_text(f"site,x,p,q\n{rows}")
    out = cli(
        f"{data} --model.metric {metric} --methods consensus --lrs '{{consensus: [0.02], agnostic: [1.0e-9]}}'"
    ).out
    pooled, untrained = read_rows("sweep/results.csv")
    assert sign * float(pooled[f"val/{tag}"]) > sign * float(untrained[f"val/{tag}"])
    assert (summary()["metric"], summary()["selected"]["method"]) == (tag, "consensus")
    change, half_width = map(float, out.split("Against agnostic on test: ")[1].split(",")[0].split(" ± "))
    assert change == pytest.approx(float(pooled[f"test/{tag}"]) - float(untrained[f"test/{tag}"]), rel=0.01)
    assert half_width > 0 and ("which is better" in out) == (sign * change > half_width)
    assert tag in Path("sweep/report.html").read_text()


@pytest.mark.parametrize("metric", [Auroc(), R2()], ids=["auroc", "r2"])
def test_the_paired_interval_is_a_bootstrap_of_scikit_learns_score(metric):
    rng, count, ranks = np.random.default_rng(1), 150, isinstance(metric, Auroc)
    y = rng.integers(2, size=count) if ranks else rng.normal(size=count)
    first, second = (y + noise * rng.normal(size=count) for noise in (0.4, 0.8))

    def rows(values):
        predictions = np.c_[np.zeros(count), values] if ranks else values[:, None]
        terms = {"predictions": predictions} if ranks else metric.terms(torch.tensor(predictions), torch.tensor(y))
        return [{"domains": np.zeros(count, int), "targets": y} | {k: np.asarray(v) for k, v in terms.items()}]

    def difference(drawn):
        score = roc_auc_score if ranks else r2_score
        return score(y[drawn], first[drawn]) - score(y[drawn], second[drawn])

    spec = {"domains": ["a"], "classes": ["0", "1"] if ranks else None}
    change, half_width = paired_difference(rows(first), rows(second), spec, metric, "mean")
    assert change == pytest.approx([difference(slice(None))] * 2, rel=1e-5)
    spread = np.std([difference(drawn) for drawn in rng.integers(count, size=(100, count))])
    assert half_width == pytest.approx([1.96 * spread] * 2, rel=0.25)


@pytest.mark.slow
def test_users_methods_run_under_their_own_names_with_their_options(cli):
    Path("mine.yaml").write_text(f"sweep:\n  method_options:\n    strong: {{method: {OWN}.Proximal, strength: 10}}")
    cli(f"{PRICE} --config mine.yaml --methods [functional,{OWN}.Proximal,{OWN}.Loose,strong] --epsilons [0.1,10]")
    rows = {(row["method"], row["epsilon"]): row for row in _runs()}
    assert {row["status"] for row in rows.values()} == {"done"} and len(rows) == 8
    apart = {key: row["metrics"].get("squared_distance") for key, row in rows.items()}
    assert apart["strong", None] == apart[f"{OWN}.Loose", 0.1] < apart[f"{OWN}.Proximal", None]
    assert apart[f"{OWN}.Proximal", None] == apart[f"{OWN}.Loose", 10] and apart["functional", 0.1] is None
    assert f"{OWN}.Loose" in Path("sweep/report.html").read_text()
    load(summary()["selected"]["checkpoint"])


def _runs():
    for file in Path("sweep/runs").glob("*/result.json"):
        method, _, epsilon = file.parent.name.rpartition("_lr")[0].partition("_eps")
        yield json.loads(file.read_text()) | {"method": method, "epsilon": float(epsilon) if epsilon else None}


@pytest.mark.slow
def test_a_subclass_runs_as_itself_on_a_derived_grid(cli):
    cli(f"{PRICE} --model {OWN}.Subclass --methods consensus")
    ran = [(row["method"], row["subclass"]) for row in read_rows("sweep/results.csv")]
    assert ran == [("consensus", ""), ("agnostic", ""), *[(f"{OWN}.Subclass", "1.0")] * 4]


def test_a_method_whose_epsilon_has_no_known_scale_asks_for_a_grid(refused):
    assert "--epsilons" in refused(f"{PRICE} --methods {OWN}.Loose")
