"""Resolve options into the settings of a fit, for the command, the sweep and the estimators.

Options come in layers shaped like a config file, of which later ones win. In the settings, the sections model and data
are a `class_path` with its `init_args`.
"""

import importlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, LightningModule

from cross_learning.core.factories import UNSTORED, arguments_of, import_path, resolve
from cross_learning.core.methods import AUTO
from cross_learning.core.methods.base import Method
from cross_learning.core.methods.functional import Functional
from cross_learning.core.networks.pretrained import is_pretrained
from cross_learning.core.targets import TARGETS
from cross_learning.errors import require
from cross_learning.fitting import JOB_OPTIONS, Settings
from cross_learning.presets import presets
from cross_learning.training import CrossLearning, FunctionalCrossLearning
from cross_learning.training.checkpoints import ESTIMATOR, KEY, read_checkpoint
from datamodules import DomainFolderDataModule, RotatedDigitsDataModule, TableDataModule
from datamodules.tables.sources import is_table

NAME_OPTIONS = {"ignore", "categorical", "numeric", "missing", "hold_out", "text", "target", "domain", "group", "split"}
NAME_OPTIONS |= {"time", "weight", "exposure", "user_column", "item_column", "rating_column", "time_column"}
"""The data's options that hold names, which stay as they were typed. YAML would make 8 of 010, and false of no."""
_PACKAGES = {"model": ("cross_learning", LightningModule), "data": ("datamodules", LightningDataModule)}
_IMAGES = (DomainFolderDataModule, RotatedDigitsDataModule)
_NOT_FOR_AUTO = {*arguments_of(Functional), "task_networks", "compile"}
_ESTIMATORS = ("CrossLearningClassifier", "CrossLearningRegressor")  # no modules, and slow to import


def resolve_settings(layers: Sequence[Settings], default_model: bool = True) -> Settings:
    """Merge layers over the defaults that suit them. Without `default_model`, auto is used only if it is named."""
    (model_class, model), (data_class, data) = (_merged(section, layers) for section in _PACKAGES)
    data_class, defaults = data_class or _implied_data(data), list[Settings]()
    is_open = default_model and not model_class and "epsilon" not in model
    auto = is_open and ((_started_from(model) or {"epsilon": "auto"}).get("epsilon"))
    network, has_images = model.get("network"), issubclass(data_class, _IMAGES)
    if is_auto(model) and network in (("table",) if has_images else (None, "table", "linear")):
        _drop_presets_rate(model, layers)
    if issubclass(data_class, TableDataModule) and network in (None, "table", "linear"):
        defaults += _for_a_table(model, auto if auto in AUTO and network != "linear" else None)
    elif auto == "auto" and (has_images or data.get("text")) and not model.keys() & _NOT_FOR_AUTO:
        defaults.append({"model": {"epsilon": "auto"}})
    lacks_encoder = "backbone" in arguments_of(model_class or FunctionalCrossLearning).keys() - model.keys()
    if issubclass(data_class, TableDataModule) and data.get("text") and lacks_encoder:
        backbone = _started_from(model).get("backbone") or _preset("text")["model"]["backbone"]
        defaults += [] if is_pretrained(model.get("network")) else [{"model": {"backbone": backbone}}]
    settings: Settings = {"trainer": {}}
    for layer in (*defaults, *layers):
        settings |= layer | {"trainer": settings["trainer"] | _mapping(layer.get("trainer"), "trainer")}
    for section, kind, own in (("model", model_class or FunctionalCrossLearning, model), ("data", data_class, data)):
        options = _merged(section, defaults)[1] | own
        extra = {"dict_kwargs": options.pop("dict_kwargs")} if "dict_kwargs" in options else {}
        settings[section] = {"class_path": import_path(kind), "init_args": options} | extra
    return settings


def _for_a_table(model: Settings, default: str | None) -> list[Settings]:
    """The layers for a model that names auto, or that gets it by `default`."""
    if not (is_auto(model) or default):
        return []
    layers = [_preset("tables") | {"model": {} if is_auto(model) else {"epsilon": default}}]
    if default == "auto_0.1" or model.get("loss") or model.get("target") not in (None, *TARGETS):
        layers.append({"data": {"val_fraction": 0.2}})  # on which that model chooses among its members
    return layers


def _drop_presets_rate(model: Settings, layers: Sequence[Settings]) -> None:
    """A preset's rate is for its own method, and far too high for the table's `auto`."""
    from_presets = [_preset(name).get("model") for name in presets()]
    if "lr" not in _merged("model", [layer for layer in layers if layer.get("model") not in from_presets])[1]:
        model.pop("lr", None)


def is_auto(model: Mapping[str, Any]) -> bool:
    """Whether a model's options ask for sharing that sets itself."""
    method = model.get("method")
    names = (model.get("epsilon"), method.get("class_path") if isinstance(method, Mapping) else method)
    return any(isinstance(name, str) and name == "auto" for name in names)


def stored_settings(checkpoint: dict[str, Any], resuming: bool = False) -> Settings:
    """The layer of options that a checkpoint was made with, except the JOB_OPTIONS."""
    entry = checkpoint[KEY]
    settings: Settings = {key: entry[key] for key in ("seed_everything",) if key in entry}
    for section, key in (("model", "hyper_parameters"), ("data", "datamodule_hyper_parameters")):
        if entry[f"{section}_class"] not in (UNSTORED, "datamodules.DomainDataModule"):
            settings[section] = {"class_path": entry[f"{section}_class"], "init_args": dict(checkpoint.get(key, {}))}
    trainer = {name: value for name, value in entry.get("trainer", {}).items() if name not in JOB_OPTIONS}
    if trainer.get("max_epochs") not in (None, -1):
        trainer.pop("max_steps", None)  # it only cut the earlier job short
    return settings | {"trainer": {name: value for name, value in trainer.items() if resuming or name == "precision"}}


def without_paths(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint to hand on. Of each absolute path among its options, only the last name is left."""
    entry = dict(checkpoint[KEY])
    entry |= {key: _last_names(entry[key]) for key in ("trainer",) if key in entry}
    for holder, key in (("spec", "encoder"), (ESTIMATOR, "params")):
        if key in entry.get(holder, {}):
            entry[holder] = entry[holder] | {key: _last_names(entry[holder][key])}
    options = {key: _last_names(checkpoint.get(key, {})) for key in ("hyper_parameters", "datamodule_hyper_parameters")}
    return checkpoint | options | {KEY: entry, "callbacks": {}}


def _last_names(value: Any, option: str = "") -> Any:
    if option in ("cache_dir", "default_root_dir", *NAME_OPTIONS):
        return value if option in NAME_OPTIONS else None
    if isinstance(value, Mapping):
        return {key: _last_names(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_last_names, value))
    path = isinstance(value, str) and re.fullmatch(r"(hf/)?((?:~?/|[A-Za-z]:\\)[^\n]*[^/\\][/\\]?)", value)
    return f"{path[1] or ''}{PureWindowsPath(path[2]).name}" if path else value


def classes_of(section: str) -> dict[str, type]:
    """The built-in classes that the model or the data may name."""
    name, base = _PACKAGES[section]
    package = importlib.import_module(name)
    found = {name: getattr(package, name) for name in package.__all__ if name not in _ESTIMATORS}
    return {name: kind for name, kind in found.items() if isinstance(kind, type) and issubclass(kind, base)}


def class_of(section: str, name: str) -> Any:
    """The class that a section names."""
    return resolve(name, section, classes_of(section))


def _preset(name: str) -> Settings:
    return yaml.safe_load(presets()[name].read_bytes())


def _started_from(model: Settings) -> Settings:
    return read_checkpoint(model["start_from"], lazily=True)["hyper_parameters"] if model.get("start_from") else {}


def _mapping(value: Any, name: str) -> Settings:
    require(isinstance(value, Mapping | None), f"{name} is {value!r}. Give a section of options.")
    return dict(value or {})


def _merged(section: str, layers: Sequence[Settings]) -> tuple[Any, Settings]:
    """The last class that the layers name, if any, and its options. A dotted key sets a part of an option."""
    kind: Any = None
    options: Settings = {}
    for layer in layers:
        given = layer.get(section)
        own = {"class_path": given} if isinstance(given, str) else _mapping(given, section)
        named = class_of(section, own.pop("class_path")) if "class_path" in own else None
        if section == "model" and isinstance(named, type) and issubclass(named, Method):
            own, named = {"method": given}, None
        own |= _mapping(own.pop("init_args", None), f"{section}.init_args")
        if section == "model" and "method" in own and not named and "method" not in arguments_of(kind or object):
            named = CrossLearning
        if named not in (None, kind):
            base = _PACKAGES[section][1]
            require(isinstance(named, type) and issubclass(named, base), f"Give a {base.__name__} as the {section}.")
            options, kind = _kept(options, kind, named), named
        for key, value in own.items():
            options = _with(options, key.split("."), value)
    return kind, options


def _with(holder: Any, path: list[str], value: Any) -> Settings:
    holder = {"class_path": holder} if isinstance(holder, str) else holder if isinstance(holder, dict) else {}
    return holder | {path[0]: _with(holder.get(path[0]), path[1:], value) if path[1:] else value}


def _kept(options: Settings, before: Any, now: type) -> Settings:
    """The options that outlast a change of class. Those that had an effect until now are named."""
    known, defaults = arguments_of(now), {name: own.default for name, own in arguments_of(before or object).items()}
    if lost := [name for name, value in options.items() if name not in known and value != defaults.get(name)]:
        logging.getLogger(__name__).warning("Note: %s has no %s, so that is left out.", now.__name__, ", ".join(lost))
    return {name: value for name, value in options.items() if name in known}


def _implied_data(options: Settings) -> type:
    """The class for data that is given by its options alone."""
    root, listed = options.get("root"), options.get("manifest")
    if not listed and ({"domain", "target"} & options.keys() or (root and is_table(Path(str(root)).expanduser()))):
        return TableDataModule
    return DomainFolderDataModule if root or listed else RotatedDigitsDataModule
