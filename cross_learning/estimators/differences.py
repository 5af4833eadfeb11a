"""How each site's predictions differ from the central network's, on the site's own rows."""

import copy
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, logit
from torch import Tensor, nn

from cross_learning.core.methods.auto.networks import Sites
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import map_inputs
from cross_learning.core.targets import Target
from datamodules.tables.columns import completed

_MOST_ROWS = 200_000  # beyond these, a site's figures are taken from its share of them
_LEAST_ROWS = 20
_DAMPING_ROWS = 2  # keeps an input that hardly varies within a site from explaining its difference
_COLUMNS = ["rows", "class", "shift", "spread", "distance", "feature", "slope", "shift_lower", "shift_upper"]
_Z = 1.645


def _input_names(spec: Mapping[str, Any]) -> list[str | None]:
    names: list[str | None] = []
    for column in completed(spec["columns"]):
        if column.get("role") in ("group", "exposure"):
            names.append(None)  # it has no slope
        elif column["kind"] == "category":
            names += [f"{column['heading']} = {category or '(missing)'}" for category in column["categories"]]
        else:
            names += [column["heading"]] * len(column.get("parts", [None]))
    return names


def _sample(domains: Tensor, counts: Tensor) -> Tensor:
    """Which rows to measure on."""
    share = (_LEAST_ROWS / counts[domains]).clamp_min(_MOST_ROWS / len(domains))
    return torch.rand(len(domains), generator=torch.Generator().manual_seed(0)) < share


def _decoded(model: DomainNetworks, target: Target, predictions: Tensor) -> np.ndarray:
    """Decoded values, probabilities or, of a target that decodes to nothing else, labels."""
    columns = target.decode(predictions.cpu().double())
    names = [f"probability/{name}" for name in model.spec.classes if f"probability/{name}" in columns]
    return np.column_stack([columns[name] for name in names or list(columns)[:1]])


def _gaps(model: DomainNetworks, values: Callable[[Tensor], np.ndarray], inputs: Any, domains: Tensor) -> Tensor:
    """(rows, values, 1 or 3): the site's minus the centre's, and under auto the same at both ends of its interval."""
    inputs, domains = map_inputs(lambda x: x.to(model.separated.device), inputs), domains.to(model.separated.device)
    if not isinstance(sites := model.tasks, Sites):
        site, centre = (values(model.predict_rows(inputs, t)) for t in (domains, torch.full_like(domains, -1)))
        return torch.from_numpy(site != centre if site.dtype.kind == "U" else site - centre).float()[..., None]
    own, central = sites.with_central(nn.Sequential(*model.preprocessing())(model.as_inputs(inputs)), domains)
    site, centre = (values(model.rescale(outputs)) for outputs in (model.target.restrict(own, domains), central))
    widths = [z * sites.layer.variances[domains + 1, :, 1].sqrt() for z in (-_Z, _Z)]
    if site.dtype.kind == "U":
        return torch.from_numpy(site != centre).float()[..., None]
    if model.spec.classes:
        ends = [expit(logit(site) + width.cpu().numpy()) for width in widths]
    else:
        ends = [values(model.rescale(own * w.exp() if model.spec.counted else own + w)) for w in widths]
    return torch.from_numpy(np.stack([site, np.minimum(*ends), np.maximum(*ends)], 2) - centre[..., None]).float()


@torch.no_grad()
def measure(model: DomainNetworks, chunks: Iterable[tuple[Any, Tensor]]) -> dict[str, list[Any]]:
    """For each known site among the rows, its values of `_COLUMNS`, as builtins."""
    spec, values = model.spec, partial(_decoded, model, copy.deepcopy(model.target).cpu().double())
    parts, places = zip(*chunks, strict=True)
    domains = torch.cat(places)
    if not (known := domains >= 0).any():
        return {}
    present, domains, rows = domains[known].unique(return_inverse=True, return_counts=True)
    known[known.clone()], count = (drawn := _sample(domains, rows)), len(present)
    taken = zip(parts, places, known.split(list(map(len, places))), strict=True)
    chosen = [(map_inputs(itemgetter(mask), x), own[mask]) for x, own, mask in taken if mask.any()]
    gaps = torch.cat([_gaps(model, values, *chunk) for chunk in chosen])
    inputs, domains = torch.cat([x["features"] if isinstance(x, dict) else x for x in parts])[known], domains[drawn]
    sizes = domains.bincount(minlength=count).clamp_min(1)[:, None]

    def mean(values: Tensor) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add_(0, domains, values) / sizes

    classes = torch.ones(count, dtype=torch.int64) if gaps.shape[1] == 2 else mean(gaps[..., 0]).abs().argmax(1)
    gaps = gaps[torch.arange(len(gaps)), classes[domains]]
    shift, ends = mean(gaps).tensor_split([1], 1)
    gaps = gaps[:, :1] - shift[domains]
    spread = mean(gaps.square()).sqrt()
    inputs = (inputs - torch.tensor(spec["input_mean"])) / torch.tensor(spec["input_std"])
    names = _input_names(spec)
    inputs *= torch.tensor([name is not None for name in names])
    inputs = inputs if inputs.shape[1] else torch.zeros_like(gaps)  # with text alone, no input explains anything
    inputs -= mean(inputs)[domains]
    covariances, variances = mean(inputs * gaps), mean(inputs.square())
    best = (covariances.square() / (variances + _DAMPING_ROWS / sizes)).argmax(1, keepdim=True)
    slopes = covariances.gather(1, best) / variances.gather(1, best).clamp_min(1e-12)
    features = [names[i] if slope else None for i, slope in zip(best.flatten().tolist(), slopes, strict=True)]
    numbers = torch.cat([shift, spread, shift.hypot(spread)], 1).T.tolist()
    table = zip(
        rows.tolist(), classes.tolist(), *numbers, features, slopes.flatten().tolist(), *ends.T.tolist(), strict=True
    )
    return {spec.domains[t]: list(row) for t, row in zip(present.tolist(), table, strict=True)}


def as_frame(found: Mapping[str, list[Any]], domain: str, labels: np.ndarray | None) -> pd.DataFrame:
    """What `measure` found, the largest distance first."""
    rows = list(found.values())
    frame = pd.DataFrame(rows, pd.Index(list(found), name=domain), _COLUMNS[: len(rows[0])])
    frame = frame.drop(columns="class") if labels is None else frame.assign(**{"class": labels[frame["class"]]})
    return frame.sort_values("distance", ascending=False, kind="stable")
