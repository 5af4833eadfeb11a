"""End a job at once when one of its ranks fails. The others would wait for it until a timeout of half an hour."""

import contextlib
import os
import signal
import sys
import traceback
from collections.abc import Iterator

import torch.distributed as dist
from lightning.pytorch import Trainer


@contextlib.contextmanager
def ending_ranks(trainer: Trainer) -> Iterator[None]:
    """On a failure, end the ranks that this process has started. Lightning does that only when one of those fails."""
    try:
        yield
    except Exception:
        if trainer.strategy.launcher is not None:
            trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        raise


def exit_if_rank(status: int, unreported: Exception | None = None) -> None:
    """As one of several ranks, exit without shutting the process group down, which under NCCL waits for the others."""
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        if unreported is not None:
            traceback.print_exception(unreported)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
