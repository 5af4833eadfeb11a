"""95% intervals for scores and for paired differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats

from cross_learning.core.metrics import Metric, SummedMetric
from cross_learning.core.scores import Rows, over_domains, scores_of_rows, scores_of_sums

_RESAMPLES = 400
_RESAMPLES_OF_ROWS = 100  # fewer for a metric that is not a sum over samples, as each needs a full pass


def over_seeds(values: Any) -> np.ndarray:
    """Half the width of Student's interval for the mean along the first axis. 0 for one seed, which shows no spread."""
    values = np.asarray(values, dtype=float)
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.zeros(values.shape[1:])


def _scores(rows: Rows, spec: dict[str, Any], metric: Metric, how: str, draws: np.ndarray) -> np.ndarray:
    """For each row of `draws`, which says how often each sample counts: every domain's score, then the overall one."""
    domains, count = len(spec["domains"]), len(rows["domains"])
    if isinstance(metric, SummedMetric):
        width = len(spec.get("classes") or [None])
        cells = rows["domains"] * width + (rows["targets"] if width > 1 else 0)
        members = sparse.csr_array((np.ones(count), (np.arange(count), cells)), (count, domains * width))
        values = {name: value for name, value in rows.items() if name not in ("domains", "targets")} | {"count": 1}
        totals = {name: ((draws * value) @ members).reshape(len(draws), -1, width) for name, value in values.items()}
        each, overall = scores_of_sums(metric, totals)
    else:
        resampled = ({name: values.repeat(times, 0) for name, values in rows.items()} for times in draws)
        each, overall = map(np.array, zip(*(scores_of_rows(metric, own, domains) for own in resampled), strict=True))
    return np.column_stack([each, over_domains(metric, each, how) if how else overall])


def paired_difference(
    first: Sequence[Rows], second: Sequence[Rows], spec: dict[str, Any], metric: Metric, how: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return first minus second, seed by seed, and half its interval's width: for each domain, then overall.

    All seeds share one test set, so their spread alone would miss its noise. That is measured by resampling each
    domain's test samples, and the two parts are added in quadrature.
    """
    domains, rng = first[0]["domains"], np.random.default_rng(0)
    resamples = _RESAMPLES if isinstance(metric, SummedMetric) else _RESAMPLES_OF_ROWS
    draws = np.ones((1 + resamples, len(domains)), dtype=int)  # the first is the test set as it is
    for domain, size in zip(*np.unique(domains, return_counts=True), strict=True):
        draws[1:, domains == domain] = rng.multinomial(size, np.full(size, 1 / size), resamples)
    a, b = (np.array([_scores(rows, spec, metric, how, draws) for rows in seeds]) for seeds in (first, second))
    observed, noise = (a - b)[:, 0], np.ma.masked_invalid((a - b)[:, 1:].mean(0)).std(0, ddof=1).filled(np.nan)
    return observed.mean(0), np.hypot(over_seeds(observed), stats.norm.ppf(0.975) * noise)
