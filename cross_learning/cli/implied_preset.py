"""When `fit` lays the preset `tables` under the user's options."""

from cross_learning.cli.config_files import read_config
from cross_learning.cli.options import Options
from cross_learning.training.checkpoints import read_checkpoint

_ABOUT_THE_TARGET = ("metric", "class_weights", "target", "loss")


def lay_tables_preset(options: Options) -> None:
    """Use the preset for a table, unless the user has said how to train. A saved config always has."""
    if not options.settings["data"]["class_path"].endswith(".TableDataModule"):
        return
    given = options.settings["model"]["init_args"]
    agreeing = {"network": "table", "task_networks": "adapters"}

    def agrees(name: str) -> bool:
        if name == "start_from" and given[name]:
            return read_checkpoint(given[name])["hyper_parameters"].get("epsilon") == "auto"
        return name in _ABOUT_THE_TARGET or (name in agreeing and given[name] == agreeing[name])

    if given.get("epsilon") == "auto" or all(map(agrees, options.named_model_options())):
        options.lay_under(read_config("tables"))
