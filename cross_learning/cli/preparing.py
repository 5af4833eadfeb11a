"""The prepare command."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment

from cross_learning.cli.options import Options
from cross_learning.core.factories import instantiate
from cross_learning.training.module import DomainModule
from datamodules import TableDataModule


def prepare(args: Sequence[str]) -> None:
    """Fill the caches that fit or sweep would fill with the same options: images, weights and features."""
    settings = Options("prepare", args).settings
    model, data = instantiate(settings["model"]), instantiate(settings["data"])
    data.prepare_data()
    if isinstance(model, DomainModule):
        model.build(data.spec)
        alone: dict[str, Any] = {
            "devices": 1,
            "plugins": [LightningEnvironment()],
            "logger": False,
            "enable_checkpointing": False,
        }
        model.attach(data, Trainer(accelerator=settings["trainer"]["accelerator"], **alone).strategy.root_device)
    cached = hasattr(data, "cache_dir") and (not isinstance(data, TableDataModule) or "text" in data.spec)
    print(f"Ready. The cache is in {data.cache_dir}" if cached else "This data needs no cache.")
