"""Turn batches into steps, and steps into the scores that are logged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from cross_learning.core.methods.base import Epoch, Step
from cross_learning.core.metrics import Metric, SummedMetric, Sums, mean_of
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import evaluating
from cross_learning.core.ranks import rows_of_all_ranks
from cross_learning.core.scores import Tally, summarize, tagged, under

Batch = dict[str, Any]


def step_of(model: DomainNetworks, batch: Batch) -> Step:
    """A batch, with its inputs as the networks take them."""
    inputs = model.as_inputs(batch["inputs"])
    for layer in () if batch.get("encoded") else model.preprocessing():
        inputs = layer(inputs)
    targets = batch["targets"]
    if targets is not None and targets.dtype == torch.float64 and not model.rescale.is_wide(targets):
        targets = targets.to(model.loss_dtype)
    return Step(model, inputs, targets, batch["domains"], batch["sizes"], batch["weights"])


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
        for step, _ in _evaluation_steps(self.model, data, loader):
            self.add(step, step.weights)
        return self

    def totals(self) -> dict[str, np.ndarray]:
        """Each value's sums over all ranks."""
        return dict(self.tally.totals()) if self.tally else {}

    def scores(
        self, stage: str, distances: bool = True, recalls: bool = False, brief: bool = False
    ) -> dict[str, float]:
        """All scores by tag. If `brief`, only the metric that selects is given for each domain."""
        if self.tally is None:
            return {}
        model, totals, rows = self.model, self.totals(), self.tally.rows()
        scores: dict[str, float] = {}
        names, others = model.logged_domains(), [] if brief else model.logged_domains()
        for prefix in ("", "central/") if self.central and model.central_trained else ("",):
            sums, kept = under(prefix, totals), under(prefix, rows)
            own = {
                "loss": float(sums["loss"].sum() / sums["count"].sum()),
                **tagged("loss", others, mean_of(sums, "loss")),
            }
            for metric in self.metrics:
                if metric is model.selection_metric or isinstance(metric, SummedMetric) or names:
                    own |= summarize(metric, sums, kept, names if metric is model.selection_metric else others)
                else:  # one pass over each of thousands of domains would take longer than all the rest
                    own[metric.name] = metric.score(
                        *(torch.from_numpy(kept[key]) for key in ("predictions", "targets"))
                    )
            scores |= {prefix + name: value for name, value in own.items()}
        if distances and "distance" in totals and model.central_trained:
            scores |= model.by_domain("distance", mean_of(totals, "distance"))
        if recalls and model.spec.get("classes") and "correct" in totals:
            scores |= tagged("recall", model.spec["classes"], mean_of({k: v.T for k, v in totals.items()}, "correct"))
        return {f"{stage}/{name}": value for name, value in scores.items()}

    def by_domain(self, stage: str) -> dict[str, float]:
        """The metric that selects in every domain, also where there are too many to log."""
        if self.tally is None:
            return {}
        scores = summarize(self.model.selection_metric, self.totals(), self.tally.rows(), self.model.spec["domains"])
        return {f"{stage}/{name}": value for name, value in scores.items()}


def _evaluation_steps(model: DomainNetworks, data: Any, loader: Iterable[Batch]) -> Iterator[tuple[Step, Batch]]:
    model.pooled = not model.separated
    with evaluating(model):
        for batch in loader:
            batch = data.on_after_batch_transfer(data.transfer_batch_to_device(batch, model.separated.device, 0), 0)
            yield step_of(model, batch), batch


def _loader(data: Any, stage: str) -> Iterable[Batch]:
    """Each of the stage's samples once, without augmentation."""
    if stage == "train":
        return getattr(data, "constraint_dataloader", data.train_dataloader)()
    return data.val_dataloader() if is_overridden("val_dataloader", data) else []


def epoch_over(model: Any, data: Any, totals: Sums | None = None, last: bool = False) -> Epoch:
    """What a method sees of an epoch with these training sums."""

    def means(sums: Sums) -> dict[str, np.ndarray]:
        model.check_finite(*sums.values())
        return {name: mean_of(sums, name) for name in sums}

    def exact() -> dict[str, np.ndarray]:
        return means(Scoreboard(model, [], central=False).add_all(data, _loader(data, "train")).totals())

    def collect(stage: str, values_of: Callable[[Step], dict[str, Tensor]]) -> dict[str, Tensor]:
        parts = []
        for step, batch in _evaluation_steps(model, data, _loader(data, stage)):
            values = values_of(step) | {"order": batch.get("indices", step.domains)}
            parts.append({name: value[step.weights > 0].cpu() for name, value in values.items()})
        rows = rows_of_all_ranks(parts)
        order = rows.pop("order").argsort(stable=True) if rows else None  # the same on any number of ranks
        return {name: values[order].to(model.separated.device) for name, values in rows.items()}

    return Epoch(means(totals) if totals else {}, exact, collect, last)
