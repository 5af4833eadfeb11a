"""Where a model's steps come from: a datamodule whose batches follow the contract, or one of this package."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn

from cross_learning.core import ranks
from cross_learning.core.factories import to_builtins
from cross_learning.core.model import DomainNetworks
from cross_learning.core.networks.text import TextBackbone
from cross_learning.core.spec import DataSpec
from cross_learning.core.step import Step
from cross_learning.errors import UsageError, require
from cross_learning.training import batch_norm
from cross_learning.training.distributed import check_ranks_agree

Batch = dict[str, Any]
STAGES = ("train", "val", "test")
START_ANEW = "or start a new run with `start_from`."


@runtime_checkable
class Managed(Protocol):
    """What this package's datamodules add to the batch contract. `SplitDataModule` describes each member."""

    if TYPE_CHECKING:  # so that checking for the protocol reads no data
        spec: dict[str, Any]
        hparams: Any
        batch_size: int

        def __getattr__(self, name: str) -> Any: ...

    def sample_ids(self, stage: str) -> Tensor: ...
    def adopt(self, spec: dict[str, Any], new_domains: bool = False) -> None: ...
    def shuffle_rows(self, batch_size: int | None) -> None: ...
    def use_encoder(self, encode: Any, identity: str = "") -> None: ...
    def use_embedder(self, embedder: Any) -> None: ...
    def use_all_for(self, stage: Any) -> None: ...
    def held_out(self, part: Any) -> Any: ...


class Feed:
    """A datamodule with a `spec`, whose batches follow the contract."""

    rereads = True
    """Whether the model may read the samples again unasked: to calibrate intervals, and for the final distances."""
    drawn = True
    """Whether the validation samples were drawn by lot."""

    def __init__(self, data: Any) -> None:
        self.data, self._counts = data, torch.empty(0)

    def describes(self, task: str) -> bool:
        """Whether networks can be built from the data of a trainer's task, such as fit."""
        return True

    def describe(self, options: Mapping[str, Any], earlier: DataSpec | None = None) -> Mapping[str, Any]:
        """The data's spec, for a model with these options or for one that grows from an `earlier` one."""
        for name in ("classes", "ignore_index"):
            require(options[name] is None, f"`{name}` describes plain loaders, and this data has a spec. Leave it out.")
        return self.data.spec

    def attach(self, model: DomainNetworks, device: torch.device) -> None:
        """Check that the data suits the networks, and have it served as they expect."""
        keys = ("domains", "classes", "labels", "input_shape")
        if ranks.are_several():
            described = {key: to_builtins(self.data.spec.get(key)) for key in keys}
            check_ranks_agree(described | {"samples": [len(ids) for ids in self.fingerprints().values()]})
        for key in keys:
            own, other = model.spec.get(key), to_builtins(self.data.spec.get(key))
            if own != other:
                odd = sorted(set(own or []) ^ set(other or []), key=str)[:5]
                raise UsageError(
                    f"The data and the model differ in their {key} ({odd}). Use the run's data, {START_ANEW}"
                )

    def owners(self) -> Mapping[str, int]:
        """Under domain_parallel: the ranks that alone have some domains' samples."""
        raise UsageError("This datamodule's batches cannot be dealt out by domain. Give loaders, or `strategy` ddp.")

    def fingerprints(self) -> dict[str, Tensor]:
        """Those of each stage's samples, if the data gives any."""
        return dict.fromkeys(STAGES, torch.empty(0, dtype=torch.int64))

    def check_epochs(self, model: DomainNetworks, trainer: Trainer) -> None:
        """Refuse or warn of training steps that do not suit the model."""
        require(math.isfinite(trainer.num_training_batches), "The training loader has no length. Give it __len__.")
        batch_norm.warn_of_few_rows(model, trainer)

    def epoch_length(self) -> int | None:
        """The training steps of an epoch, if a checkpoint's place within one depends on their number."""
        return len(self.data.train_dataloader())

    def step(self, model: DomainNetworks, stage: str, batch: Any, index: int, loader: int = 0) -> Step:
        """A stage's batch as a step. `index` is its place in the loader with the number `loader`."""
        step = Step.of(model, batch)
        if stage == "train":
            if not len(self._counts):
                self._counts = model.tensor(model.spec.counts)
            step.counts = step.weights * self._counts[step.domains]
            if step.sample_weights is not None:
                step.weights, step.sample_weights = step.weights * step.sample_weights, None
        return step

    def predict(self, model: DomainNetworks, batch: Any, loader: int) -> Any:
        """This rank's rows without padding: logits or values in the target's units, and which samples they are."""
        rows: dict[str, Tensor] = {key: batch[key] for key in ("indices", "domains", "targets") if key in batch}
        rows["outputs"] = model.rescale(Step.of(model, batch).outputs)
        return {key: values[batch["weights"] > 0] for key, values in rows.items()}

    def steps(self, model: DomainNetworks, stage: str) -> Iterator[Step]:
        """Each sample of train or val once, outside Lightning's loops."""
        if stage == "train":
            return self.steps_of(model, self._training_samples())
        return self.steps_of(model, self.data.val_dataloader() if is_overridden("val_dataloader", self.data) else [])

    def steps_of(self, model: DomainNetworks, loader: Iterable[Batch]) -> Iterator[Step]:
        """The batches of one of the datamodule's loaders."""
        for batch in loader:
            moved = self.data.transfer_batch_to_device(batch, model.separated.device, 0)
            yield Step.of(model, self.data.on_after_batch_transfer(moved, 0))

    def _training_samples(self) -> Iterable[Batch]:
        return self.data.train_dataloader()


class ManagedFeed(Feed):
    """One of this package's datamodules."""

    def __init__(self, data: Managed) -> None:
        super().__init__(data)
        self.drawn = not any(data.hparams.get(option) for option in ("time", "split"))

    def describe(self, options: Mapping[str, Any], earlier: DataSpec | None = None) -> Mapping[str, Any]:
        if earlier is not None:
            self.data.adopt(earlier, new_domains=True)
        return super().describe(options)

    def attach(self, model: DomainNetworks, device: torch.device) -> None:
        data, tasks = self.data, model.tasks
        data.adopt(model.spec)
        super().attach(model, device)
        limit = model.spec.get("max_tokens")
        require(data.spec.get("max_tokens") in (None, limit), "The model's `max_tokens` cannot change. Leave it out.")
        data.shuffle_rows(max(data.batch_size, tasks.least_batch) if tasks is not None and model.one_pass else None)
        if model.tokenizer is not None:
            self._serve_text(model.backbone, device)
        elif model.backbone is None:
            data.use_encoder(None)
        else:
            encoder = functools.cache(lambda: _copy(nn.Sequential(*model.preprocessing()), device))
            data.use_encoder(lambda images: encoder()(images.to(device)), model.backbone.identity(model.normalize))

    def _serve_text(self, backbone: nn.Module | None, device: torch.device) -> None:
        """A frozen encoder's features come from the cache, and a new model standardises them by the training rows."""
        require(self.data.spec.get("text"), "The model was trained on a table with text. Give it a TableDataModule.")
        if not isinstance(backbone, TextBackbone):
            self.data.use_embedder(None)
            return
        encoder = functools.cache(lambda: _copy(backbone, device))
        self.data.use_embedder((lambda texts: encoder().embed(texts), backbone.width, backbone.identity()))
        if not backbone.calibrated:
            backbone.calibrate(self.data.training_embeddings())

    def owners(self) -> Mapping[str, int]:
        return {}

    def fingerprints(self) -> dict[str, Tensor]:
        return {stage: self.data.sample_ids(stage) for stage in STAGES}

    def _training_samples(self) -> Iterable[Batch]:
        return self.data.constraint_dataloader()


def _copy(network: nn.Module, device: torch.device) -> Any:
    return copy.deepcopy(network).to(device, torch.float32)


def feed_of(data: Any) -> Feed | None:
    """The feed of a datamodule that has a spec. Any other data is plain loaders, which only a trainer can hand out."""
    if isinstance(data, Managed):
        return ManagedFeed(data)
    return Feed(data) if isinstance(getattr(data, "spec", None), Mapping) else None
