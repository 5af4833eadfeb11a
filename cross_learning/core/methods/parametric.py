"""Cross-learning with the constraint on the weights: a gradient step for the task networks alone, then a projection.

minimise  sum_t loss_t    subject to  |theta_t - theta_g| <= epsilon_t
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from cross_learning.core.methods.constrained import Constrained, Epsilon
from cross_learning.core.methods.projection import project
from cross_learning.core.metrics import wide_dtype
from cross_learning.core.step import Epoch, Step
from cross_learning.core.task_networks.base import trainable


class Parametric(Constrained):
    """The projection moves the central network too.

    BatchNorm's statistics are not weights: each task keeps its own, and the central network takes its own from the
    pooled batches of the last eighth of every epoch.
    """

    def __init__(self, epsilon: Epsilon = 1.0) -> None:
        super().__init__(epsilon)

    def setup(self) -> None:
        super().setup()
        if self.model.tasks is not None and not self.at_extreme:
            self.model.tasks.weights()  # which says why, if these task networks cannot be projected

    def start(self) -> None:
        if self.model.central is None:
            return
        device = self.model.separated.device
        self._bounds = torch.tensor(self.epsilon, dtype=wide_dtype(device), device=device)
        self._bounds[self.model.tensor(self.model.spec.counts) == 0] = torch.inf  # such a domain must not move
        self._norms = [layer for layer in self.model.central.modules() if isinstance(layer, _BatchNorm)]

    @torch.no_grad()
    def after_step(self, step: Step) -> None:
        if self.at_extreme:
            return
        with torch.autocast(self._bounds.device.type, enabled=False):
            moves, shift = project(self._offsets(), self._bounds, self.model.shared_is_fixed, self.model.owners)
        for move, weight, _ in self._with_weights(moves):
            weight.add_(move)
        for move, weight in self._by_parameter(shift[None]):
            weight.add_(move[0])
        self._moved = shift.any()
        self._update_statistics(step)

    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        return {} if self.at_extreme else self.log_of(self.distances(epoch))

    def distances(self, epoch: Epoch) -> np.ndarray:
        distances = self.model.tensor([0] * len(self.epsilon))
        distances[self.model.own_domains] = self._offsets().norm(dim=1)
        return self.model.over_all_domains(distances).cpu().numpy()

    def trains_central(self) -> Tensor:
        return self._moved

    def _offsets(self) -> Tensor:
        """The rows theta_t - theta_g of this rank's domains."""
        assert self.model.central is not None
        centre = trainable(self.model.central)
        shape = (len(self.model.own_domains), sum(p.numel() for p in centre))
        offsets = centre[0].new_empty(shape, dtype=self.model.loss_dtype)
        for offset, weight, central in self._with_weights(offsets):
            torch.sub(weight.detach(), central.detach(), out=offset)
        return offsets

    def _by_parameter(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each central parameter, after its columns of a matrix viewed in the parameter's own memory layout."""
        assert self.model.central is not None
        centre = trainable(self.model.central)
        for columns, p in zip(rows.split([p.numel() for p in centre], dim=1), centre, strict=True):
            yield columns.as_strided((len(rows), *p.shape), (rows.stride(0), *p.stride())), p

    def _with_weights(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """The pieces of a matrix with a row per task, each with the task's and the central weights it stands for."""
        assert self.model.tasks is not None
        for (block, central), weights in zip(self._by_parameter(rows), self.model.tasks.weights(), strict=True):
            pairs = [(block, weights)] if isinstance(weights, Tensor) else zip(block, weights, strict=True)
            yield from ((piece, weight, central) for piece, weight in pairs)

    def _update_statistics(self, step: Step) -> None:
        since_start = step.index - (step.epoch_length - max(step.epoch_length // 8, 1))
        if self._norms and since_start >= 0:
            assert self.model.central is not None
            for done, piece in enumerate(step.pieces, since_start // step.accumulate * len(step.pieces)):
                for norm in self._norms:
                    norm.momentum = 1 / (done + 1)  # which makes it a plain mean
                self.model.central(piece.inputs)
            torch.clear_autocast_cache()
