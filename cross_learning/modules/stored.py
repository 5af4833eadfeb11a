"""What every module of the collection writes into its checkpoints."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from cross_learning.checkpoints import FORMAT, KEY, header, read_checkpoint
from cross_learning.errors import require
from cross_learning.factories import UNSTORED, import_path, resolve, to_builtins


class StoredModule(LightningModule):
    """A module whose checkpoints are versioned, hold builtins only, and name the classes that rebuild the run.

    Subclasses add to `checkpoint[KEY]` in `on_save_checkpoint`, after calling this one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # finds the arguments of the subclasses' constructors
        self.hparams.update({name: to_builtins(value) for name, value in self.hparams.items()})

    @property
    def _data(self) -> Any:
        """The trainer's datamodule, if it has one."""
        return getattr(self.trainer, "datamodule", None)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if options := checkpoint.get("datamodule_hyper_parameters"):
            checkpoint["datamodule_hyper_parameters"] = {name: to_builtins(value) for name, value in options.items()}
        checkpoint.setdefault(KEY, {}).update(
            format=FORMAT, model_class=import_path(type(self)), data_class=import_path(type(self._data))
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header(checkpoint)


def load(path: str | Path, **options: Any) -> Any:
    """Load a checkpoint as the class that wrote it, on the CPU and in eval mode. `options` replace the stored ones."""
    checkpoint = read_checkpoint(path)
    name = checkpoint[KEY]["model_class"]
    require(name != UNSTORED, "The checkpoint's class has no import path. Call its load_from_checkpoint.")
    kind = resolve(name, "model class", {})
    require(
        isinstance(kind, type) and issubclass(kind, StoredModule), f"The checkpoint names {name}, which is no module."
    )
    model = kind(**checkpoint.get("hyper_parameters", {}) | options)
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    return model.eval()
