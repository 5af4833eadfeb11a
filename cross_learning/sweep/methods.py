"""The model that each of a sweep's methods stands for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from cross_learning.core.factories import arguments_of, resolve
from cross_learning.core.methods import AUTO
from cross_learning.core.methods import METHODS as BUILT_IN
from cross_learning.core.methods.base import Method
from cross_learning.errors import require
from cross_learning.sweep.plan import EXTREMES, METHODS
from cross_learning.training.module import DomainModule

Section = dict[str, Any]
_ANY_METHOD = "cross_learning.CrossLearning"


def models_of(configured: Section, asked: Sequence[str], method_options: Mapping[str, Section]) -> dict[str, Section]:
    """Every method gets the options that all models share, and the configured one keeps its own as well.

    A configured class or method that is not built in always runs, under its import path.
    """
    options, own_name = configured["init_args"], str(configured["class_path"])
    if own_name == _ANY_METHOD:
        method = options["method"]
        own_name = str(method["class_path"] if isinstance(method, dict) else method)
    own_name = {path: name for name, path in METHODS.items()}.get(own_name, own_name)
    names = [name for name in METHODS if name in (*EXTREMES, *asked)] + list(asked)
    names += [] if own_name in METHODS else [own_name]
    auto = options.get("epsilon") if options.get("epsilon") in AUTO else None
    if auto:  # which runs as a method of its own, while functional is swept as ever
        names, configured = [*names, "auto"], configured | {"init_args": options | {"epsilon": 1.0}}
    shared = {key: value for key, value in options.items() if key in arguments_of(DomainModule)}
    models = {}
    for name in dict.fromkeys([*names, *method_options]):
        given = dict(method_options.get(name, {}))
        base = given.pop("method", name)
        require(
            isinstance(base, str) and (base in BUILT_IN or "." in base) and re.fullmatch(r"\w[\w.]*", name, re.ASCII),
            f"Unknown method {name!r}. Use some of {', '.join(BUILT_IN)} or an import path, or define it in "
            "method_options.",
        )
        section = configured if base == own_name else _section(auto if auto and base == "auto" else base, shared)
        models[name] = _with_options(name, section, given)
    return {name: models[name] for name in dict.fromkeys(names)}


def _section(name: str, shared: Section) -> Section:
    """The model for a built-in method's name, or for the import path of a Method or of a module."""
    if name in AUTO:
        own = {"epsilon": name} | ({"task_networks": None, "compile": False} if name == "auto" else {})
        return {"class_path": METHODS["functional"], "init_args": shared | own}
    kind: Any = resolve(METHODS.get(name, name), "method", {})
    valid = isinstance(kind, type) and issubclass(kind, Method | DomainModule)
    require(valid, f"{name} is not a method. Name a subclass of Method.")
    if issubclass(kind, Method):
        return {"class_path": _ANY_METHOD, "init_args": shared | {"method": name}}
    lacks_weights = name == "parametric" and shared.get("task_networks") == "adapters"
    reset = {"task_networks": None} if lacks_weights or name in (*EXTREMES, "shared_trunk") else {}
    return {"class_path": METHODS.get(name, name), "init_args": shared | reset}


def _with_options(name: str, section: Section, given: Section) -> Section:
    known = arguments_of(resolve(section["class_path"], "method", {}))
    options = section["init_args"] | {key: value for key, value in given.items() if key in known}
    if others := {key: value for key, value in given.items() if key not in known}:
        require(
            "method" in options, f"{name} has no option {sorted(others)}. See --model.help {section['class_path']}."
        )
        method = options["method"] if isinstance(options["method"], dict) else {"class_path": options["method"]}
        options["method"] = method | {"init_args": method.get("init_args", {}) | others}
    return {"class_path": section["class_path"], "init_args": options}


def takes_epsilon(section: Section) -> bool:
    """Whether a model is swept over epsilon."""
    method = section["init_args"].get("method")
    if method in AUTO or section["init_args"].get("epsilon") in AUTO:
        return False
    return "epsilon" in arguments_of(resolve(method or section["class_path"], "method", BUILT_IN))
