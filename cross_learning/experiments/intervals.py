"""95% intervals for scores and for paired differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats

from cross_learning.modules.metrics import higher_is_better, score, split_metric

Rows = dict[str, np.ndarray]
_RESAMPLES = 400


def over_seeds(values: Any) -> np.ndarray:
    """Half the width of Student's interval for the mean along the first axis. 0 for one seed, which shows no spread."""
    values = np.asarray(values, dtype=float)
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.zeros(values.shape[1:])


def totals_of(rows: Rows, spec: dict[str, Any], weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Sum each value by domain and class, once for each row of `weights` if they are given."""
    width, count = len(spec.get("classes") or [None]), len(rows["domains"])
    cells = rows["domains"] * width + (rows["targets"] if width > 1 else 0)
    members = sparse.csr_array((np.ones(count), (np.arange(count), cells)), (count, len(spec["domains"]) * width))
    weights = np.ones(count) if weights is None else weights
    values = {name: value for name, value in rows.items() if name not in ("domains", "targets")} | {"count": 1}
    return {
        name: ((weights * value) @ members).reshape(*weights.shape[:-1], -1, width) for name, value in values.items()
    }


def _scores(rows: Rows, spec: dict[str, Any], metric: str, weights: np.ndarray | None = None) -> np.ndarray:
    """Along the last axis, each domain's score and then the metric itself."""
    name, aggregate = split_metric(metric)
    totals = totals_of(rows, spec, weights)
    domains = score(name, totals)
    if aggregate == "":
        overall = score(name, {key: values.sum(-2) for key, values in totals.items()})
    else:
        overall = (np.nanmean if aggregate == "mean" else np.nanmin if higher_is_better(name) else np.nanmax)(
            domains, -1
        )
    return np.concatenate([domains, overall[..., None]], -1)


def paired_difference(
    first: Sequence[Rows], second: Sequence[Rows], spec: dict[str, Any], metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return first minus second, seed by seed, and half its interval's width: for each domain, then overall.

    All seeds share one test set, so their spread alone would miss its noise. That is measured by resampling each
    domain's test samples, and the two parts are added in quadrature.
    """
    domains, rng = first[0]["domains"], np.random.default_rng(0)
    weights = np.zeros((_RESAMPLES, len(domains)))
    for domain, size in zip(*np.unique(domains, return_counts=True), strict=True):
        weights[:, domains == domain] = rng.multinomial(size, np.full(size, 1 / size), _RESAMPLES)
    observed, resampled = (
        np.array(
            [_scores(a, spec, metric, w) - _scores(b, spec, metric, w) for a, b in zip(first, second, strict=True)]
        )
        for w in (None, weights)
    )
    return observed.mean(0), np.hypot(over_seeds(observed), stats.norm.ppf(0.975) * resampled.mean(0).std(0, ddof=1))
