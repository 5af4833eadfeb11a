"""Optimizers and learning-rate schedules by name."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from cross_learning.core.factories import UNSTORED, Factory, resolve
from cross_learning.core.task_networks.base import trainable
from cross_learning.errors import UsageError, require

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
    return [group | {"lr": lr * group.get("lr_factor", 1)} for group in network.parameter_groups()]


class Optimization:
    """One optimizer with a parameter group per network, and its schedule."""

    scheduler: LRScheduler

    def __init__(
        self,
        optimizer: Factory,
        lr: float,
        weight_decay: float,
        scheduler: Factory,
        clip: float | None,
        accumulate: int,
    ) -> None:
        require(0 < lr < math.inf, f"`lr` is {lr}. Give a positive number.")
        require(0 <= weight_decay < math.inf, f"`weight_decay` is {weight_decay}. Give 0 or more.")
        require(clip is None or clip > 0, f"`clip` is {clip}. Give a positive number, or null.")
        require(accumulate >= 1, f"`accumulate` is {accumulate}. Give 1 or more.")
        for factory, option, built_in in ((optimizer, "optimizer", OPTIMIZERS), (scheduler, "scheduler", SCHEDULERS)):
            if factory != UNSTORED:  # which matters only if training goes on
                resolve(factory, option, built_in)
        self._optimizer, self._scheduler, self.clip, self.accumulate = optimizer, scheduler, clip, accumulate
        self._offered: dict[str, Any] = {"lr": float(lr), "weight_decay": float(weight_decay)}

    def make_optimizer(self, networks: Iterable[nn.Module], trainer: Trainer, lr: float | None) -> Optimizer:
        """A weight decay among the optimizer's init_args wins over the module's, and so does a method's `lr`."""
        make, offered = resolve(self._optimizer, "optimizer", OPTIMIZERS), self._offered | ({"lr": lr} if lr else {})
        require("lr" not in getattr(make, "keywords", ()), "The optimizer's init_args hold lr. Give it as `lr`.")
        # Under fp16 a fused optimizer unscales the gradients itself, which is too late for clipping. And if the scaler
        # skips the first step, as it usually does, fused SGD is left with uninitialised momentum.
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        may_fuse = not scaled or (self.clip is None and self._optimizer != "momentum")
        if may_fuse and isinstance(self._optimizer, str) and self._optimizer in OPTIMIZERS:
            offered["fused"] = True
        accepted = set(inspect.signature(make).parameters) - set(getattr(make, "keywords", ()))
        groups = [group for network in networks if trainable(network) for group in _groups_of(network, offered["lr"])]
        try:
            optimizer = make(groups, **{name: offered[name] for name in accepted & set(offered)})
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build the optimizer ({error}). Check its init_args.") from error
        self._settings = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        return optimizer

    def epochs(self, trainer: Trainer) -> int:
        """How many epochs the run will take, or 0 if that is open."""
        per_epoch = math.ceil(trainer.num_training_batches / self.accumulate)
        by_steps = math.ceil(trainer.max_steps / per_epoch) if trainer.max_steps > 0 else 0
        return trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else by_steps

    def start_schedule(self, trainer: Trainer, done: int, lr_factor: float) -> None:
        """Set the optimizer from the options, whatever a checkpoint held, and replay the schedule's `done` epochs."""
        optimizer, make = trainer.optimizers[0], resolve(self._scheduler, "scheduler", SCHEDULERS)
        for group, settings in zip(optimizer.param_groups, self._settings, strict=True):
            parameters = group["params"]
            group.clear()
            group.update(settings, params=parameters, lr=settings["lr"] * lr_factor)
            for parameter in parameters if group.get("fused") else ():
                if "step" in (state := optimizer.state.get(parameter, {})):  # on the CPU, if it was stored unfused
                    state["step"] = state["step"].to(parameter.device, torch.float32)
        try:
            self.scheduler = make(optimizer, self.epochs(trainer)) if make is cosine else make(optimizer)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot build the scheduler ({error}). Check its init_args.") from error
        require(not isinstance(self.scheduler, ReduceLROnPlateau), "`scheduler` must depend on the epoch alone.")
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
            for _ in range(done):
                self.scheduler.step()
