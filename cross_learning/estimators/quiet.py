"""Run Lightning as a library call: silently, and leaving the process as it was."""

import contextlib
import logging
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
from tqdm import tqdm

from cross_learning.errors import NOT_ACTIONABLE

_LOGGERS = ("lightning", "lightning.pytorch", "lightning.fabric", "datamodules")
_LAUNCHER_VARIABLES = ("SLURM_NTASKS", "TORCHELASTIC_RUN_ID")  # by which Lightning takes this process for a rank
_ONE_AT_A_TIME = threading.RLock()  # the generators and the log levels belong to the whole process


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Keep Lightning's and the reader's remarks off the screen."""
    with _ONE_AT_A_TIME, contextlib.ExitStack() as undo:
        for logger in map(logging.getLogger, _LOGGERS):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """`silenced`, and put back the random generators, the warning filters, the signal handlers and the environment."""
    with silenced(), contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())  # Lightning's isolate_rng would skip this after an error
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        undo.enter_context(warnings.catch_warnings(action="ignore", category=PossibleUserWarning))
        for message in NOT_ACTIONABLE:
            warnings.filterwarnings("ignore", message)
        for signum in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(signum)) is not None:
                undo.callback(signal.signal, signum, handler)
        undo.callback(os.environ.update, {key: os.environ.pop(key) for key in _LAUNCHER_VARIABLES if key in os.environ})
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        try:
            yield
        except SystemExit as stop:  # Lightning's answer to Ctrl-C, which would end a notebook's kernel
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise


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
