"""Algorithm 1 of "Multi-task Bias-Variance Trade-off Through Functional Constraints".

minimise    sum_t loss_t                   loss_t     = mean over domain t of  loss(f_t(x), y)
subject to  distance_t <= epsilon_t        distance_t = mean over domain t of  d(f_t(x), g(x))

primal step, every batch:   descend  sum_t (loss_t + lambda_t * distance_t)  in all f_t and g
dual step, every epoch:     lambda_t <- max(0, lambda_t + dual_lr * (distance_t - epsilon_t)),  from lambda = 0
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.distances import DISTANCES, FOR_CLASSES
from cross_learning.core.factories import Factory, resolve
from cross_learning.core.methods.constrained import Constrained, Epsilon
from cross_learning.core.step import Epoch, Step
from cross_learning.errors import require


def adaptive_step(multipliers: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """A dual step in proportion to lambda and to `excess`, the root of distance / epsilon, so that no scale matters.

    The upper limit keeps lambda from doubling in every epoch when epsilon is out of reach.
    """
    return ((multipliers + 0.05) * excess.clip(1 / 2, 2) - 0.05).clip(0, 100)


class Functional(Constrained):
    """It is the paper's algorithm with `warm_start=0`, `supervise_central=False` and a number for `dual_lr`."""

    multipliers: np.ndarray

    def objective(self, step: Step) -> Tensor:
        """The primal step descends this."""
        if self.at_extreme:
            return step.total(step.loss)
        lagrangian = step.loss + self._multipliers_on_device[step.domains] * step.distance
        return step.total(lagrangian + step.central_loss if self.supervise_central else lagrangian)

    def dual_step(self, distances: np.ndarray) -> np.ndarray:
        """The next multipliers."""
        if self.dual_lr is not None:
            return np.maximum(0, self.multipliers + self.dual_lr * (distances - self.epsilon))
        return adaptive_step(self.multipliers, np.sqrt(distances / self.epsilon))

    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        if self.at_extreme:
            return {}
        if self.model.pooled:  # during the warm start every task is the central network
            distances = np.zeros_like(self.epsilon)
        else:
            distances = epoch.exact()["distance"] if self.exact else epoch.running["distance"]
        self.multipliers = np.where(np.isnan(distances), self.multipliers, self.dual_step(distances))
        self.start()
        return self.log_of(distances) | self.model.by_domain("multiplier", self.multipliers)

    def __init__(
        self,
        epsilon: Epsilon = 0.3,
        distance: Factory | None = None,
        dual_lr: float | None = None,
        constraint_evaluation: str = "running",
        supervise_central: bool = True,
        warm_start: float = 0.5,
    ) -> None:
        super().__init__(epsilon)
        require(dual_lr is None or 0 < dual_lr < math.inf, f"`dual_lr` is {dual_lr}. Give a positive number.")
        require(constraint_evaluation in ("running", "exact"), "`constraint_evaluation` must be running or exact.")
        require(0 <= warm_start < 1, f"`warm_start` is {warm_start}. Give a share of the epochs from 0 to below 1.")
        self._distance_option, self.dual_lr, self.exact = distance, dual_lr, constraint_evaluation == "exact"
        self.supervise_central, self.warm_start = supervise_central, warm_start
        self.multipliers = np.zeros(0)  # in float64 on the host, where no precision setting reaches them

    def setup(self) -> None:
        super().setup()
        self.multipliers = np.zeros_like(self.epsilon)
        self.distance = resolve(self._distance_option or self.model.target.distance, "distance", DISTANCES)
        require(
            self.model.spec.classes or self.distance not in FOR_CLASSES.values(),
            f"`distance` {self._distance_option} compares class probabilities. Here use squared or absolute.",
        )
        shape = self.distance(*torch.zeros(2, 3, self.model.target.num_outputs)).shape
        require(shape == (3,), f"`distance` gives shape {list(shape)} for 3 rows. It must give one value per row.")
        if self.at_extreme:
            self.distance = None
        elif self.warm_start and self.dual_lr is None:
            # Warm-started tasks begin inside their bounds, and full steps would throw them far outside a tight one.
            self.lr_factor = min(1.0, 2 * math.sqrt(self.epsilon.min()))

    def start(self) -> None:
        self.multipliers[np.isinf(self.epsilon)] = 0
        self._multipliers_on_device = self.model.tensor(self.multipliers)

    def state_dict(self) -> dict[str, Tensor]:
        return {"multipliers": torch.tensor(self.multipliers, dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.multipliers = state["multipliers"].cpu().numpy().copy()

    def trains_central(self) -> bool:
        return self.supervise_central or bool(self.multipliers.any())

    def remedy(self) -> str:
        if not self.multipliers.any():
            return super().remedy()
        largest = self.multipliers.max()
        return (
            f"The largest multiplier is {largest:.3g}. Lower `dual_lr` or leave it out, lower `lr`, or raise `epsilon`."
        )

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        if (remarks := super().remarks(history)) or not history or self.at_extreme:
            return remarks
        if not any(value for epoch in history for tag, value in epoch.items() if tag.startswith("multiplier")):
            return [f"No constraint was ever active. {self._how_to_share(history)}"]
        if (over := self._last_distances(history) > 1.25 * self.epsilon).any():
            return [
                f"{over.sum()} domain(s) ended well above epsilon. Train for more epochs, or lower `lr`. With dropout, "
                "set `constraint_evaluation` exact."
            ]
        return []
