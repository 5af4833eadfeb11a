"""Options that name code, such as a method, a network or an optimizer.

Each takes a built-in name, a dotted import path, a mapping `{class_path: ..., init_args: {...}}` or a callable.
"""

import copy
import functools
import inspect
import os
import pkgutil
from collections.abc import Callable, Mapping, Set
from typing import Any, Self

import numpy as np
import torch

from cross_learning import migrate
from cross_learning.errors import UsageError, require

Factory = str | dict[str, Any] | Callable
UNSTORED = "<not stored>"
"""Stands in a checkpoint for a value that has no import path."""


class Part:
    """Remembers the arguments that it was made with, so that a checkpoint can store them in place of the object."""

    init_args: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        part = super().__new__(cls)
        part.init_args = dict(zip(arguments_of(cls), args, strict=False)) | kwargs
        return part


def arguments_of(kind: Any) -> dict[str, inspect.Parameter]:
    """The arguments that a class's constructor names, and those that it passes on to its bases through **kwargs."""
    found: dict[str, inspect.Parameter] = {}
    for base in getattr(kind, "func", kind).__mro__:
        if "__init__" in vars(base):
            own = list(inspect.signature(base.__init__).parameters.values())[1:]
            named = (p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in found)
            found |= {p.name: p.replace(kind=p.KEYWORD_ONLY) if found else p for p in named}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


def build(factory: Any, option: str, built_in: Mapping[str, Any], base: type, *args: Any, **kwargs: Any) -> Any:
    """Make the part that an option names, or copy one that is already made."""
    if isinstance(factory, base):
        require(not kwargs, f"`{option}` is already made. Give {', '.join(kwargs)} to its constructor.")
        return copy.deepcopy(factory)
    make = resolve(factory, option, built_in)
    try:
        part = make(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"Cannot make the {option} ({error}). Check its init_args.") from error
    require(isinstance(part, base), f"`{option}` gives a {type(part).__name__}. Name a subclass of {base.__name__}.")
    return part


def instantiate(section: Mapping[str, Any]) -> Any:
    """Build the model or the data from its section of a config."""
    return resolve(section["class_path"], "class", {})(**section.get("init_args", {}), **section.get("dict_kwargs", {}))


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
        f"cross_learning.load, or `{option}` with an import path.",
    )
    if factory in built_in:
        return built_in[factory]
    try:
        found = pkgutil.resolve_name(migrate.import_path(str(factory)))
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        cause = f" ({error})" if "." in str(factory) else ""
        names = f"one of {', '.join(built_in)}, or " if built_in else ""
        raise UsageError(f"Unknown {option} {factory!r}{cause}. Use {names}an import path.") from error
    if inspect.ismodule(found):  # as in torchvision.models, where alexnet is both a file and the function in it
        found = getattr(found, found.__name__.rpartition(".")[2], found)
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
    if isinstance(value, Set | range) or hasattr(type(value), "to_list"):  # such as pandas' Index and Series
        value = list(value)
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
    if isinstance(value, Part):
        return to_builtins({"class_path": type(value), "init_args": value.init_args})
    if isinstance(value, functools.partial) and not value.args:
        return to_builtins({"class_path": value.func, "init_args": value.keywords})
    return import_path(value)
