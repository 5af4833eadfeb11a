"""Add up per-row values by domain, and turn them into scores for each domain and overall."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.metrics import Metric, SummedMetric, Sums, mean_of, wide_dtype
from cross_learning.core.ranks import rows_of_all_ranks, sum_over_ranks

Rows = dict[str, np.ndarray]
"""Per-row values by name, with each row's "domains" and "targets"."""


class Tally:
    """Weighted sums of per-row values for each domain and stratum, in float64. Rows of weight 0 are padding.

    It is no `nn.Module`, which Lightning might cast to bfloat16.
    """

    def __init__(self, names: Iterable[str], domains: int, strata: int, device: torch.device) -> None:
        self.names, self.strata = list(names), strata
        self.sums = torch.zeros(domains * strata, 1 + len(self.names), dtype=wide_dtype(device), device=device)
        self._kept: list[dict[str, Tensor]] = []

    @torch.no_grad()
    def add(self, values: Mapping[str, Tensor], weights: Tensor, keep_rows: bool = False) -> None:
        """Take in a batch."""
        absent, domains = torch.zeros_like(weights), values["domains"]
        rows = torch.stack([torch.ones_like(weights), *(values.get(name, absent) for name in self.names)], dim=1)
        cells = domains * self.strata + values["targets"] if self.strata > 1 else domains
        self.sums.index_add_(0, cells, rows.to(self.sums.dtype) * weights[:, None])
        if keep_rows:
            self._kept.append({name: value[weights > 0].cpu() for name, value in values.items()})

    def totals(self) -> Sums:
        """Each name's (domains, strata) sums over all ranks."""
        by_name = sum_over_ranks(self.sums).view(-1, self.strata, 1 + len(self.names)).permute(2, 0, 1).cpu().numpy()
        return dict(zip(["count", *self.names], by_name, strict=True))

    def rows(self) -> Rows:
        """The kept rows of all ranks."""
        return {name: values.numpy() for name, values in rows_of_all_ranks(self._kept).items()}


def under(prefix: str, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The values with a prefix, such as the central network's, in place of those without."""
    return {**values, **{name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}}


def scores_of_sums(metric: SummedMetric, totals: Sums) -> tuple[np.ndarray, np.ndarray]:
    """Each domain's score, and the score over all samples."""
    return metric.from_sums(totals), metric.from_sums({name: sums.sum(-2) for name, sums in totals.items()})


def scores_of_rows(metric: Metric, rows: Rows, domains: int) -> tuple[np.ndarray, np.ndarray]:
    """The same for a metric that needs the rows themselves."""
    predictions, targets = torch.from_numpy(rows["predictions"]), torch.from_numpy(rows["targets"])
    members = np.split(np.argsort(rows["domains"]), np.bincount(rows["domains"], minlength=domains).cumsum()[:-1])
    each = [float(metric.score(predictions[own], targets[own])) if len(own) else np.nan for own in members]
    return np.array(each), np.array(float(metric.score(predictions, targets)))


def over_domains(metric: Metric, each: np.ndarray, how: str) -> np.ndarray:
    """The mean or the worst of the domains' scores along the last axis, leaving out the undefined ones."""
    if how == "worst":
        return (np.fmin if metric.higher_is_better else np.fmax).reduce(each, -1)
    return mean_of({"score": np.nan_to_num(each), "count": ~np.isnan(each)}, "score")


def tagged(tag: str, names: Sequence[str], values: Iterable[float]) -> dict[str, float]:
    """Each name's value under `tag/name`, leaving out NaN and inf."""
    return {f"{tag}/{name}": float(value) for name, value in zip(names, values, strict=False) if math.isfinite(value)}


def merit(metric: Metric, tag: str, predictions: Tensor, targets: Tensor, domains: Tensor, strata: int) -> float:
    """The score that a tag names, with its sign turned so that higher is better."""
    values, count = {"predictions": predictions, "targets": targets, "domains": domains}, int(domains.max()) + 1
    if isinstance(metric, SummedMetric):
        tally = Tally(terms := metric.terms(predictions, targets), count, strata, domains.device)
        tally.add(terms | values, torch.ones_like(domains))
        each, overall = scores_of_sums(metric, tally.totals())
    else:
        each, overall = scores_of_rows(metric, {name: own.cpu().numpy() for name, own in values.items()}, count)
    return summarize(metric, each, overall, []).get(tag, math.nan) * (1 if metric.higher_is_better else -1)


def summarize(metric: Metric, each: np.ndarray, overall: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """A metric by tag: over all samples, as a mean over domains, in the worst, and in each that is named."""
    scores = {f"{metric.name}_{how}": over_domains(metric, each, how) for how in ("mean", "worst")}
    defined = {tag: float(value) for tag, value in ({metric.name: overall} | scores).items() if not np.isnan(value)}
    return defined | tagged(metric.name, names, each)
