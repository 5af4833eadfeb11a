"""The split, the loaders and the description that all domain data shares."""

import abc
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from torch.utils.data import DataLoader

from datamodules.batches import Batch, Batches, unchanged
from datamodules.errors import DataError, at_least, some
from datamodules.names import MISSING, look_alikes
from datamodules.samples import STAGES, Samples
from datamodules.sampling import StepSampler
from datamodules.split import TEST, TRAIN, split, units_of
from datamodules.workers import outlive_stop_signals, worker_context

_EVALUATION_BATCH_FACTOR = 4
_DEVICE_MEMORY_SHARE = 0.25


class SplitDataModule(LightningDataModule, abc.ABC):
    """Samples from several domains, split and served as docs/python.md's batch contract says.

    Args:
        batch_size: Samples in a step, over all domains and all ranks. Raised to two per domain if it is less.
        split_seed: Seed of the split, which is independent of the training seed.
        test_fraction: Share of each domain that is held out for testing.
        val_fraction: Share of the rest that is held out for validation.
        train_per_class: Use at most this many training samples per class and domain (per domain, in regression).
        val_per_class: Validate on this many per class and domain in place of `val_fraction`, never more than half.
        draw: Which draw of validation and training samples to take. Every draw has the same test set.
        num_workers: Loader processes. Cached images and tables need none.
    """

    def __init__(
        self,
        batch_size: int = 32,
        split_seed: int = 0,
        test_fraction: float = 0.2,
        val_fraction: float = 0.1,
        train_per_class: int | None = None,
        val_per_class: int | None = None,
        draw: int = 0,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["train", "val", "test"], logger=False)  # data sets are never stored
        for name in ("test_fraction", "val_fraction"):
            if not 0 <= self.hparams[name] < 1:
                raise DataError(f"{name} is {self.hparams[name]}. Give a share from 0 to below 1.")
        at_least(self.hparams, batch_size=1, train_per_class=1, val_per_class=0, num_workers=0, split_seed=0, draw=0)
        self.batch_size, self.num_workers = batch_size, num_workers
        self._split_options = (split_seed, test_fraction, val_fraction, train_per_class, val_per_class, draw)
        self._features: Any = None
        self._resident: tuple[Any, torch.Tensor] | None = None

    def _absolute(self, option: str, path: str | Path | None) -> Path | None:
        """Resolve a path option, and store it so, since a checkpoint may be used from another directory."""
        if path is None:
            return None
        resolved = Path(path).expanduser().resolve()
        self.hparams[option] = str(resolved)
        return resolved

    @abc.abstractmethod
    def _read(self) -> Samples:
        """Find and read the data."""

    def _describe_inputs(self) -> dict[str, Any]:
        """The entries of `spec` about inputs."""
        return {"input_shape": list(self._inputs.shape[1:])}

    def _finish(self, inputs: torch.Tensor, seed: tuple[int, ...] | None) -> torch.Tensor:
        """Turn stored inputs into floats, on the training device. Training steps have a seed."""
        return inputs

    @functools.cached_property
    def _samples(self) -> Samples:
        samples = self._read()
        if samples.class_names is not None and len(samples.class_names) < 2:
            raise DataError(f"The data has only the class {some(samples.class_names)}. Give it two or more.")
        return samples

    @property
    def _inputs(self) -> Any:
        return self._samples.inputs

    @functools.cached_property
    def _stages(self) -> np.ndarray:
        return split(self._samples, *self._split_options)

    def _members(self, stage: str) -> list[np.ndarray]:
        """Each domain's indices, in an order that does not depend on how the data was listed."""
        samples = self._samples
        chosen = np.flatnonzero(self._stages == STAGES.index(stage))
        chosen = chosen[np.lexsort((samples.contents[chosen], samples.keys[chosen], samples.domains[chosen]))]
        return np.split(chosen, np.searchsorted(samples.domains[chosen], range(1, len(samples.domain_names))))

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """What a module must know to build its networks. It travels in the checkpoint."""
        samples, train = self._samples, self._members("train")
        if empty := [name for name, rows in zip(samples.domain_names, train, strict=True) if not len(rows)]:
            raise DataError(f"No training samples are left in the domain {some(empty)}. Add some, or remove it.")
        spec: dict[str, Any] = {"domains": samples.domain_names, "classes": samples.class_names}
        spec["counts"] = list(map(len, train))
        if samples.class_names:
            width = len(samples.class_names)
            spec["class_counts"] = [np.bincount(samples.targets[rows], minlength=width).tolist() for rows in train]
        else:
            targets = samples.targets[np.concatenate(train)].astype(np.float64)
            spec["target_mean"] = targets.mean(axis=0).tolist()
            spec["target_std"] = [std or 1.0 for std in targets.std(axis=0).tolist()]
        return spec | self._describe_inputs()

    def sample_ids(self, stage: str) -> torch.Tensor:
        """Sorted fingerprints of a stage's contents, by which a checkpoint knows its training samples."""
        return torch.from_numpy(np.sort(self._samples.contents[self._stages == STAGES.index(stage)]))

    def summary(self) -> dict[str, Any]:
        """The classes, each domain's counts, and anything odd that was found."""
        samples, problems = self._samples, list(self._samples.problems)
        domains, classes = samples.domain_names, samples.class_names or []
        for names in (domains, classes, *(column.get("categories", []) for column in self.spec.get("columns", []))):
            problems += look_alikes(names)
        if blank := [name for name in domains + classes if name.casefold() in MISSING - {"none"}]:
            problems.append(f"{some(blank)} is taken as a name. If it marks a missing value, remove those samples.")
        for name, row in zip(domains, self.spec.get("class_counts", []), strict=False):
            if absent := [label for label, count in zip(classes, row, strict=True) if not count]:
                problems.append(f"{name!r} has no training sample of {some(absent)}.")
        sizes = zip(*(map(len, self._members(stage)) for stage in STAGES), strict=True)
        counts = {name: dict(zip(STAGES, row, strict=True)) for name, row in zip(domains, sizes, strict=True)}
        if untested := [name for name in domains if not counts[name]["test"]]:
            problems.append(f"There is no test sample in {some(untested)}.")
        if copies := len(samples.contents) - len(np.unique(samples.contents)):
            problems.append(f"{copies} samples are copies of others. A drawn split keeps copies on one side.")
        units = units_of(samples)
        if leaks := int(np.isin(units[self._stages == TEST], units[self._stages == TRAIN]).sum()):
            problems.insert(0, f"{leaks} test samples are duplicates of training samples, or share a group with them.")
        return {"classes": classes, "domains": counts, "problems": problems}

    def _loader(self, stage: str, training: bool = False) -> Iterable[Batch]:
        members = self._members(stage)
        if not any(map(len, members)):
            if stage == "val":
                return []
            raise DataError(f"There are no {stage} samples. Raise {stage}_fraction, or add data.")
        trainer = self.trainer
        place: dict[str, Any] = {}
        if trainer is not None:
            place = {"rank": trainer.global_rank, "ranks": trainer.world_size}
            if training:
                module = trainer.lightning_module
                place["seed"] = getattr(module, "seed", 0)
                fresh = (trainer.current_epoch, 0)
                place["start"] = getattr(module, "position", fresh) if trainer.ckpt_path else fresh
        size = self.batch_size * (1 if training else _EVALUATION_BATCH_FACTOR)
        sampler = StepSampler(members, size, training, **place)
        inputs = self._inputs if self._features is None else self._features
        device = trainer.strategy.root_device if trainer is not None else torch.device("cpu")
        resident = self._keep_on_device(inputs, device)
        batches, pin = Batches(self._samples, None if resident else inputs, sampler), device.type == "cuda"
        prefetch = pin and hasattr(inputs, "nbytes")  # one worker keeps a GPU fed from our own arrays
        workers = 0 if resident else max(self.num_workers, prefetch)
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

    @staticmethod
    def _room_on(device: torch.device) -> float:
        return torch.cuda.mem_get_info(device)[0] * _DEVICE_MEMORY_SHARE if device.type == "cuda" else 0

    def _keep_on_device(self, inputs: Any, device: torch.device) -> bool:
        """Move the inputs to the device if they fit, once."""
        if self._resident is None or self._resident[0] is not inputs or self._resident[1].device != device:
            fits = getattr(inputs, "nbytes", np.inf) <= self._room_on(device)
            self._resident = (inputs, torch.tensor(inputs[:], device=device)) if fits else None
        return self._resident is not None

    def train_dataloader(self) -> Iterable[Batch]:
        return self._loader("train", training=True)

    def constraint_dataloader(self) -> Iterable[Batch]:
        """Every training sample once, without augmentation."""
        return self._loader("train")

    def val_dataloader(self) -> Iterable[Batch]:
        return self._loader("val")

    def test_dataloader(self) -> Iterable[Batch]:
        return self._loader("test")

    def predict_dataloader(self) -> Iterable[Batch]:
        return self._loader("test")

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        return batch | move_data_to_device({key: batch[key] for key in batch.keys() - {"sizes", "seed"}}, device)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if "inputs" not in batch and self._resident is not None:
            batch["inputs"] = self._resident[1][batch["indices"]]
        batch["encoded"] = self._features is not None
        if not batch["encoded"]:
            batch["inputs"] = self._finish(batch["inputs"], batch["seed"])
        return batch
