"""Options that name code: networks, optimizers, schedulers and distances.

Each takes a built-in name, a dotted import path, a mapping `{class_path: ..., init_args: {...}}` or a callable.
"""

import functools
import os
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from cross_learning.errors import UsageError, require

Factory = str | dict[str, Any] | Callable
UNSTORED = "<not stored>"
"""Stands in a checkpoint for a value that has no import path."""


def resolve(factory: Factory, option: str, built_in: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Return the callable that an option names."""
    if isinstance(factory, Mapping):
        require(
            "class_path" in factory and set(factory) <= {"class_path", "init_args"},
            f"{option} has the keys {sorted(factory)}. Give class_path and, if needed, init_args.",
        )
        return functools.partial(resolve(factory["class_path"], option, built_in), **(factory.get("init_args") or {}))
    if callable(factory):
        return factory
    require(
        factory != UNSTORED,
        f"The checkpoint could not store {option}, which had no import path. Pass it again: {option}=... to "
        f"load_from_checkpoint, or --model.{option} with an import path.",
    )
    if factory in built_in:
        return built_in[factory]
    try:
        found = pkgutil.resolve_name(factory)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        cause = f" ({error})" if "." in str(factory) else ""
        raise UsageError(
            f"Unknown {option} {factory!r}{cause}. Use one of {', '.join(built_in)}, or an import path."
        ) from error
    require(callable(found), f"{option} {factory!r} cannot be called. Name a class or a function.")
    return found


def import_path(target: Any) -> str:
    """Return the shortest dotted path under which another process finds a class or function, or `UNSTORED`."""
    module, name = getattr(target, "__module__", None) or "__main__", getattr(target, "__qualname__", "<>")
    if module != "__main__":
        for path in (f"{module.partition('.')[0]}.{name}", f"{module}.{name}"):
            try:
                if pkgutil.resolve_name(path) is target:
                    return path
            except (ImportError, AttributeError, ValueError):
                continue
    return UNSTORED


def to_builtins(value: Any) -> Any:
    """Rewrite an option in the types that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        items = {str(key): to_builtins(item) for key, item in value.items()}
        return UNSTORED if UNSTORED in items.values() else items
    if isinstance(value, list | tuple):
        entries = [to_builtins(item) for item in value]
        return UNSTORED if UNSTORED in entries else entries
    if isinstance(value, functools.partial) and not value.args:
        return to_builtins({"class_path": value.func, "init_args": value.keywords})
    return import_path(value)
