"""Whole sets under the protocols of published figures. A fifth of each training part validates.

wages: the five folds of Sigrist (2023). His code has the same features, with the year as a category. It gives GPBoost
random slopes in the year and its square, and refits on the whole training part after tuning.
school, landmine: half of each site trains, as in Ruvolo and Eaton (2013). Their RMSE may be taken over all rows or be
a mean over schools, so it stands beside both.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate
from benchmarks.sites.splits import assign, positions

METHODS = ("ours", "lightgbm_3")
SPLITS = {"wages": (1, 2, 3, 4, 5), "school": (101, 102, 103), "landmine": (101, 102, 103)}
PLAN = [(name, split, METHODS) for name, splits in SPLITS.items() for split in splits]
FIGURES = (
    ("wages", "mse", "MSE", "GPBoost 0.0830, CatBoost 0.0920 (Sigrist 2023)"),
    ("school", "rmse", "RMSE over all rows", "10.10 (Ruvolo and Eaton 2013)"),
    ("school", "site_rmse", "RMSE, mean over schools", "10.10 (Ruvolo and Eaton 2013)"),
    ("landmine", "site_auc", "AUC, mean over fields", "0.780 (Ruvolo and Eaton 2013)"),
)


def make_case(data: Path, name: str, split: int) -> Case:
    source, rng = sets.load(data, name), np.random.default_rng(split)
    if name == "wages":
        rest = source.rows[sets.extra(data, name)["test_fold"] != split]
        sides = assign(rest, positions(source, rest, rng), 0.8, 1)["split"]
        rows = source.rows.assign(split=sides.reindex(source.rows.index, fill_value="test"))
    else:
        rows = assign(source.rows, positions(source, source.rows, rng), 0.4, 0.1)
    return Case.of(rows, source.classification)


def measures(case: Case, predictions: np.ndarray) -> dict[str, float]:
    """In the target's units. A site that tests one class only has no AUC."""
    rows = case.side("test")
    if case.classes:
        scored = pd.DataFrame({"label": case.labels(rows), "score": predictions[:, 1]}, rows.index)
        sites = [site for _, site in scored.groupby(rows["task"]) if site["label"].nunique() == 2]
        return {"site_auc": float(np.mean([roc_auc_score(site["label"], site["score"]) for site in sites]))}
    squares = pd.Series(case.losses(rows, predictions) * case.scale**2, rows.index)
    mse, per_site = float(squares.mean()), squares.groupby(rows["task"]).mean()
    return {"mse": mse, "rmse": mse**0.5, "site_rmse": float((per_site**0.5).mean())}


def run(job: Job) -> Result:
    case = make_case(job.data, job.name, job.split)
    result, predictions = evaluate(job, case)
    return measures(case, predictions) | result


def report(results: Results) -> list[str]:
    def cells(name: str, key: str, digits: int) -> list[str]:
        values = [[split[m][key] for split in results[name].values() if m in split] for m in METHODS]
        return [markdown.mean(own, digits, len(SPLITS[name])) for own in values]

    rows = [
        [name, label, *cells(name, key, 2 if name == "school" else 4), figure, *cells(name, "cpu_seconds", 1)]
        for name, key, label, figure in FIGURES
        if name in results
    ]
    head = ["Set", "Measure", *METHODS, "Published", *(f"{method}, CPU seconds" for method in METHODS)]
    return [markdown.table("Whole sets under the published protocols. Means over folds or seeds.", head, rows)]
