"""Cross-learning with the constraint on the weights."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.constraints.epsilon import Epsilon
from cross_learning.constraints.projection import project
from cross_learning.modules.constrained import ConstrainedModule
from cross_learning.modules.metrics import wide_dtype
from cross_learning.networks.tasks import trainable

_STATISTICS_SHARE = 8


class ParametricCrossLearning(ConstrainedModule):
    """Each step trains the task networks alone, then projects all weights onto {|theta_t - theta_g| <= epsilon}.

    BatchNorm's statistics are not weights: each task keeps its own, and the central network takes its own from the
    pooled batches of the last eighth of every epoch.

    Args:
        epsilon: Bound on the Euclidean distance between weights: one value, or one per domain. 0 is consensus, inf
            is agnostic.
    """

    def __init__(self, epsilon: Epsilon = 1.0, **kwargs: Any) -> None:
        super().__init__(epsilon=epsilon, **kwargs)

    @torch.no_grad()
    def _after_step(self, inputs: Tensor, steps_left: int) -> None:
        if not self.constrained:
            return
        with torch.autocast(self.device.type, enabled=False):
            moves, shift = project(self._offsets(), self._device_epsilon)
        self._apply_moves(moves, shift)
        self.central_trained.logical_or_(shift.any())
        self._update_statistics(inputs, steps_left)

    def _offsets(self) -> Tensor:
        """The rows theta_t - theta_g."""
        assert self.tasks is not None and self.central is not None
        centre = trainable(self.central)
        offsets = torch.empty(
            len(self.epsilon), sum(p.numel() for p in centre), dtype=self._full_dtype, device=self.device
        )
        for block, weights, own in zip(self._blocks(offsets), self.tasks.weights(), centre, strict=True):
            for target, weight in (
                [(block, weights)] if isinstance(weights, Tensor) else zip(block, weights, strict=True)
            ):
                torch.sub(weight.detach(), own.detach(), out=target)
        return offsets

    def _blocks(self, rows: Tensor) -> list[Tensor]:
        """View the columns of a matrix as each parameter in turn, in the parameter's own memory layout."""
        assert self.central is not None
        centre = trainable(self.central)
        pieces = zip(rows.split([p.numel() for p in centre], dim=1), centre, strict=True)
        return [piece.as_strided((len(rows), *p.shape), (rows.stride(0), *p.stride())) for piece, p in pieces]

    def _apply_moves(self, moves: Tensor, shift: Tensor) -> None:
        assert self.tasks is not None and self.central is not None
        for block, weights in zip(self._blocks(moves), self.tasks.weights(), strict=True):
            for move, weight in [(block, weights)] if isinstance(weights, Tensor) else zip(block, weights, strict=True):
                weight.add_(move)
        for block, weight in zip(self._blocks(shift[None]), trainable(self.central), strict=True):
            weight.add_(block[0])

    def _update_statistics(self, inputs: Tensor, steps_left: int) -> None:
        span = max(int(self.trainer.num_training_batches) // _STATISTICS_SHARE, 1)
        if self._norms and steps_left < span:
            for norm in self._norms:
                norm.momentum = 1 / ((span - 1 - steps_left) // self._accumulate + 1)  # a plain mean over the span
            self._central_outputs(inputs)
            torch.clear_autocast_cache()

    def _after_epoch(self, totals: dict[str, np.ndarray]) -> dict[str, float]:
        return self._constraint_log(self.measure_distances(None)) if self.constrained else {}

    def measure_distances(self, datamodule: Any) -> np.ndarray:
        return self._offsets().norm(dim=1).cpu().numpy()

    def on_train_start(self) -> None:
        super().on_train_start()
        self._device_epsilon = torch.tensor(self.epsilon, dtype=wide_dtype(self.device), device=self.device)
        self._norms = [layer for layer in (self.central or self).modules() if isinstance(layer, _BatchNorm)]
