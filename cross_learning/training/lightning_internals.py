"""Every use of Lightning's private state. Check these first when raising the bound on its version."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.overrides.distributed import _sync_module_states
from lightning.pytorch.tuner.lr_finder import _LRCallback
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from cross_learning.core import ranks
from cross_learning.errors import require

_COUNTERS = ("ready", "started", "processed", "completed")


def _loops(trainer: Trainer) -> dict[str, Any]:
    """The loops of the trainer's present task, by stage."""
    by_task: dict[str, dict[str, Any]] = {
        "fit": {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop},
        "validate": {"val": trainer.validate_loop},
        "test": {"test": trainer.test_loop},
        "predict": {"predict": trainer.predict_loop},
    }
    return by_task[trainer.state.fn or "fit"]


def given_loaders(trainer: Trainer) -> dict[str, Any]:
    """What the user has given for each stage, which Lightning itself asks for only after the networks are built."""
    sources = {stage: loop._data_source for stage, loop in _loops(trainer).items()}
    if "train" in sources and not (trainer.limit_val_batches and sources["val"].is_defined()):
        del sources["val"]
    given = {stage: source.dataloader() for stage, source in sources.items()}
    given = {stage: own.iterables if isinstance(own, CombinedLoader) else own for stage, own in given.items()}
    return {
        stage: own for stage, own in given.items() if stage != "val" or len(given) == 1 or own not in (None, [], {})
    }


def running_loaders(trainer: Trainer, stage: str) -> Mapping[Any, Any]:
    """A stage's loaders as Lightning has prepared them, with this rank's samplers."""
    if (loop := _loops(trainer)[stage])._combined_loader is None and loop._data_source.is_defined():
        loop.setup_data()
    return {} if loop._combined_loader is None else loop._combined_loader.iterables or {}


def prepare_loaders_with(trainer: Trainer, change: Callable[[Any], Any]) -> None:
    """Have each loader changed once it has this rank's sampler, and before its workers start."""
    strategy: Any = trainer.strategy
    strategy.process_dataloader = lambda loader: change(type(strategy).process_dataloader(strategy, loader))


class _AsLongAsAnyRanks(CombinedLoader):
    """The shorter loaders start again until the longest of all ranks ends."""

    def __iter__(self) -> Any:
        cycle: Any = super().__iter__()._iterator
        cycle._consumed.append(False)  # so it never ends, and Lightning stops at its length
        self._lengths = ranks.of_all_ranks(sized_len(cycle))
        require(all(self._lengths), "Some loaders have no length. Give the Trainer limit_train_batches as an epoch's.")
        return self

    def __len__(self) -> int:
        return max(self._lengths)


def keep_loaders_whole(trainer: Trainer) -> None:
    """Have Lightning serve each rank's own loaders undivided, whatever their number and their lengths."""
    source: Any = trainer.fit_loop._data_source

    def train_loaders() -> Any:
        if isinstance(given := type(source).dataloader(source), CombinedLoader):
            require(given._mode == "max_size_cycle", "domain_parallel cycles the shorter loaders. Give a plain dict.")
            given = given.iterables
        return _AsLongAsAnyRanks(given, "max_size_cycle") if isinstance(given, Mapping) else given

    def setup_data(loop: Any) -> None:
        vars(trainer.strategy)["reduce"] = lambda length, **_: length  # or ranks would meet once for each loader
        try:
            type(loop).setup_data(loop)
        finally:
            del trainer.strategy.reduce

    source.dataloader, trainer._accelerator_connector.use_distributed_sampler = train_loaders, False
    for loop in _loops(trainer).values():
        loop.setup_data = functools.partial(setup_data, loop)


def share_all_but(model: Any, names: Iterable[str]) -> None:
    """Give every rank rank 0's tensors but these. Lightning leaves them out too, before it scores or predicts."""
    model._ddp_params_and_buffers_to_ignore = list(names)
    _sync_module_states(model)


def apart(loader: Any) -> Iterable[Any]:
    """A loader to go through without disturbing Lightning's pass, which with persistent workers shares its iterator."""
    if isinstance(loader, DataLoader) and loader.persistent_workers:
        (loader := copy.copy(loader))._iterator = None
    return loader


def to_device(trainer: Trainer, batch: Any, loader: int) -> Any:
    """What Lightning's loops do to a batch before a step, with the user's hooks."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), loader)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=loader)


def optimizers_and_schedulers(configured: Any) -> tuple[list[Any], list[dict[str, Any]]]:
    """Whatever form `configure_optimizers` has returned, with a dict for each scheduler."""
    optimizers, schedulers, monitor = _configure_optimizers(configured)
    return optimizers, [{"monitor": monitor} | (s if isinstance(s, dict) else {"scheduler": s}) for s in schedulers]


def finds_lr(trainer: Trainer) -> bool:
    """Whether the steps are those of the learning rate finder, which are meant to diverge and are then undone."""
    return any(isinstance(callback, _LRCallback) for callback in trainer.callbacks)  # type: ignore[attr-defined]


def forks_ranks(trainer: Trainer) -> bool:
    """Whether the strategy forks or spawns its ranks, in place of starting the script again for each."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether the strategy will convert BatchNorm layers, as `sync_batchnorm` asks."""
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def checkpoint_of(trainer: Trainer) -> dict[str, Any]:
    """What `Trainer.save_checkpoint` would write. Every rank must call this."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def place_loop(checkpoint: dict[str, Any], epoch: int, step: int) -> None:
    """Rewrite a loaded checkpoint to say that exactly `epoch` epochs and `step` further batches are done.

    Lightning infers the place from which hook saved the checkpoint, and repeats or skips work for some of them.
    """
    loop = checkpoint.get("loops", {}).get("fit_loop")
    if loop is None:
        return
    batches = loop["epoch_loop.batch_progress"]
    epochs = dict.fromkeys(_COUNTERS, epoch) | {"ready": epoch + bool(step)}  # or Lightning would discard `step`
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    loop["epoch_loop.batch_progress"] = {
        "total": dict.fromkeys(_COUNTERS, batches["total"]["processed"]),
        "current": dict.fromkeys(_COUNTERS, step),
        "is_last_batch": False,
    }
    loop["epoch_loop.val_loop.batch_progress"] = {
        **{scope: dict.fromkeys(_COUNTERS, 0) for scope in ("total", "current")},
        "is_last_batch": False,
    }
