"""Optimizers and learning-rate schedules by name."""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from cross_learning.errors import UsageError, require
from cross_learning.factories import Factory, resolve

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


def make_optimizer(
    factory: Factory, groups: Iterable[list[torch.nn.Parameter]], lr: float, weight_decay: float, fuse: bool
) -> Optimizer:
    """Build one optimizer with a parameter group per network. A weight decay bound to the factory wins over ours."""
    make = resolve(factory, "optimizer", OPTIMIZERS)
    require("lr" not in getattr(make, "keywords", ()), "The optimizer's init_args hold lr. Give it as --model.lr.")
    offered: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
    if fuse and isinstance(factory, str) and factory in OPTIMIZERS:
        offered["fused"] = True
    accepted = set(inspect.signature(make).parameters) - set(getattr(make, "keywords", ()))
    try:
        return make(
            [{"params": group} for group in groups if group], **{k: offered[k] for k in accepted & set(offered)}
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot build the optimizer ({error}). Check its init_args.") from error


def make_scheduler(factory: Factory, optimizer: Optimizer, epochs: int, done: int) -> LRScheduler:
    """Build a schedule over `epochs` and replay the `done` ones, so that no scheduler state needs saving."""
    make = resolve(factory, "scheduler", SCHEDULERS)
    try:
        scheduler = make(optimizer, epochs) if make is cosine else make(optimizer)
    except (TypeError, ValueError) as error:
        raise UsageError(f"Cannot build the scheduler ({error}). Check its init_args.") from error
    require(not isinstance(scheduler, ReduceLROnPlateau), "scheduler must depend on the epoch alone. Use cosine.")
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped yet
        for _ in range(done):
            scheduler.step()
    return scheduler
