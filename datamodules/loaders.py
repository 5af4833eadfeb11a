"""Get batches to the training device: by workers, or from a copy of the inputs that stays there."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from datamodules.batches import Batch, Batches, unchanged
from datamodules.samples import Samples
from datamodules.sampling import EpochSampler
from datamodules.workers import outlive_stop_signals, worker_context

_DEVICE_MEMORY_SHARE = 0.25


def place_in_run(trainer: Trainer | None, training: bool) -> dict[str, Any]:
    """A sampler's options for this rank, and for the step at which training starts or resumes."""
    if trainer is None:
        return {}
    place: dict[str, Any] = {"rank": trainer.global_rank, "ranks": trainer.world_size}
    if owners := getattr(trainer.lightning_module, "owners", None):
        place = {"own": np.equal(owners, trainer.global_rank)}
    if training:
        module, fresh = trainer.lightning_module, (trainer.current_epoch, 0)
        place["seed"] = getattr(module, "seed", 0)
        place["start"] = getattr(module, "position", fresh) if trainer.ckpt_path else fresh
    return place


def room_on(device: torch.device) -> float:
    """How many bytes of inputs may stay on a device."""
    return torch.cuda.mem_get_info(device)[0] * _DEVICE_MEMORY_SHARE if device.type == "cuda" else 0


class Loaders:
    """Makes a datamodule's loaders, which share the inputs' copy on the device."""

    def __init__(self) -> None:
        self._inputs: Any = None
        self.on_device: torch.Tensor | None = None
        """All inputs, if they fit. The batches then carry only their indices."""

    def make(
        self, samples: Samples, inputs: Any, sampler: EpochSampler, device: torch.device, workers: int
    ) -> Iterable[Batch]:
        """A loader of the sampler's steps."""
        if self.on_device is None or self._inputs is not inputs or self.on_device.device != device:
            fits = sampler.own is None and getattr(inputs, "nbytes", np.inf) <= room_on(device)
            self._inputs, self.on_device = inputs, torch.tensor(inputs[:], device=device) if fits else None
        resident, pin = self.on_device is not None, device.type == "cuda"
        batches = Batches(samples, None if resident else inputs, sampler)
        prefetch = pin and hasattr(inputs, "nbytes")  # one worker keeps a GPU fed from our own arrays
        workers = 0 if resident else max(workers, prefetch)
        if not (workers or pin):
            return batches
        return DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=unchanged,
            num_workers=workers,
            worker_init_fn=outlive_stop_signals,
            multiprocessing_context=worker_context() if workers else None,
            pin_memory=pin,
            generator=torch.Generator(),  # or starting the workers would draw from the training stream
        )
