"""Atomic checkpoints, and a clean stop when a job scheduler sends a signal."""

import contextlib
import math
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import rank_zero_warn

from cross_learning.files import replacing
from cross_learning.training.checkpoints import write_checkpoint
from cross_learning.training.lightning_internals import checkpoint_of
from cross_learning.training.module import DomainModule

_REQUEUE = getattr(signal, "SIGUSR1", None)
_SELECTED_MINUTES = 0.5
_SIGNALS = [signum for signum in (signal.SIGINT, signal.SIGTERM, _REQUEUE) if signum is not None]


def save_checkpoint(trainer: Trainer, *paths: Path) -> None:
    """Write the trainer's state to each path, atomically. Every rank must call this.

    Lightning's own writer goes through the system's temporary folder, from where a move to another disk is not atomic.
    It also holds the whole file in memory.
    """
    checkpoint = checkpoint_of(trainer)
    if trainer.is_global_zero:
        for path in paths:
            write_checkpoint(checkpoint, path, shared=False)
    trainer.strategy.barrier()


class RunCheckpoints(Checkpoint):
    """Keeps last.ckpt and best.ckpt in the run's checkpoints folder, and last_good.ckpt while a run is getting worse.

    SIGTERM, SIGINT or SIGUSR1 to any rank ends the step, saves, and exits with 128 plus the signal's number. Under
    SLURM, SIGUSR1 also requeues the job.

    Args:
        every_minutes: How often to save within an epoch.
        run_dir: The run's folder. By default the trainer's `log_dir`.
        every_epoch: Also save at every epoch's end, and keep the best epoch.
    """

    def __init__(
        self, every_minutes: float = 10.0, run_dir: str | Path | None = None, every_epoch: bool = True
    ) -> None:
        self._run_dir, self._every_epoch = run_dir, every_epoch
        self.every_minutes = every_minutes
        self.best_score: float | None = None
        self.best_model_path = self.last_model_path = ""
        self.folder = Path()
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        self._saved_at, self._was_good = 0.0, True

    def state_dict(self) -> dict[str, Any]:
        return {"best_score": self.best_score, "metric": self._metric}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._stored = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self.folder = Path(self._run_dir or str(trainer.log_dir)) / "checkpoints"
            self.last_model_path = str(self.folder / "last.ckpt")
            self._stored, self._metric = {}, ""
            self._install_handlers()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_handlers()  # again, since Lightning has put its own handlers in place
        self._metric = getattr(pl_module, "metric", "")
        kept = self._stored.get("metric") == self._metric and (self.folder / "best.ckpt").exists()
        if trainer.strategy.broadcast(kept):
            self.best_score, self.best_model_path = self._stored["best_score"], str(self.folder / "best.ckpt")
        self._saved_at = time.monotonic()
        self._was_good = not isinstance(pl_module, DomainModule) or pl_module.collapse.good

    def _install_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for signum in _SIGNALS:
                self._handlers.setdefault(signum, signal.signal(signum, self._record_signal))

    def _record_signal(self, signum: int, frame: object) -> None:
        if signum == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = self._signal or signum

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        if late := self._signal:  # it came after the last check, so the restored handler gets it
            self._signal = 0
            signal.raise_signal(late)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._signal:  # further signals must not cut a clean stop short
            self.teardown(trainer, pl_module, "fit")

    def _sync_across_ranks(self, trainer: Trainer, minutes: float = math.inf) -> tuple[int, bool]:
        """The signal that any rank has received, and whether a timed save is due on any."""
        flags = [self._signal, int(time.monotonic() - self._saved_at >= 60 * min(minutes, self.every_minutes))]
        if trainer.world_size > 1:
            tensor = torch.tensor(flags, device=trainer.strategy.root_device)
            torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
            flags = tensor.tolist()
        return flags[0], bool(flags[1])

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # An epoch's last step is saved after validation, and gradients that are still accumulating cannot be saved.
        if getattr(pl_module, "position", None) == (trainer.current_epoch, batch_idx + 1):
            signum, due = self._sync_across_ranks(trainer)
            if signum or due:
                self._save(trainer, pl_module, "last.ckpt")
            self._stop_if_signalled(signum, trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, DomainModule) and pl_module.method.selects_epoch and self._every_epoch:
            self._save_selected(trainer, pl_module)
            return
        signum, due = self._sync_across_ranks(trainer)
        score = float(trainer.callback_metrics.get(f"val/{self._metric}", math.nan))
        sign = 1 if isinstance(pl_module, DomainModule) and pl_module.selection_metric.higher_is_better else -1
        improved = math.isfinite(score) and (self.best_score is None or sign * score > sign * self.best_score)
        if self._every_epoch and improved:
            self.best_score, self.best_model_path = score, str(self.folder / "best.ckpt")
            self._save(trainer, pl_module, "best.ckpt", "last.ckpt")
        elif self._every_epoch or signum or due:
            self._save(trainer, pl_module, "last.ckpt")
        self._stop_if_signalled(signum, trainer)

    def _save_selected(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """For a method whose latest weights are its best. Its epochs may take less time than a checkpoint does."""
        signum, due = self._sync_across_ranks(trainer, _SELECTED_MINUTES)
        if trainer.should_stop or 0 < trainer.max_steps <= trainer.global_step:
            self.best_model_path = str(self.folder / "best.ckpt")
            self._save(trainer, pl_module, "best.ckpt", "last.ckpt")
        elif signum or due:
            self._save(trainer, pl_module, "last.ckpt")
        self._stop_if_signalled(signum, trainer)

    def _save(self, trainer: Trainer, pl_module: LightningModule, *names: str) -> None:
        if getattr(trainer, "fast_dev_run", False):
            return
        last, last_good = self.folder / "last.ckpt", self.folder / "last_good.ckpt"
        good = True
        if isinstance(pl_module, DomainModule):
            pl_module.check_finite()
            good = pl_module.collapse.good
        if trainer.is_global_zero and self._was_good and not good and last.exists():
            with last.open("rb") as source, replacing(last_good, shared=False) as copy:
                shutil.copyfileobj(source, copy)
        save_checkpoint(trainer, *(self.folder / name for name in names))
        if trainer.is_global_zero and good:
            last_good.unlink(missing_ok=True)
        self._saved_at, self._was_good = time.monotonic(), good

    def _stop_if_signalled(self, signum: int, trainer: Trainer) -> None:
        if not signum:
            return
        self._signal = signum
        if trainer.is_global_zero:
            print(f"\nStopped by {signal.Signals(signum).name}. Saved {self.last_model_path}", flush=True)
            for logger in trainer.loggers:
                logger.finalize("finished")
            if signum == _REQUEUE:
                _requeue()
        trainer.strategy.barrier()
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        # Lightning's launcher kills rank 0 as soon as one of the ranks that it started exits with an error.
        launched_by_rank_0 = type(getattr(trainer.strategy, "cluster_environment", None)) is LightningEnvironment
        raise SystemExit(0 if launched_by_rank_0 and trainer.local_rank else 128 + signum)


@contextlib.contextmanager
def requeueing() -> Iterator[None]:
    """Requeue the job on SIGUSR1 between fits too, when there is nothing to save."""

    def requeue_and_exit(signum: int, frame: object) -> None:
        _requeue()
        raise SystemExit(128 + signum)

    before = _REQUEUE and signal.signal(_REQUEUE, requeue_and_exit)
    try:
        yield
    finally:
        if _REQUEUE and signal.getsignal(_REQUEUE) is requeue_and_exit:
            signal.signal(_REQUEUE, before)


def _requeue() -> None:
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # the last task's job id is the array's, and means all its tasks
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        rank_zero_warn(f"Could not requeue job {job} ({error}). Submit it again to continue.")
