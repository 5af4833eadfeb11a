"""The split and the description that all domain data shares."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from datamodules.adoption import in_model_terms
from datamodules.batches import Batch
from datamodules.errors import DataError, at_least
from datamodules.folds import fold_stages
from datamodules.held_out import HeldOut, Part
from datamodules.loaders import Loaders, place_in_run
from datamodules.names import find_names
from datamodules.readers import LATEST, reader_numbered, version_in
from datamodules.samples import STAGES, Samples
from datamodules.sampling import RowSampler, StepSampler
from datamodules.split import TEST, TRAIN, VAL, split, units_of
from datamodules.summary import summarize

_EVALUATION_BATCH_FACTOR = 4
_LEAST_SHUFFLED_EVALUATION_BATCH = 2048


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
        train_on_val: Train on the validation samples too, so that there are none. The test set does not move.
        hold_out: Domains to leave out of training, for scoring the central network and adapting. No split moves.
        reader: The version of the rules for reading and splitting. A stored run keeps its own.
    """

    _absent_label = float("nan")  # the target for a model's label that the data never names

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
        train_on_val: bool = False,
        hold_out: Sequence[str] | None = None,
        reader: int = LATEST,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(ignore=["train", "val", "test"], logger=False)  # data sets are never stored
        for name in ("test_fraction", "val_fraction"):
            if not 0 <= self.hparams[name] < 1:
                raise DataError(f"{name} is {self.hparams[name]}. Give a share from 0 to below 1.")
        at_least(self.hparams, batch_size=1, train_per_class=1, val_per_class=0, num_workers=0, split_seed=0, draw=0)
        self.batch_size, self.num_workers = batch_size, num_workers
        self._split_options = (split_seed, test_fraction, val_fraction, train_per_class, val_per_class, draw)
        self._train_on_val, self._named_held_out = train_on_val, HeldOut.named(hold_out)
        self.hparams["hold_out"] = list(self._named_held_out.names) or None
        self._reader = reader_numbered(reader)
        self._fold: tuple[int, int, bool] | None = None
        self._only_stage: str | None = None
        self._shuffled_batch_size: int | None = None
        self._model_spec: dict[str, Any] | None = None
        self._model_domains: Sequence[str] = ()
        self._features: Any = None
        self._loaders = Loaders()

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

    def _read_for(self, spec: dict[str, Any]) -> Samples:
        """The same samples in the same order, read as a model's training data was read."""
        return self._source

    def _describe_inputs(self) -> dict[str, Any]:
        """The entries of `spec` about inputs."""
        return {"input_shape": list(self._inputs.shape[1:])}

    def _finish(self, inputs: Any, seed: tuple[int, ...] | None) -> Any:
        """Turn stored inputs into what the network takes, on the training device. Training steps have a seed."""
        return inputs

    @functools.cached_property
    def _source(self) -> Samples:
        """The data in its own terms, from which the split is drawn."""
        return self._read()

    @functools.cached_property
    def _samples(self) -> Samples:
        """The data as it is served. `adopt` replaces it."""
        return self._held_out.served(self._source, self._source)

    @property
    def _inputs(self) -> Any:
        return self._samples.inputs

    @functools.cached_property
    def _split(self) -> np.ndarray:
        return split(self._source, *self._split_options, self._reader)

    @property
    def _held_out(self) -> HeldOut:
        """The domains under `hold_out`, and those that start after the cut-off in time and are new to the model."""
        named, source = self._named_held_out, self._source
        if source.times is None or named.part or self._only_stage:
            return named
        late = np.setdiff1d(source.domains[self._split == TEST], source.domains[self._split == TRAIN])
        new = [source.domain_names[i] for i in late]
        new = [name for name, i in zip(new, find_names(new, self._model_domains), strict=True) if i < 0]
        return HeldOut.named([*named.names, *new])

    @functools.cached_property
    def _stages(self) -> np.ndarray:
        return self._held_out.stages(self._source, self._stages_of_all_domains())

    def _stages_of_all_domains(self) -> np.ndarray:
        if self._only_stage is not None and self._held_out.part is None:
            return np.full(len(self._source.domains), STAGES.index(self._only_stage))
        stages = self._split
        if self._fold is not None:
            fold, count, validate = self._fold
            seed, _, val_fraction, train_per_class, val_per_class, draw = self._split_options
            stated = fold_stages(self._source, stages, fold, count, seed + ((draw + 1) << 48), self._reader)
            val_fraction, val_per_class = (val_fraction, val_per_class) if validate else (0, None)
            samples = dataclasses.replace(self._source, stages=stated)
            return split(samples, seed, 0, val_fraction, train_per_class, val_per_class, draw, self._reader)
        return np.where(stages == VAL, TRAIN, stages) if self._train_on_val else stages

    @functools.cached_property
    def _order(self) -> np.ndarray:
        """All samples by domain, in an order that does not depend on how the data was listed."""
        samples = self._samples
        if samples.contents is not samples.keys:
            return np.lexsort((samples.contents, samples.keys, samples.domains))
        return np.lexsort((samples.keys, samples.domains))

    def _members(self, stage: str) -> tuple[np.ndarray, np.ndarray]:
        """A stage's samples, ordered by domain, and how many each domain has."""
        rows = self._order[self._stages[self._order] == STAGES.index(stage)]
        return rows, np.bincount(self._samples.domains[rows], minlength=len(self._samples.domain_names))

    def _forget(self, *names: str) -> None:
        """Have cached properties computed again."""
        for name in names:
            self.__dict__.pop(name, None)

    @functools.cached_property
    def spec(self) -> dict[str, Any]:
        """What a module must know to build its networks. It travels in the checkpoint."""
        samples, (rows, counts), model = self._samples, self._members("train"), self._model_spec
        if model is None:
            self._held_out.check(self._source)
            samples.check_trainable(counts + (self._fold is not None))  # a fold in time may precede a domain
        spec: dict[str, Any] = {"domains": samples.domain_names, "classes": samples.class_names}
        spec |= {"counts": counts.tolist(), "reading": {"version": self._reader.version}}
        if samples.class_names:
            width = len(samples.class_names)
            cells = samples.domains[rows] * width + samples.targets[rows]
            spec["class_counts"] = np.bincount(cells, minlength=len(counts) * width).reshape(-1, width).tolist()
        elif samples.label_names:
            spec["labels"] = samples.label_names
        elif model is not None:
            spec |= {key: model[key] for key in ("target_mean", "target_std") if key in model}
        else:
            targets = samples.targets[rows].astype(np.float64)
            spec["target_mean"] = targets.mean(axis=0).tolist()
            spec["target_std"] = [std or 1.0 for std in targets.std(axis=0).tolist()]
        return spec | self._describe_inputs()

    def adopt(self, spec: dict[str, Any], new_domains: bool = False) -> None:
        """Serve the data in a model's terms: its domains, classes or labels, and columns. The split does not move.

        The data may hold only some of the model's domains and classes.

        Args:
            spec: The model's spec.
            new_domains: Accept domains that the model lacks. They come after its own, unless the data has all of those.
        """
        if (version := version_in(spec)) != self._reader.version:  # the model's split was drawn by its own rules
            self._reader, self.hparams["reader"] = reader_numbered(version), version
            self._forget("spec", "_source", "_split", "_samples")
        samples, self._model_domains = self._read_for(spec), spec["domains"]
        samples = self._held_out.served(samples, self._source)
        self._samples = in_model_terms(samples, spec, new_domains, self._absent_label)
        self._model_spec = spec
        self._forget("spec", "_stages", "_order")

    def use_all_for(self, stage: Literal["train", "test"]) -> None:
        """Put every sample in one stage in place of the split: to score a whole file, or to learn from all of it."""
        if stage not in ("train", "test"):
            raise DataError(f"stage is {stage!r}. Give train or test.")
        self._only_stage = stage
        self._forget("spec", "_samples", "_stages", "_order")
        if self._model_spec is not None:  # again, since no domain starts too late any more
            self.adopt(self._model_spec, new_domains=True)

    def held_out(self, part: Part) -> Self:
        """The domains under `hold_out` alone: their "train" samples to train on, or their "test" or "all" to score."""
        self._held_out.check(self._source, asked_for=True)
        other = copy.copy(self)
        other._named_held_out, other.trainer = dataclasses.replace(self._held_out, part=part), None
        other._model_spec, other._fold, other._loaders = None, None, Loaders()
        other._forget("spec", "_samples", "_stages", "_order")
        return other

    def held_out_domains(self) -> list[str]:
        """The names under `hold_out` that the data has, and the domains that start after the cut-off in time."""
        return self._held_out.found(self._source)

    def use_fold(self, fold: int, count: int, validate: bool = False) -> None:
        """Cross-validate within the training and validation samples. Call it before a model is built for the data.

        One fold takes the place of the test samples, which are left out altogether, and the other folds train. With
        times, only those before it do.

        Args:
            fold: Which fold to hold out, from 0.
            count: The number of folds.
            validate: Draw validation samples from the other folds, for a method that needs some to train.
        """
        self._fold = (fold, count, validate)
        self._forget("spec", "_stages")

    def states_split(self, stage: str = "test") -> bool:
        """Whether the data itself marks some samples for a stage."""
        return self._source.stages is not None and STAGES.index(stage) in self._source.stages

    def sample_groups(self) -> np.ndarray:
        """A number for each of a batch's `indices`. It is equal for duplicates and within a group."""
        return units_of(self._source)

    def domains_with_samples(self) -> list[str]:
        """After `adopt`, these may be only some of the spec's domains."""
        served = self._samples.domains[self._held_out.is_served(self._source)]
        return [self._samples.domain_names[i] for i in np.unique(served)]

    def shuffle_rows(self, batch_size: int | None) -> None:
        """Make each training step a random draw of `batch_size` rows, whatever their domains. None undoes it.

        This suits a model that serves all domains in one pass, since a step then need not hold rows of each.
        """
        at_least({"batch_size": batch_size}, batch_size=1)
        self._shuffled_batch_size = batch_size

    def use_encoder(self, encode: Any, identity: str = "") -> None:
        """Serve images' features under a frozen network in their place, if the data can cache them."""

    def use_embedder(self, embedder: Any) -> None:
        """The same for texts."""

    def sample_ids(self, stage: str) -> torch.Tensor:
        """Sorted fingerprints of a stage's contents, by which a checkpoint knows its training samples."""
        return torch.from_numpy(np.sort(self._samples.contents[self._stages == STAGES.index(stage)]))

    def rmse_of_domain_means(self) -> float:
        """In regression, the training error of always predicting a domain's mean."""
        rows, counts = self._members("train")
        groups = np.split(self._samples.targets[rows].astype(np.float64), counts.cumsum()[:-1])
        return float(np.sqrt(sum(len(group) * group.var(axis=0).mean() for group in groups if len(group)) / len(rows)))

    def notes(self) -> list[str]:
        """What the reader has merged, dropped or reinterpreted."""
        return [*self._held_out.notes(self._source), *self._samples.problems]

    def summary(self) -> dict[str, Any]:
        """The classes or labels, each domain's counts, and anything odd that was found."""
        return summarize(self._samples, self._stages, self.spec, self.notes())

    def _serves_vectors(self) -> bool:
        """Thousands of vectors at once are quick, whereas so many images or texts may not fit in memory."""
        encoded = self._features is not None or getattr(self._inputs, "embeddings", None) is not None
        shape = self.spec["input_shape"]
        return encoded or not ("text" in self.spec or isinstance(shape, dict) or len(shape) > 1)

    def _loader(self, stage: str, training: bool = False) -> Iterable[Batch]:
        rows, counts = self._members(stage)
        if not len(rows):
            if stage == "val":
                return []
            if self._only_stage is not None:
                raise DataError(f"There are no {stage} samples after use_all_for({self._only_stage!r}). Leave it out.")
            remedy = "Raise test_fraction, or add data" if stage == "test" else "Mark some samples as train"
            raise DataError(f"There are no {stage} samples. {remedy}.")
        shuffled = self._shuffled_batch_size is not None
        size = self._shuffled_batch_size or self.batch_size
        if not training:
            least = _LEAST_SHUFFLED_EVALUATION_BATCH if shuffled and self._serves_vectors() else 1
            size = max(size * _EVALUATION_BATCH_FACTOR, least)
        place = place_in_run(self.trainer, training)
        sampler = (RowSampler if shuffled else StepSampler)(rows, counts, size, training, **place)
        inputs = self._inputs if self._features is None else self._features
        device = self.trainer.strategy.root_device if self.trainer is not None else torch.device("cpu")
        return self._loaders.make(self._samples, inputs, sampler, device, self.num_workers)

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
        moved = {key: batch[key] for key in batch.keys() - {"sizes", "seed"}}
        if device.type == "mps":  # which has no float64
            moved = apply_to_collection(moved, torch.Tensor, lambda x: x.float() if x.dtype == torch.float64 else x)
        return batch | move_data_to_device(moved, device)

    def on_after_batch_transfer(self, batch: Batch, dataloader_idx: int) -> Batch:
        if "inputs" not in batch and self._loaders.on_device is not None:
            batch["inputs"] = self._loaders.on_device[batch["indices"]]
        batch["encoded"] = self._features is not None
        if not batch["encoded"]:
            batch["inputs"] = self._finish(batch["inputs"], batch["seed"])
        return batch
