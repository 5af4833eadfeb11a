"""Scores per domain and overall."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from cross_learning.errors import require

_SCORES = {True: ("accuracy", "balanced_accuracy"), False: ("rmse", "mae")}


def wide_dtype(device: torch.device) -> torch.dtype:
    """float64 wherever the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def higher_is_better(metric: str) -> bool:
    """The direction of a score."""
    return "accuracy" in metric


def split_metric(metric: str) -> tuple[str, str]:
    """A metric's score, and how it is taken over the domains: mean, worst, or "" for over all samples."""
    name = metric.removesuffix("_mean").removesuffix("_worst")
    return name, metric[len(name) + 1 :]


def selection_metric(name: str | None, spec: dict[str, Any]) -> str:
    """Check the name of the score that selects checkpoints and runs. By default it is the mean over domains."""
    scores = _SCORES[bool(spec.get("classes"))]
    known = [score + ending for score in scores for ending in ("_mean", "", "_worst")]
    require(name is None or name in known, f"metric is {name!r}. For this data give one of {', '.join(known)}.")
    return name or known[0]


class DomainSums(Metric):
    """Weighted sums of per-row values, for each domain and class, in float64 and over all ranks.

    Rows of weight 0 are padding and count for nothing.
    """

    full_state_update = False
    sums: Tensor

    def __init__(self, names: Sequence[str], domains: int, classes: int, device: torch.device) -> None:
        super().__init__(compute_with_cache=False)
        self.names, self.width = list(names), max(classes, 1)
        zeros = torch.zeros(domains * self.width, 1 + len(names), dtype=wide_dtype(device), device=device)
        self.add_state("sums", zeros, dist_reduce_fx="sum")

    def update(self, domains: Tensor, targets: Tensor, weights: Tensor, values: dict[str, Tensor]) -> None:
        absent = torch.zeros_like(weights)
        rows = torch.stack([torch.ones_like(weights), *(values.get(name, absent) for name in self.names)], dim=1)
        cells = domains * self.width + targets if self.width > 1 else domains
        self.sums.index_add_(0, cells, rows.to(self.sums.dtype) * weights[:, None])

    def compute(self) -> Tensor:
        return self.sums.view(-1, self.width, 1 + len(self.names))

    def totals(self) -> dict[str, np.ndarray]:
        """Each name's (domains, classes) sums, and the weights' under "count"."""
        return dict(zip(["count", *self.names], np.moveaxis(self.compute().cpu().numpy(), 2, 0).copy(), strict=True))


def domain_means(totals: dict[str, np.ndarray], name: str) -> np.ndarray:
    """A value's mean in each domain, NaN where there are no rows."""
    with np.errstate(invalid="ignore"):
        return totals[name].sum(-1) / totals["count"].sum(-1)


def score(name: str, totals: dict[str, np.ndarray], prefix: str = "") -> np.ndarray:
    """A score from sums whose last axis is the classes."""
    with np.errstate(invalid="ignore"):
        if name == "balanced_accuracy":
            return np.nansum(totals[prefix + "correct"] / totals["count"], -1) / (totals["count"] > 0).sum(-1)
        mean = domain_means(
            totals, prefix + {"accuracy": "correct", "rmse": "squared", "mae": "absolute"}.get(name, name)
        )
        return np.sqrt(mean) if name == "rmse" else mean


def summarize(totals: dict[str, np.ndarray], spec: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """Every score over all samples, as a mean over domains, in the worst domain, and in each domain."""
    present = np.flatnonzero(totals["count"].sum(-1) > 0)
    pooled = {name: values.sum(0) for name, values in totals.items()}
    scores = {}
    for name in ("loss", *_SCORES[bool(spec.get("classes"))]):
        values = score(name, totals, prefix)[present]
        scores[name] = score(name, pooled, prefix)
        if name != "loss":
            scores[f"{name}_mean"] = values.mean()
            scores[f"{name}_worst"] = values.min() if higher_is_better(name) else values.max()
        scores |= {f"{name}/{spec['domains'][t]}": value for t, value in zip(present, values, strict=True)}
    return {prefix + name: float(value) for name, value in scores.items()}


def recalls(totals: dict[str, np.ndarray], classes: Sequence[str]) -> dict[str, float]:
    """Each class's recall over all domains."""
    counts = zip(classes, totals["correct"].sum(0), totals["count"].sum(0), strict=True)
    return {f"recall/{name}": float(correct / count) for name, correct, count in counts if count}
