"""Optimizers and learning-rate schedules by name."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from cross_learning.core.factories import UNSTORED, Factory, resolve
from cross_learning.core.task_networks.base import trainable
from cross_learning.errors import UsageError, require
from cross_learning.training.lightning_internals import optimizers_and_schedulers

_WEIGHT_DECAY = 0.05  # for the optimizers that are given by name
_PER_STEP = (OneCycleLR, CyclicLR)
OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "momentum": functools.partial(torch.optim.SGD, momentum=0.9),
}


def cosine(optimizer: Optimizer, epochs: int) -> LRScheduler:
    """Half a cosine wave from the full rate towards 0. Constant if the number of epochs is unknown."""
    return LambdaLR(optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2 if epochs > 0 else 1)


def constant(optimizer: Optimizer) -> LRScheduler:
    """No change."""
    return LambdaLR(optimizer, lambda epoch: 1)


SCHEDULERS: dict[str, Callable[..., LRScheduler]] = {"cosine": cosine, "constant": constant}


def _groups_of(network: Any, lr: float) -> list[dict[str, Any]]:
    """A network may name its own groups, with a multiple of `lr` and settings that win over the optimizer's."""
    if not hasattr(network, "parameter_groups"):
        return [{"params": trainable(network)}]
    return [group | {"lr": _rate_of(group, lr)} for group in network.parameter_groups()]


def _rate_of(group: dict[str, Any], lr: float) -> float:
    """A group's `lr_limit` holds back its factor, but never `lr` itself."""
    return min(lr * group.get("lr_factor", 1), max(lr, group.get("lr_limit", math.inf)))


class Optimization:
    """One optimizer with a parameter group per network, and its schedule.

    Lightning steps no scheduler under manual optimization, so this steps those that `configure_optimizers` returns.
    If that returns only this optimizer, it steps the option `scheduler`.
    """

    def __init__(
        self,
        optimizer: Factory,
        lr: float,
        weight_decay: float | None,
        scheduler: Factory,
        clip: float | None,
        accumulate: int,
    ) -> None:
        require(0 < lr < math.inf, f"`lr` is {lr}. Give a positive number.")
        require(0 <= (weight_decay or 0) < math.inf, f"`weight_decay` is {weight_decay}. Give 0 or more.")
        require(clip is None or clip > 0, f"`clip` is {clip}. Give a positive number, or null.")
        require(accumulate >= 1, f"`accumulate` is {accumulate}. Give 1 or more.")
        for factory, option, built_in in ((optimizer, "optimizer", OPTIMIZERS), (scheduler, "scheduler", SCHEDULERS)):
            if factory != UNSTORED:  # which matters only if training goes on
                resolve(factory, option, built_in)
        self._optimizer, self._scheduler, self.clip, self.accumulate = optimizer, scheduler, clip, accumulate
        self._by_name = isinstance(optimizer, str) and optimizer in OPTIMIZERS
        self._weight_decay = _WEIGHT_DECAY if weight_decay is None and self._by_name else weight_decay
        self.forget()

    def forget(self) -> None:
        """Let go of a fit's optimizer and schedulers."""
        self._made: tuple[Optimizer, float, list[dict[str, Any]]] | None = None
        self._own_schedule: list[LRSchedulerConfig] = []
        self._monitors: dict[Any, tuple[str, bool]] = {}

    def make_optimizer(self, networks: Iterable[nn.Module], trainer: Trainer, lr: float) -> Optimizer:
        """A weight decay among the optimizer's init_args wins over the module's."""
        make, offered = resolve(self._optimizer, "optimizer", OPTIMIZERS), dict[str, Any](lr=float(lr))
        require("lr" not in getattr(make, "keywords", ()), "The optimizer's init_args hold lr. Give it as `lr`.")
        if self._weight_decay is not None:
            offered["weight_decay"] = float(self._weight_decay)
        # Under fp16 a fused optimizer unscales the gradients itself, which is too late for clipping. And if the scaler
        # skips the first step, as it usually does, fused SGD is left with uninitialised momentum.
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        if self._by_name and (not scaled or (self.clip is None and self._optimizer != "momentum")):
            offered["fused"] = True
        accepted = set(inspect.signature(make).parameters) - set(getattr(make, "keywords", ()))
        groups = [group for network in networks if trainable(network) for group in _groups_of(network, lr)]
        try:
            optimizer = make(groups, **{name: offered[name] for name in accepted & set(offered)})
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build the optimizer ({error}). Check its init_args.") from error
        self._made = (optimizer, lr, [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups])
        return optimizer

    def intercept(self, module: Any) -> None:
        """Have what the module's next `configure_optimizers` returns go through here on its way to Lightning."""
        self.forget()
        hooks, configure = vars(module), module.configure_optimizers
        assigned = {name: hooks[name] for name in hooks.keys() & {"configure_optimizers"}}  # as LightningCLI may do

        def once() -> Any:
            del hooks["configure_optimizers"]
            hooks.update(assigned)
            module.trainer.accumulate_grad_batches = self.accumulate  # for its estimated_stepping_batches
            try:
                return self._adopt(configure(), module.metric)
            finally:
                module.trainer.accumulate_grad_batches = 1

        hooks["configure_optimizers"] = once

    def _adopt(self, configured: Any, metric: str) -> tuple[list[Optimizer], list[dict[str, Any]]]:
        """Take what `configure_optimizers` has returned, and keep the monitors, which Lightning would drop."""
        optimizers, schedulers = optimizers_and_schedulers(configured)
        require(
            len(optimizers) == 1,
            f"configure_optimizers returns {len(optimizers)} optimizers. Return one, with a parameter group for each.",
        )
        if self._made and self._made[0] is optimizers[0] and not schedulers and self._is_a(ReduceLROnPlateau):
            schedulers = [{"scheduler": self._make_scheduler(optimizers[0]), "monitor": None}]
        for config in schedulers:
            monitor, strict, scheduler = config.pop("monitor"), config.pop("strict", True), config["scheduler"]
            if config.pop("reduce_on_plateau", isinstance(scheduler, ReduceLROnPlateau)):
                usual = f"val/{metric}" if getattr(scheduler, "mode", "min") == "max" else "val/loss"
                self._monitors[scheduler] = (monitor or usual, strict)
            config.setdefault("interval", "step" if isinstance(scheduler, _PER_STEP) else "epoch")
        return optimizers, schedulers

    def epochs(self, trainer: Trainer) -> int:
        """How many epochs the run will take, or 0 if that is open."""
        by_steps = math.ceil(trainer.max_steps / self._steps_per_epoch(trainer)) if trainer.max_steps > 0 else 0
        return trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else by_steps

    def _steps_per_epoch(self, trainer: Trainer) -> float:
        return float(np.ceil(trainer.num_training_batches / self.accumulate))

    def _is_a(self, kinds: Any) -> bool:
        make = resolve(self._scheduler, "scheduler", SCHEDULERS)
        return isinstance(kind := getattr(make, "func", make), type) and issubclass(kind, kinds)

    def _make_scheduler(self, optimizer: Optimizer, **options: Any) -> Any:
        try:
            return resolve(self._scheduler, "scheduler", SCHEDULERS)(optimizer, **options)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build the scheduler ({error}). Check its init_args.") from error

    def start_schedule(self, trainer: Trainer, epochs_done: int, lr: float) -> None:
        """Set this optimizer from the options, whatever a checkpoint held, and replay the option `scheduler`."""
        self._own_schedule = []
        if trainer.lr_scheduler_configs or not self._made or self._made[0] is not trainer.optimizers[0]:
            return
        optimizer, first_lr, settings = self._made
        for group, own in zip(optimizer.param_groups, settings, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(own, params=parameters, lr=own["lr"] * (lr / first_lr))
            for parameter in parameters if group.get("fused") else ():
                if "step" in (state := optimizer.state.get(parameter, {})):  # on the CPU, if it was stored unfused
                    state["step"] = state["step"].to(parameter.device, torch.float32)
        scheduler, per_step = self._scheduler_for_run(optimizer, trainer)
        self._own_schedule = [LRSchedulerConfig(scheduler, interval="step" if per_step else "epoch")]
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            for _ in range(trainer.global_step if per_step else epochs_done):
                scheduler.step()

    def _scheduler_for_run(self, optimizer: Optimizer, trainer: Trainer) -> tuple[Any, bool]:
        """The option's scheduler, and whether it takes a step after each of the optimizer's."""
        make, epochs = resolve(self._scheduler, "scheduler", SCHEDULERS), self.epochs(trainer)
        if not self._is_a(OneCycleLR):
            return self._make_scheduler(optimizer, **{"epochs": epochs} if make is cosine else {}), self._is_a(
                _PER_STEP
            )
        steps = epochs * self._steps_per_epoch(trainer)
        length_is_given = {"total_steps", "epochs"} & set(getattr(make, "keywords", ())) or not 0 < steps < math.inf
        scheduler = self._make_scheduler(optimizer, **{} if length_is_given else {"total_steps": int(steps)})
        require(
            not scheduler.total_steps < steps < math.inf or scheduler.total_steps == epochs,
            f"`scheduler` has {scheduler.total_steps} steps, and the run has {steps:.0f}. Leave its length out.",
        )
        return scheduler, scheduler.total_steps != epochs

    def step_schedules(self, trainer: Trainer, interval: str, count: int, on_plateau: bool) -> None:
        """Step the schedulers that are due after `count` steps or epochs: those that watch a score, or the others."""
        for config in trainer.lr_scheduler_configs or self._own_schedule:
            monitor, strict = self._monitors.get(config.scheduler, (None, False))
            if config.interval != interval or count % config.frequency or (monitor is not None) != on_plateau:
                continue
            logged = trainer.callback_metrics if on_plateau else {}
            if monitor is None or monitor in logged:
                trainer.lightning_module.lr_scheduler_step(config.scheduler, logged.get(monitor or ""))
            elif strict and (not trainer.enable_validation or any(tag.startswith("val/") for tag in logged)):
                tags = [tag for tag in logged if tag.count("/") == 1][:20]
                raise UsageError(f"The scheduler monitors {monitor!r}, which is not logged. Give one of {tags}.")
