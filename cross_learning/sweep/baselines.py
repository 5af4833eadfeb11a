"""Simple models for the report to set beside the networks. They see each seed's training samples, and are not tuned."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import sparse

from cross_learning.core.metrics import Metric, SummedMetric
from cross_learning.core.scores import Rows
from cross_learning.files import replacing
from cross_learning.sweep.store import DAMAGE, Store
from cross_learning.training.feeds import Batch

_FILE = "baselines.npz"
_MOST_CATEGORIES = 255  # that scikit-learn's trees take
_MOST_CELLS, _MOST_TREE_OUTPUTS = 2e7, 30  # beyond these a baseline could take longer than the sweep


@dataclass
class Baselines:
    """Each baseline's outcome on the test samples in every seed, and the first seed's training domains and targets."""

    rows: dict[str, list[Rows]]
    train: Rows
    seeds: int


def _collected(data: Any, loader: Iterable[Batch], with_inputs: bool) -> Rows:
    keys = ["domains", "targets", "indices"] + ["inputs"] * with_inputs
    batches = (data.on_after_batch_transfer(batch, 0) for batch in loader) if with_inputs else loader
    parts = [[batch[key][batch["weights"] > 0].cpu() for key in keys] for batch in batches]
    return {key: torch.cat(values).numpy() for key, values in zip(keys, zip(*parts, strict=True), strict=True)}


def domain_means(train: Rows, test: Rows, spec: dict[str, Any]) -> np.ndarray:
    """Each domain's mean target, or its frequencies, smoothed by one pooled sample so that none is 0."""
    values = np.eye(len(spec["classes"]))[train["targets"]] if spec.get("classes") else train["targets"].astype(float)
    sums, counts = np.zeros((2, len(spec["domains"]), values.shape[1]))
    np.add.at(sums, train["domains"], np.nan_to_num(values))
    np.add.at(counts, train["domains"], ~np.isnan(values))
    if spec.get("classes") or spec.get("labels"):
        sums, counts = sums + sums.sum(0) / counts.sum(0).clip(1), counts + 1
    return (sums / counts)[test["domains"]]


def _fitted(
    regressor: Any, classifier: Any, inputs: Any, targets: np.ndarray, new: Any, spec: dict[str, Any]
) -> np.ndarray:
    """Predicted values or probabilities, from a model for each number or label."""

    def probabilities(known: Any, classes: np.ndarray, count: int) -> np.ndarray:
        found, seen = np.zeros((new.shape[0], count)), np.unique(classes)
        found[:, seen] = classifier.fit(known, classes).predict_proba(new) if len(seen) > 1 else 1
        return found

    if spec.get("classes"):
        return probabilities(inputs, targets, len(spec["classes"]))
    if spec.get("labels"):
        known = ((np.flatnonzero(~np.isnan(column)), column) for column in targets.T)
        return np.stack([probabilities(inputs[rows], column[rows].astype(int), 2)[:, 1] for rows, column in known], 1)
    return np.stack([regressor.fit(inputs, column).predict(new) for column in targets.astype(float).T], 1)


def linear_model(train: Rows, test: Rows, spec: dict[str, Any]) -> np.ndarray:
    """Ridge or logistic regression on the standardised features and an indicator of each domain."""
    from sklearn.linear_model import LogisticRegression, Ridge  # slow to import
    from sklearn.preprocessing import StandardScaler

    scale = StandardScaler().fit(train["inputs"].astype(float)).transform
    sites = sparse.identity(len(spec["domains"]), format="csr")
    inputs, new = (sparse.hstack([scale(r["inputs"].astype(float)), sites[r["domains"]]], "csr") for r in (train, test))
    return _fitted(Ridge(tol=1e-6), LogisticRegression(max_iter=300), inputs, train["targets"], new, spec)


def boosted_trees(train: Rows, test: Rows, spec: dict[str, Any]) -> np.ndarray:
    """Gradient boosting with the domain as a category. Too many domains for that are given by their mean target."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.model_selection import KFold

    sites, new_sites = train["domains"][:, None], test["domains"][:, None]
    options: dict[str, Any] = {"random_state": 0, "categorical_features": [0]}
    if len(spec["domains"]) > _MOST_CATEGORIES:
        new_sites, options["categorical_features"] = domain_means(train, test, spec), None
        sites = np.zeros((len(sites), new_sites.shape[1]))
        for rest, held in KFold(5, shuffle=True, random_state=0).split(sites):  # so that no row sees its own target
            others, own = ({key: train[key][rows] for key in ("domains", "targets")} for rows in (rest, held))
            with np.errstate(invalid="ignore"):
                sites[held] = domain_means(others, own, spec)
        sites = np.where(np.isnan(sites), np.nanmean(sites, 0), sites)
    if spec.get("classes") and np.bincount(train["targets"]).min() < 2:  # too few for a stratified stopping set
        options["early_stopping"] = False
    models = HistGradientBoostingRegressor(**options), HistGradientBoostingClassifier(**options)
    return _fitted(*models, np.c_[sites, train["inputs"]], train["targets"], np.c_[new_sites, test["inputs"]], spec)


def _models(spec: dict[str, Any]) -> dict[str, Callable[[Rows, Rows, dict[str, Any]], np.ndarray]]:
    kind = "commonest class" if spec.get("classes") else "frequencies" if spec.get("labels") else "mean"
    models: dict[str, Any] = {f"each domain's {kind}": domain_means}
    shape = spec["input_shape"]
    vectors = isinstance(shape, list) and len(shape) == 1 and "text" not in spec
    if vectors and shape[0] * sum(spec["counts"]) <= _MOST_CELLS:
        models["linear model"] = linear_model
        if len(spec.get("classes") or spec.get("labels") or ()) <= _MOST_TREE_OUTPUTS:
            models["boosted trees"] = boosted_trees
    return models


def _outcome(predicted: np.ndarray, test: Rows, spec: dict[str, Any], metric: Metric) -> Rows:
    """The values per sample that a network's run stores. Metrics take logits in place of probabilities."""
    predictions = torch.tensor(predicted)
    if spec.get("classes") or spec.get("labels"):
        predictions = predictions.clamp_min(1e-9).log() if spec.get("classes") else predictions.logit(1e-9)
    targets = torch.from_numpy(test["targets"])
    terms = {"predictions": (predictions := predictions.to(torch.promote_types(targets.dtype, torch.float32)))}
    if isinstance(metric, SummedMetric):
        terms = metric.terms(predictions, targets)
    return {key: test[key] for key in ("domains", "targets", "indices")} | {k: v.numpy() for k, v in terms.items()}


def store_baselines(store: Store, data_for: Callable[[int], Any], metric: Metric) -> None:
    """Fit and score the baselines, unless they are stored for all seeds."""
    if (stored := read_baselines(store)) is not None and stored.seeds == store.plan.seeds:
        return
    arrays: dict[str, Any] = {"seeds": store.plan.seeds}
    for seed in range(store.plan.seeds):
        data = data_for(seed)
        models = _models(spec := data.spec)
        loaders = data.constraint_dataloader(), data.test_dataloader()
        train, test = (_collected(data, loader, with_inputs=len(models) > 1) for loader in loaders)
        arrays |= {f"train/{key}": train[key] for key in ("domains", "targets") if seed == 0}
        for name, predict in models.items():
            with warnings.catch_warnings(action="ignore"):  # that a solver has stopped at its limit
                rows = _outcome(predict(train, test, spec), test, spec, metric)
            arrays |= {f"{name}/{seed}/{key}": values for key, values in rows.items()}
    with replacing(store.folder / _FILE) as file:
        np.savez_compressed(file, **arrays)


def read_baselines(store: Store) -> Baselines | None:
    """None if they are missing or damaged."""
    try:
        with (store.folder / _FILE).open("rb") as file, np.load(file) as stored:
            arrays = dict(stored)
        seeds, train = int(arrays.pop("seeds")), {key: arrays.pop(f"train/{key}") for key in ("domains", "targets")}
    except DAMAGE:
        return None
    rows: dict[str, list[Rows]] = {}
    for path, values in arrays.items():
        name, seed, key = path.split("/", 2)
        rows.setdefault(name, [{} for _ in range(seeds)])[int(seed)][key] = values
    return Baselines(rows, train, seeds)
