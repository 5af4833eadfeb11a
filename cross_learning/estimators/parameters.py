"""From an estimator's parameters to the command's settings, and back."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from sklearn.utils import check_random_state

from cross_learning.core.factories import UNSTORED, arguments_of, import_path, to_builtins
from cross_learning.core.methods import AUTO
from cross_learning.errors import require
from cross_learning.fitting import TRAINER_DEFAULTS, Settings
from cross_learning.settings import class_of, is_auto, resolve_settings, stored_settings
from cross_learning.training import CrossLearning, FunctionalCrossLearning
from cross_learning.training.checkpoints import KEY
from datamodules import TableDataModule

_OWN = {
    "model": ["epsilon"],
    "data": ["val_fraction", "root", "domain", "target", "task", "exposure"],
    "trainer": ["max_epochs"],
}
"""The options that are parameters, which come first, or follow from the call of `fit`."""
_OF_A_FILE = ("test_fraction", "decimal", "encoding", "reader", "cache_dir")


def settings_of(params: Mapping[str, Any]) -> Settings:
    """The settings of a fit, without the table and the names of its domain and its target."""
    given: Settings = {"seed_everything": _seed(params["random_state"])}
    for section, (parameter, *others) in _OWN.items():
        options, value = params[f"{section}_options"], params[parameter]
        require(isinstance(options, Mapping | None), f"`{section}_options` is {options!r}. Give a dict, or None.")
        given[section] = options = dict(options or {})
        for name in (parameter, *others):
            require(name not in options, f"`{name}` is set by the estimator or its fit. Take it out of the options.")
        is_valid = section == "model" or isinstance(value, numbers.Real | None)
        require(is_valid, f"`{parameter}` is {value!r}. Give a number, or None.")
        if value is not None and not ("method" in options and is_auto({"epsilon": value})):
            options[parameter] = to_builtins(value)
    given["data"] |= {name: own for name, value in given["data"].items() if (own := to_builtins(value)) != UNSTORED}
    settings = resolve_settings([{"data": {"class_path": "TableDataModule", "test_fraction": 0.0}}, given])
    epochs, devices = settings["trainer"].get("max_epochs", 1), settings["trainer"].get("devices", 1)
    require(isinstance(epochs, int) and epochs > 0, f"`max_epochs` is {epochs!r}. Give 1 or more.")
    count = len(devices) if isinstance(devices, list) else devices
    require(count == 1, "An estimator trains on one device. Leave `devices` out, or use the command for several.")
    for section, kind in zip(
        _OWN, (class_of("model", settings["model"]["class_path"]), TableDataModule, Trainer), strict=True
    ):
        unknown = sorted(set(given[section]) - set(arguments_of(kind)))
        require(not unknown, f"`{section}_options` has {unknown}, which {kind.__name__} does not take. Correct it.")
    return settings


def _seed(random_state: Any) -> int:
    """A number is the seed itself. Otherwise one is drawn, as scikit-learn's estimators draw."""
    if not isinstance(random_state, int | np.integer):
        return int(check_random_state(random_state).randint(2**31))
    require(0 <= random_state < 2**32, f"`random_state` is {random_state}. Give a number from 0 to 2**32 - 1.")
    return int(random_state)


def storable(params: Mapping[str, Any], seed: int) -> tuple[Settings, list[str]]:
    """The parameters as builtins, and the names of the options that cannot be. A generator becomes the seed it gave."""
    stored, lost = {name: to_builtins(value) for name, value in params.items()}, []
    for name in (name for name in params if stored[name] == UNSTORED):
        if name == "random_state":
            stored[name] = seed
        else:
            options = {key: to_builtins(value) for key, value in params[name].items()}
            lost += [key for key in options if options[key] == UNSTORED]
            stored[name] = {key: value for key, value in options.items() if value != UNSTORED}
    return stored, lost


def params_of(checkpoint: dict[str, Any]) -> Settings:
    """The parameters with which an estimator would repeat the run that wrote a checkpoint, as far as one can."""
    stored = stored_settings(checkpoint, resuming=True)
    kind, given = class_of("model", stored["model"]["class_path"]), stored["model"]["init_args"]
    model, data = _changed(kind, given), _changed(TableDataModule, stored["data"]["init_args"])
    if kind is CrossLearning:
        model["method"] = given["method"]
    elif kind is not FunctionalCrossLearning:
        method = type(kind(**model).method)
        own = {name: model.pop(name) for name in arguments_of(method) if name in model and name != "epsilon"}
        model["method"] = {"class_path": import_path(method), "init_args": own}
    trainer = {name: value for name, value in _changed(Trainer, stored["trainer"]).items() if np.isscalar(value)}
    others: Settings = {}
    for section, options in zip(_OWN, (model, data, trainer), strict=True):
        left_out = {*_OWN[section], *_OF_A_FILE, *TRAINER_DEFAULTS}
        others[f"{section}_options"] = {name: value for name, value in options.items() if name not in left_out} or None
    if checkpoint[KEY]["spec"].get("counted"):
        others |= {"family": "counts", "exposure": data.get("exposure")}
    return {
        "domain": stored["data"]["init_args"]["domain"],
        "epsilon": "auto" if given.get("epsilon") in (None, *AUTO) else given["epsilon"],
        "val_fraction": stored["data"]["init_args"]["val_fraction"],
        "max_epochs": stored["trainer"].get("max_epochs"),
        "random_state": int(stored.get("seed_everything") or 0),
    } | others


def _changed(kind: Any, options: Mapping[str, Any]) -> Settings:
    """The options that differ from a class's defaults."""
    defaults = {name: to_builtins(argument.default) for name, argument in arguments_of(kind).items()}
    return {name: value for name, value in options.items() if name in defaults and value != defaults[name]}
