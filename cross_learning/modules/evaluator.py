"""Losses, scores and predictions, per domain."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cross_learning.errors import require
from cross_learning.modules.distributed import share_from_first
from cross_learning.modules.metrics import DomainSums, domain_means, recalls, selection_metric, summarize
from cross_learning.modules.predictor import Batch, DomainPredictor

Values = dict[str, Tensor]
"""Per-row values by name."""


class DomainEvaluator(DomainPredictor):
    """Cross-entropy for classes, and squared error on standardised targets for regression.

    Args:
        class_weights: balanced, or a weight for each class by name (1 for those left out).
        metric: The validation score that selects the best checkpoint and a sweep's runs, such as
            balanced_accuracy_mean or mae. By default accuracy_mean, or rmse_mean in regression.
    """

    _class_weights: Tensor | None

    def __init__(
        self,
        class_weights: Literal["balanced"] | dict[str, float] | None = None,
        metric: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._weigh_classes = self.hparams["class_weights"]  # whose keys are text, even for numbered classes
        self.metric = metric or ""
        self._sums: dict[str, DomainSums] = {}  # outside the module tree, which Lightning may cast to bfloat16
        self._pooled = False

    def _prepare(self) -> None:
        self.metric = selection_metric(self.hparams["metric"], self.spec)
        classes, weights = self.spec.get("classes") or [], None
        if self._weigh_classes is not None:
            require(bool(classes), "class_weights needs classes, and this is regression. Leave it out.")
        if self._weigh_classes == "balanced":
            counts = torch.tensor(self.spec["class_counts"]).sum(0)
            weights = counts.sum() / ((counts > 0).sum() * counts.clamp_min(1))
        elif self._weigh_classes is not None:
            given = self._weigh_classes
            require(
                isinstance(given, dict) and all(name in classes and weight >= 0 for name, weight in given.items()),
                f"class_weights is {given}. Give balanced, or weights of 0 or more for some of {classes}.",
            )
            weights = torch.tensor([float(dict(given).get(name, 1)) for name in classes])
        self.register_buffer("_class_weights", weights, persistent=False)

    @property
    def _full_dtype(self) -> torch.dtype:
        """The dtype of losses and distances, which is never below float32."""
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    def _scored(self, outputs: Tensor, targets: Tensor, prefix: str = "") -> Values:
        """Each row's loss, with its gradient, and what the scores are made of."""
        if self.spec.get("classes"):
            weights = None if self._class_weights is None else self._class_weights.to(outputs.dtype)
            loss = functional.cross_entropy(outputs, targets, weights, reduction="none")
            return {f"{prefix}loss": loss, f"{prefix}correct": outputs.argmax(-1) == targets}
        errors = self.rescale(outputs) - targets.view(outputs.shape)
        return {
            f"{prefix}loss": (errors / self.rescale.scale).square().mean(-1),
            f"{prefix}squared": errors.detach().square().mean(-1),
            f"{prefix}absolute": errors.detach().abs().mean(-1),
        }

    def _outputs(self, inputs: Tensor, sizes: list[int]) -> Tensor:
        """Each row's output from its domain's network."""
        if self.tasks is not None and not self._pooled:
            return self.tasks(inputs, sizes).to(self._full_dtype)
        return self._central_outputs(inputs)

    def _central_outputs(self, inputs: Tensor) -> Tensor:
        assert self.central is not None
        return self.central(inputs).to(self._full_dtype)

    def _distances(self, outputs: Tensor, central: Tensor) -> Values:
        """Values that compare the task networks' outputs with the central network's."""
        return {}

    def _evaluate(self, batch: Batch) -> Values:
        inputs = self._inputs(batch)
        outputs = self._outputs(inputs, batch["sizes"])
        values = self._scored(outputs, batch["targets"])
        if self.central is not None:
            central = outputs if self._pooled else self._central_outputs(inputs)
            values |= self._scored(central, batch["targets"], "central/")
            values |= {} if self._pooled else self._distances(outputs, central)
        return values

    def _new_sums(self, names: Iterable[str]) -> DomainSums:
        return DomainSums(list(names), len(self.spec["domains"]), len(self.spec.get("classes") or []), self.device)

    @torch.no_grad()
    def _record(self, stage: str, batch: Batch, weights: Tensor, values: Values) -> None:
        if stage not in self._sums:
            self._sums[stage] = self._new_sums(values)
        self._sums[stage].update(batch["domains"], batch["targets"], weights, values)

    def _by_domain(self, tag: str, values: Iterable[float]) -> dict[str, float]:
        """Tag each domain's value, leaving out NaN and inf."""
        pairs = zip(self.spec["domains"], map(float, values), strict=True)
        return {f"{tag}/{name}": value for name, value in pairs if abs(value) < float("inf")}

    def _scores(self, stage: str, totals: dict[str, Any]) -> dict[str, float]:
        scores = summarize(totals, self.spec)
        if "central/loss" in totals and self.central_trained:
            scores |= summarize(totals, self.spec, "central/")
        if "distance" in totals and self.central_trained and stage != "train":
            scores |= self._by_domain("distance", domain_means(totals, "distance"))
        if self.spec.get("classes") and stage != "train" and self.trainer.state.fn != "fit":
            scores |= recalls(totals, self.spec["classes"])
        return {f"{stage}/{name}": value for name, value in scores.items()}

    def _publish(self, scores: dict[str, float], epoch: int | None = None) -> None:
        """Log values that are already the same on all ranks: during a fit, by epoch."""
        if self.trainer.state.fn != "fit":
            self.log_dict(scores, sync_dist=True, reduce_fx="max")
            return
        # With many domains, `log` would cost more than a small epoch.
        self.trainer.callback_metrics.update(zip(scores, torch.tensor(list(scores.values())), strict=True))
        headlines = {f"train/{self.metric}", f"val/{self.metric}"} & set(scores)
        self.trainer.progress_bar_metrics.update({name: scores[name] for name in headlines})
        for logger in self.trainer.loggers:
            logger.log_metrics(scores, step=self.current_epoch if epoch is None else epoch)

    def _synchronize(self) -> None:
        """Make the ranks' buffers agree, and note on the host which networks serve the domains."""
        share_from_first(self.buffers(), self.trainer)
        self._pooled = not self.separated

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.modules()]
        torch.clear_autocast_cache()  # it may hold weights from before the last step
        try:
            with torch.no_grad():
                self.eval()
                yield
        finally:
            torch.clear_autocast_cache()
            for module, mode in modes:
                module.training = mode

    def _pass_over(self, data: Any, loader: Iterable[Batch]) -> Iterator[tuple[Batch, Values]]:
        """Evaluate batches outside Lightning's loops."""
        self._pooled = not self.separated
        with self._evaluating():
            for batch in loader:
                batch = data.on_after_batch_transfer(data.transfer_batch_to_device(batch, self.device, 0), 0)
                yield batch, self._evaluate(batch)

    def score_samples(self, data: Any, loader: Iterable[Batch]) -> dict[str, np.ndarray]:
        """Every sample's domain, target, loss and error, for the batches of one of a datamodule's loaders."""
        parts = [
            {
                name: rows[batch["weights"] > 0]
                for name, rows in (values | {k: batch[k] for k in ("domains", "targets")}).items()
            }
            for batch, values in self._pass_over(data, loader)
        ]
        return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in (parts[0] if parts else ())}

    def on_validation_start(self) -> None:
        if self.trainer.state.fn != "fit":
            self._refuse_seen_samples("val")
        self._synchronize()

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._record("val", batch, batch["weights"], self._evaluate(batch))

    def on_validation_epoch_end(self) -> None:
        totals = self._sums.pop("val").totals()
        if not self.trainer.sanity_checking:
            self._publish(self._scores("val", totals))

    def on_test_start(self) -> None:
        require(bool(self._split), "The model is untrained. Fit it first, or give a checkpoint.")
        self._refuse_seen_samples("test")
        self._synchronize()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._record("test", batch, batch["weights"], self._evaluate(batch))

    def on_test_epoch_end(self) -> None:
        self._publish(self._scores("test", self._sums.pop("test").totals()))

    def on_predict_start(self) -> None:
        require(bool(self._split), "The model is untrained. Fit it first, or give a checkpoint.")
        self._synchronize()

    def predict_step(self, batch: Batch, batch_idx: int) -> Values:
        """This rank's rows without padding: logits or values in the target's units, and which samples they are."""
        outputs = self.rescale(self._outputs(self._inputs(batch), batch["sizes"]))
        rows = {key: batch[key] for key in ("indices", "domains", "targets") if key in batch} | {"outputs": outputs}
        return {key: values[batch["weights"] > 0] for key, values in rows.items()}
