"""What a finished run says about its domains: how much they differ, and what sharing has gained."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.core.model import DomainNetworks
from cross_learning.core.scores import score_of
from cross_learning.core.targets import Numbers


def own_means(model: DomainNetworks, targets: Tensor, domains: Tensor) -> Tensor | None:
    """The outputs that give each domain its mean target or its class frequencies. None for other targets."""
    count, target = len(model.spec.domains), model.target
    if isinstance(target, Numbers):
        values = target.standardise(targets)
    elif model.spec.classes:
        values = functional.one_hot(targets, target.num_outputs)
    else:
        return None
    values = values.to(model.loss_dtype)
    sums, rows = (
        values.new_zeros(count, values.shape[1]).index_add_(0, domains, values),
        domains.bincount(minlength=count),
    )
    if isinstance(target, Numbers):
        return sums / rows.clamp_min(1)[:, None]
    return ((sums + values.mean(0)) / (rows[:, None] + 1)).clamp_min(1e-9).log()  # smoothed by one pooled row


def compare(model: DomainNetworks, outputs: dict[str, Tensor], targets: Tensor) -> dict[str, dict[str, float]]:
    """The scores of each predictor's outputs."""
    metrics = [m for m in model.target.metrics if m.name == "log_loss" or m is model.target.metrics[0]]
    return {
        name: {metric.name: score_of(metric, model.rescale(values), targets) for metric in metrics}
        for name, values in outputs.items()
    }


def differences(model: DomainNetworks, distances: np.ndarray) -> dict[str, Any]:
    """The root mean square of f_t - g on a domain's own rows, in the target's units: typically, and at most."""
    sizes = np.sqrt(np.nan_to_num(distances) * np.mean(np.square(model.target.std)))
    sizes *= 2 if len(model.spec.classes or []) == 2 else 1  # so that it is the change in the log odds
    most = {model.spec.domains[t]: float(sizes[t]) for t in np.argsort(-sizes, kind="stable")[:3]}
    return {"typical": float(np.sqrt(np.average(sizes**2, weights=model.spec.counts))), "most": most}


def sentences(model: DomainNetworks, found: dict[str, Any]) -> list[str]:
    """The findings, for a user."""
    lines = []
    if len(model.spec.domains) > 1:
        if isinstance(model.target, Numbers):
            unit = f"in the target's units (its standard deviation is {np.mean(model.target.std):.3g})"
        else:
            unit = "in logits"
        most = ", ".join(f"{name!r} ({size:.3g})" for name, size in found["differences"]["most"].items())
        lines.append(f"A domain typically differs from the centre by {found['differences']['typical']:.3g} {unit}.")
        lines.append(f"Those that differ most: {most}.")
    if not found["scores"]:
        remedy = "`val_fraction` of a domain must round to at least one of its samples, or groups."
        return [*lines, f"With no validation samples, all amounts of sharing are mixed evenly. {remedy}"]
    shares: dict[float, float] = {}
    for point in found["path"]:
        shares[point["epsilon"]] = shares.get(point["epsilon"], 0) + point["weight"]
    largest = sorted(shares.items(), key=lambda item: -item[1])[:3]
    lines.append(f"The mix leans on epsilon {', '.join(f'{epsilon:.3g} ({share:.0%})' for epsilon, share in largest)}.")
    lines.append("On the validation samples, which also chose the mix (test scores are unbiased):")
    width = max(map(len, found["scores"]))
    for name, scores in found["scores"].items():
        lines.append(f"  {name:{width}}" + "".join(f"  {metric} {value:.4g}" for metric, value in scores.items()))
    return lines


def as_builtins(**columns: Tensor) -> list[dict[str, float]]:
    """One entry per member."""
    rows = torch.stack([column.detach().flatten().cpu().double() for column in columns.values()], 1)
    return [dict(zip(columns, row, strict=True)) for row in rows.tolist()]
