"""predict, for a checkpoint that ranks items."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from cross_learning.checkpoints import KEY, read_checkpoint
from cross_learning.commands.options import PlainParser
from cross_learning.errors import require
from cross_learning.factories import UNSTORED, resolve
from cross_learning.files import write_csv
from cross_learning.modules.low_rank import LowRankStructuredPrediction
from cross_learning.modules.stored import load
from datamodules.errors import some
from datamodules.ratings import RatingsDataModule
from datamodules.ratings_files import Format

_FILE_OPTIONS = ("format", "user_column", "item_column", "rating_column", "decimal", "encoding")


def is_ranking(args: Sequence[str]) -> bool:
    """Whether predict's arguments name a checkpoint of a ranking model."""
    parser = PlainParser(prog="cross-learning predict", add_help=False)
    parser.add_argument("--ckpt_path", type=Path)
    path = parser.parse_known_args(args)[0].ckpt_path
    if path is None or (name := read_checkpoint(path)[KEY]["model_class"]) == UNSTORED:
        return False
    kind = resolve(name, "model class", {})
    return isinstance(kind, type) and issubclass(kind, LowRankStructuredPrediction)


def rank(args: Sequence[str]) -> None:
    """Write a CSV of each user's best items, given all of that user's ratings."""
    options = _parser().parse_args(args)
    require(options.top >= 0, f"--top is {options.top}. Give a number of items, or 0 for all.")
    model = load(options.ckpt_path)
    data = _ratings(options, read_checkpoint(options.ckpt_path).get("datamodule_hyper_parameters", {}))
    taken = (Path(data.hparams["root"]), data.ratings.path.resolve(), options.ckpt_path.resolve())
    require(options.output.resolve() not in taken, f"--output would overwrite {options.output}. Give another file.")
    ranked = set(model.items)
    unknown = [item for item in data.ratings.items if item not in ranked]
    require(
        len(unknown) < len(data.ratings.items),
        f"{data.hparams['root']} rates none of the model's items ({some(model.items, 4)}). Use the same item ids.",
    )
    if unknown:
        print(f"Note: the model does not rank {some(unknown, 4)}, so ratings of them are not used.")
    data.items = model.items
    write_csv(options.output, _rows(model, data, options.top or None, options.include_rated))
    print(f"Predictions: {options.output}")


def _parser() -> PlainParser:
    parser = PlainParser(prog="cross-learning predict", description=rank.__doc__)
    parser.add_argument("--ckpt_path", type=Path, required=True)
    parser.add_argument("--inputs", "--data.root", type=Path, help="ratings of any users; by default those of the fit")
    parser.add_argument("--output", type=Path, default=Path("predictions.csv"))
    parser.add_argument("--top", type=int, default=10, help="items for each user; 0 for all")
    parser.add_argument("--include_rated", action="store_true", help="also rank the items that the user has rated")
    choices = {"format": get_args(Format), "decimal": [".", ","]}
    for name in _FILE_OPTIONS:
        parser.add_argument(f"--{name}", choices=choices.get(name), help=f"as --data.{name} of fit")
    return parser


def _ratings(options: argparse.Namespace, stored: dict[str, Any]) -> RatingsDataModule:
    """Another file keeps the headings of the fit's, but may be of another format."""
    inherited = [name for name in _FILE_OPTIONS if options.inputs is None or name.endswith("_column")]
    given = {name: getattr(options, name) for name in _FILE_OPTIONS if getattr(options, name)}
    root = options.inputs or stored.get("root")
    require(root is not None, "The checkpoint names no ratings file. Give --inputs.")
    return RatingsDataModule(root, **{name: stored[name] for name in inherited if name in stored} | given)


def _rows(
    model: LowRankStructuredPrediction, data: RatingsDataModule, top: int | None, include_rated: bool
) -> Iterator[Sequence[object]]:
    yield ["user", "rank", "item", "title"]
    for batch in data.predict_dataloader():
        orders, unrated = model(batch["known"]).numpy(), torch.isnan(batch["known"]).numpy()
        for user, order, wanted in zip(batch["users"], orders, np.logical_or(unrated, include_rated), strict=True):
            for place, item in enumerate(order[wanted[order]][:top], start=1):
                yield [user, place, model.items[item], model.titles[item]]
