"""TensorBoard's overlaid charts and its table of hyper-parameters."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from cross_learning.modules.metrics import split_metric

_SHOWN = ("epsilon", "lr", "max_epochs", "method", "network")  # TensorBoard opens with the first five by name


def _plain(value: object) -> object:
    return value if isinstance(value, int | float) and math.isfinite(value) else str(value)


def lay_out(trainer: Trainer, options: dict[str, Any], metric: str) -> None:
    """Declare the charts and the hyper-parameters to the TensorBoard loggers, and give the others the latter."""
    score = split_metric(metric)[0]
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
