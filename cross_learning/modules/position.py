"""Tell Lightning where to resume.

Lightning infers the place from which hook saved the checkpoint, and repeats or skips work for some of them. The
module counts its own finished steps instead. This is the one place that writes Lightning's private loop state.
"""

from typing import Any

_COUNTERS = ("ready", "started", "processed", "completed")


def place_loop(checkpoint: dict[str, Any], epoch: int, step: int) -> None:
    """Rewrite a loaded checkpoint to say that exactly `epoch` epochs and `step` further batches are done."""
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
