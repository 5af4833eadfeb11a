"""A callback by which a test holds a job in training, or makes one of its ranks fail."""

import os
import time
from pathlib import Path

from lightning.pytorch import Callback


class Gate(Callback):
    """Acts on files in the working directory, in a job or array task that has not been requeued."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.current_epoch == 0 or "SLURM_RESTART_COUNT" in os.environ:
            return
        if Path("fail").exists() and trainer.global_rank == int(Path("fail").read_text()):
            raise OSError(5, "Input/output error", "this rank's disk")
        if Path("fail").exists():
            time.sleep(3600)  # as in a collective of NCCL, which does not notice that a peer has gone
        task = os.environ.get("SLURM_ARRAY_TASK_ID", "")
        while Path(f"hold{task}").exists() and not trainer.checkpoint_callback._signal:
            Path(f"held{task}").touch()
            time.sleep(0.1)
