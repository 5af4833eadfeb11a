"""Add up per-row values by domain, and turn them into scores for each domain and overall."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from cross_learning.core.metrics import Metric, SummedMetric, Sums, mean_of, wide_dtype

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
        sums = self.sums.clone()
        if dist.is_initialized():
            dist.all_reduce(sums)
        by_name = sums.view(-1, self.strata, 1 + len(self.names)).permute(2, 0, 1).cpu().numpy()
        return dict(zip(["count", *self.names], by_name, strict=True))

    def rows(self) -> Rows:
        """The kept rows of all ranks."""
        by_rank: list[Any] = [self._kept]
        if dist.is_initialized() and self._kept:
            by_rank = [None] * dist.get_world_size()
            dist.all_gather_object(by_rank, self._kept)
        parts = [part for kept in by_rank for part in kept]
        return {name: torch.cat([part[name] for part in parts]).numpy() for name in (parts[0] if parts else ())}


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
    return {f"{tag}/{name}": float(value) for name, value in zip(names, values, strict=False) if np.isfinite(value)}


def summarize(metrics: Iterable[Metric], totals: Sums, rows: Rows, names: Sequence[str]) -> dict[str, float]:
    """The loss and every metric: over all samples, as a mean over domains, in the worst, and in each that is named."""
    scores = {"loss": totals["loss"].sum() / totals["count"].sum(), **tagged("loss", names, mean_of(totals, "loss"))}
    for metric in metrics:
        if isinstance(metric, SummedMetric):
            each, overall = scores_of_sums(metric, totals)
        else:
            each, overall = scores_of_rows(metric, rows, len(totals["count"]))
        scores |= {f"{metric.name}_{how}": over_domains(metric, each, how) for how in ("mean", "worst")}
        scores |= {metric.name: overall, **tagged(metric.name, names, each)}
    return {name: float(value) for name, value in scores.items() if not np.isnan(value)}
