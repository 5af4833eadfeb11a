"""What every module of the collection writes into its checkpoints."""

from typing import Any

from lightning.pytorch import LightningModule

from cross_learning.checkpoints import FORMAT, KEY, header
from cross_learning.factories import import_path, to_builtins


class StoredModule(LightningModule):
    """A module whose checkpoints are versioned, hold builtins only, and name the classes that rebuild the run.

    Subclasses add to `checkpoint[KEY]` in `on_save_checkpoint`, after calling this one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)  # finds the arguments of the subclasses' constructors
        self.hparams.update({name: to_builtins(value) for name, value in self.hparams.items()})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        datamodule = getattr(self.trainer, "datamodule", None)
        if options := checkpoint.get("datamodule_hyper_parameters"):
            checkpoint["datamodule_hyper_parameters"] = {name: to_builtins(value) for name, value in options.items()}
        checkpoint.setdefault(KEY, {}).update(
            format=FORMAT, model_class=import_path(type(self)), data_class=import_path(type(datamodule))
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        header(checkpoint)
