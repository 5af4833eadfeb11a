"""Clocks for calls and for the epochs of a fit."""

import gc
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from cross_learning.cli.allocator import keep_freed_memory

Timer = Callable[[], float]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def as_the_command() -> None:
    """Set up this process as `cross-learning` does its own, and leave only the table in the output."""
    keep_freed_memory()
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def now() -> float:
    """The time, once the device has caught up."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> Timer:
    """Seconds that a call takes."""

    def timer() -> float:
        start = now()
        work()
        return now() - start

    return timer


class EpochClock(Callback):
    """Notes when the latest epoch started, and how long each took."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_epoch_start(self, *_: Any) -> None:
        self.start = now()

    def on_train_epoch_end(self, *_: Any) -> None:
        self.seconds.append(now() - self.start)


class EpochProfile(Callback):
    """Holds the latest epoch's seconds by operator, on the CPU."""

    def on_train_epoch_start(self, *_: Any) -> None:
        self._profile = torch.autograd.profiler.profile().__enter__()

    def on_train_epoch_end(self, *_: Any) -> None:
        self._profile.__exit__(None, None, None)
        self.seconds = {event.key: event.self_cpu_time_total / 1e6 for event in self._profile.key_averages()}


def new_trainer(epochs: int, *callbacks: Callback, **options: Any) -> Trainer:
    """A Trainer that writes nothing, like the references."""
    off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(max_epochs=epochs, devices=1, callbacks=list(callbacks), **off, **options)


def our_epoch(make_model: Callable[[], Any], data: Any, skip: int = 1, **options: Any) -> Timer:
    """Mean seconds of a new model's two epochs, less the `skip` first: they also allocate the optimizer's state."""

    def timer() -> float:
        gc.collect()  # or the networks of all repeats would fill the memory
        new_trainer(2, clock := EpochClock(), **options).fit(make_model(), data)
        data.trainer = None
        return statistics.mean(clock.seconds[skip:])

    return timer
