"""95% intervals for scores and for paired differences."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import sparse, stats

from cross_learning.core.metrics import Metric, SummedMetric
from cross_learning.core.scores import Rows, over_domains, scores_of_rows, scores_of_sums

_RESAMPLES = 400
_RESAMPLES_OF_ROWS = 100  # fewer for a metric that is not a sum over samples, as each needs a full pass
_LABELS = ("domains", "targets", "indices", "groups")  # what says which sample a row is
_MOST_DRAWN = 2e7  # cells of the matrix of draws that are held at once
Z = float(stats.norm.ppf(0.975))


def over_seeds(values: Any) -> np.ndarray:
    """Half the width of Student's interval for the mean along the first axis. 0 for one seed, which shows no spread."""
    values = np.asarray(values, dtype=float)
    return stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.zeros(values.shape[1:])


def in_one_order(runs: Sequence[Rows]) -> list[Rows]:
    """The rows by their samples' indices, since a model with adapters is served its samples in another order."""
    if not all("indices" in rows for rows in runs):  # as earlier releases stored them
        return list(runs)
    orders = (np.lexsort((rows["indices"], rows["domains"])) for rows in runs)
    return [{name: values[order] for name, values in rows.items()} for rows, order in zip(runs, orders, strict=True)]


def scores_of(rows: Rows, spec: dict[str, Any], metric: Metric, how: str) -> np.ndarray:
    """Every domain's score, then the overall one."""
    return resampled_scores(rows, spec, metric, how, np.ones((1, len(rows["domains"])), dtype=np.int16))[0]


def resampled_scores(rows: Rows, spec: dict[str, Any], metric: Metric, how: str, draws: np.ndarray) -> np.ndarray:
    """The same for each row of `draws`, which says how often each sample counts."""
    if len(draws) > 1 and draws.size > _MOST_DRAWN:
        return np.vstack([resampled_scores(rows, spec, metric, how, half) for half in np.array_split(draws, 2)])
    domains, count = len(spec["domains"]), len(rows["domains"])
    if isinstance(metric, SummedMetric):
        width = len(spec.get("classes") or [None])
        cells = rows["domains"] * width + (rows["targets"] if width > 1 else 0)
        members = sparse.csr_array((np.ones(count), (np.arange(count), cells)), (count, domains * width))
        values = {name: value for name, value in rows.items() if name not in _LABELS} | {"count": 1}
        totals = {
            name: ((draws * np.asarray(value, float)) @ members).reshape(len(draws), -1, width)
            for name, value in values.items()
        }
        each, overall = scores_of_sums(metric, totals)
    else:
        resampled = ({name: values.repeat(times, 0) for name, values in rows.items()} for times in draws)
        each, overall = map(np.array, zip(*(scores_of_rows(metric, own, domains) for own in resampled), strict=True))
    return np.column_stack([each, over_domains(metric, each, how) if how else overall])


def draws_of_groups(groups: np.ndarray, metric: Metric) -> np.ndarray:
    """How often each sample counts: once in the first row, and then in bootstrap resamples of whole groups."""
    rng, (distinct, members) = np.random.default_rng(0), np.unique(groups, return_inverse=True)
    draws = np.ones((1 + _resamples(metric), len(groups)), dtype=np.int16)
    for times in draws[1:]:
        times[:] = np.bincount(rng.integers(len(distinct), size=len(distinct)), minlength=len(distinct))[members]
    return draws


def _resamples(metric: Metric) -> int:
    return _RESAMPLES if isinstance(metric, SummedMetric) else _RESAMPLES_OF_ROWS


def _draws_within_domains(domains: np.ndarray, metric: Metric) -> np.ndarray:
    rng, resamples = np.random.default_rng(0), _resamples(metric)
    draws = np.ones((1 + resamples, len(domains)), dtype=np.int16)  # the first is the test set as it is
    for domain, size in zip(*np.unique(domains, return_counts=True), strict=True):
        draws[1:, domains == domain] = rng.multinomial(size, np.full(size, 1 / size), resamples)
    return draws


def standard_error(resampled: np.ndarray) -> np.ndarray:
    """The spread along the first axis, leaving out the resamples in which a score is undefined."""
    return np.ma.filled(np.ma.masked_invalid(resampled).std(0, ddof=1), np.nan)


def paired_difference(
    first: Sequence[Rows], second: Sequence[Rows], spec: dict[str, Any], metric: Metric, how: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return first minus second, seed by seed, and half its interval's width: for each domain, then overall.

    All seeds share one test set, so their spread alone would miss its noise. That is measured by resampling each
    domain's test samples, and the two parts are added in quadrature. Where samples have groups or
    a domain has a single one, they are resampled across the domains.
    """
    runs = in_one_order([*first, *second])
    domains, groups = runs[0]["domains"], runs[0].get("groups")
    if groups is not None and (len(np.unique(groups)) < len(groups) or 1 in np.bincount(domains)):
        draws = draws_of_groups(groups, metric)
    else:
        draws = _draws_within_domains(domains, metric)
    a, b = np.split(np.array([resampled_scores(rows, spec, metric, how, draws) for rows in runs]), 2)
    observed, noise = (a - b)[:, 0], standard_error((a - b)[:, 1:].mean(0))
    return observed.mean(0), np.hypot(over_seeds(observed), Z * noise)
