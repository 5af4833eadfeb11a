"""What `predict` does for a model that ranks items."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from cross_learning.cli.messages import with_flags
from cross_learning.cli.printing import describe_notes
from cross_learning.cli.runs import say
from cross_learning.errors import require
from cross_learning.structured.module import LowRankStructuredPrediction
from datamodules.errors import some
from datamodules.ratings import RatingsDataModule
from datamodules.ratings.files import Format

_COLUMNS = ("user_column", "item_column", "rating_column", "time_column")
_FILE_OPTIONS = ("format", *_COLUMNS, "decimal", "encoding")
_RULES = ("missing", "merge_spellings", "reader")
_PAIRWISE = (
    "Note: these are the items that each user would rate highest, however few people take them up. For the items that "
    "a user will take up next, fit with `objective` top_n."
)


def add_options(group: Any) -> list[argparse.Action]:
    """Add the options of `predict` that only ranking has."""
    return [
        group.add_argument("--top", type=int, default=10, help="items for each user; 0 for all"),
        group.add_argument("--include_rated", action="store_true", help="also rank the items that the user has rated"),
        group.add_argument("--format", "--data.format", choices=get_args(Format), help="as --data.format of fit"),
        *(group.add_argument(f"--{name}", help=f"as --data.{name} of fit") for name in _COLUMNS),
    ]


def ranked_rows(
    model: LowRankStructuredPrediction, options: argparse.Namespace, stored: dict[str, Any]
) -> tuple[Iterator[Sequence[object]], Path]:
    """Each user's best items given all of that user's ratings, and the file that those are read from."""
    require(options.top >= 0, f"--top is {options.top}. Give a number of items, or 0 for all.")
    data = _ratings(options, stored)
    ranked = set(model.items)
    unknown = [item for item in data.ratings.spelt_as(model.items) if item not in ranked]
    require(
        len(unknown) < len(data.ratings.items),
        f"{data.hparams['root']} rates none of the model's items ({some(model.items, 4)}). Use the same item ids.",
    )
    say(*describe_notes(data))
    if unknown:
        print(f"Note: the model does not rank {some(unknown, 4)}, so ratings of them are not used.")
    top_n = model.hparams["objective"] == "top_n"
    require(
        not data.ratings.clicks or (top_n and model.hparams["min_rating"] is None),
        f"{data.hparams['root']} has no ratings, and this model needs them. Name their column with --rating_column.",
    )
    if not top_n:
        print(with_flags(_PAIRWISE))
    elif model.weighs_recent_items and not data.ratings.read_times:
        print("Note: the model weighs a user's recent items more, but these have no times. Add them for better lists.")
    data.split_within_users(top_n)
    data.items = model.items
    return _rows(model, data, options.top or None, options.include_rated), data.ratings.path


def _ratings(options: argparse.Namespace, stored: dict[str, Any]) -> RatingsDataModule:
    """The ratings to rank from. A file other than the fit's must have the same headings, but not the same format."""
    inherited = (*(_FILE_OPTIONS if options.inputs is None else _COLUMNS), *_RULES)
    given = {name: getattr(options, name) for name in _FILE_OPTIONS if getattr(options, name)}
    root = options.inputs or stored.get("root")
    require(root is not None, "The checkpoint names no ratings file. Give --inputs.")
    return RatingsDataModule(root, **{name: stored[name] for name in inherited if name in stored} | given)


def _rows(
    model: LowRankStructuredPrediction, data: RatingsDataModule, top: int | None, include_rated: bool
) -> Iterator[Sequence[object]]:
    yield ["user", "rank", "item", "title"]
    for batch in data.predict_dataloader():
        for user, items in zip(batch["users"], model.lists(batch, top, include_rated).tolist(), strict=True):
            for place, item in enumerate((item for item in items if item >= 0), start=1):
                yield [user, place, model.items[item], model.titles[item]]
