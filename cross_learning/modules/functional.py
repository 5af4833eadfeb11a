"""Algorithm 1 of "Multi-task Bias-Variance Trade-off Through Functional Constraints"."""

import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from cross_learning.constraints.distances import DISTANCES, FOR_CLASSES
from cross_learning.constraints.epsilon import Epsilon
from cross_learning.constraints.multipliers import ascend, ascend_adaptively
from cross_learning.errors import require
from cross_learning.factories import Factory, resolve
from cross_learning.modules.constrained import ConstrainedModule
from cross_learning.modules.evaluator import Values
from cross_learning.modules.metrics import domain_means
from cross_learning.modules.predictor import Batch

_SLACK = 1.25


class FunctionalCrossLearning(ConstrainedModule):
    """A network per domain, kept within epsilon of a central network in output space.

    Each batch takes a gradient step on sum_t (loss_t + lambda_t * distance_t) for all networks. Each epoch sets
    lambda_t to max(0, lambda_t + dual_lr * (distance_t - epsilon_t)), starting from 0. That is the paper's
    algorithm with `warm_start=0`, `supervise_central=False` and a number for `dual_lr`.

    Args:
        epsilon: Bound on each domain's mean distance: one value, or one per domain. 0 is consensus, inf is agnostic.
        distance: logits, kl, l1 or l2 for classes; squared or absolute between raw outputs; or the import path of
            a function. By default logits, or squared in regression.
        dual_lr: Step size of the multipliers. By default it adapts to each multiplier and to epsilon, and after a
            warm start `lr` is multiplied by min(1, 2 * sqrt(epsilon)).
        constraint_evaluation: Take the dual step from the distances seen during the epoch (running), or from a
            further pass in eval mode at its final weights (exact).
        supervise_central: Add the central network's own loss on every domain to the objective.
        warm_start: Share of the epochs in which the central network trains alone. The tasks then start from it.
    """

    def __init__(
        self,
        epsilon: Epsilon = 0.3,
        distance: Factory | None = None,
        dual_lr: float | None = None,
        constraint_evaluation: Literal["running", "exact"] = "running",
        supervise_central: bool = True,
        warm_start: float = 0.5,
        **kwargs: Any,
    ) -> None:
        super().__init__(epsilon=epsilon, **kwargs)
        require(dual_lr is None or 0 < dual_lr < math.inf, f"dual_lr is {dual_lr}. Give a positive number.")
        require(constraint_evaluation in ("running", "exact"), "constraint_evaluation must be running or exact.")
        require(0 <= warm_start < 1, f"warm_start is {warm_start}. Give a share of the epochs from 0 to below 1.")
        self._supervise_central, self._warm_start = supervise_central, warm_start
        self._distance_option, self._dual_lr, self._exact = distance, dual_lr, constraint_evaluation == "exact"
        self.multipliers = np.zeros(0)
        """One per domain, in float64 on the host, where no precision setting reaches them."""

    def _terms(self, batch: Batch, inputs: Tensor) -> tuple[Tensor, Values]:
        """The primal step descends the sum of these."""
        if not self.constrained:
            return super()._terms(batch, inputs)
        outputs, central = self._outputs(inputs, batch["sizes"]), self._central_outputs(inputs)
        values = self._scored(outputs, batch["targets"]) | self._distances(outputs, central)
        terms = values["loss"] + self._device_multipliers[batch["domains"]] * values["distance"]
        if self._supervise_central:
            terms = terms + self._scored(central, batch["targets"])["loss"]
        return terms, values

    def _after_epoch(self, totals: dict[str, np.ndarray]) -> dict[str, float]:
        """The dual step."""
        if not all(self._needed):
            return {}
        if self._pooled:  # during the warm start every task is the central network
            distances = np.zeros(len(self.epsilon))
        else:
            distances = self.measure_distances(self._data) if self._exact else domain_means(totals, "distance")
        self.check_finite(distances)
        self.central_trained.logical_or_(torch.tensor(self._supervise_central or self.multipliers.any()))
        if self._dual_lr is None:
            self.multipliers = ascend_adaptively(self.multipliers, distances, self.epsilon)
        else:
            self.multipliers = ascend(self.multipliers, distances, self.epsilon, self._dual_lr)
        self._send_multipliers()
        return self._constraint_log(distances) | self._by_domain("multiplier", self.multipliers)

    def _distances(self, outputs: Tensor, central: Tensor) -> Values:
        return {"distance": self._distance(outputs, central)}

    def measure_distances(self, datamodule: Any) -> np.ndarray:
        loader = getattr(datamodule, "constraint_dataloader", datamodule.train_dataloader)()
        for batch, values in self._pass_over(datamodule, loader):
            self._record("constraint", batch, batch["weights"], values)
        return domain_means(self._sums.pop("constraint").totals(), "distance")

    def _prepare(self) -> None:
        super()._prepare()
        classifies = bool(self.spec.get("classes"))
        self._distance = resolve(
            self._distance_option or ("logits" if classifies else "squared"), "distance", DISTANCES
        )
        require(
            classifies or self._distance not in FOR_CLASSES.values(),
            f"distance {self._distance_option} compares class probabilities. In regression use squared or absolute.",
        )
        shape = self._distance(*torch.zeros(2, 3, len(self.spec.get("classes") or self.rescale.scale))).shape
        require(shape == (3,), f"distance gives shape {list(shape)} for 3 rows. It must give one value per row.")
        self.multipliers = np.zeros(len(self.epsilon))

    def _send_multipliers(self) -> None:
        self._device_multipliers = torch.tensor(self.multipliers, dtype=self._full_dtype, device=self.device)

    def on_train_start(self) -> None:
        super().on_train_start()
        self.multipliers[np.isinf(self.epsilon)] = 0
        self._send_multipliers()

    def on_train_end(self) -> None:
        super().on_train_end()
        if self.constrained and self.central_trained:
            self._synchronize()
            scores = self._by_domain("train/distance", self.measure_distances(self._data))
            self._publish(scores, epoch=self.current_epoch - 1)

    def _lr_factor(self) -> float:
        """Warm-started tasks begin inside their bounds, and full steps would throw them far outside a tight one."""
        adaptive = self.constrained and self._warm_start and self._dual_lr is None
        return min(1.0, 2 * math.sqrt(self.epsilon.min())) if adaptive else 1.0

    def _idle(self) -> nn.Module | None:
        return None if self.constrained else super()._idle()

    def remedy(self) -> str:
        if not self.multipliers.any():
            return super().remedy()
        return (
            f"The largest multiplier is {self.multipliers.max():.3g}. Lower --model.dual_lr or leave it out, lower "
            "--model.lr, or raise --model.epsilon."
        )

    def remarks(self) -> list[str]:
        if (remarks := super().remarks()) or not self.constrained or not self.history:
            return remarks
        ends = np.array([self.history[-1].get(f"distance/{name}", 0) for name in self.spec["domains"]])
        if (over := ends > _SLACK * self.epsilon).any():
            return [
                f"{over.sum()} domain(s) ended well above epsilon. Train for more epochs, or lower --model.lr. With "
                "dropout, set --model.constraint_evaluation exact."
            ]
        if not any(value for epoch in self.history for tag, value in epoch.items() if tag.startswith("multiplier/")):
            return ["No constraint was ever active. Lower --model.epsilon to share more."]
        return []

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.multipliers, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.multipliers = state.cpu().numpy().copy()
