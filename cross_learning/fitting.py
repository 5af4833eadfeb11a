"""Run a fit from its settings, for the command, the sweep and the estimators."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything

from cross_learning.core.factories import arguments_of, instantiate
from cross_learning.errors import UsageError, require
from cross_learning.training.checkpoints import KEY
from cross_learning.training.dashboard import naming_events, run_logger
from cross_learning.training.feeds import Managed
from cross_learning.training.launchers import check_world
from cross_learning.training.module import DomainModule

Settings = dict[str, Any]
JOB_OPTIONS = ("accelerator", "devices", "num_nodes", "strategy", "default_root_dir", "max_time", "enable_progress_bar")
"""Trainer options that describe where and how long one job runs, and so may differ between the jobs of one run."""
TRAINER_DEFAULTS: Settings = {"default_root_dir": "runs", "num_sanity_val_steps": 0, "enable_model_summary": False}
_DEFAULT_EPOCHS = 20
# Lightning refuses these Trainer options under manual optimization. Each has its default and the model's equivalent.
_MODULE_OPTIONS = {"gradient_clip_val": (None, "clip"), "accumulate_grad_batches": (1, "accumulate")}
_UNSTABLE = 0.5  # a loss this far above its best, where 1 is the loss of the overall mean


def make_trainer(options: Settings, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()) -> Trainer:
    """Build a Trainer with our callbacks and loggers before the user's."""
    options = TRAINER_DEFAULTS | options
    for name, (default, own) in _MODULE_OPTIONS.items():
        require(options.get(name, default) == default, f"`{name}` cannot work here. Use `{own}`.")
    options["callbacks"] = [*callbacks, *_as_list(options.get("callbacks"))]
    if options.get("logger") is not False:
        options["logger"] = [*loggers, *_as_list(options.get("logger"))] or False
    if options.get("max_epochs") is None:
        options["max_epochs"] = -1 if options.get("max_steps", -1) > 0 else _DEFAULT_EPOCHS
    try:
        trainer = Trainer(**options)
    except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
        raise UsageError(f"{' '.join(str(error).split()).rstrip('.!')}. Check the trainer's options.") from error
    check_world(trainer)
    return trainer


def make_model(settings: Settings) -> Any:
    """Seed the generators and make the model, whose first weights follow from the seed."""
    if (seed := settings["seed_everything"]) is not False:
        settings["seed_everything"] = seed_everything(None if seed is True else seed, workers=True, verbose=False)
    return instantiate(settings["model"])


def restore(settings: Settings, checkpoint: dict[str, Any]) -> Any:
    """`make_model`, with a checkpoint's weights and in eval mode."""
    (model := make_model(settings)).on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()


def fit(
    settings: Settings,
    model: LightningModule,
    data: Any,
    trainer_with: Callable[[list[Any], list[Any]], Trainer],
    callbacks: Sequence[Callback] = (),
    folder: Path | None = None,
    resume: Path | None = None,
) -> Trainer:
    """Train, with logs in `folder` and the settings in every checkpoint. `trainer_with` takes callbacks and loggers."""
    trainer = trainer_with([_StoreSettings(settings), *callbacks], [run_logger(folder)] if folder else [])
    with naming_events(folder) if folder else contextlib.nullcontext():
        trainer.fit(model, datamodule=data, ckpt_path=resume, weights_only=True)
    return trainer


class _StoreSettings(Callback):
    """Writes what a checkpoint would lack: the seed, the trainer's options, and those of a user's datamodule."""

    def __init__(self, settings: Settings) -> None:
        self._run = {key: settings[key] for key in ("seed_everything", "trainer")}
        self._data = settings["data"]["init_args"]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint.setdefault(KEY, {}).update(self._run)
        if not isinstance(getattr(trainer, "datamodule", None), Managed):
            checkpoint["datamodule_hyper_parameters"] = self._data
        checkpoint.get("callbacks", {}).pop("Timer", None)  # so that max_time counts for each job anew


def closing_remarks(model: DomainModule, data: Any, metrics: Mapping[str, Any]) -> list[str]:
    """The model's own remarks, unless a regression has learnt less than each domain's mean, which matters more."""
    error = metrics.get("train/rmse")
    explained = model.method.selects_epoch or model.collapse.fallen_for or (model.pooled and model.tasks is not None)
    if error is None or explained or not isinstance(data, Managed):
        return model.remarks()
    if not 0 < (plain := data.rmse_of_domain_means()) < error:
        return model.remarks()
    if model.collapse.latest < model.collapse.best - _UNSTABLE:
        remedy = "Training is unstable. Lower `lr`, or set `clip`."
    elif model.tasks is None:
        remedy = "One network cannot tell the domains apart. Give each its own, or train for more epochs."
    else:
        bounded = "epsilon" in arguments_of(type(model.method)) and model.central is not None
        remedy = f"Train for more epochs, or raise `lr`{' or `epsilon`' * bounded}."
    return [f"Warning: the training RMSE is {error:.4g}, and each domain's mean alone gives {plain:.4g}. {remedy}"]


def _as_list(value: Any) -> list[Any]:
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]
