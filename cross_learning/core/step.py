"""What the training loop shows a method: a step, and an epoch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.building import map_inputs


@dataclass
class Step:
    """One batch, with its rows grouped by domain. A network runs once, when its outputs are first asked for."""

    model: DomainNetworks
    inputs: Any
    targets: Tensor
    domains: Tensor
    sizes: list[int]
    weights: Tensor
    """In training, each row's share of its domain's mean."""
    counts: Tensor
    """How many times each row counts in the scores: 0 for padding."""
    indices: Tensor | None = None
    """Which samples the rows are, if the data says."""
    sample_weights: Tensor | None = None
    """How much each row counts, if the data says. In training they are part of `weights` instead."""
    groups: Tensor | None = None
    """Equal for rows that must not be split, if the data has such."""
    index: int = 0
    epoch_length: int = 1
    """In batches, or 1 where the loaders have no length."""
    accumulate: int = 1

    @staticmethod
    def of(model: DomainNetworks, batch: Any) -> "Step":
        """A batch that follows the contract, with its inputs as the networks take them."""
        inputs, targets, weights = model.as_inputs(batch["inputs"]), batch.get("targets"), batch["weights"]
        for layer in () if batch.get("encoded") else model.preprocessing():
            inputs = layer(inputs)
        if isinstance(targets, Tensor) and targets.dtype == torch.float64 and not model.rescale.is_wide(targets):
            targets = targets.to(model.loss_dtype)
        step = Step(model, inputs, targets, batch["domains"], batch["sizes"], weights, weights, batch.get("indices"))
        if "sample_weights" in batch:
            step.sample_weights = (batch["sample_weights"] / model.spec.get("weight_mean", 1)).to(weights)
        step.groups = batch.get("groups")
        return step

    @property
    def pieces(self) -> Sequence["Step"]:
        """The step as batches within each of which all rows have one shape."""
        return (self,)

    def take(self, rows: Tensor) -> "Step":
        """Some rows of a step that is in one piece."""
        sizes = np.bincount(np.repeat(range(len(self.sizes)), self.sizes)[rows.numpy()], minlength=len(self.sizes))
        inputs, targets = (map_inputs(lambda x: x[rows], values) for values in (self.inputs, self.targets))
        domains, weights, counts = (values[rows] for values in (self.domains, self.weights, self.counts))
        return Step(self.model, inputs, targets, domains, sizes.tolist(), weights, counts)

    def total(self, values: Tensor) -> Tensor:
        """Estimate the sum over domains of each domain's mean, from one value per row."""
        return (values * self.weights).sum()

    @cached_property
    def outputs(self) -> Tensor:
        """f_t(x): each row's output from its domain's network."""
        if self.model.tasks is None or self.model.pooled:
            return self.central
        if self.model.tasks.shares_central:
            return self._both[0]
        return self.finished(self.model.tasks(self.inputs, self.domains, self.sizes))

    @cached_property
    def central(self) -> Tensor:
        """g(x): each row's output from the central network."""
        assert self.model.central is not None
        if self.model.tasks is not None and self.model.tasks.shares_central and not self.model.pooled:
            return self._both[1]
        return self.finished(self.model.central(self.inputs))

    @cached_property
    def _both(self) -> list[Tensor]:
        assert self.model.tasks is not None
        return [self.finished(outputs) for outputs in self.model.tasks.with_central(self.inputs, self.domains)]

    @cached_property
    def loss(self) -> Tensor:
        """Each row's loss under its domain's network."""
        return self.model.target.row_losses(self.outputs, self.targets, self.sizes)

    @cached_property
    def central_loss(self) -> Tensor:
        """Each row's loss under the central network."""
        return self.model.target.row_losses(self.central, self.targets, self.sizes)

    @cached_property
    def distance(self) -> Tensor:
        """Each row's d(f_t(x), g(x)), for a method that has a `distance`."""
        assert self.model.distance is not None
        return self.model.target.row_distances(self.model.distance, self.outputs, self.central, self.targets)

    def finished(self, outputs: Tensor) -> Tensor:
        """A network's outputs for these rows, as the loss takes them."""
        target = self.model.target
        return target.restrict(target.as_rows(outputs.to(self.model.loss_dtype)), self.domains)


def _joined(name: str) -> Any:
    def values(step: Step) -> Any:
        parts = [getattr(piece, name) for piece in step.pieces]
        alike = all(isinstance(part, Tensor) and part.shape[1:] == parts[0].shape[1:] for part in parts)
        return torch.cat(parts) if alike else parts

    return cached_property(values)


class Joined(Step):
    """A step whose domains differ in shape. What cannot be one tensor is a list, with an entry for each piece."""

    inputs, targets, domains, weights, counts = map(_joined, ("inputs", "targets", "domains", "weights", "counts"))
    outputs, central, distance = map(_joined, ("outputs", "central", "distance"))
    loss, central_loss = map(_joined, ("loss", "central_loss"))

    def __init__(self, pieces: Sequence[Step]) -> None:
        self.model, self._pieces = pieces[0].model, pieces
        self.sizes = [sum(sizes) for sizes in zip(*(piece.sizes for piece in pieces), strict=True)]

    @property
    def pieces(self) -> Sequence[Step]:
        return self._pieces


@dataclass
class Epoch:
    """Each domain's mean "loss" and "distance" on its training samples, over all ranks. NaN for a domain with none."""

    running: Mapping[str, np.ndarray]
    """As seen during the epoch's steps."""
    exact: Callable[[], Mapping[str, np.ndarray]]
    """Makes a further pass, in eval mode and at the present weights."""
    collect: Callable[[str, Callable[[Step], dict[str, Tensor]]], dict[str, Tensor]]
    """Given train or val and a function of a step, gathers its per-row values for all samples, in eval mode."""
    last: bool = False
    """Whether the trainer plans no further epoch."""
