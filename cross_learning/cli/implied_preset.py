"""When `fit` lays the preset `tables` under the user's options."""

from cross_learning.cli.config_files import read_config
from cross_learning.cli.options import Options
from cross_learning.core.networks.pretrained import is_pretrained
from cross_learning.training.checkpoints import read_checkpoint

_ABOUT_THE_TARGET = ("metric", "class_weights", "target", "loss")


def lay_tables_preset(options: Options) -> None:
    """Use the preset for a table, unless the user has said how to train. A saved config always has.

    Text gets the encoder of the preset `text`, unless one is named.
    """
    if not options.settings["data"]["class_path"].endswith(".TableDataModule"):
        return
    given = options.settings["model"]["init_args"]
    has_text, named = bool(options.settings["data"]["init_args"].get("text")), options.named_model_options()
    agreeing = {"network": "table", "task_networks": "adapters"}

    def agrees(name: str) -> bool:
        if name == "start_from" and given[name]:
            return read_checkpoint(given[name])["hyper_parameters"].get("epsilon") == "auto"
        if name == "backbone":
            return has_text
        return name in _ABOUT_THE_TARGET or (name in agreeing and given[name] == agreeing[name])

    if given.get("epsilon") == "auto" or all(map(agrees, named)):
        options.lay_under(read_config("tables"))
    if has_text and "backbone" in given and "backbone" not in named and not is_pretrained(given["network"]):
        earlier = read_checkpoint(given["start_from"])["hyper_parameters"] if given["start_from"] else {}
        options.lay_under({"model": {"backbone": earlier.get("backbone") or read_config("text")["model"]["backbone"]}})
