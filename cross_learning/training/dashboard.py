"""Log scores by epoch, and lay out TensorBoard's overlaid charts and its table of hyper-parameters."""

import contextlib
import math
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cross_learning.core.metrics import split_metric

_SHOWN = ("epsilon", "lr", "max_epochs", "method", "network")  # TensorBoard opens with the first five by name


def _plain(value: object) -> object:
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def publish(module: LightningModule, scores: dict[str, float], metric: str, epoch: int | None = None) -> None:
    """Log values that are already the same on all ranks: during a fit, by epoch."""
    trainer = module.trainer
    if trainer.state.fn != "fit":
        module.log_dict(scores, sync_dist=True, reduce_fx="max")
        return
    # With many domains, `log` would cost more than a small epoch.
    trainer.callback_metrics.update(zip(scores, torch.tensor(list(scores.values())), strict=True))
    trainer.progress_bar_metrics.update(
        {tag: scores[tag] for tag in {f"train/{metric}", f"val/{metric}"} & set(scores)}
    )
    for logger in trainer.loggers:
        logger.log_metrics(scores, step=module.current_epoch if epoch is None else epoch)


def publish_curves(trainer: Trainer, curves: Mapping[str, Sequence[float]]) -> None:
    """Log lists of values, such as a path over epsilon, with a step for each place."""
    for logger in trainer.loggers:
        for step, point in enumerate(zip(*curves.values(), strict=False)):
            logger.log_metrics(
                {tag: value for tag, value in zip(curves, point, strict=True) if math.isfinite(value)}, step
            )


def forget_validation(trainer: Trainer) -> None:
    """Drop the validation scores of earlier weights, since not every epoch need be validated."""
    for shown in (trainer.callback_metrics, trainer.progress_bar_metrics):
        for name in [name for name in shown if name.startswith("val/")]:
            del shown[name]


def lay_out(module: LightningModule, metric: str) -> None:
    """Declare the charts and the hyper-parameters to the TensorBoard loggers, and give the others the latter."""
    trainer, score = module.trainer, split_metric(metric)[0]
    data = getattr(getattr(trainer, "datamodule", None), "hparams", {})
    options = {"method": type(module).__name__, "max_epochs": trainer.max_epochs, **module.hparams}
    options |= {f"data.{name}": value for name, value in data.items()}
    charts = {
        "Constraints": {"Multipliers": ["^multiplier/"], "Distances against epsilon": ["^distance/", "^epsilon"]},
        "Domains": {f"{stage} {name}": [f"^{stage}/{name}/"] for name in (score, "loss") for stage in ("train", "val")},
        "Task and central networks": {score: [f"^(train|val)/(central/)?{score}$"]},
    }
    for logger in trainer.loggers if trainer.is_global_zero else []:
        if not isinstance(logger, TensorBoardLogger):
            logger.log_hyperparams(options)
            continue
        from torch.utils.tensorboard.summary import hparams

        logger.experiment.add_custom_scalars(
            {group: {title: ["Multiline", tags] for title, tags in lines.items()} for group, lines in charts.items()}
        )
        plain = {name if name in _SHOWN else f"other.{name}": _plain(value) for name, value in options.items()}
        # `log_hyperparams` would write a made-up first value for each of the metrics.
        for summary in hparams(plain, {f"{stage}/{metric}": 0 for stage in ("train", "val", "test")}):
            logger.experiment.file_writer.add_summary(summary)


@contextlib.contextmanager
def naming_events(run: Path) -> Iterator[None]:
    """Report a failed write of a run's events once, and with a path.

    TensorBoard writes from a thread, which prints a traceback and then hands the same error, without a path, to us.
    """
    usual = threading.excepthook

    def keep_quiet(crash: threading.ExceptHookArgs) -> None:
        if not (isinstance(crash.exc_value, OSError) and type(crash.thread).__module__.startswith("tensorboard")):
            usual(crash)

    threading.excepthook = keep_quiet
    try:
        yield
    except OSError as error:
        frames = traceback.walk_tb(error.__traceback__)
        if not any(frame.f_globals.get("__name__", "").startswith("tensorboard.") for frame, _ in frames):
            raise
        raise OSError(error.errno, error.strerror, str(run / "events.*")) from error
    else:  # after a failure the thread may not have reached the hook yet
        threading.excepthook = usual


def run_logger(run: Path) -> TensorBoardLogger:
    """A logger that writes straight into a run's folder."""
    return TensorBoardLogger(run, name="", version="", default_hp_metric=False)
