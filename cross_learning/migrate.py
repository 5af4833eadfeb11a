"""Bring what earlier releases stored up to date, as it is loaded. The rest of the code knows only today's forms."""

from typing import Any

_MOVED_MODULES = {
    "cross_learning.constraints.distances": "cross_learning.core.distances",
    "cross_learning.modules": "cross_learning",
    "cross_learning.modules.baselines": "cross_learning",
    "cross_learning.modules.functional": "cross_learning",
    "cross_learning.modules.low_rank": "cross_learning",
    "cross_learning.modules.optimization": "cross_learning.training.optimization",
    "cross_learning.modules.parametric": "cross_learning",
    "cross_learning.networks.built_in": "cross_learning.core.networks.built_in",
    "cross_learning.saving": "cross_learning",
}
# A saved section has all its options written out, which tells it from a user's, and the lack of a later one dates it.
_SAVED_DATA = (
    {"batch_size", "split_seed", "test_fraction", "val_fraction", "train_per_class", "val_per_class", "draw"},
    {"format", "user_column", "item_column", "rating_column", "decimal", "encoding", "split_seed", "halvings"},
)
_SAVED_MODEL = {"collapse_patience", "accumulate", "weighting", "weight_decay", "optimizer", "compile", "start_from"}
_OPTIMIZER_NAMES = ("adamw", "adam", "sgd", "momentum")


def import_path(path: str) -> str:
    """Today's spelling of a class's or a function's import path."""
    module, dot, name = path.rpartition(".")
    return f"{_MOVED_MODULES.get(module, module)}{dot}{name}"


def options(stored: Any) -> Any:
    """A saved config, a sweep's plan or a checkpoint's options, with all that is nested in it."""
    if isinstance(stored, list):
        return [options(item) for item in stored]
    if not isinstance(stored, dict):
        return import_path(stored) if isinstance(stored, str) else stored
    current = {name: options(value) for name, value in stored.items()}
    if any(saved <= current.keys() for saved in _SAVED_DATA):
        current.setdefault("reader", 1)
    return _model_before_loaders(current) if current.keys() >= _SAVED_MODEL and "classes" not in current else current


def names_layer_adapters(model: dict[str, Any]) -> bool:
    """Whether a model's options ask for adapters on another network than the table's."""
    kind, network = (
        option.get("class_path") if isinstance(option, dict) else option
        for option in (model.get("task_networks"), model.get("network"))
    )
    return kind == "adapters" and network != "table"


def with_earlier_adapters(model: dict[str, Any]) -> dict[str, Any]:
    """A model's options with the adapters' defaults of 0.1.0 written out."""
    if not names_layer_adapters(model):
        return model
    given = model["task_networks"].get("init_args") if isinstance(model["task_networks"], dict) else None
    adapters = {"class_path": "adapters", "init_args": {"lr_factor": 1.0} | (given or {})}
    return model | {"task_networks": adapters} | ({"warm_start": 0.5} if model.get("warm_start", 0) is None else {})


def _model_before_loaders(model: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.1.0 three defaults were values, adapters were slower, and `auto` was a model that ignored two options."""
    holder, key = (model["method"], "class_path") if isinstance(model.get("method"), dict) else (model, "method")
    key = key if key in holder else "epsilon"
    if holder.get(key) in ("auto", "cross_learning.core.methods.auto.method.Auto"):
        holder[key] = "auto_0.1"
        model |= {"lr": 0.001, "weighting": None}
    if model["weighting"] == "domain":
        model["weighting"] = None
    if model["weight_decay"] == 0.05 and model["optimizer"] in _OPTIMIZER_NAMES:
        model["weight_decay"] = None
    if holder.get(key) != "auto_0.1":
        model = with_earlier_adapters(model)
    if "supervise_central" in model and model.get("warm_start") == 0.5 and not names_layer_adapters(model):
        model["warm_start"] = None
    return model | {"classes": None, "ignore_index": None}


def checkpoint(stored: dict[str, Any]) -> dict[str, Any]:
    """Update a checkpoint in place, and return it."""
    for key in [key for key in stored if key.endswith("hyper_parameters")]:  # LightningCLI's own notes start with _
        stored[key] = options({name: value for name, value in stored[key].items() if not name.startswith("_")})
    entry = stored["cross_learning"]
    entry |= {key: options(entry[key]) for key in ("model_class", "trainer") if key in entry}
    return stored
