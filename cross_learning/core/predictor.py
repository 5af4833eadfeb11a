"""From raw inputs and domains to decoded columns: the one path of `predict`, the estimators and the export."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.intervals import NINETY
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import map_inputs
from cross_learning.errors import require

ENDS = dict(zip(("lower", "upper"), NINETY, strict=True))


def ends_at(level: float) -> dict[str, float]:
    """The probabilities of the ends of an interval that holds this share of the targets."""
    require(0 < level < 1, f"`level` is {level}. Give a share between 0 and 1, such as 0.8.")
    return dict(zip(ENDS, ((1 - level) / 2, (1 + level) / 2), strict=True))


class Predictor(nn.Module):
    """Serves rows of any domains, given each one's index, or -1 for the central network.

    Args:
        quantiles: The probabilities of a regression's further columns, by their names.
    """

    def __init__(self, model: DomainNetworks, quantiles: Mapping[str, float] = ENDS) -> None:
        super().__init__()
        # A function, which a copy of this module shares, where it would copy the model behind a bound method.
        self._predict_rows, self._device = lambda *rows: model.predict_rows(*rows), model.separated.device
        self.target, self.bounds = copy.deepcopy(model.target).cpu().double(), model.bounds(list(quantiles.values()))
        self.quantiles, self.has_ends = quantiles, model.predicts_one_number

    @torch.no_grad()
    def forward(self, inputs: Any, domains: Tensor) -> dict[str, list[Any]]:
        predictions = self._predict_rows(map_inputs(lambda x: x.to(self._device), inputs), domains.to(self._device))
        return self.decode(predictions.cpu().double(), domains, inputs)  # so that no digit is lost on the way

    def decode(self, predictions: Tensor, domains: Tensor, inputs: Any = None) -> dict[str, list[Any]]:
        """The target's columns. A plain regression adds its quantiles, which are None without calibration or inputs."""
        columns, names = self.target.decode(predictions), list(self.quantiles) * self.has_ends
        found: Any = [[None] * len(domains)] * len(names)
        if self.bounds is not None and inputs is not None:  # in the first column's units, whichever way those turn them
            firsts = (
                next(iter(self.target.decode(end[:, None]).values()))
                for end in self.bounds(predictions, domains, inputs)
            )
            ordered = torch.stack([torch.as_tensor(first, dtype=predictions.dtype) for first in firsts]).sort(0).values
            by_size = sorted(names, key=self.quantiles.__getitem__)
            found = [ordered[by_size.index(name)].tolist() for name in names]
        return columns | {name: end for name, end in zip(names, found, strict=True) if name not in columns}
