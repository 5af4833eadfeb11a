"""Turn batches into steps, and steps into the scores that are logged."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.methods.base import Step
from cross_learning.core.metrics import Metric, SummedMetric, mean_of
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import evaluating
from cross_learning.core.scores import Tally, summarize, tagged, under

Batch = dict[str, Any]


def step_of(model: DomainNetworks, batch: Batch) -> Step:
    """A batch, with its inputs as the networks take them."""
    inputs = model.as_inputs(batch["inputs"])
    for layer in () if batch.get("encoded") else model.preprocessing():
        inputs = layer(inputs)
    return Step(model, inputs, batch["targets"], batch["domains"], batch["sizes"], batch["weights"])


class Scoreboard:
    """Collects the scores of one pass over some samples, on all ranks.

    Args:
        central: Also score the central network.
        keep_rows: Keep each row's values, even if no metric needs them.
    """

    def __init__(
        self, model: DomainNetworks, metrics: Sequence[Metric], central: bool = True, keep_rows: bool = False
    ) -> None:
        self.model, self.metrics, self.central = model, metrics, central and model.central is not None
        self._needs_predictions = not all(isinstance(metric, SummedMetric) for metric in metrics)
        self._keep_rows = keep_rows or self._needs_predictions
        self._resumed: dict[str, Tensor] = {}
        self.tally: Tally | None = None

    def resume(self, names: Sequence[str], sums: Tensor) -> None:
        """Continue from this rank's stored sums."""
        self._resumed = dict(zip(["count", *names], sums.T, strict=True))

    def _start(self, names: list[str]) -> Tally:
        model = self.model
        self.tally = Tally(names, len(model.spec["domains"]), model.target.strata, model.separated.device)
        for name, column in zip(["count", *names], self.tally.sums.T, strict=True):
            if name in self._resumed:
                column.copy_(self._resumed[name])
        return self.tally

    def _values(self, outputs: Tensor, loss: Tensor, targets: Tensor) -> dict[str, Tensor]:
        predictions = self.model.rescale(outputs)
        values = {"loss": loss} | ({"predictions": predictions} if self._needs_predictions else {})
        for metric in self.metrics:
            values |= metric.terms(predictions, targets) if isinstance(metric, SummedMetric) else {}
        return values

    @torch.no_grad()
    def add(self, step: Step, weights: Tensor) -> None:
        """Take in a batch."""
        values = self._values(step.outputs, step.loss, step.targets)
        if self.central:
            central = self._values(step.central, step.central_loss, step.targets)
            values |= {f"central/{name}": value for name, value in central.items()}
        if self.model.constrains_outputs:
            values["distance"] = step.distance
        tally = self.tally or self._start([name for name in values if not name.endswith("predictions")])
        tally.add(values | {"domains": step.domains, "targets": step.targets}, weights, self._keep_rows)

    def add_all(self, data: Any, loader: Iterable[Batch]) -> "Scoreboard":
        """Take in one of a datamodule's loaders, in eval mode and outside Lightning's loops."""
        self.model.pooled = not self.model.separated
        with evaluating(self.model):
            for batch in loader:
                batch = data.transfer_batch_to_device(batch, self.model.separated.device, 0)
                step = step_of(self.model, data.on_after_batch_transfer(batch, 0))
                self.add(step, step.weights)
        return self

    def totals(self) -> dict[str, np.ndarray]:
        """Each value's sums over all ranks."""
        return dict(self.tally.totals()) if self.tally else {}

    def scores(self, stage: str, distances: bool = True, recalls: bool = False) -> dict[str, float]:
        """All scores by tag."""
        if self.tally is None:
            return {}
        model, totals, rows = self.model, self.totals(), self.tally.rows()
        scores = summarize(self.metrics, totals, rows, model.spec["domains"])
        if self.central and model.central_trained:
            central = summarize(self.metrics, under("central/", totals), under("central/", rows), model.spec["domains"])
            scores |= {f"central/{name}": value for name, value in central.items()}
        if distances and "distance" in totals and model.central_trained:
            scores |= model.by_domain("distance", mean_of(totals, "distance"))
        if recalls and model.spec.get("classes") and "correct" in totals:
            scores |= tagged("recall", model.spec["classes"], mean_of({k: v.T for k, v in totals.items()}, "correct"))
        return {f"{stage}/{name}": value for name, value in scores.items()}
