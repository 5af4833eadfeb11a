"""Whole sets on the five folds of Sigrist (2023), with his further groupings as ours."""

import numpy as np

from benchmarks.sites import markdown, sets
from benchmarks.sites.case import Case
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate

FOLDS = (1, 2, 3, 4, 5)
GROUPS = {"insteval": ("s", "dept"), "spotify": ("album_id", "playlist_id", "subgenre_id"), "wages": ()}
BEST = {"insteval": "1.442 (LightGBM)", "spotify": "0.00851 (CatBoost)", "wages": "0.0830 (GPBoost)"}
PLAN = [(name, fold, ("ours",)) for fold in FOLDS for name in GROUPS]


def make_case(job: Job) -> Case:
    folds = sets.extra(job.data, job.name)["test_fold" if job.name == "wages" else "fold"]
    tests = (folds - job.split) % len(FOLDS) == 0  # they count from 0 or from 1
    return Case(sets.load(job.data, job.name).rows.assign(split=np.where(tests, "test", "train")))


def run(job: Job) -> Result:
    result = evaluate(job.method, make_case(job), GROUPS[job.name])
    return {key: result[key] for key in ("test", "cpu_seconds")}


def report(results: Results) -> list[str]:
    def mean(name: str, key: str, digits: int) -> str:
        return markdown.mean([fold["ours"][key] for fold in results[name].values()], digits, len(FOLDS))

    rows = [[name, mean(name, "test", 5), BEST[name], mean(name, "cpu_seconds", 0)] for name in results]
    return [markdown.table("Mean squared error over folds.", ["Set", "Ours", "Best published", "CPU seconds"], rows)]
