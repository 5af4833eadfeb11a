"""Every use of Lightning's private state. Check these first when raising the bound on its version."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

_COUNTERS = ("ready", "started", "processed", "completed")


def trainer_of(module: LightningModule) -> Trainer | None:
    """The module's trainer, where the public property would raise an error for none."""
    return module._trainer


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
