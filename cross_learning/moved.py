"""Earlier import paths, which stored configs and checkpoints may still name."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "cross_learning.constraints": "cross_learning.core",
    "cross_learning.constraints.distances": "cross_learning.core.distances",
    "cross_learning.modules": "cross_learning.training",
    "cross_learning.modules.baselines": "cross_learning.training",
    "cross_learning.modules.functional": "cross_learning.training",
    "cross_learning.modules.low_rank": "cross_learning.structured.module",
    "cross_learning.modules.optimization": "cross_learning.training.optimization",
    "cross_learning.modules.parametric": "cross_learning.training",
    "cross_learning.networks": "cross_learning.core.networks",
    "cross_learning.networks.built_in": "cross_learning.core.networks.built_in",
    "cross_learning.saving": "cross_learning.training",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        current = vars(importlib.import_module(MOVED[module.__name__]))
        vars(module).update({name: value for name, value in current.items() if not name.startswith("_")})


def keep_importable() -> None:
    """Let each earlier module be imported, with the contents of the one that replaced it."""
    sys.meta_path.insert(0, _MovedModules())


def current_path(path: str) -> str:
    """Today's spelling of a class's or a function's import path."""
    module, dot, name = path.rpartition(".")
    return f"{MOVED.get(module, module)}{dot}{name}"
