"""Run Lightning as a library call: silently, and leaving the process as it was."""

import contextlib
import logging
import logging.handlers
import os
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from cross_learning.errors import NOT_ACTIONABLE

_LAUNCHER_VARIABLES = ("SLURM_NTASKS", "TORCHELASTIC_RUN_ID")  # by which Lightning takes this process for a rank
_ONE_AT_A_TIME = threading.RLock()  # the generators and the log levels belong to the whole process


@contextlib.contextmanager
def collecting_notes() -> Iterator[list[logging.LogRecord]]:
    """Keep Lightning's remarks off the screen, and gather the reader's."""
    with _ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, ("lightning", "lightning.pytorch", "lightning.fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        reader, notes = logging.getLogger("datamodules"), logging.handlers.BufferingHandler(sys.maxsize)
        undo.callback(reader.setLevel, reader.level)
        undo.callback(vars(reader).update, handlers=reader.handlers, propagate=reader.propagate)
        reader.setLevel(logging.WARNING)
        reader.handlers, reader.propagate = [notes], False
        yield notes.buffer


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Be silent, and put back all that a Trainer sets for the process."""
    with collecting_notes(), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())  # Lightning's isolate_rng would skip this after an error
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        else:
            undo.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(
            torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warn_only
        )
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(vars(rank_zero_only).update, dict(vars(rank_zero_only)))  # its rank
        undo.enter_context(warnings.catch_warnings(action="ignore", category=PossibleUserWarning))
        for message in NOT_ACTIONABLE:
            warnings.filterwarnings("ignore", message)
        for signum in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(signum)) is not None:
                undo.callback(signal.signal, signum, handler)
        undo.callback(_restore_environment, dict(os.environ))
        for name in _LAUNCHER_VARIABLES:
            os.environ.pop(name, None)
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        try:
            yield
        except SystemExit as stop:  # Lightning's answer to Ctrl-C, which would end a notebook's kernel
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before:
        del os.environ[name]
    os.environ.update(before)


class EpochBar(Callback):
    """One bar over the epochs, in a terminal or a notebook. It goes away when the fit ends."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()):
            self._bar = tqdm(total=max(trainer.max_epochs or 0, 0) or None, desc="fit", unit="epoch", leave=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.update()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")
