"""Whether the stated uncertainty holds: the 90% intervals in regression, and the probabilities beside LightGBM's.

The rows are split as in the main comparison, with another seed. The intervals are also tried on sites that the model
has not seen, with the cases of `new_sites`: served by the central network, and adapted to five rows.

ECE is the mean gap between confidence and frequency over ten bins with equal numbers of rows. It is taken for the
second of two classes, and otherwise for the likeliest. Brier's score is summed over the classes.
"""

import numpy as np
import pandas as pd

from benchmarks.sites import markdown, new_sites, sets
from benchmarks.sites.case import Case, keep
from benchmarks.sites.files import Job, Result, Results
from benchmarks.sites.methods import evaluate
from benchmarks.sites.ours import Run
from benchmarks.sites.table import make_case

METHODS, SEED = ("ours", "lightgbm_3"), 201
PLAN = [(name, SEED, METHODS if name in sets.CLASSIFICATION else METHODS[:1]) for name in sets.NAMES]
BINS, GIVEN = 10, 5
_GROUPS = {"all": "All test rows", "small": "Smallest sites", "unknown": "Unknown sites", "adapted": "Adapted sites"}


def calibration_of(probabilities: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    chosen = np.ones_like(labels) if probabilities.shape[1] == 2 else probabilities.argmax(1)
    confidence = probabilities[np.arange(len(labels)), chosen]
    gaps = (confidence - (chosen == labels))[np.argsort(confidence, kind="stable")]
    return {
        "ece": float(sum(abs(part.sum()) for part in np.array_split(gaps, BINS)) / len(labels)),
        "brier": float(np.square(probabilities - np.eye(probabilities.shape[1])[labels]).sum(1).mean()),
    }


def _coverage(run: Run, case: Case, rows: pd.DataFrame) -> dict[str, float]:
    """The width is in standard deviations of the training targets."""
    lower, upper = run.predicted(rows)[0][["lower", "upper"]].to_numpy(float).T
    inside = (lower <= rows["target"]) & (rows["target"] <= upper)
    return {"rows": len(rows), "coverage": float(inside.mean()), "width": float((upper - lower).mean() / case.scale)}


def _intervals(job: Job, source: sets.Source, case: Case) -> Result:
    keep(case.rows, job.case_file())
    (run := Run(job.run_folder / "known")).fit(case, job.method)
    test = case.side("test")
    sizes = test["task"].map(case.side("train")["task"].value_counts())
    result = {"all": _coverage(run, case, test), "small": _coverage(run, case, test[sizes <= sizes.quantile(0.25)])}
    if job.name in new_sites.NAMES:
        old, cases = new_sites.make_cases(source, job.split, (GIVEN,))
        (run := Run(job.run_folder / "new")).fit(old, job.method)
        given = cases[GIVEN].side("train").drop(old.side("train").index).drop(columns="split")
        result["unknown"] = _coverage(run, old, cases[GIVEN].side("test"))
        result["adapted"] = _coverage(run.adapt(given, "adapted")[0], old, cases[GIVEN].side("test"))
    return result


def run(job: Job) -> Result:
    case = make_case(source := sets.load(job.data, job.name), job.split)
    if not case.classes:
        return _intervals(job, source, case)
    result, probabilities = evaluate(job, case)
    return calibration_of(probabilities, case.labels(case.side("test"))) | {"log_loss": result["test"]}


def report(results: Results) -> list[str]:
    found = {name: splits[SEED] for name, splits in results.items()}
    ours = {name: own["ours"] for name, own in found.items() if name in sets.REGRESSION}

    def cell(entries: list[dict[str, float]], by_rows: bool = False) -> str:
        if not entries:
            return ""
        weights = [entry["rows"] if by_rows else 1 for entry in entries]
        coverage, width = np.average([[entry["coverage"], entry["width"]] for entry in entries], 0, weights)
        return f"{coverage:.1%} ({width:.2f})"

    def row(title: str, own: list[Result], by_rows: bool = False) -> list[str]:
        return [title, *(cell([result[group] for result in own if group in result], by_rows) for group in _GROUPS)]

    intervals = [row(name, [result]) for name, result in ours.items()]
    intervals += [row("Mean over sets", [*ours.values()]), row("All rows together", [*ours.values()], by_rows=True)]
    columns = [(score, method) for score in ("ece", "brier", "log_loss") for method in METHODS]
    names = [name for name in found if name in sets.CLASSIFICATION]
    probabilities = [
        [
            title,
            *(markdown.mean([found[n][m][score] for n in own if m in found[n]], 3, len(own)) for score, m in columns),
        ]
        for title, own in [*((name, [name]) for name in names), ("Mean", names)]
    ]
    return [
        markdown.table(
            "Coverage of the 90% intervals, and their mean width in standard deviations of the target. The smallest "
            f"sites hold a quarter of the rows, or more where sizes tie. Adapted sites gave {GIVEN} rows each.",
            ["Set", *_GROUPS.values()],
            intervals,
        ),
        markdown.table("Calibration of the probabilities.", ["Set", *(f"{s}, {m}" for s, m in columns)], probabilities),
    ]
