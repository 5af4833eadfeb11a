"""Any method on one case."""

import functools
import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.sites.case import Case
from benchmarks.sites.files import Result


def fit_ours(case: Case, groups: Sequence[str] = (), **options: Any) -> Any:
    """The estimator with its defaults. It is told the sites, what kind the target is, and which columns are names."""
    import torch  # late, so that a run of the peers alone does without it

    from cross_learning import CrossLearningClassifier, CrossLearningRegressor

    torch.set_num_threads(1)
    rows = case.side("train")
    if case.kind == "counts":
        options |= {"family": "counts", "exposure": "exposure" if "exposure" in rows else None}
    names = rows.drop(columns=["task", "target", *groups]).select_dtypes(exclude=["number", "bool"]).columns
    options["data_options"] = {"categorical": list(names)} | options.get("data_options", {})
    kind = CrossLearningClassifier if case.kind == "classes" else CrossLearningRegressor
    with warnings.catch_warnings(action="ignore"):
        return kind(["task", *groups] if groups else "task", verbose=False, **options).fit(rows, "target")


def predict_ours(model: Any, case: Case, rows: pd.DataFrame) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        if case.kind != "classes":
            return model.predict(rows)
        probabilities = pd.DataFrame(model.predict_proba(rows), columns=model.classes_)
    return probabilities.reindex(columns=case.classes, fill_value=0.0).to_numpy()


@functools.cache
def warm_up() -> None:
    """Fit once on a toy table, since a process's first fit imports much of what it uses."""
    x = np.linspace(0, 1, 60)
    fit_ours(Case(pd.DataFrame({"task": ["a", "b"] * 30, "x": x, "target": x**2, "split": "train"})))


def evaluate(method: str, case: Case, groups: Sequence[str] = ()) -> Result:
    """`cpu_seconds` covers reading the rows, tuning, training and predicting."""
    if method == "ours":
        warm_up()
        start = time.process_time()
        predict = functools.partial(predict_ours, fit_ours(case, groups), case)
    else:
        from benchmarks.sites.peers import PEERS

        start = time.process_time()
        predict = PEERS[method].fit(case)
    predictions = predict(case.side("test"))
    return {"cpu_seconds": time.process_time() - start} | case.score(predictions)
