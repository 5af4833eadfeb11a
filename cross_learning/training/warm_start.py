"""What a warm start means for early stopping and for the best epoch."""

import math
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer


def hold_back_early_stopping(trainer: Trainer) -> bool:
    """Whether an `EarlyStopping` is about to run out of patience. If so, it starts afresh."""
    found = False
    for stopper in trainer.early_stopping_callbacks:
        score = trainer.callback_metrics.get(stopper.monitor)
        if score is None or stopper.monitor_op(score.cpu() - stopper.min_delta, stopper.best_score.cpu()):
            continue
        if stopper.wait_count + 1 >= stopper.patience:
            stopper.best_score, found = torch.tensor(math.inf if stopper.mode == "min" else -math.inf), True
    return found


def renew_patience(trainer: Trainer) -> None:
    """Give the task networks all the patience of an `EarlyStopping`."""
    for stopper in trainer.early_stopping_callbacks:
        stopper.wait_count = 0


@dataclass
class BestEpoch:
    """The best validation score so far, with its sign turned so that higher is better, and whether all was shared."""

    merit: float = -math.inf
    pooled: bool = False

    def record(self, merit: float, pooled: bool) -> None:
        """Take in a validation."""
        if merit > self.merit:
            self.merit, self.pooled = merit, pooled
