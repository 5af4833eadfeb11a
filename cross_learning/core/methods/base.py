"""The contract of a method, and what the training loop shows it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from cross_learning.core.distances import Distance
from cross_learning.core.factories import Factory, Part

if TYPE_CHECKING:
    from cross_learning.core.model import DomainNetworks


@dataclass
class Step:
    """One batch. A network runs once, when its outputs are first asked for."""

    model: "DomainNetworks"
    inputs: Any
    targets: Tensor
    domains: Tensor
    sizes: list[int]
    weights: Tensor
    index: int = 0
    epoch_length: int = 1
    accumulate: int = 1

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
        return self._finished(self.model.tasks(self.inputs, self.domains, self.sizes))

    @cached_property
    def central(self) -> Tensor:
        """g(x): each row's output from the central network."""
        assert self.model.central is not None
        if self.model.tasks is not None and self.model.tasks.shares_central and not self.model.pooled:
            return self._both[1]
        return self._finished(self.model.central(self.inputs))

    @cached_property
    def _both(self) -> list[Tensor]:
        assert self.model.tasks is not None
        return [self._finished(outputs) for outputs in self.model.tasks.with_central(self.inputs, self.domains)]

    @cached_property
    def loss(self) -> Tensor:
        """Each row's loss under its domain's network."""
        return self.model.target.loss(self.outputs, self.targets)

    @cached_property
    def central_loss(self) -> Tensor:
        """Each row's loss under the central network."""
        return self.model.target.loss(self.central, self.targets)

    @cached_property
    def distance(self) -> Tensor:
        """Each row's d(f_t(x), g(x)), for a method that has a `distance`."""
        assert self.model.method.distance is not None
        return self.model.method.distance(self.outputs, self.central)

    def _finished(self, outputs: Tensor) -> Tensor:
        return self.model.target.restrict(outputs.to(self.model.loss_dtype), self.domains)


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


class Method(Part):
    """A way of training. As it stands, it trains each domain's network on its own loss.

    From `setup` on, `self.model` holds the networks (`tasks` and `central`), the `target` and the data's `spec`.
    """

    has_tasks = True
    has_central = True
    task_networks: str | None = None
    """How the task networks must be held, if the method depends on it."""
    warm_start = 0.0
    """Share of the epochs in which the central network trains alone, on all domains. The tasks then start from it."""
    distance: Distance | None = None
    """If set, the distance between f_t(x) and g(x) is measured and logged for each domain."""
    weighting: str | None = None
    """domain or sample, if the method depends on it."""
    lr: float | None = None
    """The learning rate in place of the module's, if the method sets its own."""
    weights: Any = None
    """An `nn.Module` of the method's own, if `setup` makes one. It is trained, and stored until the run is finished."""
    selects_epoch = False
    """Whether the method itself keeps the best weights in the model, so that the last checkpoint is the best."""
    finished = False
    """Set it in `after_epoch` to end the run."""
    model: "DomainNetworks"

    def objective(self, step: Step) -> Tensor:
        """The number that a gradient step lowers. It is not asked for during a warm start."""
        return step.total(step.loss)

    def after_step(self, step: Step) -> None:
        """Called after each optimizer step, except during a warm start."""

    def after_epoch(self, epoch: Epoch) -> dict[str, float]:
        """Called in an epoch's last step, before any checkpoint of it. Returns what to log."""
        return {}

    def setup(self) -> None:
        """Called once the networks are built."""

    def begin(self, epoch: Epoch) -> None:
        """Called before the first step of a run that inherits no weights."""

    def start(self) -> None:
        """Called when training starts or resumes, with the networks on their device."""

    def state_dict(self) -> dict[str, Tensor]:
        """What a checkpoint must hold for the method to resume."""
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back what `state_dict` gave."""

    def network(self, option: Factory | None) -> Factory | None:
        """The network to build, given the option."""
        return option

    def batch_size(self, rows: int) -> int:
        """With adapters, a step has at least this many rows, given the number of training rows."""
        return 1

    def adapt(self, epoch: Epoch) -> bool:
        """Fit new domains directly and return True, if the method can. Otherwise they are trained by its steps."""
        return False

    def path(self) -> Sequence[Mapping[str, float]]:
        """Points for TensorBoard to show under path/ when the run ends."""
        return []

    def trains_central(self) -> bool | Tensor:
        """Whether the last step trained the central network. One that was never trained is not scored or served."""
        return True

    def lr_factor(self) -> float:
        """Multiplies the learning rate after a warm start."""
        return 1.0

    def remedy(self) -> str:
        """Which options to change after a collapse."""
        return "Lower `lr`, or set `clip`."

    def remarks(self, history: list[dict[str, float]]) -> list[str]:
        """What a user should know about how the run ended, given what each `after_epoch` returned."""
        return []
