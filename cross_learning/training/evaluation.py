"""Turn steps into the scores that are logged, and into what a method sees of an epoch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.metrics import Metric, SummedMetric, Sums, mean_of
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import evaluating
from cross_learning.core.ranks import rows_of_all_ranks
from cross_learning.core.scores import Rows, Tally, scores_of_rows, scores_of_sums, summarize, tagged, under
from cross_learning.core.step import Epoch, Step
from cross_learning.core.torch_metrics import Running, TorchMetric
from cross_learning.training.feeds import Batch, Feed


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
        self._summed = {m.terms_name or m.name: m for m in metrics if isinstance(m, SummedMetric)}
        self._running = {
            (prefix, metric.name): Running(metric, len(model.spec.domains), model.separated.device)
            for metric in metrics
            for prefix in ("", "central/")[: 1 + self.central]
            if isinstance(metric, TorchMetric)
        }
        unsummed = [metric for metric in metrics if not isinstance(metric, SummedMetric)]
        self._needs_predictions = any(keep_rows or not isinstance(metric, TorchMetric) for metric in unsummed)
        self._keep_rows = keep_rows or self._needs_predictions
        self._resumed: dict[str, Tensor] = {}
        self.tally: Tally | None = None

    def resume(self, names: Sequence[str], sums: Tensor) -> None:
        """Continue from this rank's stored sums."""
        self._resumed = dict(zip(["count", *names], sums.T, strict=True))

    def _start(self, names: list[str]) -> Tally:
        model = self.model
        self.tally = Tally(names, len(model.spec.domains), model.target.strata, model.separated.device)
        for name, column in zip(["count", *names], self.tally.sums.T, strict=True):
            if name in self._resumed:
                column.copy_(self._resumed[name])
        return self.tally

    def _values(self, prefix: str, outputs: Tensor, loss: Tensor, step: Step) -> dict[str, Tensor]:
        predictions = self.model.rescale(outputs)
        values = {"loss": loss} | ({"predictions": predictions} if self._needs_predictions else {})
        for metric in self._summed.values():
            values |= metric.terms(predictions, step.targets)
        for running in (running for (own, _), running in self._running.items() if own == prefix):
            running.add(predictions, step.targets, step.domains, step.counts > 0)
        return {prefix + name: value for name, value in values.items()}

    @torch.no_grad()
    def add(self, step: Step) -> None:
        """Take in a batch."""
        for piece in step.pieces:
            values = self._values("", piece.outputs, piece.loss, piece)
            if self.central:
                values |= self._values("central/", piece.central, piece.central_loss, piece)
            if self.model.distance is not None:
                values["distance"] = piece.distance
            tally = self.tally or self._start([name for name in values if not name.endswith("predictions")])
            tally.add(values | {"domains": piece.domains, "targets": piece.targets}, piece.counts, self._keep_rows)

    def add_all(self, data: Any, loader: Iterable[Batch]) -> "Scoreboard":
        """Take in one of a datamodule's loaders, in eval mode and outside Lightning's loops."""
        for step in _evaluated(self.model, Feed(data).steps_of(self.model, loader)):
            self.add(step)
        return self

    def _summary(self, metric: Metric, prefix: str, sums: Sums, rows: Rows, names: Sequence[str]) -> dict[str, float]:
        if isinstance(metric, SummedMetric):
            return summarize(metric, *scores_of_sums(metric, sums), names)
        if running := self._running.get((prefix, metric.name)):
            return summarize(metric, *running.scores(sums["count"].sum(-1)), names)
        if metric is self.model.selection_metric or self.model.logged_domains():
            return summarize(metric, *scores_of_rows(metric, rows, len(sums["count"])), names)
        # One pass over each of thousands of domains would take longer than all the rest.
        return {metric.name: metric.score(*(torch.from_numpy(rows[key]) for key in ("predictions", "targets")))}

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
                own |= self._summary(metric, prefix, sums, kept, names if metric is model.selection_metric else others)
            scores |= {prefix + name: value for name, value in own.items()}
        if distances and "distance" in totals and model.central_trained:
            scores |= model.by_domain("distance", mean_of(totals, "distance"))
        if recalls and model.spec.classes and "correct" in totals:
            scores |= tagged("recall", model.spec.classes, mean_of({k: v.T for k, v in totals.items()}, "correct"))
        return {f"{stage}/{name}": value for name, value in scores.items()}

    def by_domain(self, stage: str) -> dict[str, float]:
        """The metric that selects in every domain, also where there are too many to log."""
        if self.tally is None:
            return {}
        scores = self._summary(
            self.model.selection_metric, "", self.totals(), self.tally.rows(), self.model.spec.domains
        )
        return {f"{stage}/{name}": value for name, value in scores.items()}


def _evaluated(model: DomainNetworks, steps: Iterable[Step]) -> Iterator[Step]:
    model.pooled = not model.separated
    with evaluating(model):
        yield from steps


def epoch_over(model: DomainNetworks, feed: Feed, totals: Sums | None = None, last: bool = False) -> Epoch:
    """What a method sees of an epoch with these training sums."""

    def means(sums: Sums) -> dict[str, np.ndarray]:
        return {name: mean_of(sums, name) for name in sums}

    def exact() -> dict[str, np.ndarray]:
        board = Scoreboard(model, [], central=False)
        for step in _evaluated(model, feed.steps(model, "train")):
            board.add(step)
        return means(board.totals())

    def collect(stage: str, values_of: Callable[[Step], dict[str, Tensor]]) -> dict[str, Tensor]:
        parts = []
        for step in _evaluated(model, feed.steps(model, stage)):
            values = values_of(step) | {"order": step.domains if step.indices is None else step.indices}
            parts.append({name: value[step.counts > 0].cpu() for name, value in values.items()})
        rows = rows_of_all_ranks(parts)
        order = rows.pop("order").argsort(stable=True) if rows else None  # the same on any number of ranks
        return {name: values[order].to(model.separated.device) for name, values in rows.items()}

    return Epoch(means(totals) if totals else {}, exact, collect, last)
