"""From an estimator's parameters to the command's settings, and from those to a checkpoint."""

import numbers
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import yaml
from lightning.pytorch import Trainer
from sklearn.utils import check_random_state

from cross_learning.core.factories import arguments_of, import_path, resolve, to_builtins
from cross_learning.core.networks.pretrained import is_pretrained
from cross_learning.errors import require
from cross_learning.estimators.quiet import EpochBar
from cross_learning.presets import DEFAULT_EPOCHS, presets
from cross_learning.training import CrossLearning, FunctionalCrossLearning
from cross_learning.training.callbacks import StoreTrainerSettings
from cross_learning.training.checkpoints import KEY
from cross_learning.training.lightning_internals import checkpoint_of
from datamodules import TableDataModule

Options = dict[str, Any]
_FROM_THE_CALL = ("root", "domain", "target", "task")
_NOTHING_BUT_TRAINING = dict.fromkeys(
    ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
)


def sections_of(params: Mapping[str, Any]) -> tuple[Options, Options, Options]:
    """The options of the model, the data and the trainer: the user's, over the preset `tables` if epsilon is auto."""
    model, data, trainer = (_mapping(params, f"{section}_options") for section in ("model", "data", "trainer"))
    taken = [name for name in (*_FROM_THE_CALL, "val_fraction") if name in data]
    taken += [name for name, options in (("epsilon", model), ("max_epochs", trainer)) if name in options]
    require(not taken, f"`{''.join(taken[:1])}` is set by the estimator or by its fit. Take it out of the options.")
    if not _is_auto(params["epsilon"]):
        model["epsilon"] = params["epsilon"]
    data = {"test_fraction": 0.0} | data | _given(params, "val_fraction")
    trainer |= _given(params, "max_epochs")
    if "epsilon" not in model and "method" not in model:
        preset = _preset("tables")
        model, data, trainer = preset["model"] | model, preset["data"]["init_args"] | data, preset["trainer"] | trainer
    if len(data.get("text", ())) and not is_pretrained(model.get("network")):
        model = {"backbone": _preset("text")["model"]["backbone"]} | model
    trainer = {"max_epochs": DEFAULT_EPOCHS} | trainer
    epochs = trainer["max_epochs"]
    require(isinstance(epochs, int) and epochs > 0, f"`max_epochs` is {epochs!r}. Give 1 or more.")
    require(
        (len(devices) if isinstance(devices := trainer.get("devices", 1), list) else devices) == 1,
        "An estimator trains on one device. Leave `devices` out, or use the command for several.",
    )
    for section, options, kind in (
        ("model", model, _module_class(model)),
        ("data", data, TableDataModule),
        ("trainer", trainer, Trainer),
    ):
        unknown = sorted(set(options) - set(arguments_of(kind)))
        require(not unknown, f"`{section}_options` has {unknown}, which {kind.__name__} does not take. Correct it.")
    return model, data, trainer


def _preset(name: str) -> Options:
    return yaml.safe_load(presets()[name].read_text(encoding="utf-8"))


def _mapping(params: Mapping[str, Any], name: str) -> Options:
    require(isinstance(params[name], Mapping | None), f"`{name}` is {params[name]!r}. Give a dict, or None.")
    return dict(params[name] or {})


def _given(params: Mapping[str, Any], name: str) -> Options:
    value = params[name]
    require(isinstance(value, numbers.Real | None), f"`{name}` is {value!r}. Give a number, or None.")
    return {} if value is None else {name: to_builtins(value)}


def _is_auto(epsilon: object) -> bool:
    return isinstance(epsilon, str) and epsilon == "auto"


def _module_class(options: Options) -> Any:
    return CrossLearning if "method" in options else FunctionalCrossLearning


def seed_of(random_state: Any) -> int:
    """A number is the seed itself. Otherwise one is drawn, as scikit-learn's estimators draw."""
    if not isinstance(random_state, int | np.integer):
        return int(check_random_state(random_state).randint(2**31))
    require(0 <= random_state < 2**32, f"`random_state` is {random_state}. Give a number from 0 to 2**32 - 1.")
    return int(random_state)


def train(model: Options, data: TableDataModule, trainer: Options, seed: int, verbose: bool) -> dict[str, Any]:
    """Train as `cross-learning fit` does, and return the checkpoint of the last weights. It seeds the generators."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    module = _module_class(model)(**model)
    module.build_for(data)
    plain = {name: value for name, value in trainer.items() if isinstance(value, int | float | str)}
    own = trainer.get("callbacks") or []
    callbacks = [StoreTrainerSettings({"seed_everything": seed, "trainer": plain}), *([EpochBar()] if verbose else [])]
    callbacks += own if isinstance(own, list) else [own]
    defaults: Options = _NOTHING_BUT_TRAINING | {"devices": 1, "num_sanity_val_steps": 0}
    options: Options = defaults | trainer | {"callbacks": callbacks}
    run = Trainer(**options)
    run.fit(module, datamodule=data)
    checkpoint = checkpoint_of(run)
    checkpoint[KEY]["remarks"] = module.remarks()
    return checkpoint


def params_of(checkpoint: dict[str, Any]) -> Options:
    """The parameters with which an estimator would repeat the run that wrote a checkpoint, as far as one can."""
    entry = checkpoint[KEY]
    kind = resolve(entry["model_class"], "model class", {})
    model = _changed(kind, checkpoint["hyper_parameters"])
    data = _changed(TableDataModule, checkpoint["datamodule_hyper_parameters"])
    epsilon = checkpoint["hyper_parameters"].get("epsilon")
    model.pop("epsilon", None)
    if kind is CrossLearning:
        model["method"] = checkpoint["hyper_parameters"]["method"]
    elif kind is not FunctionalCrossLearning:
        method = type(kind(**_changed(kind, checkpoint["hyper_parameters"])).method)
        own = {name: model.pop(name) for name in arguments_of(method) if name in model}
        model["method"] = {"class_path": import_path(method), "init_args": own}
    left_out = (*_FROM_THE_CALL, "val_fraction", "test_fraction", "decimal", "encoding", "reader", "cache_dir")
    return {
        "domain": entry["spec"]["domain_column"],
        "epsilon": "auto" if epsilon is None else epsilon,
        "val_fraction": checkpoint["datamodule_hyper_parameters"]["val_fraction"],
        "max_epochs": entry.get("trainer", {}).get("max_epochs"),
        "model_options": model or None,
        "data_options": {name: value for name, value in data.items() if name not in left_out} or None,
        "random_state": int(entry.get("seed_everything") or 0),
    }


def _changed(kind: Any, options: Mapping[str, Any]) -> Options:
    """The options that differ from a class's defaults."""
    defaults = {name: to_builtins(argument.default) for name, argument in arguments_of(kind).items()}
    return {name: value for name, value in options.items() if name in defaults and value != defaults[name]}
