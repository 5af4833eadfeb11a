"""Which classes the command offers, and the flags of their options."""

import importlib
import re

from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from cross_learning.core.factories import arguments_of

_PACKAGES = {"model": ("cross_learning", LightningModule), "data": ("datamodules", LightningDataModule)}
_ESTIMATORS = ("CrossLearningClassifier", "CrossLearningRegressor")  # no modules, and slow to import


def classes_of(section: str) -> dict[str, type]:
    """The built-in classes that --model or --data may name. The parser knows them by name once they are imported."""
    package = importlib.import_module(_PACKAGES[section][0])
    found = {name: getattr(package, name) for name in getattr(package, "__all__", ()) if name not in _ESTIMATORS}
    return {
        name: kind for name, kind in found.items() if isinstance(kind, type) and issubclass(kind, _PACKAGES[section][1])
    }


def with_flags(message: str) -> str:
    """Turn the options that a message names in backticks into flags, such as `lr` into --model.lr."""
    sections = {"data": classes_of("data").values(), "trainer": [Trainer], "model": classes_of("model").values()}
    flags = {
        name: f"--{section}.{name}" for section, kinds in sections.items() for k in kinds for name in arguments_of(k)
    }
    return re.sub(r"`(\w+)`", lambda match: flags.get(match[1], match[0]), message)
