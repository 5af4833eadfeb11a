"""How each site's predictions differ from the central network's, on the site's own rows."""

from collections.abc import Iterable, Mapping
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import map_inputs
from cross_learning.core.predictor import Predictor
from datamodules.tables.columns import completed

_MOST_ROWS = 200_000  # beyond these, a site's figures are taken from its share of them
_LEAST_ROWS = 20
_DAMPING_ROWS = 2  # keeps an input that hardly varies within a site from explaining its difference
_COLUMNS = ["rows", "class", "shift", "spread", "distance", "feature", "slope"]


def _input_names(spec: Mapping[str, Any]) -> list[str]:
    names = []
    for column in completed(spec["columns"]):
        if column["kind"] == "category":
            names += [f"{column['heading']} = {category or '(missing)'}" for category in column["categories"]]
        else:
            names += [column["heading"]] * len(column.get("parts", [None]))
    return names


def _sample(domains: Tensor, counts: Tensor) -> Tensor:
    """Which rows to measure on."""
    share = (_LEAST_ROWS / counts[domains]).clamp_min(_MOST_ROWS / len(domains))
    return torch.rand(len(domains), generator=torch.Generator().manual_seed(0)) < share


def _gaps(model: DomainNetworks, inputs: Any, domains: Tensor) -> Tensor:
    """The site's values or probabilities minus the centre's."""
    own, central = (Predictor(model)(inputs, places) for places in (domains, torch.full_like(domains, -1)))
    names = [f"probability/{name}" for name in model.spec.classes or () if f"probability/{name}" in own] or [*own][:1]
    if isinstance(own[names[0]][0], str):  # a target that decodes to nothing but its label
        return torch.tensor(np.not_equal(own[names[0]], central[names[0]])).float()[:, None]
    return torch.from_numpy(np.column_stack([np.subtract(own[name], central[name]) for name in names])).float()


@torch.no_grad()
def measure(model: DomainNetworks, chunks: Iterable[tuple[Any, Tensor]]) -> dict[str, list[Any]]:
    """For each known site among the rows, its values of `_COLUMNS`, as builtins."""
    spec, count = model.spec, len(model.spec.domains)
    parts, places = zip(*chunks, strict=True)
    domains = torch.cat(places)
    if not (known := domains >= 0).any():
        return {}
    rows = domains[known].bincount(minlength=count)
    known[known.clone()] = _sample(domains[known], rows)
    taken = zip(parts, places, known.split(list(map(len, places))), strict=True)
    gaps = torch.cat([_gaps(model, map_inputs(itemgetter(mask), x), own[mask]) for x, own, mask in taken if mask.any()])
    inputs, domains = torch.cat([x["features"] if isinstance(x, dict) else x for x in parts])[known], domains[known]
    sizes = domains.bincount(minlength=count).clamp_min(1)[:, None]

    def mean(values: Tensor) -> Tensor:
        return values.new_zeros(count, values.shape[1]).index_add_(0, domains, values) / sizes

    classes = torch.ones(count, dtype=torch.int64) if gaps.shape[1] == 2 else mean(gaps).abs().argmax(1)
    gaps = gaps.gather(1, classes[domains, None])
    shift = mean(gaps)
    gaps = gaps - shift[domains]
    spread = mean(gaps.square()).sqrt()
    inputs = (inputs - torch.tensor(spec.input_mean)) / torch.tensor(spec.input_std)
    inputs = inputs if inputs.shape[1] else torch.zeros_like(gaps)  # with text alone, no input explains anything
    inputs -= mean(inputs)[domains]
    covariances, variances = mean(inputs * gaps), mean(inputs.square())
    best = (covariances.square() / (variances + _DAMPING_ROWS / sizes)).argmax(1, keepdim=True)
    slopes = covariances.gather(1, best) / variances.gather(1, best).clamp_min(1e-12)
    names = _input_names(spec)
    features = [names[i] if slope else None for i, slope in zip(best.flatten().tolist(), slopes, strict=True)]
    numbers = torch.cat([shift, spread, shift.hypot(spread)], 1).T.tolist()
    table = zip(rows.tolist(), classes.tolist(), *numbers, features, slopes.flatten().tolist(), strict=True)
    return {name: list(row) for name, row in zip(spec.domains, table, strict=True) if row[0]}


def as_frame(found: Mapping[str, list[Any]], domain: str, labels: np.ndarray | None) -> pd.DataFrame:
    """What `measure` found, the largest distance first."""
    frame = pd.DataFrame(list(found.values()), pd.Index(list(found), name=domain), _COLUMNS)
    frame = frame.drop(columns="class") if labels is None else frame.assign(**{"class": labels[frame["class"]]})
    return frame.sort_values("distance", ascending=False, kind="stable")
