"""From raw inputs and domains to decoded columns: the one path of `predict`, the estimators and the export."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import map_inputs

ENDS = ("lower", "upper")


class Predictor(nn.Module):
    """Serves rows of any domains, given each one's index, or -1 for the central network."""

    def __init__(self, model: DomainNetworks) -> None:
        super().__init__()
        # A function, which a copy of this module shares, where it would copy the model behind a bound method.
        self._predict_rows, self._device = lambda *rows: model.predict_rows(*rows), model.separated.device
        self.target, self.bounds = copy.deepcopy(model.target).cpu().double(), model.bounds()
        self.has_ends = model.predicts_one_number

    @torch.no_grad()
    def forward(self, inputs: Any, domains: Tensor) -> dict[str, list[Any]]:
        predictions = self._predict_rows(map_inputs(lambda x: x.to(self._device), inputs), domains.to(self._device))
        return self.decode(predictions.cpu().double(), domains)  # so that no digit is lost on the way

    def decode(self, predictions: Tensor, domains: Tensor) -> dict[str, list[Any]]:
        """The target's columns. A plain regression adds its interval's ends, which are None without calibration."""
        columns, ends = self.target.decode(predictions), [[None] * len(domains)] * 2 * self.has_ends
        if self.bounds is not None:  # in the units of the first column, whichever way those turn them
            firsts = (
                next(iter(self.target.decode(end[:, None]).values())) for end in self.bounds(predictions, domains)
            )
            a, b = (torch.as_tensor(first, dtype=predictions.dtype) for first in firsts)
            ends = [a.minimum(b).tolist(), a.maximum(b).tolist()]
        return columns | {name: end for name, end in zip(ENDS, ends, strict=False) if name not in columns}
